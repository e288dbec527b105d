"""vLLM's NIXL connector in pull mode: prefill holds the KV, and its reply tells decode where to read it."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
from msgspec import Raw, Struct

from kvrouter.router.handoff import bidirectional
from kvrouter.router.handoff.connector import Connector, LogFault
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.handoff.vllm_legs import (
    kv_transfer_advice,
    run_decode,
    run_prefill,
    serve_without_handoff,
)
from kvrouter.router.http.address import is_loopback
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.outputs import NULL
from kvrouter.router.stats.warnings import WorkerWarning

_HOLD_FOR_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


class NixlParams(Struct):
    """The kv_transfer_params that we read. Decode gets them all, since each release adds keys."""

    remote_block_ids: Raw = NULL
    remote_engine_id: str | None = None
    remote_request_id: str | None = None
    remote_host: str | None = None
    remote_port: int | None = None
    tp_size: int | None = None
    transfer_mode: str | None = None
    remote_prefill_cached_tokens: int | None = None


_decode_params = msgspec.json.Decoder(NixlParams | None).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


async def run(exchange: Exchange) -> Leg:
    return await prefill_then_decode(exchange, "nixl", lambda params: params.remote_block_ids != NULL)


async def prefill_then_decode(
    exchange: Exchange, connector: str, is_usable: Callable[[NixlParams], bool]
) -> Leg:
    # Push mode needs this id from vLLM 0.36 on. Pull ignores it, but the worker may turn out to push.
    transfer = {"transfer_id": exchange.id.decode()}
    reply, experts = await run_prefill(exchange, {"kv_transfer_params": _HOLD_FOR_DECODE | transfer})
    try:
        params: NixlParams | None = _decode_params(reply.kv_transfer_params)
        is_pushed = params is not None and params.transfer_mode == "push"
        fields = _decode_fields(reply.kv_transfer_params) if is_pushed else {}
    except UNREADABLE:
        raise LegError(exchange.prefill, Fault.BROKEN, "its kv_transfer_params are not valid") from None
    if params is None or not (params.remote_engine_id and params.remote_host and is_usable(params)):
        return await serve_without_handoff(exchange)
    _warn_of_misconfiguration(exchange, connector, params)
    if params.remote_prefill_cached_tokens is not None:
        exchange.hits.prefill_hit = params.remote_prefill_cached_tokens
    if is_pushed:  # Prefill's reply leaves the transfer id out.
        return await run_decode(exchange, experts, {**fields, **transfer}, is_pushed=True)
    return await bidirectional.run_decode_and_unpin(exchange, experts, reply.kv_transfer_params)


def _warn_of_misconfiguration(exchange: Exchange, connector: str, params: NixlParams) -> None:
    """Warn if prefill runs the other mode, or gives an address that decode cannot reach."""
    worker, peer = exchange.prefill.worker, exchange.decode.worker
    actual = "nixl_push" if params.transfer_mode == "push" else "nixl"
    worker.warn(WorkerWarning.TRANSFER_MODE, None if actual == connector else f"give it connector={actual}")
    hosts = worker.spec.address.host, peer.spec.address.host
    if not is_loopback(params.remote_host or ""):
        worker.warn(WorkerWarning.SIDE_CHANNEL, None)
    elif hosts[0] != hosts[1] and not all(map(is_loopback, hosts)):
        advice = "set VLLM_NIXL_SIDE_CHANNEL_HOST to an address that they can reach"
        worker.warn(
            WorkerWarning.SIDE_CHANNEL,
            f"it tells decode workers to fetch from {params.remote_host}; {advice}",
        )


TRANSFER_FAILED = (
    "Set VLLM_NIXL_SIDE_CHANNEL_HOST on prefill to an address that decode can reach, open its "
    "VLLM_NIXL_SIDE_CHANNEL_PORT, and give both engines the same vLLM release, dtype and attention back end."
)
_LOG_FAULTS = (
    LogFault(
        "NIXL compatibility hash mismatch",
        ("transfer",),
        "Give both engines the same vLLM release, model, dtype, --kv-cache-dtype and attention back end.",
    ),
    LogFault("NIXL transfer failure", ("transfer",), TRANSFER_FAILED),
)

CONNECTOR = Connector(
    display_name="NIXL",
    engine="vllm",
    is_default=True,
    run=run,
    has_lease=True,
    decode_serves_alone=True,
    prefill_serves_alone=True,
    class_names=("NixlConnector", "NixlPullConnector", "NixlPushConnector"),
    metric_prefix=b"vllm:nixl_",
    metrics_since=(0, 19, 0),
    advice=replace(kv_transfer_advice("NixlConnector", TRANSFER_FAILED), log_faults=_LOG_FAULTS),
)
