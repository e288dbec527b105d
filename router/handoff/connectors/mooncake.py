"""vLLM's Mooncake connector: the legs share a transfer id, and decode asks prefill to send the KV.

We send the legs one after the other, although the engines would take both at once: if prefill failed or was
aborted, decode would keep its blocks for minutes, even after its own leg was closed.
"""

import asyncio
import time
from dataclasses import replace

import msgspec
from msgspec import Struct

from kvrouter.router.engines.facts import release_of
from kvrouter.router.handoff.connector import Connector
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.handoff.vllm_legs import (
    kv_transfer_advice,
    run_decode,
    run_prefill,
    serve_without_handoff,
)
from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import UNREADABLE, MaybeUnreachableError, UpstreamError
from kvrouter.router.protocol.apis import RESPONSES, Api
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker

# An engine's id changes when it restarts, which takes far longer than this.
_ENGINE_ID_TTL_S = 2.0
_QUERY_TIMEOUT_S = 5.0
_FIRST_TO_PIN_RESPONSES = (0, 33, 0)


class _BootstrapEntry(Struct):
    engine_id: str


async def run(exchange: Exchange) -> Leg:
    worker, transfer_id = exchange.prefill.worker, exchange.id.decode()
    bootstrap = replace(worker.spec.address, scheme="http", port=worker.bootstrap_port, base_path="")
    prefill_params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
    decode_params = {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": transfer_id,
        "remote_engine_id": await _engine_id(exchange, bootstrap),
        "remote_bootstrap_addr": bootstrap.url,
    }
    try:
        reply, experts = await run_prefill(
            exchange, {"ignore_eos": True, "kv_transfer_params": prefill_params}
        )
        if "length" not in reply.finish_reasons:  # Prefill then keeps no KV. /v1/messages lacks ignore_eos.
            return await serve_without_handoff(exchange)
        return await run_decode(exchange, experts, decode_params, is_pushed=True)
    except LegError:
        exchange.prefill.engine_id = None
        raise


async def _engine_id(exchange: Exchange, bootstrap: Address) -> str:
    """The prefill rank's id, as its bootstrap server lists it. It is cached on the rank."""
    rank = exchange.prefill
    if rank.engine_id is not None and time.monotonic() < rank.engine_id[1]:
        return rank.engine_id[0]
    try:
        async with asyncio.timeout(_QUERY_TIMEOUT_S):
            _, reply = await exchange.services.connections.fetch(bootstrap, "/query", [])
        engine_id = msgspec.json.decode(reply, type=dict[int, _BootstrapEntry])[rank.number].engine_id
    except (TimeoutError, UpstreamError, KeyError, *UNREADABLE) as error:
        cause = str(error) if isinstance(error, UpstreamError) else "it did not name the engine"
        finding = f"no Mooncake bootstrap server answers on port {bootstrap.port} ({cause})"
        rank.worker.warn(WorkerWarning.BOOTSTRAP, f"{finding}; check bootstrap_port")
        if isinstance(error, TimeoutError):  # The worker may only be paused, and has been sent nothing.
            raise LegError.of(rank, MaybeUnreachableError(finding)) from None
        raise LegError(rank, Fault.BROKEN, finding) from None
    rank.worker.warn(WorkerWarning.BOOTSTRAP, None)
    rank.engine_id = engine_id, time.monotonic() + _ENGINE_ID_TTL_S
    return engine_id


def _carries(api: Api, worker: Worker) -> bool:
    """Old releases ignore the rank header on /v1/responses. Decode would wait minutes on the wrong rank."""
    if api is not RESPONSES or len(worker.ranks) < 2:
        return True
    return (release_of(worker.facts.version) or ()) >= _FIRST_TO_PIN_RESPONSES


_ADVICE = kv_transfer_advice(
    "MooncakeConnector",
    "Decode must reach prefill's VLLM_MOONCAKE_BOOTSTRAP_PORT at the host in its URL, and both need a "
    "mooncake_protocol that works between them.",
)

CONNECTOR = Connector(
    display_name="Mooncake",
    engine="vllm",
    run=run,
    carries=_carries,
    decode_serves_alone=True,
    prefill_serves_alone=True,
    prefill_leg_kills_consumer=True,  # It asserts that each leg reaches an engine of that leg's role.
    class_names=("MooncakeConnector", "MooncakePullConnector"),
    metric_prefix=b"vllm:mooncake_num_failed_transfers",
    metrics_since=(0, 33, 0),
    advice=replace(
        _ADVICE, setup_failed="Give its VLLM_MOONCAKE_BOOTSTRAP_PORT as bootstrap_port in its SPEC."
    ),
)
