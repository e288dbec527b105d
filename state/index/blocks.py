"""One rank's blocks by engine hash, per tier, kept in step with its prefix tree."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from kvrouter.events.types import DEVICE, Tier
from kvrouter.state.index.changes import Anchored, Copied, Extended, Removed, Stored
from kvrouter.state.index.tables import (
    SplitTable,
    Table,
    add_if_all_new,
    dicts_for,
    drain,
    get_each,
    in_steps,
    is_too_large,
    pop_each,
    set_each,
    split,
)
from kvrouter.state.index.tree import PrefixTree

UNREMOVED_TIER_TTL_S = 1800.0
_MAX_ANCHORS = 4096


class BlockObserver(Protocol):
    def storing(self, parent: int | None, keys: list[int], tier: Tier, now: float) -> None:
        """The tier is about to get this chain of blocks."""

    def extending(self, parents: list[int], keys: list[int], now: float) -> None:
        """The device is about to get each key, after the parent at the same place."""

    def copied(self, keys: list[int], tier: Tier) -> None:
        """The tier has got a copy of these blocks, which another tier holds."""

    def losing(self, keys: list[int], tier: Tier, now: float | None) -> None:
        """The tier is about to lose these blocks. `now` is None if that is not an eviction."""


@dataclass
class TierTable:
    keys: Table[int | None] = field(default_factory=dict)
    """Our key for each engine hash. An orphan has none."""
    extra_copies: dict[int, int] = field(default_factory=dict)
    spans: dict[int, int] = field(default_factory=dict)
    """For a hash that names an offloaded chunk, the number of blocks that end at its key."""
    unremoved: deque[tuple[float, list[int]]] | None = None
    """Each store's expiry time and hashes, until the tier sends a removal. LMCache never does."""
    unremoved_hashes: int = 0


