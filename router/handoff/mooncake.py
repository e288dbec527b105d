"""vLLM's Mooncake connector: both legs go at once under one transfer id, and decode asks prefill to send."""

import asyncio
import time
from dataclasses import replace

import msgspec
from msgspec import Struct

from router.handoff.exchange import Exchange
from router.handoff.leg import Fault, Leg, LegError
from router.handoff.together import together
from router.handoff.vllm_legs import decode_body, run_prefill
from router.proxy.address import Address
from router.proxy.connection import UpstreamError

# An engine's id changes when it restarts, which takes far longer than this.
_ENGINE_ID_LIFE_S = 2.0
_QUERY_PATIENCE_S = 5.0


class _Engine(Struct):
    engine_id: str


class _NothingOfferedError(LegError):
    """Prefill's one token ended the request, and it then keeps no blocks."""


async def run(exchange: Exchange) -> Leg:
    worker, transfer_id = exchange.prefill.worker, exchange.id.decode()
    bootstrap = replace(worker.spec.address, scheme="http", port=worker.bootstrap_port, base_path="")
    params = {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": transfer_id,
        "remote_engine_id": await _engine_id(exchange, bootstrap),
        "remote_bootstrap_addr": bootstrap.url,
    }
    prefilling = asyncio.create_task(_prefill(exchange, transfer_id))
    exchange.hits.await_prefill(prefilling)
    try:
        return await together(
            exchange, prefilling, exchange.send(exchange.decode, decode_body(exchange, params))
        )
    except _NothingOfferedError:
        return await exchange.decode_alone("no_handoff_data")
    except LegError as error:
        exchange.prefill.engine_id = None
        if error.rank is exchange.decode and prefilling.done():
            exchange.services.fallbacks["stranded_blocks"] += 1
        raise


async def _prefill(exchange: Exchange, transfer_id: str) -> None:
    params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
    reply = await run_prefill(exchange, {"ignore_eos": True, "kv_transfer_params": params})
    if not reply.reached_limit:
        raise _NothingOfferedError(exchange.prefill, Fault.REFUSED, "it offers no blocks")


async def _engine_id(exchange: Exchange, bootstrap: Address) -> str:
    rank = exchange.prefill
    if rank.engine_id is not None and time.monotonic() < rank.engine_id[1]:
        return rank.engine_id[0]
    try:
        async with asyncio.timeout(_QUERY_PATIENCE_S):
            _, reply = await exchange.services.pool.fetch(bootstrap, "/query", [])
        engine_id = msgspec.json.decode(reply, type=dict[int, _Engine])[rank.number].engine_id
    except (TimeoutError, UpstreamError, msgspec.DecodeError, UnicodeError, KeyError) as error:
        cause = str(error) if isinstance(error, UpstreamError) else "it did not name the engine"
        finding = f"no Mooncake bootstrap server answers on port {bootstrap.port} ({cause})"
        rank.worker.warn("bootstrap", f"{finding}; check bootstrap_port")
        raise LegError(rank, Fault.BROKEN, finding) from None
    rank.worker.warn("bootstrap", None)
    rank.engine_id = engine_id, time.monotonic() + _ENGINE_ID_LIFE_S
    return engine_id
