"""The inference APIs that we serve, and how each one limits, ends and fails a reply."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from kvrouter.router.errors import ApiError
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.stream_events import payloads

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,15})')
_ANTHROPIC_TYPES = {413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}


class _Created(msgspec.Struct):
    response: dict[str, Any]


def _anthropic_body(error: ApiError) -> bytes:
    fields = error.fields
    usual = "api_error" if error.status >= 500 else fields["type"]
    fields["type"] = _ANTHROPIC_TYPES.get(error.status, usual)
    return msgspec.json.encode({"type": "error", "error": fields})


def _completions_event(error: ApiError, first_events: bytes, last_events: bytes) -> bytes:
    return b"data: %b\n\ndata: [DONE]\n\n" % error.body()


def _responses_event(error: ApiError, first_events: bytes, last_events: bytes) -> bytes:
    number = _next_number(last_events)
    # The API's own event is flat, but the openai client raises only on a nested error.
    event = {**error.fields, "type": "error", "sequence_number": number, "error": error.fields}
    return _named(event) + _response_failed(str(error), first_events, number + 1)


def _responses_closing(message: str, first_events: bytes, last_events: bytes) -> bytes:
    if b'"response.failed"' in last_events:
        return b""
    return _response_failed(message, first_events, _next_number(last_events))


def _response_failed(message: str, first_events: bytes, number: int) -> bytes:
    """Some clients ignore `error`, and wait for one of the events that end a response."""
    response = {"id": "resp_failed", "object": "response", "created_at": int(time.time()), "output": []}
    with suppress(*UNREADABLE, IndexError):
        response |= msgspec.json.decode(payloads(first_events)[0], type=_Created).response
    response |= {"status": "failed", "error": {"code": "server_error", "message": message}}
    return _named({"type": "response.failed", "sequence_number": number, "response": response})


def _next_number(last_events: bytes) -> int:
    return max(map(int, _SEQUENCE_NUMBER.findall(last_events)), default=-1) + 1


def _named(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def _messages_event(error: ApiError, first_events: bytes, last_events: bytes) -> bytes:
    return b"event: error\ndata: %b\n\n" % _anthropic_body(error)


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    name: str
    path: str
    limits: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    """The fields that limit the output. The first always works, and a later one overrules it."""
    output_mark: bytes = b'"delta":'
    """It is in each event that carries output, and in no other that `ending` does not match."""
    ending: re.Pattern[bytes] = re.compile(rb'_reason": ?"')
    """Matches an event that ends a choice."""
    error_body: Callable[[ApiError], bytes] = ApiError.body
    error_event: Callable[[ApiError, bytes, bytes], bytes] = _completions_event
    """Ends a stream. It takes the first and the last events that the client was sent."""
    after_error: Callable[[str, bytes, bytes], bytes] = lambda message, first_events, last_events: b""
    """What must still follow an error event of the engine's own."""


COMPLETIONS = Api("completions", "/v1/completions", output_mark=b'"text":')
CHAT = Api("chat", "/v1/chat/completions")
RESPONSES = Api(
    "responses",
    "/v1/responses",
    limits=("max_output_tokens",),
    ending=re.compile(rb'"response\.(completed|incomplete|failed)"'),
    error_event=_responses_event,
    after_error=_responses_closing,
)
MESSAGES = Api(
    "messages",
    "/v1/messages",
    limits=("max_tokens",),
    error_body=_anthropic_body,
    error_event=_messages_event,
)
EMBEDDINGS = Api("embeddings", "/v1/embeddings", limits=())

APIS = {api.path: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS)}


def api_near(path: str) -> Api:
    """The API whose error shape a caller of this path expects."""
    return MESSAGES if path.startswith(MESSAGES.path) else CHAT
