"""Bounds a rank's index when the engine's stores reach us and its removals do not.

We cannot tell which blocks are gone, so a tier past its limit is emptied, as after a lost batch.
"""

from collections.abc import Iterator
from itertools import islice

from kvrouter.events.reasons import SkipReason
from kvrouter.events.types import Tier
from kvrouter.state.index.changes import STEP_BLOCKS, Change, Cleared, Removed
from kvrouter.state.index.rank_index import RankIndex

_CAPACITY_FACTOR = 2
# The capacity of a hybrid model allows for all its cache groups, but one group's blocks can fill the pool.
_HYBRID_CAPACITY_FACTOR = 32
UNSIZED_BLOCKS = 4_000_000
"""The limit for a device of unknown capacity, and for the lower tiers, whose capacity no engine reports."""


def device_limit(index: RankIndex) -> int:
    if not index.capacity_tokens:
        return UNSIZED_BLOCKS
    block_size = min(index.block_size, index.reported_block_size or index.block_size)
    factor = _HYBRID_CAPACITY_FACTOR if index.is_hybrid else _CAPACITY_FACTOR
    return factor * index.capacity_tokens // block_size


def trim(index: RankIndex) -> Iterator[Change]:
    """Each change must be applied before the next is asked for."""
    blocks, on_device = index.blocks, device_limit(index)
    below = max(UNSIZED_BLOCKS, 2 * on_device if index.capacity_tokens else 0)
    if len(blocks.device) > on_device:
        _note_overflow(index, "device", on_device, len(blocks.device))
        yield Cleared(device_only=len(blocks) > len(blocks.device))
    elif (offloaded := blocks.lower_tier_blocks) > below:
        _note_overflow(index, "host and storage", below, offloaded)
        for tier in (Tier.HOST, Tier.STORAGE):
            table = blocks.tiers[tier]
            while table.keys:
                yield Removed(tier, list(islice(reversed(table.keys), STEP_BLOCKS)), timed_out=True)
        blocks.cancel_expiries()
    elif len(blocks.tree) > on_device + below:  # Removed blocks stay in the tree while they have descendants.
        _note_overflow(index, "removed but continued", below, len(blocks))
        yield Cleared(device_only=False)


def _note_overflow(index: RankIndex, kind: str, limit: int, dropped: int) -> None:
    index.status.overflow = kind, limit
    index.status.skipped[SkipReason.OVER_CAPACITY] += dropped
