"""Holds back the events after which a stream could not be resumed, until more has come.

Those are the events that open or close a part of the reply, its ending, and tool calls. No engine can take
up a call in its middle, but a call that the client has not seen can be generated again.
"""

import math
import re
from collections.abc import Callable

import msgspec

from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.resume.events import Event, Json, Kind
from kvrouter.router.protocol.resume.outcomes import NotResumableError
from kvrouter.router.protocol.sse import payloads

MALFORMED = (*UNREADABLE, msgspec.ValidationError, LookupError, TypeError, AttributeError)
"""What reading an event of an unexpected form raises."""
HOLD_CALLS_S = 5.0
"""After this, a call streams as it is written, so that a client can show a long one."""
_MAX_HELD_BYTES = 2**20
_EVENT = re.compile(rb"(?s:.+?)(?:\n\n|\n\r\n|\r\r|\Z)")


class Holdback:
    def __init__(self, read: Callable[[Json], Event]) -> None:
        self.held = bytearray()
        self.has_given_up = False
        """It has let everything through, so the client's stream may be in any state."""
        self._read = read
        self._calls_due_at: float | None = None

    def feed(self, events: bytes, now: float) -> bytes:
        """Takes whole events, and returns those that may go out now."""
        if self.has_given_up:
            return events
        ready = 0
        for raw in _EVENT.findall(events):
            was_empty = ready == len(self.held)
            self.held += raw
            try:
                if self._may_end_in(raw, was_empty, now):
                    ready = len(self.held)
            except (NotResumableError, *MALFORMED):
                self.has_given_up = True
        if self.has_given_up or len(self.held) - ready > _MAX_HELD_BYTES:
            return self.give_up()
        released = bytes(self.held[:ready])
        del self.held[:ready]
        return released

    def give_up(self) -> bytes:
        self.has_given_up = True
        released, self.held = bytes(self.held), bytearray()
        return released

    def _may_end_in(self, raw: bytes, was_empty: bool, now: float) -> bool:
        """Whether the stream could be resumed if this event were the client's last."""
        if not (found := payloads(raw)):
            return was_empty  # A comment.
        if found[0].strip() == b"[DONE]" or (b'"error"' in raw and read_output(found[0]).error):
            self._calls_due_at = math.inf
            return False
        event = self._read(msgspec.json.decode(found[0]))
        if event.finish_reason:
            self._calls_due_at = math.inf
        elif self._calls_due_at is None and any(piece.kind is Kind.CALL for piece in event.pieces):
            self._calls_due_at = now + HOLD_CALLS_S
        if now < (self._calls_due_at or 0):
            return False
        return event.pieces[-1].kind is not Kind.CALL if event.pieces else was_empty and not event.is_frame
