"""Bounds on a rank's index, for an engine that announces stores and whose removals do not reach us.

We cannot tell which of its blocks are gone, so a tier past its bound is emptied, as after a lost batch.
"""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from kvrouter.events.types import Tier
from kvrouter.state.index.changes import Change, Cleared, Removed

if TYPE_CHECKING:
    from kvrouter.state.rank import RankState

_CAPACITY_FACTOR = 2
# The capacity of a hybrid model allows for all its cache groups, but one group's blocks can fill the pool.
_HYBRID_CAPACITY_FACTOR = 32
UNSIZED_BLOCKS = 4_000_000
"""For a device of unknown capacity, and for the lower tiers, whose capacity no engine reports."""


def device_limit(rank: "RankState") -> int:
    if not rank.capacity_tokens:
        return UNSIZED_BLOCKS
    block_size = min(rank.block_size, rank.reported_block_size or rank.block_size)
    factor = _HYBRID_CAPACITY_FACTOR if rank.is_hybrid else _CAPACITY_FACTOR
    return factor * rank.capacity_tokens // block_size


def trim(rank: "RankState", step: int) -> Iterator[Change]:
    """Each change must be applied before the next is asked for."""
    index, on_device = rank.index, device_limit(rank)
    below = max(UNSIZED_BLOCKS, 2 * on_device if rank.capacity_tokens else 0)
    if len(index.device) > on_device:
        _note(rank, "device", on_device, len(index.device))
        yield Cleared(device_only=len(index) > len(index.device))
    elif (blocks := index.lower_tier_blocks) > below:
        _note(rank, "host and storage", below, blocks)
        for tier in (Tier.HOST, Tier.STORAGE):
            table = index.tiers[tier]
            while table.keys:
                yield Removed(tier, list(islice(reversed(table.keys), step)), timed_out=True)
        index.stop_clocks()
    elif len(index.tree) > on_device + below:  # Removed blocks stay in the tree while they have descendants.
        _note(rank, "removed but continued", below, len(index))
        yield Cleared(device_only=False)


def _note(rank: "RankState", kind: str, limit: int, forgotten: int) -> None:
    rank.overflow = kind, limit
    rank.skipped["over_capacity"] += forgotten
