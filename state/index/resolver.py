"""Turns events into index changes: computes their keys, finds their parents, and skips what cannot match."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from kvrouter.events.reasons import SkipReason
from kvrouter.events.types import (
    DEVICE,
    TOKEN_BYTES,
    AllBlocksCleared,
    BlockInactive,
    BlockRemoved,
    BlockStored,
    Event,
    SparseStored,
)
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
from kvrouter.state.index.keys import chain, root_key
from kvrouter.state.index.limits import trim
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.index.single_blocks import gather
from kvrouter.state.index.windows import WindowStores

MAX_INDEXED_BLOCKS = 16_000_000
_RECENT_ROOTS = 32


class EventResolver:
    def __init__(self, index: RankIndex) -> None:
        self._index = index
        self._windows = WindowStores(index)
        self._recent_roots: dict[int, None] = {}
        """The root keys of the adapters and salts that the device stored last, oldest first."""

    def resolve(self, events: list[Event]) -> Iterator[Change | Extended]:
        """Each change must be applied before the next is asked for. Each has about STEP_BLOCKS or fewer."""
        index, done = self._index, 0
        while done < len(events):
            geometry = index.geometry
            is_plain = geometry.confirmed and not geometry.window and len(index.blocks) < MAX_INDEXED_BLOCKS
            if is_plain and (gathered := gather(events, done, index)):
                for change in gathered:
                    done += len(change.hashes)
                    yield change
            else:
                yield from self._changes_of(events[done], events)
                done += 1
        yield from trim(index)

    def _changes_of(self, event: Event, batch: list[Event]) -> Iterable[Change]:
        index = self._index
        if isinstance(event, BlockStored):
            if not (event.window and _has_dense_group(batch, index.geometry)):
                return self._store(event)
            _skip_sparse(index)
        elif isinstance(event, AllBlocksCleared):
            has_lower_tiers = len(index.blocks) > index.cached_blocks()
            return [Cleared(device_only=index.dialect.clear_keeps_lower_tiers and has_lower_tiers)]
        elif isinstance(event, SparseStored):
            _skip_sparse(index)
        elif event.group not in (None, index.geometry.group):
            index.status.skipped[SkipReason.OTHER_GROUP] += 1
        else:
            return _in_steps(event)
        return ()

    def _store(self, event: BlockStored) -> Iterator[Change]:
        index = self._index
        if index.geometry.window and event.tier is DEVICE and not event.window:
            yield Geometry(event.block_size, True, event.group)  # A dense group has appeared after all.
        if reason := _reason_to_skip(event, index):
            index.status.skipped[reason] += 1
            index.is_hybrid |= reason == SkipReason.OTHER_GROUP
            return
        if event.tokens and (geometry := _geometry_after(event, index.geometry)) is not index.geometry:
            yield geometry
        if event.window and event.tier is DEVICE:
            ancestors, event = self._windows.hashed_part(event)
            if ancestors and event.hashes:
                yield Anchored(ancestors[-1], ancestors)  # The key stands in for the unknown hash.
                event.parent = ancestors[-1]
        span = max(1, event.block_size // index.block_size)
        count, step = len(event.hashes), max(1, STEP_BLOCKS // span)
        for start in range(0, count, step):
            part = event if count <= step else _slice(event, start, start + step)
            if event.tier is not DEVICE:
                # Offload events omit the salt and often the tokens, so look their hashes up first.
                known = _leading_known(part, index) if part.tokens else len(part.hashes)
                if known:
                    yield Copied(part.tier, part.hashes[:known], span)
                if known == len(part.hashes):
                    continue
                part = _slice(part, known, len(part.hashes))
            yield from self._store_chain(part, span)

    def _store_chain(self, event: BlockStored, span: int) -> Iterator[Change]:
        index = self._index
        parent = None
        if event.parent is not None and (parent := index.blocks.parent_key(event.parent)) is None:
            ancestors = index.provisional.find_ancestors(event, index.tree)
            if not ancestors:
                yield Stored(event.tier, None, event.hashes, [])
                return
            yield Anchored(event.parent, ancestors)
            parent = ancestors[-1]
        seed = self._root_of(event, span) if parent is None else parent
        yield Stored(
            event.tier, parent, event.hashes, chain(seed, event.tokens, index.block_size, event.media), span
        )

    def _root_of(self, event: BlockStored, span: int) -> int:
        index = self._index
        root, recent = root_key(event.adapter, event.salt), self._recent_roots
        if event.tier is DEVICE:
            recent[root] = recent.pop(root, None)
            if len(recent) > _RECENT_ROOTS:
                del recent[next(iter(recent))]
        elif span > 1 and not (event.adapter or event.salt):
            # LMCache names no adapter or salt. Its chunk is a copy of blocks that the device has just stored.
            first_block = event.tokens[: index.block_size * TOKEN_BYTES]
            holders = (
                each
                for each in reversed(recent)
                if index.tree.is_on_device(chain(each, first_block, index.block_size)[0])
            )
            return next(holders, root)
        return root


def _in_steps(event: BlockRemoved | BlockInactive) -> Iterator[Change]:
    for start in range(0, len(event.hashes), STEP_BLOCKS):
        hashes = event.hashes[start : start + STEP_BLOCKS]
        yield Removed(event.tier, hashes) if isinstance(event, BlockRemoved) else Deactivated(hashes)


def _has_dense_group(events: list[Event], geometry: Geometry) -> bool:
    if geometry.confirmed:
        return geometry.window is None
    return any(type(each) is BlockStored and each.tier is DEVICE and not each.window for each in events)


def _skip_sparse(index: RankIndex) -> None:
    index.status.skipped[SkipReason.SPARSE_GROUP] += 1
    index.is_hybrid = True


def _reason_to_skip(event: BlockStored, index: RankIndex) -> SkipReason | None:
    geometry = index.geometry
    if event.group not in (None, geometry.group) and not (event.tokens and geometry.group is None):
        return SkipReason.OTHER_GROUP
    if event.tier is DEVICE:
        if geometry.confirmed and len(event.hashes) == 1 and event.block_size < index.block_size:
            return SkipReason.PARTIAL_BLOCK
    elif event.tokens and geometry.block_size:
        whole, rest = divmod(event.block_size, geometry.block_size)
        # Only a prompt's last chunk may end inside a block. Its whole blocks still count.
        if not whole or (rest and len(event.hashes) > 1):
            return SkipReason.UNALIGNED_CHUNK
    return SkipReason.INDEX_FULL if len(index.blocks) >= MAX_INDEXED_BLOCKS else None


def _geometry_after(event: BlockStored, before: Geometry) -> Geometry:
    group = event.group if before.group is None else before.group
    if event.tier is DEVICE:
        after = Geometry(event.block_size, True, group, event.window)
    else:
        after = Geometry(before.block_size or event.block_size, before.confirmed, group, before.window)
    return before if after == before else after


def _leading_known(event: BlockStored, index: RankIndex) -> int:
    unknown = (position for position, each in enumerate(event.hashes) if index.blocks.key_of(each) is None)
    return next(unknown, len(event.hashes))


def _slice(event: BlockStored, start: int, stop: int) -> BlockStored:
    """The same store, for the hashes from `start` to `stop` alone."""
    width = event.block_size * TOKEN_BYTES
    return replace(
        event,
        hashes=event.hashes[start:stop],
        parent=event.hashes[start - 1] if start else event.parent,
        tokens=event.tokens[start * width : stop * width],
        media=event.media and event.media[start:stop],
    )
