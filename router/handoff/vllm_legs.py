"""What the hand-offs of vLLM's connectors have in common."""

import time
from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct

from router.handoff.exchange import Exchange
from router.handoff.leg import Fault, LegError
from router.proxy.apis import RESPONSES
from router.proxy.usage import Figures

NULL = Raw(b"null")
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


def one_token_body(exchange: Exchange, changes: Mapping[str, object]) -> bytes:
    """Stop conditions go, since most connectors hand over only a request that ended on its limit."""
    api, body = exchange.request.api, exchange.request.body
    limits = {name: 1 for name in api.limits if name == api.limits[0] or name in body}
    return body.edited({**limits, "stream": False, **_identity(exchange), **changes}, _NOT_FOR_PREFILL)


def decode_body(exchange: Exchange, params: object) -> bytes:
    return exchange.request.body.edited({**_identity(exchange), "kv_transfer_params": params})


async def run_prefill(exchange: Exchange, changes: Mapping[str, object]) -> PrefillReply:
    leg = await exchange.send(exchange.prefill, one_token_body(exchange, changes))
    leg.close()
    try:
        reply = _decode_reply(leg.first)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        reply = PrefillReply()
    if reply.choices is None and not reply.stop_reason and reply.status in (None, "failed"):
        raise LegError(exchange.prefill, Fault.BROKEN, "its reply is not a completion")
    exchange.booking.prefill_ended(time.monotonic())
    exchange.hits.prefill_reported(reply.usage.usage() if reply.usage else None)
    return reply


def _identity(exchange: Exchange) -> dict[str, str]:
    # The Responses route takes no notice of the request id header.
    return {"request_id": f"resp_{exchange.id.decode()}"} if exchange.request.api is RESPONSES else {}
