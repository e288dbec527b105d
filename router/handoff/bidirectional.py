"""Frees what a NIXL decode engine with `bidirectional_kv_xfer` pins after each hand-off.

It keeps a finished request's blocks for 8 minutes, for the next turn's prefill to read back, and names them
in its reply. We never read them back, since vLLM does not check that they are of the same tokens.
"""

import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from kvrouter.router.engines.facts import release_of
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.handoff.routed_experts import VllmRows
from kvrouter.router.handoff.vllm_legs import NULL, hand_over, run_plain_decode
from kvrouter.router.http.errors import UNREADABLE, UpstreamError
from kvrouter.router.protocol.apis import COMPLETIONS, MESSAGES, RESPONSES
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback

_NAMES_BLOCKS = b'"remote_request_id"'
_FIRST_TO_NAME_IN_STREAMS = (0, 33, 0)
_SUSPECT_SHARE = 0.05
_CHECK_AGAIN_S = 60.0
_RELEASE_TIMEOUT_S = 30.0
# vLLM tells the owner that blocks will not be read when it refuses the request that names them.
_REFUSED_REQUEST = {"model": "kvrouter-releases-blocks", "prompt": [0], "max_tokens": 2**31 - 1}
_REFUSALS = (400, 404)


class _Inner(Struct):
    kv_transfer_params: Raw = NULL


class _Payload(_Inner):
    response: _Inner | None = None


_decode_payload = msgspec.json.Decoder(_Payload).decode
_decode_params = msgspec.json.Decoder(dict[str, Any] | None).decode


async def hand_over_unpinned(exchange: Exchange, rows: VllmRows, params: Raw) -> Leg:
    pins = _Pins(exchange)
    if _needs_separate_fetch(exchange):
        return await _fetch_then_decode(exchange, rows, params, pins)
    leg = await hand_over(exchange, rows, params, is_pushed=False, on_consumed=pins.release)
    if leg.is_stream:
        exchange.hits.edit_events(_NAMES_BLOCKS, pins.release)
    elif _NAMES_BLOCKS in leg.first:
        leg.first = pins.release(leg.first)
    return leg


def _needs_separate_fetch(exchange: Exchange) -> bool:
    """Some streams never name the blocks. Until a reply has, only the engine's gauge hints at them."""
    request, worker, state = exchange.request, exchange.decode.worker, exchange.decode.state
    if not (worker.handoffs.pins_blocks or state.load.unseen_blocks) or not state.index.keeps_cache:
        return False
    if request.api is RESPONSES or not request.body.get("stream"):
        return False
    if request.api is not MESSAGES and (release_of(worker.facts.version) or ()) >= _FIRST_TO_NAME_IN_STREAMS:
        return False
    is_suspect = state.load.unseen_blocks * state.index.block_size > _SUSPECT_SHARE * (
        state.index.capacity_tokens or 0
    )
    is_due = time.monotonic() > worker.handoffs.pins_checked_at + _CHECK_AGAIN_S
    return worker.handoffs.pins_blocks or (is_suspect and is_due)


async def _fetch_then_decode(exchange: Exchange, rows: VllmRows, params: Raw, pins: "_Pins") -> Leg:
    """One unstreamed token brings the KV into decode's cache. The stream then has no hand-off to pin."""
    history = exchange.decode.worker.handoffs
    history.pins_checked_at = time.monotonic()
    exchange.services.fallbacks[HandoffFallback.SEPARATE_FETCH] += 1
    fetch = await hand_over(
        exchange, rows, params, is_pushed=False, only_fetches=True, on_consumed=pins.release
    )
    fetch.close()
    history.pins_blocks = _pinned_by(fetch.first) is not None
    try:
        return await run_plain_decode(exchange, rows, {})
    finally:
        pins.release(fetch.first)  # Until now the pin has kept the prompt from being evicted.


def _pinned_by(payload: bytes) -> tuple[Raw, dict[str, Any]] | None:
    try:
        outer = _decode_payload(payload)
        raw = (outer.response or outer).kv_transfer_params
        params = _decode_params(raw)
    except UNREADABLE:
        return None
    return (raw, params) if params and params.get("do_remote_decode") else None


class _Pins:
    """The exchange refers to this, so it must not refer back: a cycle would hold the request's body."""

    def __init__(self, exchange: Exchange) -> None:
        self._services = exchange.services
        self._prefill = exchange.prefill
        self._history = exchange.decode.worker.handoffs
        self._headers = exchange.request.headers

    def release(self, payload: bytes) -> bytes:
        """Returns the reply or event without the blocks' address, which is then of no use to a client."""
        if (pinned := _pinned_by(payload)) is None:
            return payload
        raw, params = pinned
        self._history.pins_blocks = True
        self._services.background.adopt(self._decline(params), _RELEASE_TIMEOUT_S)
        return payload.replace(bytes(raw), b"null", 1)

    async def _decline(self, params: dict[str, Any]) -> None:
        rank, status = self._prefill, None
        as_reader = params | {"do_remote_prefill": True, "do_remote_decode": False}
        body = msgspec.json.encode(_REFUSED_REQUEST | {"kv_transfer_params": as_reader})
        headers = [header for header in self._headers if header[0] != b"content-type"]
        if rank.pin is not None:
            headers.append((rank.worker.engine.rank_header, b"%d" % rank.pin))
        try:
            with suppress(UpstreamError):
                status, _ = await self._services.connections.fetch(
                    rank.worker.spec.address, COMPLETIONS.path, headers, body
                )
        finally:
            self._services.fallbacks[
                HandoffFallback.PINNED_BLOCKS if status in _REFUSALS else HandoffFallback.STRANDED_BLOCKS
            ] += 1
