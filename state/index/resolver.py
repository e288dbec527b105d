"""Turns events into changes: it skips what is not part of the prefix chain, and finds parents and keys."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvrouter.events.types import (
    DEVICE,
    TOKEN_BYTES,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    Event,
    SparseStored,
)
from kvrouter.state.index.changes import (
    Anchored,
    Change,
    Cleared,
    Copied,
    Deactivated,
    Geometry,
    Removed,
    Stored,
)
from kvrouter.state.index.keys import chain, root_key
from kvrouter.state.index.limits import trim
from kvrouter.state.index.windows import named_part

if TYPE_CHECKING:
    from kvrouter.state.rank import RankState

MAX_INDEXED_BLOCKS = 16_000_000
STEP_BLOCKS = 1024
_RECENT_ROOTS = 32


def resolve(events: list[Event], rank: "RankState") -> Iterator[Change]:
    """Each change must be applied before the next is asked for. None is much longer than STEP_BLOCKS."""
    has_stores = False
    for event in events:
        if (
            type(event) is BlockRemoved
            and event.group == rank.geometry.group
            and len(event.hashes) <= STEP_BLOCKS
        ):
            yield Removed(event.tier, event.hashes)
        elif isinstance(event, BlockStored):
            has_stores = True
            if event.window and _has_dense_group(events, rank.geometry):
                _skip_sparse(rank)
            elif (parent := _plain_parent(event, rank)) is None:
                yield from _store(event, rank)
            else:
                yield Stored(
                    DEVICE, parent, event.hashes, chain(parent, event.tokens, event.block_size, event.media)
                )
        elif isinstance(event, AllBlocksCleared):
            yield Cleared(rank.dialect.clear_keeps_lower_tiers and len(rank.index) > rank.cached_blocks())
        elif isinstance(event, SparseStored):
            _skip_sparse(rank)
        elif event.group not in (None, rank.geometry.group):
            rank.skipped["other_group"] += 1
        else:
            for start in range(0, len(event.hashes), STEP_BLOCKS):
                hashes = event.hashes[start : start + STEP_BLOCKS]
                yield Removed(event.tier, hashes) if isinstance(event, BlockRemoved) else Deactivated(hashes)
    if has_stores:
        yield from trim(rank, STEP_BLOCKS)


def _has_dense_group(events: list[Event], geometry: Geometry) -> bool:
    if geometry.confirmed:
        return geometry.window is None
    return any(type(each) is BlockStored and each.tier is DEVICE and not each.window for each in events)


def _skip_sparse(rank: "RankState") -> None:
    rank.skipped["sparse_group"] += 1
    rank.is_hybrid = True


def _plain_parent(event: BlockStored, rank: "RankState") -> int | None:
    """The parent's key, if the store simply continues a device chain, as each generated block does."""
    geometry, index = rank.geometry, rank.index
    if (
        event.tier is DEVICE
        and event.parent is not None
        and geometry.confirmed
        and not (event.window or geometry.window)
        and event.block_size == geometry.block_size
        and event.group == geometry.group
        and len(event.hashes) <= STEP_BLOCKS
        and len(index) < MAX_INDEXED_BLOCKS
    ):
        return index.device.get(event.parent)
    return None


def _store(event: BlockStored, rank: "RankState") -> Iterator[Change]:
    if rank.geometry.window and event.tier is DEVICE and not event.window:
        yield Geometry(event.block_size, True, event.group)  # A group of larger blocks stores later.
    if reason := _reason_to_skip(event, rank):
        rank.skipped[reason] += 1
        rank.is_hybrid |= reason == "other_group"
        return
    if event.tokens and (geometry := _geometry_after(event, rank.geometry)) is not rank.geometry:
        yield geometry
    if event.window and event.tier is DEVICE:
        ancestors, event = named_part(event, rank)
        if ancestors and event.hashes:
            yield Anchored(ancestors[-1], ancestors)  # The key stands in for a hash that we were not told.
            event.parent = ancestors[-1]
    span = max(1, event.block_size // rank.block_size)
    count, step = len(event.hashes), max(1, STEP_BLOCKS // span)
    for start in range(0, count, step):
        part = event if count <= step else _slice(event, start, start + step)
        if event.tier is not DEVICE:
            # An offload hides its salt, and often its tokens, so what its hashes already name comes first.
            known = _leading_known(part, rank) if part.tokens else len(part.hashes)
            if known:
                yield Copied(part.tier, part.hashes[:known], span)
            if known == len(part.hashes):
                continue
            part = _slice(part, known, len(part.hashes))
        yield from _store_chain(part, span, rank)


def _reason_to_skip(event: BlockStored, rank: "RankState") -> str | None:
    geometry = rank.geometry
    if event.group not in (None, geometry.group) and not (event.tokens and geometry.group is None):
        return "other_group"
    if event.tier is DEVICE:
        if geometry.confirmed and len(event.hashes) == 1 and event.block_size < rank.block_size:
            return "partial_block"
    elif event.tokens and geometry.block_size:
        whole, rest = divmod(event.block_size, geometry.block_size)
        # Only a prompt's last chunk may be ragged; its whole blocks still count.
        if not whole or (rest and len(event.hashes) > 1):
            return "unaligned_chunk"
    return "index_full" if len(rank.index) >= MAX_INDEXED_BLOCKS else None


def _geometry_after(event: BlockStored, before: Geometry) -> Geometry:
    group = event.group if before.group is None else before.group
    if event.tier is DEVICE:
        after = Geometry(event.block_size, True, group, event.window)
    else:
        after = Geometry(before.block_size or event.block_size, before.confirmed, group, before.window)
    return before if after == before else after


def _leading_known(event: BlockStored, rank: "RankState") -> int:
    unknown = (position for position, each in enumerate(event.hashes) if rank.index.key_of(each) is None)
    return next(unknown, len(event.hashes))


def _store_chain(event: BlockStored, span: int, rank: "RankState") -> Iterator[Change]:
    parent = None
    if event.parent is not None and (parent := rank.index.parent_key(event.parent)) is None:
        ancestors = rank.provisional.find_ancestors(event, rank.index.tree)
        if not ancestors:
            yield Stored(event.tier, None, event.hashes, [])
            return
        yield Anchored(event.parent, ancestors)
        parent = ancestors[-1]
    seed = _root_of(event, span, rank) if parent is None else parent
    yield Stored(
        event.tier, parent, event.hashes, chain(seed, event.tokens, rank.block_size, event.media), span
    )


def _root_of(event: BlockStored, span: int, rank: "RankState") -> int:
    root, recent = root_key(event.adapter, event.salt), rank.recent_roots
    if event.tier is DEVICE:
        recent[root] = recent.pop(root, None)
        if len(recent) > _RECENT_ROOTS:
            del recent[next(iter(recent))]
    elif span > 1 and not (event.adapter or event.salt):
        # LMCache names no adapter or salt. Its chunk is a copy of blocks that the device has just stored.
        opening = event.tokens[: rank.block_size * TOKEN_BYTES]
        holders = (
            each
            for each in reversed(recent)
            if rank.index.tree.is_on_device(chain(each, opening, rank.block_size)[0])
        )
        return next(holders, root)
    return root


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
