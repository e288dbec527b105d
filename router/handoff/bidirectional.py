"""Frees the blocks that a NIXL decode engine with `bidirectional_kv_xfer` pins after each hand-off.

Such an engine keeps a finished request's blocks for 8 minutes, so that the next turn's prefill can read them
back, and lists them in its reply. We never have them read back, because vLLM does not check that they hold
the same tokens. So we release them as soon as a reply lists them.
"""

import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.router.engines.facts import release_of
from kvrouter.router.handoff.exchange import Exchange
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.handoff.routed_experts import VllmRoutedExperts
from kvrouter.router.handoff.vllm_legs import run_decode, run_plain_decode
from kvrouter.router.http.errors import UNREADABLE, UpstreamError
from kvrouter.router.protocol.apis import COMPLETIONS, MESSAGES, RESPONSES
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback

_PINNED_BLOCKS_MARK = b'"remote_request_id"'
_FIRST_TO_REPORT_PINS_IN_STREAMS = (0, 33, 0)
# If more of decode's KV memory than this is in use by no request of ours, it may be pinned.
_SUSPECT_SHARE = 0.05
_RECHECK_S = 60.0
_RELEASE_TIMEOUT_S = 30.0
# When vLLM refuses a request that points at remote blocks, it tells their engine to free them.
_REFUSED_REQUEST = {"model": "kvrouter-releases-blocks", "prompt": [0], "max_tokens": 2**31 - 1}
_REFUSALS = (400, 404)

_decode_params = msgspec.json.Decoder(dict[str, Any] | None).decode


async def run_decode_and_unpin(exchange: Exchange, experts: VllmRoutedExperts, params: Raw) -> Leg:
    releaser = _PinReleaser(exchange)
    if _needs_separate_fetch(exchange):
        return await _fetch_then_decode(exchange, experts, params, releaser)
    leg = await run_decode(exchange, experts, params, is_pushed=False, on_drained=releaser.release)
    if leg.is_stream:
        exchange.hits.edit_events(_PINNED_BLOCKS_MARK, releaser.release)
    elif _PINNED_BLOCKS_MARK in leg.first:
        leg.first = releaser.release(leg.first)
    return leg


def _needs_separate_fetch(exchange: Exchange) -> bool:
    """Whether decode may pin blocks without listing them in this request's stream.

    Until one of its replies has listed some, only unexplained KV usage suggests that it pins any.
    """
    request, worker, state = exchange.request, exchange.decode.worker, exchange.decode.state
    if not (worker.handoffs.pins_blocks or state.load.unseen_blocks) or not state.index.keeps_cache:
        return False
    if request.api is RESPONSES or not request.body.get("stream"):
        return False
    if (
        request.api is not MESSAGES
        and (release_of(worker.facts.version) or ()) >= _FIRST_TO_REPORT_PINS_IN_STREAMS
    ):
        return False
    is_suspect = state.load.unseen_blocks * state.index.block_size > _SUSPECT_SHARE * (
        state.index.capacity_tokens or 0
    )
    is_due = time.monotonic() > worker.handoffs.pins_checked_at + _RECHECK_S
    return worker.handoffs.pins_blocks or (is_suspect and is_due)


async def _fetch_then_decode(
    exchange: Exchange, experts: VllmRoutedExperts, params: Raw, releaser: "_PinReleaser"
) -> Leg:
    """An unstreamed one-token leg fetches the KV and lists the pins. The stream then hits decode's cache."""
    history = exchange.decode.worker.handoffs
    history.pins_checked_at = time.monotonic()
    exchange.services.fallbacks[HandoffFallback.SEPARATE_FETCH] += 1
    fetch = await run_decode(
        exchange, experts, params, is_pushed=False, only_fetches=True, on_drained=releaser.release
    )
    fetch.close()
    history.pins_blocks = _pinned_blocks_in(fetch.first) is not None
    try:
        return await run_plain_decode(exchange, experts, {})
    finally:
        releaser.release(fetch.first)  # Until now the pin has kept the prompt from being evicted.


def _pinned_blocks_in(payload: bytes) -> tuple[Raw, dict[str, Any]] | None:
    output = read_output(payload)
    raw = (output.response or output).kv_transfer_params
    try:
        params = _decode_params(raw)
    except UNREADABLE:
        return None
    return (raw, params) if params and params.get("do_remote_decode") else None


class _PinReleaser:
    """Keeps no reference to the exchange, since that cycle would keep the request's body in memory."""

    def __init__(self, exchange: Exchange) -> None:
        self._services = exchange.services
        self._prefill = exchange.prefill
        self._history = exchange.decode.worker.handoffs
        self._headers = exchange.request.headers

    def release(self, payload: bytes) -> bytes:
        """Release the blocks that a reply or event lists, and return it without that list."""
        if (pinned := _pinned_blocks_in(payload)) is None:
            return payload
        raw, params = pinned
        self._history.pins_blocks = True
        self._services.background.adopt(self._send_release(params), _RELEASE_TIMEOUT_S)
        return payload.replace(bytes(raw), b"null", 1)

    async def _send_release(self, params: dict[str, Any]) -> None:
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
