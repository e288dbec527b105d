"""The stream as the client has it, and the means to add another engine's output to it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator

import msgspec

from kvrouter.router.protocol.resume.events import Event, Habits, Json, Piece
from kvrouter.router.protocol.sse import encode_event


class ClientStream(ABC):
    """Each API has a subclass. Its state follows from the events that the client was sent, and nothing else.

    It is written to only after a delta or before any, since events that open or close a part of the reply
    are held back until the next delta. What is written comes from the same API, or else from a chat.
    """

    def __init__(self, habits: Habits) -> None:
        self.pieces: deque[Piece] = deque()
        self.prompt_tokens: int | None = None
        """If the stream has told."""
        self._habits = habits
        self._opening: Json = {}
        """The first event."""

    @property
    def takes_any_chat_call(self) -> bool:
        """Whether we could write each tool call that a chat might make in this stream's place."""
        return True

    @staticmethod
    @abstractmethod
    def read(fields: Json) -> Event:
        """Raises NotResumableError for an event that we could not carry on from."""

    def follow(self, fields: Json) -> Event:
        """Notes an event that the client has been sent."""
        event = self.read(fields)
        self._opening = self._opening or fields
        self.prompt_tokens = self.prompt_tokens or event.prompt_tokens
        self.pieces += event.pieces
        return event

    def forget(self) -> None:
        """Keeps no pieces from now on. The stream can still be written to."""
        self.pieces = deque(maxlen=0)

    def write(self, event: Event) -> Iterator[bytes]:
        """The client's events for one of the new engine's, which holds only pieces that the client lacks."""
        return self._encode(self._events_for(event))

    @abstractmethod
    def end(self, finish: Event, usage: Json | None) -> Iterator[bytes]:
        """The client's last events. `usage` is that of the new engine's chat, if that is another API."""

    @abstractmethod
    def _events_for(self, event: Event) -> Iterator[Json]:
        """Each is followed before the next is asked for."""

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        for fields in events:
            self.follow(fields)
            yield encode_event(msgspec.json.encode(fields), fields.get("type"))
