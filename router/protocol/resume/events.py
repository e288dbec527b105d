"""One event of a stream, in terms that all APIs share."""

from enum import Enum, auto
from typing import Any

from msgspec import Struct, field

Json = dict[str, Any]


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()
    """The start of a tool call. Its text is the tool's name."""
    ARGUMENTS = auto()


PROSE = (Kind.REASONING, Kind.TEXT)


class Piece(Struct, gc=False):
    """A bit of output, usually of one token."""

    kind: Kind
    text: str
    detail: Any = None
    """What else its API needs to write it again. For a call, that is a dict with its `id`."""


class Event(Struct):
    fields: Json
    """As the engine sent them."""
    pieces: list[Piece] = field(default_factory=list)
    is_opening: bool = False
    """It opens the stream."""
    is_frame: bool = False
    """It opens or closes a part of the reply."""
    finish_reason: str | None = None
    """In the words of the event's own API."""
    token_ids: list[int] | None = None
    prompt_tokens: int | None = None


class Habits(Struct, frozen=True):
    """Where engines differ in the events that we may have to write in their place."""

    signs_thinking: bool = False
    """A thinking block of the Messages API ends in a signature, which is random."""
    always_says_completed: bool = False
    """A response that is cut short still ends in `response.completed`, with its last call "completed"."""
