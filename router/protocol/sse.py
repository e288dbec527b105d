"""The wire format of server-sent events. Nothing here knows what an event means."""

import re
from collections.abc import Callable

from kvrouter.router.http.errors import UpstreamError

KEEP_ALIVE = b": keep-alive\n\n"
_MAX_EVENT_BYTES = 64 * 2**20
_EVENT_ENDS = (b"\n\n", b"\n\r\n", b"\r\r")
_JSON_DATA_LINE = re.compile(rb"(?<=data: )\{[^\r\n]*")


class EventFramer:
    """Cuts a stream between events, so that the router can always append an event of its own."""

    __slots__ = ("partial",)

    def __init__(self) -> None:
        self.partial = bytearray()
        """The unfinished event."""

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, byte for byte. An unfinished event is held back."""
        partial = self.partial
        if not partial and data[-2:] == b"\n\n":
            return data
        searched = max(0, len(partial) - 2)
        partial += data
        ends = [at + len(end) for end in _EVENT_ENDS if (at := partial.rfind(end, searched)) >= 0]
        if not ends:
            if len(partial) > _MAX_EVENT_BYTES:
                raise UpstreamError("an event of the stream is too large")
            return b""
        events = bytes(partial[: max(ends)])
        del partial[: len(events)]
        return events


def payloads(events: bytes) -> list[bytes]:
    """The `data` field of each event that has one."""
    line, _, after = events.partition(b"\n")
    if after == b"\n" and line[:5] == b"data:":  # Nearly always there is one event, on one line.
        return [line[5:]]
    found, lines = [], []
    for line in [*events.splitlines(), b""]:
        if line[:5] == b"data:":
            lines.append(line[5:])
        elif lines and not line:
            found.append(b"\n".join(lines))
            lines = []
    return found


def edit_payloads(events: bytes, marker: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """Applies `edit` to each JSON payload that contains `marker`. All other bytes stay as they are."""
    if events.find(marker) < 0:
        return events
    return _JSON_DATA_LINE.sub(lambda line: edit(line[0]) if marker in line[0] else line[0], events)


def encode_event(payload: bytes, name: str | None = None) -> bytes:
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % payload
