"""The inference APIs that we serve, and how each one limits, ends and fails a reply."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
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


class PromptForm(Enum):
    """What an API's prompt looks like, which decides how the router tokenizes it."""

    TEXT = auto()
    """Text or token ids, or a batch of either."""
    CHAT = auto()
    TEXT_OR_CHAT = auto()
    CONVERTED = auto()
    """A conversation in the API's own format, which the engine first converts to a chat."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Api:
    """One inference route. The defaults are those of OpenAI's chat API."""

    name: str
    path: str
    summary: str
    """One line for /docs."""
    example: dict[str, Any]
    """A small request body for /docs. It names no model, since that depends on the fleet."""
    prompt_field: str
    prompt_form: PromptForm = PromptForm.CHAT
    count_path: str | None = None
    """The API's route that counts a request's prompt tokens without running it."""
    limits: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    """The fields that limit the output. The first always works, and a later one overrules it."""
    can_split: bool = True
    """Whether prefill and decode may run on different workers."""
    stateful_fields: tuple[str, ...] = ()
    """Fields that we refuse, because they use or create state that only one worker would have."""
    output_mark: bytes = b'"delta":'
    """It is in each event that carries output, and in no other that `ending` does not match."""
    ending: re.Pattern[bytes] = re.compile(rb'_reason": ?"')
    """Matches an event that ends a choice."""
    error_body: Callable[[ApiError], bytes] = ApiError.body
    error_event: Callable[[ApiError, bytes, bytes], bytes] = _completions_event
    """Ends a stream. It takes the first and the last events that the client was sent."""
    after_error: Callable[[str, bytes, bytes], bytes] = lambda message, first_events, last_events: b""
    """What must still follow an error event of the engine's own."""


_HELLO = [{"role": "user", "content": "Hello"}]

CHAT = Api(
    name="chat",
    path="/v1/chat/completions",
    summary="Continue a conversation (OpenAI Chat Completions)",
    example={"messages": _HELLO, "max_tokens": 16},
    prompt_field="messages",
)
COMPLETIONS = Api(
    name="completions",
    path="/v1/completions",
    summary="Continue a text (OpenAI Completions)",
    example={"prompt": "Once upon a time", "max_tokens": 16},
    prompt_field="prompt",
    prompt_form=PromptForm.TEXT,
    output_mark=b'"text":',
)
RESPONSES = Api(
    name="responses",
    path="/v1/responses",
    summary="Create a response, which is not stored (OpenAI Responses)",
    example={"input": "Hello", "max_output_tokens": 16},
    prompt_field="input",
    prompt_form=PromptForm.CONVERTED,
    limits=("max_output_tokens",),
    stateful_fields=("previous_response_id", "conversation", "background"),
    ending=re.compile(rb'"response\.(completed|incomplete|failed)"'),
    error_event=_responses_event,
    after_error=_responses_closing,
)
MESSAGES = Api(
    name="messages",
    path="/v1/messages",
    summary="Continue a conversation (Anthropic Messages)",
    example={"messages": _HELLO, "max_tokens": 16},
    prompt_field="messages",
    prompt_form=PromptForm.CONVERTED,
    count_path="/v1/messages/count_tokens",
    limits=("max_tokens",),
    error_body=_anthropic_body,
    error_event=_messages_event,
)
EMBEDDINGS = Api(
    name="embeddings",
    path="/v1/embeddings",
    summary="Embed a text (OpenAI Embeddings)",
    example={"input": "Hello"},
    prompt_field="input",
    prompt_form=PromptForm.TEXT_OR_CHAT,
    limits=(),
    can_split=False,
)

APIS = {api.path: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS)}


def api_near(path: str) -> Api:
    """The API whose error shape a caller of this path expects."""
    return MESSAGES if path.startswith(MESSAGES.path) else CHAT