class BlockTables:
    def __init__(self, counts_copies: bool) -> None:
        """vLLM announces and removes each copy of a block by itself. SGLang merges copies."""
        self.tree = PrefixTree()
        self.tiers = {tier: TierTable() for tier in Tier}
        self._name_tables()
        self._lower = self.tiers[Tier.HOST], self.tiers[Tier.STORAGE]
        self._counts_copies = counts_copies
        self.anchors: dict[int, int] = {}
        """For the hash of a parent that was never announced, the key that we inferred for it."""
        self.observer: BlockObserver | None = None
        if counts_copies:
            self.tiers[Tier.HOST].unremoved = deque()
            self.tiers[Tier.STORAGE].unremoved = deque()

    def _name_tables(self) -> None:
        self.device, self._host, self._storage = (table.keys for table in self.tiers.values())

    def __len__(self) -> int:
        return len(self.device) + len(self._host) + len(self._storage)

    def blocks_in(self, tier: Tier) -> int:
        table = self.tiers[tier]
        return len(table.keys) + sum(table.spans.values()) - len(table.spans)

    @property
    def lower_tier_blocks(self) -> int:
        """The size of the lower tiers' largest table. A hash may cover a chunk, or be stored many times."""
        if not (self._host or self._storage):
            return 0
        timed = sum([table.unremoved_hashes for table in self._lower])
        return max(len(self._host) + len(self._storage), self.tree.lower_tier_copies, timed)

    def lower_tables(self) -> list[Table[int | None]]:
        """The keys by hash of each lower tier that has any."""
        return list(filter(None, (self._host, self._storage)))

    def key_of(self, engine_hash: int) -> int | None:
        for table in self.tiers.values():
            if (key := table.keys.get(engine_hash)) is not None:
                return key
        return None

    def repeated_keys(self, hashes: list[int]) -> list[int]:
        """The keys of those device blocks that have more than one copy."""
        extra_copies = self.tiers[DEVICE].extra_copies
        if not extra_copies:
            return []
        repeated = extra_copies.keys() & hashes
        return [key for engine_hash in repeated if (key := self.device[engine_hash]) is not None]

    def parent_key(self, engine_hash: int) -> int | None:
        key = self.key_of(engine_hash)
        if key is None and (anchor := self.anchors.get(engine_hash)) is not None and anchor in self.tree:
            return anchor
        return key

    def store(self, change: Stored, now: float) -> Sequence[int | None]:
        """Map hashes to keys just added to the tree. Returns each hash's key, or None for an orphan."""
        tier, hashes, keys, span = change.tier, change.hashes, change.keys, change.span
        if tier is not DEVICE:
            self.schedule_expiry(tier, hashes, now)
        known = self.tiers[tier].keys
        if span == 1 and keys and add_if_all_new(known, hashes, keys):
            return keys
        for position, engine_hash in enumerate(hashes):
            self._record(tier, engine_hash, keys[position * span : (position + 1) * span][::-1])
        return [known[engine_hash] for engine_hash in hashes]

    def extend(self, change: Extended, sent_at: float) -> None:
        if self.observer:
            self.observer.extending(change.parents, change.keys, sent_at)
        self.tree.extend(change.parents, change.keys)
        set_each(self.device, change.hashes, change.keys)

    @property
    def needs_room(self) -> bool:
        return self.tree.needs_room or any(map(is_too_large, (self.device, self._host, self._storage)))

    def make_room(self, step: int) -> Iterator[None]:
        """Split the tables that would be slow to resize. Nothing may change until the last step."""
        yield from self.tree.make_room(step)
        for table in self.tiers.values():
            if is_too_large(table.keys):
                table.keys = yield from split(table.keys, step)
                self._name_tables()

    def in_chain_order(self, tier: Tier, rows: int) -> Iterator[tuple[list[int], list[int | None]]]:
        """A tier's hashes and keys in pieces, in which most blocks follow their parents. Some are empty."""
        table = self.tiers[tier].keys
        if isinstance(table, dict):
            all_hashes, all_keys = iter(table), iter(table.values())
            while hashes := list(islice(all_hashes, rows)):
                yield hashes, list(islice(all_keys, rows))
            return
        hash_of = SplitTable[int]()
        for hashes in in_steps(table, rows):
            odd = {}  # Orphans, and second hashes of one key.
            keys = list(get_each(table, hashes))
            parts = dicts_for(hash_of, [key or 0 for key in keys])
            for engine_hash, key, part in zip(hashes, keys, parts, strict=False):
                if key is None or part.setdefault(key, engine_hash) != engine_hash:
                    odd[engine_hash] = key
            yield list(odd), list(odd.values())
        piece: dict[int, int | None] = {}
        for part in hash_of.parts:
            while part:
                key, first = part.popitem()
                piece[first] = key
                for ancestor in islice(self.tree.lineage(key), 1, rows - len(piece) + 1):
                    if (found := hash_of.pop(ancestor, None)) is None:
                        break
                    piece[found] = ancestor
                if len(piece) == rows:
                    yield list(reversed(piece)), list(reversed(piece.values()))
                    piece = {}
        yield list(reversed(piece)), list(reversed(piece.values()))

    def copy(self, change: Copied, now: float) -> int:
        """Returns how many of the hashes were unknown, and so are orphans."""
        self.schedule_expiry(change.tier, change.hashes, now)
        orphans, copied = 0, list[int]()
        for engine_hash in change.hashes:
            key = self.key_of(engine_hash)
            held = [] if key is None else self.tree.ending_at(key, change.span)
            self.tree.copy(held, change.tier)
            if self._record(change.tier, engine_hash, held):
                copied += reversed(held)
            orphans += key is None
        if self.observer:
            self.observer.copied(copied, change.tier)
        return orphans

    def resolve_orphans(self, hashes: list[int], keys: Sequence[int | None]) -> None:
        """Give keys to lower tiers' orphans. vLLM announces a loaded block on the host before the device."""
        for tier in (Tier.HOST, Tier.STORAGE):
            if known := self.tiers[tier].keys:
                named = []
                for engine_hash, key in zip(hashes, keys, strict=True):
                    if key is not None and known.get(engine_hash, key) is None:
                        known[engine_hash] = key
                        named.append(key)
                self.tree.copy(named, tier)
                if named and self.observer:
                    self.observer.copied(named, tier)

    def anchor(self, change: Anchored) -> None:
        self.tree.assume(change.keys)
        if len(self.anchors) >= _MAX_ANCHORS:
            del self.anchors[next(iter(self.anchors))]
        self.anchors[change.hash] = change.keys[-1]

    def schedule_expiry(self, tier: Tier, hashes: list[int], now: float) -> None:
        table = self.tiers[tier]
        if table.unremoved is not None:
            table.unremoved.append((now + UNREMOVED_TIER_TTL_S, hashes))
            table.unremoved_hashes += len(hashes)

    def cancel_expiries(self) -> None:
        """The lower tiers have been emptied, so nothing in them is left to expire."""
        for table in self.tiers.values():
            table.unremoved_hashes = 0
            if table.unremoved:
                table.unremoved.clear()

    def _record(self, tier: Tier, engine_hash: int, held: list[int]) -> bool:
        """`held` are the keys just copied for this hash, deepest first. False if the tier had it already."""
        table = self.tiers[tier]
        if self._counts_copies and engine_hash in table.keys:
            table.extra_copies[engine_hash] = table.extra_copies.get(engine_hash, 0) + 1
        if table.keys.get(engine_hash) is not None:
            if self.observer and held != [table.keys[engine_hash]]:
                self.observer.losing(self._last_copies(held, tier), tier, None)
            self.tree.release(held, tier)
            return False
        table.keys[engine_hash] = held[0] if held else None
        if len(held) > 1:
            table.spans[engine_hash] = len(held)
        return True

    def _last_copies(self, released: list[int], tier: Tier) -> list[int]:
        return [key for key, count in Counter(released).items() if self.tree.copies_in(key, tier) == count]

    def remove(self, change: Removed, sent_at: float) -> list[int]:
        """Take one copy of each hash from a tier. Returns the hashes that have no copy left there."""
        hashes, tier = change.hashes, change.tier
        if change.timed_out:
            return self._remove(hashes, tier, None)
        table = self.tiers[tier]
        table.unremoved, table.unremoved_hashes = None, 0
        return self._remove(hashes, tier, sent_at)

    def _remove(self, hashes: list[int], tier: Tier, evicted_at: float | None) -> list[int]:
        table = self.tiers[tier]
        known, extra_copies, spans = table.keys, table.extra_copies, table.spans
        gone = hashes
        if extra_copies and not extra_copies.keys().isdisjoint(hashes):
            gone = []
            for engine_hash in hashes:
                if (extra := extra_copies.pop(engine_hash, 0)) > 1:
                    extra_copies[engine_hash] = extra - 1
                elif not extra:
                    gone.append(engine_hash)
        keys = pop_each(known, gone)
        if spans or not all(keys):
            released = []
            for engine_hash, key in zip(gone, keys, strict=True):
                if key is not None:
                    released += self.tree.ending_at(key, spans.pop(engine_hash, 1))
        else:
            released = keys  # type: ignore[assignment]
        if self.observer:
            lost = self._last_copies(released, tier) if self.tree.second_copies else released
            self.observer.losing(lost, tier, evicted_at)
        self.tree.release(released, tier)
        if self.anchors and tier is DEVICE:
            for engine_hash in self.anchors.keys() & hashes:
                self.tree.unassume(self.anchors.pop(engine_hash))
        return gone

    @property
    def has_timed_blocks(self) -> bool:
        """Every rank is asked at every tick, so this must be quick."""
        return bool(self._lower[0].unremoved or self._lower[1].unremoved)

    def timed_out(self, now: float, most: int) -> Iterator[Removed]:
        """Removals for up to about `most` old blocks of tiers that never remove any."""
        for tier, table in self.tiers.items():
            while most > 0 and table.unremoved and table.unremoved[0][0] <= now:
                hashes = table.unremoved.popleft()[1]
                most -= len(hashes)
                table.unremoved_hashes -= len(hashes)
                yield Removed(tier, hashes, timed_out=True)

    def clear_device(self, step: int) -> Iterator[None]:
        """Empty the device tier and keep the others."""
        self.tiers[DEVICE].extra_copies.clear()
        self.anchors.clear()
        self.tree.unassume()
        while self.device:
            self._remove(list(islice(reversed(self.device), step)), DEVICE, None)
            yield

    def free(self, step: int) -> Iterator[None]:
        """Free the tables in short steps. Freeing large ones at once would stall the event loop."""
        for table in self.tiers.values():
            yield from drain(table.keys, step)
        yield from self.tree.free(step)
