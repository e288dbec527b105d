"""Learns the chat format of a model that has no template, from the engine's prompts for two sample chats.

Engines render DeepSeek from V3.2 and Kimi K3 in code, each engine and release in its own way. For a plain
conversation, it is enough to know the text that the engine puts between the turns.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec

from kvrouter.router.engines.prompts.chat import BILLING_HEADER, Json
from kvrouter.router.tokenize.fields import CHAT_OPTIONS

_MAX_FORMATS = 32
_MAX_OPTIONS_BYTES = 64 * 1024
# If an engine trims or escapes these texts, `_TURN` finds nothing, and its format is rightly not learned.
_TEXTS = [f' <Turn "{number}">\n' for number in range(6)]
_TURN = re.compile("|".join(map(re.escape, _TEXTS)))
_ROLES = ("system", "user", "assistant", "user", "assistant", "user")
_LONG = [{"role": role, "content": text} for role, text in zip(_ROLES, _TEXTS, strict=True)]
_SHORT = _LONG[1:2]


class _ChatFormat(NamedTuple):
    opening: str
    """All that precedes the first question, if there is no system message."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    closing: str

    def render(self, messages: list[Json]) -> str:
        after = {"system": self.after_system, "user": self.before_answer, "assistant": self.after_answer}
        pieces = [self.before_system if messages[0]["role"] == "system" else self.opening]
        for message in messages:
            pieces += message["content"], after[message["role"]]
        pieces[-1] = self.closing
        return "".join(pieces)


class LearnedFormats:
    """One format for each set of tools and options. When there are too many, the oldest is dropped."""

    def __init__(self) -> None:
        self._formats: dict[bytes, _ChatFormat] = {}

    def knows(self, request: Json) -> bool:
        return is_plain(request) and _key_of(request) in self._formats

    def render(self, request: Json) -> str:
        return self._formats[_key_of(request)].render(request["messages"])

    async def learn(self, request: Json, prompt_of: Callable[[Json], Awaitable[str]]) -> None:
        """`prompt_of` asks a worker for the prompt text of a chat."""
        key = _key_of(request)
        if len(key) > _MAX_OPTIONS_BYTES:
            return
        short, long = [await prompt_of({**request, "messages": each}) for each in (_SHORT, _LONG)]
        self._formats.pop(key, None)
        separators = _TURN.split(long)
        if len(separators) != len(_LONG) + 1:
            return
        found = _ChatFormat(
            _TURN.split(short)[0], separators[0], separators[1], separators[2], separators[3], separators[-1]
        )
        if (found.render(_SHORT), found.render(_LONG)) == (short, long):
            self._formats[key] = found
            if len(self._formats) > _MAX_FORMATS:
                del self._formats[next(iter(self._formats))]


def is_plain(request: Json) -> bool:
    """Whether a chat is alternating user and assistant strings, after at most one system message."""
    messages = request["messages"]
    turns = messages[1:] if messages[0]["role"] == "system" else messages
    return (
        len(turns) % 2 == 1
        and all(turn["role"] == ("assistant" if at % 2 else "user") for at, turn in enumerate(turns))
        and all(
            len(each) == 2 and isinstance(each.get("content"), str) and each["content"] for each in messages
        )
        and not messages[0]["content"].startswith(BILLING_HEADER)
    )


def _key_of(request: Json) -> bytes:
    return msgspec.json.encode([request.get(name) for name in CHAT_OPTIONS])
