"""The requests in flight on a rank, and the device blocks that running requests hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from state.guesses import Guess
from state.keys import Prompt, stride_of
from state.prefixes import PrefixCounts


@dataclass(eq=False, slots=True)
class Entry:
    """One request on one rank."""

    keys: list[int]
    prompt_tokens: int
    block_size: int
    own_tokens: int
    """Tokens in blocks that it shares with nobody: the end of its prompt, and what it has generated."""
    own_blocks: int = 0
    guess: Guess | None = None


class Ledger:
    def __init__(self) -> None:
        self.requests = 0
        self.prompt_tokens = 0
        self.keys = PrefixCounts()
        self._own_blocks = 0
        # Once the rank has sent a BlockInactive: its active hashes, and the booked keys not among them.
        self._announced: dict[int, int | None] | None = None
        self._announced_keys = PrefixCounts()
        self._only_booked: set[int] = set()

    @property
    def follows_events(self) -> bool:
        return self._announced is not None

    def active_blocks(self, block_size: int) -> int:
        blocks_per_key = stride_of(block_size) // block_size
        if self._announced is None:
            return len(self.keys) * blocks_per_key + self._own_blocks
        # Events cover generated blocks once they are full. Each request is also filling one more.
        return len(self._announced) + len(self._only_booked) * blocks_per_key + self.requests

    def is_active(self, engine_hash: int, key: int | None) -> bool:
        return key in self.keys or (self._announced is not None and engine_hash in self._announced)

    def open(self, prompt: Prompt, block_size: int) -> Entry:
        keys = prompt.keys(block_size)
        entry = Entry(keys, prompt.length, block_size, prompt.length - len(keys) * stride_of(block_size))
        self.requests += 1
        self.prompt_tokens += prompt.length
        self.keys.update(keys)
        self.grow(entry, 0)
        if self._announced is not None:
            self._only_booked.update(key for key in keys if key not in self._announced_keys)
        return entry

    def grow(self, entry: Entry, generated_tokens: int) -> None:
        entry.own_tokens += generated_tokens
        blocks = -(-entry.own_tokens // entry.block_size)
        self._own_blocks += blocks - entry.own_blocks
        entry.own_blocks = blocks

    def close(self, entry: Entry) -> None:
        self.requests -= 1
        self.prompt_tokens -= entry.prompt_tokens
        self._own_blocks -= entry.own_blocks
        self.keys.discard(entry.keys)
        if self._only_booked:
            self._only_booked.difference_update([key for key in entry.keys if key not in self.keys])

    def follow_events(self, stored: dict[int, int | None]) -> None:
        """Count from events from now on, starting with these blocks as the active ones."""
        self._announced = {}
        self._announced_keys = PrefixCounts()
        self._only_booked = set(self.keys)
        self.activate(list(stored), list(stored.values()))

    def forget_events(self) -> None:
        self._announced = None
        self._announced_keys = PrefixCounts()
        self._only_booked = set()

    def activate(self, hashes: list[int], keys: Sequence[int | None]) -> None:
        if self._announced is None:
            return
        for engine_hash, key in zip(hashes, keys, strict=True):
            if self._announced.get(engine_hash) is None:
                self._announced[engine_hash] = key
                if key is not None:
                    self._announced_keys[key] += 1
                    self._only_booked.discard(key)

    def deactivate(self, hashes: Iterable[int]) -> None:
        if self._announced is None:
            return
        keys = [key for engine_hash in hashes if (key := self._announced.pop(engine_hash, None)) is not None]
        self._announced_keys.discard(keys)
        self._only_booked.update(key for key in keys if key in self.keys and key not in self._announced_keys)
