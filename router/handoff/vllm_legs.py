"""What the hand-offs of vLLM's connectors have in common."""

import asyncio
from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from router.handoff.exchange import Exchange
from router.handoff.leg import Fault, Leg, LegError
from router.proxy.apis import MESSAGES, RESPONSES
from router.proxy.errors import UNREADABLE
from router.proxy.usage import Figures

NULL = Raw(b"null")
_RELEASE_PATIENCE_S = 30.0
_NOT_FOR_PREFILL = ("stream_options", "min_tokens", "stop", "stop_token_ids", "stop_sequences")


class _Choice(Struct):
    finish_reason: str | None = None


class PrefillReply(Struct):
    """In the shape of any API."""

    choices: list[_Choice] | None = None
    stop_reason: str | None = None
    status: str | None = None
    usage: Figures | None = None
    kv_transfer_params: Raw = NULL

    @property
    def reached_limit(self) -> bool:
        finish = self.choices[0].finish_reason if self.choices else self.stop_reason or self.status
        return finish in ("length", "max_tokens", "incomplete")


_decode_reply = msgspec.json.Decoder(PrefillReply).decode


def _one_token_body(exchange: Exchange, changes: Mapping[str, object]) -> bytes:
    """Stop conditions go, since most connectors hand over only a request that ended on its limit."""
    api, body = exchange.request.api, exchange.request.body
    limits = {name: 1 for name in api.limits if name == api.limits[0] or name in body}
    return body.edited({**limits, "stream": False, **_identity(exchange), **changes}, _NOT_FOR_PREFILL)


async def run_prefill(exchange: Exchange, changes: Mapping[str, object]) -> PrefillReply:
    leg = await exchange.send(exchange.prefill, _one_token_body(exchange, changes))
    leg.close()
    try:
        reply = _decode_reply(leg.first)
    except UNREADABLE:
        reply = PrefillReply()
    if reply.choices is None and not reply.stop_reason and reply.status in (None, "failed"):
        raise LegError(exchange.prefill, Fault.BROKEN, "its reply is not a completion")
    exchange.prefill_ended()
    exchange.hits.prefill_reported(reply.usage.usage() if reply.usage else None)
    return reply


async def hand_over(exchange: Exchange, params: object, is_pushed: bool) -> Leg:
    """Call it at once: no one renews prefill's hold on the blocks until decode has the request."""
    handed = {**_identity(exchange), "kv_transfer_params": params}
    try:
        return await exchange.send(exchange.decode, exchange.request.body.edited(handed), is_pushed)
    except LegError:
        # No call releases the blocks, and the params must never be sent twice.
        exchange.services.fallbacks["stranded_blocks"] += 1
        raise
    except asyncio.CancelledError:
        # Decode releases them if it has the request. If it has not, the params are still unused.
        if exchange.last_reached is not exchange.decode:
            exchange.services.errands.adopt(consume(exchange, handed), _RELEASE_PATIENCE_S)
        raise


async def consume(exchange: Exchange, changes: Mapping[str, object]) -> None:
    """Frees KV that no client waits for, by having decode read it."""
    if has_thinking_budget(exchange):  # Closing the stream at its first token does as well.
        body = exchange.request.body.edited({**changes, "stream": True})
    else:
        body = _one_token_body(exchange, changes)
    try:
        (await exchange.send(exchange.decode, body)).close()
    except BaseException:
        exchange.services.fallbacks["stranded_blocks"] += 1
        raise


def has_thinking_budget(exchange: Exchange) -> bool:
    """vLLM then refuses a limit of one token, unless the request has `do_remote_decode`."""
    return exchange.request.api is MESSAGES and "thinking" in exchange.request.body


def _identity(exchange: Exchange) -> dict[str, str]:
    # The Responses route takes no notice of the request id header.
    return {"request_id": f"resp_{exchange.id.decode()}"} if exchange.request.api is RESPONSES else {}
