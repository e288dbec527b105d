"""vLLM's NIXL pull: prefill computes and holds the KV, then decode fetches it from where prefill says."""

import secrets
import time

import msgspec
from msgspec import Raw, Struct

from router.handoff.exchange import Exchange, LegError
from router.proxy.address import is_loopback
from router.proxy.body import Body
from router.proxy.connection import Response, UpstreamError

_MAX_REPLY_BYTES = 64 * 2**20
_HOLD_FOR_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
_NULL = Raw(b"null")


class _PrefillReply(Struct):
    choices: Raw
    kv_transfer_params: Raw = _NULL


class _Coordinates(Struct):
    remote_block_ids: Raw = _NULL
    remote_engine_id: str | None = None
    remote_host: str | None = None


async def run(exchange: Exchange) -> Response:
    booking, body = exchange.booking, exchange.body
    # Clients may repeat an id, and so does a retry. A transfer needs one of its own.
    transfer_id = b"%b-%b" % (exchange.request_id, secrets.token_hex(4).encode())
    response = await exchange.send(booking.prefill.rank, _prefill_body(body), transfer_id)
    if response.status != 200:
        return response
    try:
        params = _transfer_params(await response.read_all(_MAX_REPLY_BYTES), exchange)
    except UpstreamError as error:
        raise LegError(booking.prefill.rank, error) from None
    finally:
        response.close()
    booking.prefill_ended(time.monotonic())

    if params is None:
        exchange.fallbacks["no_handoff_data"] += 1
        return await exchange.send(booking.decode.rank, body.raw, transfer_id)
    try:
        return await exchange.send(
            booking.decode.rank, body.edited({"kv_transfer_params": params}), transfer_id
        )
    except LegError:
        # No call releases the blocks, and the params must never be sent twice. They wait out their lease.
        exchange.fallbacks["stranded_blocks"] += 1
        raise


def _prefill_body(body: Body) -> bytes:
    changes = {"max_tokens": 1, "stream": False, "kv_transfer_params": _HOLD_FOR_DECODE}
    if "max_completion_tokens" in body:
        changes["max_completion_tokens"] = 1
    return body.edited(changes, without=("stream_options", "min_tokens"))


def _transfer_params(reply: bytes, exchange: Exchange) -> Raw | None:
    """Passed on untouched, since its keys grow with every release. None if prefill holds nothing."""
    try:
        params = msgspec.json.decode(reply, type=_PrefillReply).kv_transfer_params
        where = msgspec.json.decode(params, type=_Coordinates | None)
    except (msgspec.DecodeError, UnicodeError):
        raise UpstreamError("its reply is not a completion") from None
    if where is None or where.remote_block_ids == _NULL or not (where.remote_engine_id and where.remote_host):
        return None

    worker, peer = exchange.booking.prefill.rank.worker, exchange.booking.decode.rank.worker
    hosts = worker.spec.address.host, peer.spec.address.host
    if not is_loopback(where.remote_host):
        worker.warn("side_channel", None)
    elif hosts[0] != hosts[1] and not all(map(is_loopback, hosts)):
        advice = "set VLLM_NIXL_SIDE_CHANNEL_HOST to an address that they can reach"
        worker.warn("side_channel", f"it tells decode workers to fetch from {where.remote_host}; {advice}")
    return params
