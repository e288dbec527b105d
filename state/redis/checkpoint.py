"""A rank's whole cache as a series of small parts, and back. Tags and field order are part of the format."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress, count, islice
from operator import ne
from typing import TypeVar

from msgspec import Struct

from kvrouter.events.types import Tier
from kvrouter.state.index.changes import Geometry
from kvrouter.state.rank import RankState

# A full part is then just under 32 KiB, one of the sizes that Redis allocates without waste.
_ROWS = 1750

Item = TypeVar("Item")


class _Part(Struct, array_like=True, gc=False):
    pass


class Preamble(_Part, tag=1):
    geometry: Geometry
    follows_inactive: bool
    timed_tiers: list[Tier]
    """The tiers that have never sent a removal, whose blocks expire."""
    last_seq: int | None
    digests: list[int]


class Blocks(_Part, tag=2):
    """Keys with their parents. If there is a tier, it holds each key under the hash at the same position."""

    tier: Tier | None
    hashes: list[int]
    keys: list[int]
    branches: dict[int, int | None]
    """By position, each parent that is not the key before."""


class Orphans(_Part, tag=3):
    tier: Tier
    hashes: list[int]


class ExtraCopies(_Part, tag=4):
    tier: Tier
    by_hash: dict[int, int]


class Spans(_Part, tag=5):
    tier: Tier
    by_hash: dict[int, int]


class Assumed(_Part, tag=6):
    keys: list[int]


class Anchors(_Part, tag=7):
    by_hash: dict[int, int]


class Active(_Part, tag=8):
    hashes: list[int]


Part = Preamble | Blocks | Orphans | ExtraCopies | Spans | Assumed | Anchors | Active


def dump(state: RankState, last_seq: int | None, digests: list[int]) -> Iterator[Part | None]:
    """The state must not change until the last part is out. None is a chance to pause."""
    tables, tree = state.index.blocks, state.index.tree
    timed = [tier for tier, table in tables.tiers.items() if table.unremoved is not None]
    yield Preamble(state.index.geometry, state.load.ledger.follows_events, timed, last_seq, digests)

    def blocks(tier: Tier | None, hashes: list[int], keys: list[int]) -> Blocks:
        parents = tree.parents_of(keys)
        branches = compress(count(), map(ne, parents, [None, *keys]))
        return Blocks(tier, hashes, keys, {position: parents[position] for position in branches})

    for tier, table in tables.tiers.items():
        for hashes, keys in tables.in_chain_order(tier, _ROWS):
            if not all(keys):
                yield Orphans(tier, [each for each, key in zip(hashes, keys, strict=True) if key is None])
                hashes = [each for each, key in zip(hashes, keys, strict=True) if key is not None]
                keys = [key for key in keys if key is not None]
            yield blocks(tier, hashes, keys) if hashes else None  # type: ignore[arg-type]
        yield from (ExtraCopies(tier, dict(items)) for items in _batched(table.extra_copies.items()))
    yield from (blocks(None, [], keys) for keys in _batched(_unhashed_keys(state)))
    for tier, table in tables.tiers.items():
        yield from (Spans(tier, dict(items)) for items in _batched(table.spans.items(), _ROWS // 16))
    yield from map(Assumed, _batched(tree.assumed))
    yield Anchors(tables.anchors)
    yield from map(Active, _batched(state.load.ledger.announced))


def _unhashed_keys(state: RankState) -> Iterator[int]:
    """Nodes that may have no hash: holes, assumed ancestors, and the inner blocks of offloaded chunks."""
    tree = state.index.tree
    yield from tree.holes
    yield from tree.assumed
    for table in state.index.blocks.tiers.values():
        for engine_hash, span in table.spans.items():
            if (key := table.keys[engine_hash]) is not None:
                yield from tree.ending_at(key, span)[:0:-1]


def load(parts: Iterable[Part], state: RankState, now: float) -> Iterator[None]:
    """Fill a new state, a part at a time. Raises LookupError if the parts do not fit together."""
    tables, tree = state.index.blocks, state.index.tree
    unhashed: list[list[int]] = []
    uncounted: list[list[int | None]] = []
    for part in parts:
        match part:
            case Preamble():
                state.index.set_geometry(part.geometry)
                for tier, table in tables.tiers.items():
                    table.unremoved = deque() if tier in part.timed_tiers else None
                if part.follows_inactive:
                    state.load.ledger.follow_events({})
            case Blocks(tier=None):
                uncounted.append(tree.insert_nodes(part.keys, part.branches, None))
                unhashed.append(part.keys)
            case Blocks(tier=Tier() as tier):
                uncounted.append(tree.insert_nodes(part.keys, part.branches, tier))
                yield  # The tree and the hash table may both need a resize, which is the slowest step.
                tables.tiers[tier].keys.update(zip(part.hashes, part.keys, strict=True))
                tables.schedule_expiry(tier, part.hashes, now)
            case _:
                _load_rows(part, state, now)
        yield
        yield from state.index.make_room()
    yield from map(tree.count_children, uncounted)
    yield from map(tree.find_holes, unhashed)


def _load_rows(part: Part, state: RankState, now: float) -> None:
    tables, tree = state.index.blocks, state.index.tree
    match part:
        case Orphans():
            tables.tiers[part.tier].keys.update(dict.fromkeys(part.hashes))
            tables.schedule_expiry(part.tier, part.hashes, now)
        case ExtraCopies():
            tables.tiers[part.tier].extra_copies.update(part.by_hash)
            tables.schedule_expiry(
                part.tier, [each for each, extra in part.by_hash.items() for _ in range(extra)], now
            )
        case Spans():
            table = tables.tiers[part.tier]
            table.spans.update(part.by_hash)
            for engine_hash, span in part.by_hash.items():
                if (key := table.keys[engine_hash]) is not None:
                    tree.copy(tree.ending_at(key, span)[1:], part.tier)
        case Assumed():
            tree.assumed.update(part.keys)
        case Anchors():
            tables.anchors.update(part.by_hash)
        case Active():
            state.load.ledger.activate(part.hashes, [tables.device[each] for each in part.hashes])


def _batched(items: Iterable[Item], size: int = _ROWS) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
