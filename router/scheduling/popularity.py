"""How many distinct recent prompts continue each prefix."""

from bisect import bisect_left
from collections import deque

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.state.index.keys import Prompt

STRIDE = 16
_MAX_LINES = 256
_MAX_BYTES = 16 * 2**20
_MAX_LINE_BYTES = 2**20
_MAX_UNSORTED = 64
_HALVINGS = 3
# A template's generation prompt may not survive into the next turn.
_SLACK_BYTES = 4 * TOKEN_BYTES
_AFTER_ANY_TOKEN = b"\xff" * TOKEN_BYTES


class Popularity:
    """Prompts are kept in byte order, so those that share a prefix lie together and nothing is hashed.

    A later turn replaces the one that it extends, so a long conversation does not look like a crowd.
    """

    def __init__(self) -> None:
        self._unsorted: deque[tuple[int, bytes]] = deque(maxlen=_MAX_UNSORTED)
        """Sorted in only when someone asks, which nobody does once every rank holds the common prefixes."""
        self._by_root: dict[int, list[bytes]] = {}
        self._by_age: dict[tuple[int, int], bytes] = {}
        self._bytes = 0

    def add(self, prompt: Prompt) -> None:
        if len(prompt.tokens) >= STRIDE * TOKEN_BYTES + _SLACK_BYTES:
            self._unsorted.append((prompt.root, prompt.tokens[:_MAX_LINE_BYTES]))

    def sharers(self, prompt: Prompt, tokens: int) -> int:
        """The recent prompts that begin with the same so many tokens, and at least 1."""
        while self._unsorted:
            self._sort_in(*self._unsorted.popleft())
        lines, prefix = self._by_root.get(prompt.root, []), prompt.tokens[: tokens * TOKEN_BYTES]
        first = bisect_left(lines, prefix)
        return max(1, bisect_left(lines, prefix + _AFTER_ANY_TOKEN, first) - first)

    def is_shared_by_most(self, prompt: Prompt, tokens: int) -> bool:
        return 2 * self.sharers(prompt, tokens) > len(self._by_age)

    def own_share(self, prompt: Prompt, start: int, end: int) -> float:
        """One over the sharers, averaged over the tokens from `start` to `end`."""

        def between(low: int, most: int, high: int, fewest: int, halvings: int) -> float:
            if most == fewest or not halvings:
                return (1 / most + 1 / fewest) / 2
            middle = (low + high) // 2
            some = self.sharers(prompt, middle)
            first_half = between(low, most, middle, some, halvings - 1)
            return (first_half + between(middle, some, high, fewest, halvings - 1)) / 2

        start = min(start + STRIDE, end)
        most = self.sharers(prompt, start)
        return 1.0 if most == 1 else between(start, most, end, self.sharers(prompt, end), _HALVINGS)

    def _sort_in(self, root: int, tokens: bytes) -> None:
        lines = self._by_root.setdefault(root, [])
        place = bisect_left(lines, tokens)
        # The later neighbour first, since that is where an equal prompt lies.
        neighbours = (each for each in (place, place - 1) if 0 <= each < len(lines))
        earlier = next((each for each in neighbours if _extends(tokens, lines[each])), None)
        if earlier is None:
            lines.insert(place, tokens)
        else:
            self._bytes -= len(self._by_age.pop((root, id(lines[earlier]))))
            lines[earlier] = tokens
        self._by_age[root, id(tokens)] = tokens
        self._bytes += len(tokens)
        while len(self._by_age) > _MAX_LINES or self._bytes > _MAX_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        root, _ = oldest = next(iter(self._by_age))
        tokens, lines = self._by_age.pop(oldest), self._by_root[root]
        self._bytes -= len(tokens)
        del lines[bisect_left(lines, tokens)]
        if not lines:
            del self._by_root[root]


def _extends(tokens: bytes, earlier: bytes) -> bool:
    is_longer = len(tokens) > len(earlier) + 2 * _SLACK_BYTES
    return tokens.startswith(memoryview(earlier)[:-_SLACK_BYTES] if is_longer else earlier)
