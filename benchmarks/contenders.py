"""Starts kvrouter or vllm-router, each as a process, in front of the same prefill and decode workers."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.peers import VLLM_ROUTER
from benchmarks.processes import spawn
from kvrouter.router.http.address import Address
from tests.support.process import KVROUTER
from tests.support.rig import free_port, http_client
from tests.support.waiting import eventually

NO_PEER = "Skipped the rows against vllm-router: benchmarks/install-peers.sh installs it."


@dataclass
class Contender:
    pid: int
    address: Address


async def start_ours(stack, prefill, decode, *flags, program=KVROUTER):
    workers = [f"--prefill={url}" for url in prefill] + [f"--decode={url}" for url in decode]
    return await start_router(stack, "/ready", program, "serve", *workers, *flags)


async def start_peer(stack, prefill, decode, model):
    """`prefill` maps each URL to its event address. The peer's block size is fixed at 16."""
    command = ["--vllm-pd-disaggregation", "--kv-event-model", model]
    command += ["--prefill-policy", "kv_aware", "--decode-policy", "round_robin"]
    for url, events in prefill.items():
        command += ["--prefill", url, "--pd-kv-events", f"{url}={events}"]
    command += [word for url in decode for word in ("--decode", url)]
    return await start_vllm_router(stack, *command)


async def start_vllm_router(stack, *flags):
    metrics = ("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port())
    return await start_router(
        stack, "/readiness", VLLM_ROUTER, *flags, *metrics, "--worker-startup-check-interval", 1
    )


async def start_router(stack, ready_path, *command):
    port = free_port()
    listening = ("--host", "127.0.0.1", "--port", port, "--log-level", "error")
    process = await spawn(stack, *command, *listening, stdout=asyncio.subprocess.DEVNULL)
    address = Address.parse(f"127.0.0.1:{port}")
    async with http_client(address.url) as client:

        async def is_ready():
            await asyncio.sleep(0.1)
            with suppress(Exception):
                return (await client.get(ready_path)).status_code == 200

        await eventually(is_ready, within=120)
    return Contender(process.pid, address)
