"""How many distinct recent prompts continue each prefix."""

from dataclasses import dataclass

from events.types import TOKEN_BYTES
from state.keys import Prompt
from state.prefixes import PrefixCounts

STRIDE = 16
_MAX_LINES = 256
_MAX_KEYS = 262_144
# A template's generation prompt may not survive into the next turn.
_SLACK_BYTES = 4 * TOKEN_BYTES


@dataclass(eq=False, slots=True)
class _Line:
    """The latest turn of one conversation."""

    keys: list[int]
    anchor: int
    """The last key before its final tokens."""
    ending: bytes
    """Its tokens after the anchor."""


class Popularity:
    """A later turn replaces the one that it extends, so a long conversation does not look like a crowd."""

    def __init__(self) -> None:
        self._counts = PrefixCounts()
        self._lines: dict[_Line, None] = {}
        self._by_anchor: dict[int, list[_Line]] = {}
        self._total_keys = 0

    def sharers(self, prompt: Prompt, tokens: int) -> list[int]:
        """For each STRIDE of the prompt's first `tokens`, the number of recent prompts that have it too."""
        counts = self._counts
        return [counts.get(key, 1) for key in prompt.keys(STRIDE)[: tokens // STRIDE]]

    def add(self, prompt: Prompt) -> None:
        keys = prompt.keys(STRIDE)[:_MAX_KEYS]
        anchored = min(len(keys), (len(prompt.tokens) - _SLACK_BYTES) // (STRIDE * TOKEN_BYTES))
        if anchored < 1:
            return
        if earlier := self._earlier_turn(prompt, keys):
            self._drop(earlier)
        line = _Line(keys, keys[anchored - 1], prompt.tokens[anchored * STRIDE * TOKEN_BYTES :])
        self._lines[line] = None
        self._by_anchor.setdefault(line.anchor, []).append(line)
        self._counts.update(keys)
        self._total_keys += len(keys)
        while len(self._lines) > _MAX_LINES or self._total_keys > _MAX_KEYS:
            self._drop(next(iter(self._lines)))

    def _earlier_turn(self, prompt: Prompt, keys: list[int]) -> _Line | None:
        for anchor in self._by_anchor.keys() & keys:
            start = (keys.index(anchor) + 1) * STRIDE * TOKEN_BYTES
            rest = prompt.tokens[start:]
            for line in self._by_anchor[anchor]:
                is_longer = len(rest) > len(line.ending) + 2 * _SLACK_BYTES
                if rest.startswith(line.ending[:-_SLACK_BYTES] if is_longer else line.ending):
                    return line
        return None

    def _drop(self, line: _Line) -> None:
        del self._lines[line]
        alike = self._by_anchor[line.anchor]
        alike.remove(line)
        if not alike:
            del self._by_anchor[line.anchor]
        self._counts.discard(line.keys)
        self._total_keys -= len(line.keys)
