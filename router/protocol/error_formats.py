"""How each API words an error: as a body, and as the last events of a stream."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from kvrouter.router.errors import ApiError
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.sse import encode_event
from kvrouter.router.protocol.stream import StreamReader

_ANTHROPIC_TYPES = {413: "request_too_large", 503: "overloaded_error", 504: "timeout_error"}


class ErrorFormat:
    """OpenAI's format for chat and completions. Other APIs override what differs."""

    def body(self, error: ApiError) -> bytes:
        return error.body()

    def events(self, error: ApiError, stream: StreamReader) -> bytes:
        """Ends a stream with an error of the router's. `stream` has read what the client was sent."""
        return encode_event(self.body(error)) + encode_event(b"[DONE]")

    def after_engine_error(self, message: str, stream: StreamReader) -> bytes:
        """The events that must still follow an error event of the engine's."""
        return b""


class AnthropicErrorFormat(ErrorFormat):
    def body(self, error: ApiError) -> bytes:
        fields = error.fields
        default_type = "api_error" if error.status >= 500 else fields["type"]
        fields["type"] = _ANTHROPIC_TYPES.get(error.status, default_type)
        return msgspec.json.encode({"type": "error", "error": fields})

    def events(self, error: ApiError, stream: StreamReader) -> bytes:
        return encode_event(self.body(error), "error")


class ResponsesErrorFormat(ErrorFormat):
    """Some clients ignore an `error` event and keep waiting, so `response.failed` always follows one."""

    def events(self, error: ApiError, stream: StreamReader) -> bytes:
        number = stream.next_sequence_number
        # The API's own event is flat, but the openai client raises only on a nested error.
        event = {**error.fields, "type": "error", "sequence_number": number, "error": error.fields}
        return _typed_event(event) + _response_failed(str(error), stream, number + 1)

    def after_engine_error(self, message: str, stream: StreamReader) -> bytes:
        if stream.has_response_failed:
            return b""
        return _response_failed(message, stream, stream.next_sequence_number)


class _ResponseCreated(msgspec.Struct):
    response: dict[str, Any]


def _response_failed(message: str, stream: StreamReader, sequence_number: int) -> bytes:
    response = {"id": "resp_failed", "object": "response", "created_at": int(time.time()), "output": []}
    with suppress(*UNREADABLE):
        response |= msgspec.json.decode(stream.first_payload, type=_ResponseCreated).response
    response |= {"status": "failed", "error": {"code": "server_error", "message": message}}
    return _typed_event({"type": "response.failed", "sequence_number": sequence_number, "response": response})


def _typed_event(event: dict[str, Any]) -> bytes:
    return encode_event(msgspec.json.encode(event), event["type"])
