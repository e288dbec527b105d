"""Cuts a server-sent event stream at event boundaries, so that an error event can always follow."""

from kvrouter.router.http.errors import UpstreamError

_MAX_EVENT_BYTES = 64 * 2**20
_ENDINGS = (b"\n\n", b"\n\r\n", b"\r\r")


class EventFramer:
    __slots__ = ("_partial",)

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, byte for byte. The rest is held back."""
        partial = self._partial
        if not partial and data.endswith(b"\n\n"):
            return data
        searched = max(0, len(partial) - 2)
        partial += data
        ends = [at + len(ending) for ending in _ENDINGS if (at := partial.rfind(ending, searched)) >= 0]
        if not ends:
            if len(partial) > _MAX_EVENT_BYTES:
                raise UpstreamError("an event of the stream is too large")
            return b""
        events = bytes(partial[: max(ends)])
        del partial[: len(events)]
        return events

    def rest(self) -> bytes:
        return bytes(self._partial)
