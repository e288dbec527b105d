"""Starts real vLLM engines on the CPU, with every socket on loopback."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.rig import free_port, http_client
from tests.support.waiting import eventually

HOME = Path(__file__).parents[2] / ".engines"
MODEL = "smol"

_FLAGS = (
    f"--model HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name {MODEL} --host 127.0.0.1 "
    "--dtype bfloat16 --enforce-eager --max-model-len 2048 --max-num-seqs 8 --block-size 32 "
    "--kv-cache-memory-bytes 268435456 --num-gpu-blocks-override 80 "
    "--enable-prefix-caching --enable-prompt-tokens-details"
)
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Without an address of its own, vLLM finds one by pointing a socket at a public server.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}


class RealEngine:
    @classmethod
    async def start(cls, stack, name, kv_role=None, events_endpoint="tcp://*:0"):
        """`tcp://*:0` binds VLLM_HOST_IP on a free port. A concrete address makes the engine connect."""
        self, port = cls(), free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", HOME / f"{name}.log"
        events = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": events_endpoint,
            "replay_endpoint": f"tcp://127.0.0.1:{free_port()}",
        }
        flags = [*_FLAGS.split(), "--port", str(port), "--kv-events-config", json.dumps(events)]
        if kv_role:
            transfer = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
            flags += ["--kv-transfer-config", json.dumps(transfer)]
        with self.log.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                HOME / "vllm/bin/python",
                *("-m", "vllm.entrypoints.openai.api_server", *flags),
                env=os.environ | _ENVIRONMENT | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.push_async_callback(self.stop)
        self._http = await stack.enter_async_context(http_client(self.url))
        return self

    async def healthy(self):
        async def answers():
            assert self._process.returncode is None, f"the engine ended; see {self.log}"
            with suppress(httpx.TransportError):
                return (await self._http.get("/health")).status_code == 200
            await asyncio.sleep(1)  # Polling faster would take the CPU from the starting engines.
            return False

        await eventually(answers, within=600)

    async def metric(self, name):
        lines = (await self._http.get("/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    async def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()
