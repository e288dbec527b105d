"""Reads what the events of a reply mean, in any of our APIs: output, an error, or neither yet."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.outputs import read_output

_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_WEB_PAGE = re.compile(rb"\s*<(!doctype )?html", re.I)
_ERROR_BODY = re.compile(rb'\s*\{\s*("error"|"(object|type)":\s*"error")')
# Engines send these before they have run the request, or just ahead of the news that it failed.
_OPENING_TYPES = frozenset(
    {"response.created", "response.queued", "response.in_progress", "message_start", "ping"}
)
_CLOSING_TYPES = frozenset({"response.completed", "response.incomplete", "message_stop"})
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


@dataclass(frozen=True, slots=True)
class StreamError:
    status: int
    message: str


class _Choice(Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Response(Struct):
    error: Any = None


class _Event(Struct):
    type: str | None = None
    object: str | None = None
    choices: list[_Choice] | None = None
    error: Any = None
    response: _Response | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


def first_news(events: bytes) -> StreamError | bool:
    """True if output comes first, the error if one does, and False if the events only open the stream."""
    for data in payloads(events):
        if data.strip() == b"[DONE]":
            return StreamError(502, "its stream ended before any output")
        event = _parse(data)
        if error := _error_in(event, data):
            return error
        if not _only_opens(event):
            return True
    return False


def error_among(events: bytes) -> StreamError | None:
    if b'"error"' not in events and b'"response.failed"' not in events:
        return None
    return next(filter(None, (_error_in(_parse(data), data) for data in payloads(events))), None)


def has_last_event(events: bytes) -> bool:
    """Whether one of them tells a client that nothing follows. Output that quotes such an event does not."""
    if events.endswith(b"\ndata: [DONE]\n\n"):
        return True
    return error_among(events) is not None or any(
        data.strip() == b"[DONE]" or _parse(data).type in _CLOSING_TYPES for data in payloads(events)
    )


def finish_reasons(events: bytes) -> list[str]:
    return [reason for data in payloads(events) for reason in read_output(data).finish_reasons]


def count_events(events: bytes) -> int:
    """How many of these whole events are more than a keep-alive."""
    # Nearly always there is just one, on one line.
    if events.find(b"\n") == len(events) - 2 and events.startswith(b"data:") and b'"ping"' not in events:
        return 1
    return sum(b'"ping"' not in data or _parse(data).type != "ping" for data in payloads(events))


def error_despite_200(body: bytes) -> StreamError | None:
    """Of a reply that is not a stream. Only its start is looked at, since it may be large."""
    if _WEB_PAGE.match(body):
        return StreamError(502, "its reply is a web page")
    return _error_in(_parse(body), body) if _ERROR_BODY.match(body) else None


def error_in_body(status: int, body: bytes) -> StreamError:
    """Of a reply that is not a stream."""
    error = _error_in(_parse(body), body)
    return StreamError(status, error.message if error else f"it answered {status}")


def payloads(events: bytes) -> list[bytes]:
    return [
        b"\n".join(lines)
        for event in _BLANK_LINE.split(events)
        if (lines := [line[5:] for line in event.splitlines() if line.startswith(b"data:")])
    ]


def _parse(data: bytes) -> _Event:
    try:
        return _decode_event(data)
    except UNREADABLE:
        return _Event()


def _only_opens(event: _Event) -> bool:
    if not event.choices:
        return event.type in _OPENING_TYPES
    choice = event.choices[0]
    filled = [key for key, value in (choice.delta or {}).items() if value]
    return filled == ["role"] and choice.finish_reason is None


def _error_in(event: _Event, data: bytes) -> StreamError | None:
    error = event.error
    if event.type == "response.failed":
        error = (event.response and event.response.error) or "the response failed"
    elif not error and "error" in (event.type, event.object):
        try:
            error = msgspec.json.decode(data, type=dict[str, Any])
        except UNREADABLE:
            error = "it reported an error"
    if not error:
        return None
    if not isinstance(error, dict):
        return StreamError(500, str(error))
    code = error.get("code")
    is_status = isinstance(code, int) and 400 <= code <= 599
    status = int(error["code"]) if is_status else _STATUS_OF_TYPE.get(str(error.get("type")), 500)
    return StreamError(status, str(error.get("message") or "it reported an error"))
