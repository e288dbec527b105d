"""Starts real vLLM and SGLang engines on the CPU."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.rig import free_port, http_client
from tests.support.waiting import eventually

HOME = Path(__file__).parents[2] / ".engines"
MODEL = "smol"
WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_COMMON_FLAGS = f"--model {WEIGHTS} --served-model-name {MODEL} --host 127.0.0.1"
_VLLM = (
    "vllm.entrypoints.openai.api_server --dtype bfloat16 --enforce-eager --max-model-len 2048 "
    "--max-num-seqs 8 --block-size 32 --kv-cache-memory-bytes 268435456 --num-gpu-blocks-override 240 "
    "--enable-prefix-caching --enable-prompt-tokens-details"
)
_SGLANG = (
    "sglang.launch_server --device cpu --attention-backend torch_native --sampling-backend pytorch "
    "--grammar-backend none --disable-overlap-schedule --skip-server-warmup --context-length 2048 "
    "--max-running-requests 8 --page-size 16 --max-total-tokens 7680 --enable-cache-report --enable-metrics "
    "--decode-log-interval 1 --sleep-on-idle"
)
_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("shims")),
    "PYTHONDONTWRITEBYTECODE": "",  # Compiling is much of a start, and each engine has three processes.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Without an address of its own, an engine finds one by pointing a socket at a public server.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
    "MC_FORCE_TCP": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def vllm(stack, name, transfer=None, events_endpoint="tcp://*:0", flags="", **environ):
    """`tcp://*:0` binds VLLM_HOST_IP on a free port. A concrete address makes the engine connect."""
    flags = [*_VLLM.split(), *_events(enable_kv_cache_events=True, endpoint=events_endpoint), *flags.split()]
    if transfer:
        flags += ["--kv-transfer-config", json.dumps(transfer)]
    return RealEngine(stack, "vllm", name, flags, environ | {"VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()})


def sglang(stack, name, flags=""):
    events = _events(bind=True, endpoint=f"tcp://127.0.0.1:{free_port()}")
    return RealEngine(stack, "sglang", name, [*_SGLANG.split(), *events, *flags.split()], {})


def _events(**config):
    config |= {"publisher": "zmq", "replay_endpoint": f"tcp://127.0.0.1:{free_port()}"}
    return "--kv-events-config", json.dumps(config)


class RealEngine:
    def __init__(self, stack, kind, name, arguments, environ):
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "engines listen on every interface: run these tests through run.sh"
        port, programs = free_port(), HOME / kind / "bin"
        self.kind, self.url, self.log = kind, f"http://127.0.0.1:{port}", HOME / f"{name}.log"
        environ = environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
        module, *flags = arguments
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [programs / "python", "-m", module, *_COMMON_FLAGS.split(), *flags, "--port", str(port)],
                env=os.environ | _ENVIRONMENT | {key: str(value) for key, value in environ.items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(self.kill)

    async def healthy(self):
        async def answers():
            assert self._process.poll() is None, f"the engine ended; see {self.log}"
            with suppress(httpx.TransportError):
                return (await self._get("/health")).status_code == 200
            await asyncio.sleep(1)  # Polling faster would take the CPU from the starting engines.
            return False

        await eventually(answers, within=600)

    async def metric(self, name, **labels):
        await asyncio.sleep(0.05)  # Tests poll this, and each reading costs the engine some CPU.
        families = text_string_to_metric_families((await self._get("/metrics")).text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"{self.kind}:{name}" and labels.items() <= sample.labels.items()
        )

    async def cached_tokens(self):
        """The hits in its own cache so far."""
        if self.kind == "sglang":
            return await self.metric("cached_tokens_total")
        return await self.metric("prompt_tokens_by_source_total", source="local_cache_hit")

    async def computed_tokens(self):
        """The prompt tokens that it has run through the model so far."""
        if self.kind == "sglang":
            return await self.metric("realtime_tokens_total", mode="prefill_compute")
        return await self.metric("prompt_tokens_by_source_total", source="local_compute")

    async def holds_no_blocks(self):
        if self.kind == "vllm":
            return await self.metric("kv_cache_usage_perc") == 0
        # Its gauge in /metrics stays as the last batch left it, and misses what waits for a transfer.
        await asyncio.sleep(0.05)
        return not any(load["num_used_tokens"] for load in (await self._get("/v1/loads")).json()["loads"])

    def hang(self, keeps_http=True):
        """Stops its processes, by default all but the HTTP server."""
        os.killpg(self._process.pid, signal.SIGSTOP)
        if keeps_http:
            self._process.send_signal(signal.SIGCONT)

    def resume(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def terminate(self):
        """As Kubernetes does at the start of a pod's grace period."""
        self._process.terminate()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    async def _get(self, path):
        async with http_client(self.url) as http:
            return await http.get(path)
