"""Which prefixes one rank has cached: the blocks that its events announced, and provisional ones."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

from kvrouter.events.dialect import EventDialect
from kvrouter.events.reasons import SkipReason
from kvrouter.events.types import DEVICE, Tier
from kvrouter.state.index.blocks import BlockTables
from kvrouter.state.index.changes import (
    STEP_BLOCKS,
    Anchored,
    Change,
    Cleared,
    Copied,
    Deactivated,
    Extended,
    Geometry,
    Removed,
    Stored,
)
from kvrouter.state.index.keys import Prompt, stride_of
from kvrouter.state.index.provisional import ProvisionalBlocks, SentRecord
from kvrouter.state.index.tree import Match, PrefixTree

_DEFAULT_BLOCK_SIZE = 16
_ASSUMED_CAPACITY_TOKENS = 500_000
_MAX_RECORDED_KEYS = 262_144


class ActiveBlocks(Protocol):
    """Counts the device blocks that running requests hold. The index tells it what the events say."""

    def activate(self, hashes: list[int], keys: Sequence[int | None]) -> None: ...

    def deactivate(self, hashes: list[int]) -> None: ...

    def follow_events(self, stored: Mapping[int, int | None]) -> None: ...

    def note_copies(self, last_key: int | None, copied_keys: list[int]) -> bool: ...

    def cache_cleared(self) -> None: ...


class IndexWatcher(Protocol):
    """Is told which keys may have changed, after they have."""

    def blocks_changed(self, keys: list[int]) -> None: ...

    def blocks_replaced(self, old: PrefixTree) -> Iterator[None]: ...

    def sent_changed(self, keys: list[int]) -> None: ...

    def sent_replaced(self, old: SentRecord) -> None: ...


@dataclass
class IndexStatus:
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    orphans: int = 0
    """Stored blocks whose parent was unknown."""
    expired_provisional: int = 0
    unmatched_streak: int = 0
    """Served prompts in a row for which the events announced no block."""
    overflow: tuple[str, int] | None = None
    """The kind of blocks that last outgrew their limit, and that limit."""


class RankIndex:
    """Methods that return an iterator work in short steps, which the caller must iterate to the end."""

    def __init__(
        self, dialect: EventDialect, block_size: int | None, capacity_tokens: int | None, active: ActiveBlocks
    ) -> None:
        self.dialect = dialect
        self.reported_block_size = block_size
        self.capacity_tokens = capacity_tokens
        self.keeps_cache = True
        """False if the engine runs without prefix caching."""
        self.has_live_events = False
        """While this is false, a record of the prompts that we sent stands in for the events."""
        self.has_seen_stand_ins = False
        """From then on, that record is kept beside the events. Every prompt goes in, as each takes room."""
        self.is_hybrid = False
        """The model has several KV cache groups."""
        self.provisional = ProvisionalBlocks()
        self.status = IndexStatus()
        self.journal: list[Change] | None = None
        """If this is a list, each change is appended to it."""
        self.is_being_copied = False
        """A checkpoint is being taken, or a table split, so no block may expire."""
        self.on_rebuilt: Callable[[], Iterator[None]] = lambda: iter(())
        """Called after the blocks were cleared or replaced, which `blocks.observer` is not told of."""
        self.sent = SentRecord()
        self._active = active
        self._watcher: IndexWatcher | None = None
        self.set_geometry(Geometry(block_size))
        self._set_blocks(BlockTables(dialect.announces_copies))

    def set_geometry(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.block_size = geometry.block_size or _DEFAULT_BLOCK_SIZE
        self.stride = stride_of(self.block_size)

    def _set_blocks(self, blocks: BlockTables) -> None:
        self.blocks = blocks
        self.tree = blocks.tree
        self.watch(self._watcher)

    def watch(self, watcher: IndexWatcher | None) -> None:
        self._watcher = watcher
        self.tree.on_change = watcher.blocks_changed if watcher else None

    # Queries

    def match(self, prompt: Prompt) -> Match:
        """The prompt's cached prefix, by announced blocks alone."""
        return self.tree.match(prompt, self.block_size, self.geometry.window)

    def provisional_tokens(self, prompt: Prompt) -> tuple[int, int]:
        """Leading tokens shared with prompts just sent here, and with the record of older ones."""
        search = prompt.search(self.block_size)
        self.has_seen_stand_ins |= prompt.has_stand_ins
        is_recorded = prompt.has_stand_ins or not self.has_live_events
        recorded = self.sent.depth(search.keys, search.limit) if is_recorded else 0
        return self.provisional.depth(search.keys, search.limit) * search.stride, recorded * search.stride

    def cached_blocks(self, tier: Tier = Tier.DEVICE) -> int:
        return len(self.blocks.tiers[tier].keys)

    # Prompts that we sent

    def record_sent(self, keys: list[int]) -> None:
        """Assume that a rank without events has cached a prompt that it prefilled."""
        capacity = (self.capacity_tokens or _ASSUMED_CAPACITY_TOKENS) // self.stride
        dropped = self.sent.add(keys, min(capacity, _MAX_RECORDED_KEYS))
        if self._watcher:
            self._watcher.sent_changed(keys + dropped)

    def forget_sent(self) -> None:
        """The cache was emptied. Only prompts that the engine has yet to prefill will still be stored."""
        old, self.sent = self.sent, SentRecord()
        if self._watcher:
            self._watcher.sent_replaced(old)
        self.provisional.withdraw_prefilled()

    # Changes

    def apply(self, changes: Iterable[Change | Extended], now: float, sent_at: float) -> Iterator[None]:
        """`sent_at` is when the engine published the changes, by our clock."""
        repeated: list[int] = []
        for change in changes:
            if self.journal is not None:
                self.journal += change.as_stores() if isinstance(change, Extended) else [change]
            if isinstance(change, Extended):
                self._extend(change, sent_at)
            elif type(change) is Stored:
                if observer := self.blocks.observer:
                    observer.storing(change.parent, change.keys, change.tier, sent_at)
                self.tree.grow(change.parent, change.keys, change.tier)
                yield  # The tree and the hash table resize at the same size, and each resize is slow.
                self._store(change, repeated, now)
                yield from self.make_room()
            elif type(change) is Removed:
                gone = self.blocks.remove(change, sent_at)
                if change.tier is DEVICE:
                    self._active.deactivate(gone)
            elif isinstance(change, Anchored):
                self.blocks.anchor(change)
                continue  # No pause: the tree is consistent only after the store that follows.
            else:
                yield from self._apply_other(change, now)
            yield

    def _apply_other(self, change: Change, now: float) -> Iterator[None]:
        if isinstance(change, Deactivated):
            self._active.follow_events(self.blocks.device)
            self._active.deactivate(change.hashes)
        elif isinstance(change, Copied):
            self.status.orphans += self.blocks.copy(change, now)
            yield from self.make_room()
        elif isinstance(change, Cleared):
            yield from self._clear(change.device_only)
        elif isinstance(change, Geometry):
            yield from self._change_geometry(change)

    def make_room(self) -> Iterator[None]:
        if self.blocks.needs_room:
            self.is_being_copied = True
            try:
                yield from self.blocks.make_room(STEP_BLOCKS)
            finally:
                self.is_being_copied = False

    def expire(self, now: float) -> None:
        """Drop provisional and offloaded blocks whose time is up."""
        status = self.status
        if self.blocks.has_timed_blocks and not self.is_being_copied:
            for change in self.blocks.timed_out(now, STEP_BLOCKS):
                status.skipped[SkipReason.EXPIRED_OFFLOAD] += len(change.hashes)
                list(self.apply([change], now, now))
        for expired in self.provisional.expire(now):
            if self.has_live_events and expired.prompt is not None and not expired.prompt.has_stand_ins:
                status.expired_provisional += 1
                status.unmatched_streak = 0 if expired.keys[0] in self.tree else status.unmatched_streak + 1

    def reset(self, new_incarnation: bool) -> Iterator[None]:
        self.status.overflow = None
        if new_incarnation:
            self.set_geometry(Geometry(self.reported_block_size))
            self.status.unmatched_streak, self.is_hybrid = 0, False
        return self._clear(device_only=False)

    def replace_with(self, other: "RankIndex") -> Iterator[None]:
        self.set_geometry(other.geometry)
        return self._replace_blocks(other.blocks)

    def _extend(self, change: Extended, sent_at: float) -> None:
        self.blocks.extend(change, sent_at)
        self._active.activate(change.hashes, change.keys)
        if self.provisional.confirm(change.keys):
            self.status.unmatched_streak = 0

    def _store(self, change: Stored, repeated: list[int], now: float) -> None:
        """`repeated` collects the keys of duplicate blocks across the steps of one long store."""
        blocks = self.blocks
        keys = blocks.store(change, now)
        if not change.keys:
            self.status.orphans += len(change.hashes)
        if change.tier is DEVICE:
            blocks.resolve_orphans(change.hashes, keys)
            self._active.activate(change.hashes, keys)
            repeated += blocks.repeated_keys(change.hashes)
            if repeated and (self._active.note_copies(keys[-1], repeated) or len(keys) < STEP_BLOCKS):
                repeated.clear()
            if self.provisional.confirm(keys):
                self.status.unmatched_streak = 0

    def _change_geometry(self, geometry: Geometry) -> Iterator[None]:
        block_size, window = self.block_size, self.geometry.window
        self.set_geometry(geometry)
        blocks_still_fit = self.block_size == block_size and window in (None, geometry.window)
        return iter(()) if blocks_still_fit else self._clear(device_only=False)

    def _clear(self, device_only: bool) -> Iterator[None]:
        self.forget_sent()
        self._active.cache_cleared()
        if device_only:
            return self._clear_device()
        return self._replace_blocks(BlockTables(self.dialect.announces_copies))

    def _clear_device(self) -> Iterator[None]:
        self.blocks.observer = None  # These removals are not evictions.
        yield from self.blocks.clear_device(STEP_BLOCKS)
        yield from self.on_rebuilt()

    def _replace_blocks(self, blocks: BlockTables) -> Iterator[None]:
        """The new blocks are in use at once. The steps only free the old ones."""
        old = self.blocks
        self._set_blocks(blocks)
        listing = self._watcher.blocks_replaced(old.tree) if self._watcher else ()
        return chain(listing, self.on_rebuilt(), old.free(STEP_BLOCKS * 4))
