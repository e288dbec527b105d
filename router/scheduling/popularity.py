"""How many distinct recent prompts share each prefix, which decides whether to copy it to another rank."""

from bisect import bisect_left
from collections import deque

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.state.index.keys import Prompt

MIN_PREFIX_TOKENS = 16
"""A shorter prefix is not worth copying."""
_MAX_PROMPTS = 256
_MAX_BYTES = 16 * 2**20
_MAX_PROMPT_BYTES = 2**20
_MAX_UNSORTED = 64
# `own_share` samples its range by bisection, down to this share of it.
_FINEST_RANGE = 1 / 8
# The generation prompt that a chat template appends may not survive into the next turn.
_GENERATION_PROMPT_BYTES = 4 * TOKEN_BYTES
_AFTER_ANY_TOKEN = b"\xff" * TOKEN_BYTES


class PrefixPopularity:
    """Prompts are kept in byte order, so those that share a prefix lie together and nothing is hashed.

    A later turn replaces the one that it extends, so a long conversation counts as one prompt.
    """

    def __init__(self) -> None:
        self._unsorted: deque[tuple[int, bytes]] = deque(maxlen=_MAX_UNSORTED)
        """Sorted in only on a query. There are none once every rank holds the common prefixes."""
        self._by_root: dict[int, list[bytes]] = {}
        """A prompt's root stands for its adapter and cache salt. Different roots share no cache."""
        self._by_age: dict[tuple[int, int], bytes] = {}
        self._bytes = 0

    def add(self, prompt: Prompt) -> None:
        if len(prompt.tokens) >= MIN_PREFIX_TOKENS * TOKEN_BYTES + _GENERATION_PROMPT_BYTES:
            self._unsorted.append((prompt.root, prompt.tokens[:_MAX_PROMPT_BYTES]))

    def sharers(self, prompt: Prompt, tokens: int) -> int:
        """How many recent prompts begin with this prompt's first `tokens` tokens. At least 1."""
        while self._unsorted:
            self._insert(*self._unsorted.popleft())
        prompts, prefix = self._by_root.get(prompt.root, []), prompt.tokens[: tokens * TOKEN_BYTES]
        first = bisect_left(prompts, prefix)
        return max(1, bisect_left(prompts, prefix + _AFTER_ANY_TOKEN, first) - first)

    def is_shared_by_most(self, prompt: Prompt, tokens: int) -> bool:
        return 2 * self.sharers(prompt, tokens) > len(self._by_age)

    def own_share(self, prompt: Prompt, start: int, end: int) -> float:
        """This prompt's share of the tokens from `start` to `end`, if each is split among its sharers."""
        start = min(start + MIN_PREFIX_TOKENS, end)
        most = self.sharers(prompt, start)
        if most == 1:
            return 1.0
        share, ranges = 0.0, [(start, most, end, self.sharers(prompt, end), 1.0)]
        while ranges:
            low, low_sharers, high, high_sharers, width = ranges.pop()
            if low_sharers == high_sharers or width <= _FINEST_RANGE:
                share += width * (1 / low_sharers + 1 / high_sharers) / 2
            else:
                middle = (low + high) // 2
                sharers = self.sharers(prompt, middle)
                ranges.append((low, low_sharers, middle, sharers, width / 2))
                ranges.append((middle, sharers, high, high_sharers, width / 2))
        return share

    def _insert(self, root: int, tokens: bytes) -> None:
        prompts = self._by_root.setdefault(root, [])
        place = bisect_left(prompts, tokens)
        # The later neighbour first, since that is where an equal prompt lies.
        neighbours = (each for each in (place, place - 1) if 0 <= each < len(prompts))
        earlier_turn = next((each for each in neighbours if _extends(tokens, prompts[each])), None)
        if earlier_turn is None:
            prompts.insert(place, tokens)
        else:
            self._bytes -= len(self._by_age.pop((root, id(prompts[earlier_turn]))))
            prompts[earlier_turn] = tokens
        self._by_age[root, id(tokens)] = tokens
        self._bytes += len(tokens)
        while len(self._by_age) > _MAX_PROMPTS or self._bytes > _MAX_BYTES:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        root, _ = oldest = next(iter(self._by_age))
        tokens, prompts = self._by_age.pop(oldest), self._by_root[root]
        self._bytes -= len(tokens)
        del prompts[bisect_left(prompts, tokens)]
        if not prompts:
            del self._by_root[root]


def _extends(tokens: bytes, earlier: bytes) -> bool:
    is_longer = len(tokens) > len(earlier) + 2 * _GENERATION_PROMPT_BYTES
    return tokens.startswith(memoryview(earlier)[:-_GENERATION_PROMPT_BYTES] if is_longer else earlier)
