"""Provisional blocks: those of prompts that we have sent to a rank, before its events announce them."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Protocol

from kvrouter.events.types import TOKEN_BYTES, BlockStored, Tier
from kvrouter.state.index.chains import Chains, ChainSegment
from kvrouter.state.index.keys import Prompt, chain, stride_of
from kvrouter.state.index.prefixes import known_depth
from kvrouter.state.index.tables import in_steps
from kvrouter.state.index.tree import PrefixTree

CONFIRM_WITHIN_S = 2.0
"""How long a prompt's blocks stay provisional after its prefill has ended."""
_LONGEST_WAIT_S = 60.0
_MAX_PROMPTS = 4096
_PROMPTS_SEARCHED = 64
_PLACES_TRIED = 8


@dataclass(eq=False, slots=True)
class ProvisionalEntry:
    prompt: Prompt | None
    """None for another replica's request, of which we know only the keys."""
    keys: list[int]


class ProvisionalWatcher(Protocol):
    def added(self, entry: ProvisionalEntry) -> None: ...

    def withdrawn(self, entry: ProvisionalEntry, kept: int) -> None:
        """Other entries have the first `kept` of its keys."""


class ProvisionalBlocks:
    """A prompt stays here until an event announces its last block, or its time runs out."""

    def __init__(self) -> None:
        self._open: dict[ProvisionalEntry, ChainSegment] = {}
        # When each expires, soonest first.
        self._before_prefill: dict[ProvisionalEntry, float] = {}
        self._after_prefill: dict[ProvisionalEntry, float] = {}
        self._by_last_key: dict[int, list[ProvisionalEntry]] = {}
        self._chains = Chains()
        self.depth = self._chains.depth
        self.watcher: ProvisionalWatcher | None = None

    def __iter__(self) -> Iterator[ProvisionalEntry]:
        return iter(self._open)

    def add(self, prompt: Prompt | None, keys: list[int], now: float) -> ProvisionalEntry:
        if len(self._open) >= _MAX_PROMPTS:
            self.withdraw(next(iter(self._open)))
        entry = ProvisionalEntry(prompt, keys)
        self._before_prefill[entry] = now + _LONGEST_WAIT_S
        self._open[entry] = self._chains.add(keys)
        self._by_last_key.setdefault(keys[-1], []).append(entry)
        if self.watcher:
            self.watcher.added(entry)
        return entry

    def prefilled(self, entry: ProvisionalEntry, now: float) -> None:
        if self._before_prefill.pop(entry, None) is not None:
            self._after_prefill[entry] = now + CONFIRM_WITHIN_S

    def withdraw(self, entry: ProvisionalEntry) -> None:
        if entry not in self._open:
            return
        self._chains.remove(self._open.pop(entry))
        del (self._after_prefill if entry in self._after_prefill else self._before_prefill)[entry]
        alike = self._by_last_key[entry.keys[-1]]
        alike.remove(entry)
        if not alike:
            del self._by_last_key[entry.keys[-1]]
        if self.watcher:
            self.watcher.withdrawn(entry, self.depth(entry.keys, len(entry.keys)))

    def confirm(self, stored: Sequence[int | None]) -> bool:
        """Remove the prompts whose last key is among the stored ones. True if there was any."""
        if not self._open:
            return False
        completed = self._by_last_key.keys() & stored
        for key in completed:
            for entry in list(self._by_last_key[key]):
                self.withdraw(entry)
        return bool(completed)

    def expire(self, now: float) -> list[ProvisionalEntry]:
        if not self._open:
            return []
        expired = [
            entry
            for due in (self._before_prefill, self._after_prefill)
            for entry, _ in takewhile(lambda each: each[1] <= now, due.items())
        ]
        for entry in expired:
            self.withdraw(entry)
        return expired

    def withdraw_prefilled(self) -> None:
        for entry in list(self._after_prefill):
            self.withdraw(entry)

    def find_by_prefix(self, event: BlockStored) -> Prompt | None:
        """The oldest of the recent prompts that begin with the event's tokens."""
        prompts = [entry.prompt for entry in islice(reversed(self._open), _PROMPTS_SEARCHED) if entry.prompt]
        alike = (each for each in reversed(prompts) if each.adapter == event.adapter)
        return next((each for each in alike if each.tokens.startswith(event.tokens)), None)

    def find_ancestors(self, event: BlockStored, tree: PrefixTree) -> list[int] | None:
        """The keys that precede an orphan event's tokens in a prompt that we sent. None if ambiguous."""
        if event.tier is not Tier.DEVICE or event.media:
            return None
        places = {
            (prompt.root, prompt.tokens[:offset])
            for entry in islice(reversed(self._open), _PROMPTS_SEARCHED)
            if (prompt := entry.prompt)
            and prompt.adapter == event.adapter
            and event.salt in (None, prompt.salt)
            for offset in _places(prompt.tokens, event)
        }
        if len(places) > _PLACES_TRIED:
            return None
        chains = (chain(root, tokens, event.block_size) for root, tokens in places)
        # The hash of an announced parent would have been recognised.
        found = list(islice((keys for keys in chains if not tree.is_announced(keys[-1])), 2))
        return found[0] if len(found) == 1 else None


def _places(tokens: bytes, event: BlockStored) -> list[int]:
    """Byte offsets past the first block from which the prompt and the event agree until either ends."""
    width = event.block_size * TOKEN_BYTES
    first_tokens = event.tokens[: stride_of(event.block_size) * TOKEN_BYTES]
    if len(first_tokens) < stride_of(event.block_size) * TOKEN_BYTES:
        return []
    places: list[int] = []
    offset = tokens.find(first_tokens, width)
    for _ in range(_PLACES_TRIED):
        if offset < 0:
            return places
        if offset % width == 0 and event.tokens.startswith(tokens[offset : offset + len(event.tokens)]):
            places.append(offset)
        offset = tokens.find(first_tokens, offset - offset % width + width)
    return []  # The prompt is too repetitive to place the event in it.


class SentRecord:
    """Stands in for the cache of a rank that publishes no events: what it served, least recent first."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def in_steps(self, step: int) -> Iterator[list[int]]:
        return in_steps(self._keys, step)

    def depth(self, keys: list[int], limit: int) -> int:
        return known_depth(keys, self._keys, limit)

    def add(self, keys: list[int], capacity: int) -> list[int]:
        """Returns the keys that made room."""
        # Deepest first, as the engines evict, so that no key outlives its parent.
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        return [self._keys.popitem(last=False)[0] for _ in range(len(self._keys) - capacity)]
