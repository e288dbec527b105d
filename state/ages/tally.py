"""The histograms that cache ages are counted in."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add

from kvrouter.events.types import Tier

AGE_BOUNDS_S = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
REUSE_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 256, 1024)
CAPACITY_FACTORS = (1.25, 1.5, 2.0, 3.0, 4.0)
TIERS = tuple(Tier)
"""A tier's position in this tuple is called its level."""

UNKNOWN_TIME = -math.inf
"""Stands for the time of anything that happened before we subscribed."""
UNKNOWN_AGE = len(AGE_BOUNDS_S) + 1
"""The bucket for ages that count from UNKNOWN_TIME. It comes after the +Inf bucket."""
_EDGES = (*map(float, AGE_BOUNDS_S), sys.float_info.max)

BucketCount = tuple[int, int, float]
"""A bucket, the number of keys in it, and the sum of their values."""


def at_age(age_s: float, keys: int) -> BucketCount:
    bucket = bisect_left(_EDGES, age_s)
    return bucket, keys, age_s * keys if age_s > 0 and bucket != UNKNOWN_AGE else 0.0


def ages_since(times: Sequence[float], start: int, stop: int, now: float) -> list[BucketCount]:
    """The ages of `times[start:stop]`, which ascend. It takes one step for each bucket."""
    counts = []
    while start < stop:
        oldest = times[start]
        if oldest == times[stop - 1]:
            counts.append(at_age(now - oldest, stop - start))
            break
        bucket = bisect_left(_EDGES, now - oldest)
        if bucket == UNKNOWN_AGE:
            end, total = bisect_right(times, oldest, start, stop), 0.0
        else:
            end = bisect_left(times, now - _EDGES[bucket - 1], start + 1, stop) if bucket else stop
            total = max(0.0, now * (end - start) - sum(times[start:end]))
        counts.append((bucket, end - start, total))
        start = end
    return counts


class BlockHistogram:
    """Blocks and tokens by bucket, not cumulative."""

    __slots__ = ("blocks", "tokens", "total")

    def __init__(self) -> None:
        self.blocks = [0] * (UNKNOWN_AGE + 1)
        self.tokens = [0] * (UNKNOWN_AGE + 1)
        self.total = 0.0

    def add(self, count: BucketCount, blocks_per_key: int, tokens_per_key: int) -> None:
        bucket, keys, total = count
        self.blocks[bucket] += keys * blocks_per_key
        self.tokens[bucket] += keys * tokens_per_key
        self.total += total * blocks_per_key

    def add_age(self, age_s: float, blocks: int, tokens: int) -> None:
        bucket = bisect_left(_EDGES, age_s)
        self.blocks[bucket] += blocks
        self.tokens[bucket] += tokens
        if age_s > 0 and bucket != UNKNOWN_AGE:
            self.total += age_s * blocks

    def merge(self, other: "BlockHistogram") -> None:
        self.blocks[:] = map(add, self.blocks, other.blocks)
        self.tokens[:] = map(add, self.tokens, other.tokens)
        self.total += other.total


@dataclass(slots=True)
class Removals:
    ages: BlockHistogram = field(default_factory=BlockHistogram)
    lifetimes: BlockHistogram = field(default_factory=BlockHistogram)
    reuses: BlockHistogram = field(default_factory=BlockHistogram)
    never_hit: BlockHistogram = field(default_factory=BlockHistogram)
    """Most blocks are never hit, and count once here. Only a merged total has them in the other three."""

    def merge(self, other: "Removals") -> None:
        self.ages.merge(other.ages)
        self.lifetimes.merge(other.lifetimes)
        self.reuses.merge(other.reuses)
        self.ages.merge(other.never_hit)
        self.lifetimes.merge(other.never_hit)
        self.reuses.blocks[0] += sum(other.never_hit.blocks[:UNKNOWN_AGE])
        self.reuses.tokens[0] += sum(other.never_hit.tokens[:UNKNOWN_AGE])


@dataclass(slots=True)
class Misses:
    """Tokens asked for after a tier evicted them, which it would have kept at each of CAPACITY_FACTORS."""

    recomputed: list[int] = field(default_factory=lambda: [0] * len(CAPACITY_FACTORS))
    loaded: list[int] = field(default_factory=lambda: [0] * len(CAPACITY_FACTORS))
    """The tokens that a lower tier still had."""

    def merge(self, other: "Misses") -> None:
        self.recomputed[:] = map(add, self.recomputed, other.recomputed)
        self.loaded[:] = map(add, self.loaded, other.loaded)


class Tally:
    """Hits, evictions and misses by level. An evicted block is demoted if a lower tier has it, or dropped."""

    def __init__(self) -> None:
        self.requests = 0
        self.prompt_tokens = 0
        self.hits: defaultdict[int, BlockHistogram] = defaultdict(BlockHistogram)
        self.demoted: defaultdict[int, Removals] = defaultdict(Removals)
        self.dropped: defaultdict[int, Removals] = defaultdict(Removals)
        self.misses: defaultdict[int, Misses] = defaultdict(Misses)

    def merge(self, other: "Tally") -> None:
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        for level, curve in other.hits.items():
            self.hits[level].merge(curve)
        for ours, theirs in ((self.demoted, other.demoted), (self.dropped, other.dropped)):
            for level, removals in theirs.items():
                ours[level].merge(removals)
        for level, misses in other.misses.items():
            self.misses[level].merge(misses)


class RankTallies:
    """One rank's tallies. Every replica sees each eviction and hit, and only one of them may export it."""

    def __init__(self) -> None:
        self.ours = Tally()
        """The hits and misses of the requests that this replica routed."""
        self.others = Tally()
        """Only for the cache report: other replicas' hits, decode legs' hits, a shared rank's evictions."""
        self.carried_over = Tally()
        """Only for the metrics: earlier incarnations, and our part of a shared rank's evictions."""
        self.unassigned = Tally()
        """Evictions. On a rank that is shared through Redis, they wait here to be assigned to a replica."""
        self.is_shared = False

    def take_unassigned(self) -> Tally | None:
        """Remove and return the waiting evictions. They stay in the cache report."""
        if not (self.unassigned.demoted or self.unassigned.dropped):
            return None
        taken = Tally()
        taken.merge(self.unassigned)
        self.others.merge(taken)
        self.unassigned.demoted.clear()
        self.unassigned.dropped.clear()
        return taken

    def add_seen_to(self, total: Tally) -> None:
        """Add everything from the engine's current incarnation, whichever replica routed it."""
        for tally in (self.ours, self.others, self.unassigned):
            total.merge(tally)

    def add_exported_to(self, total: Tally) -> None:
        total.merge(self.carried_over)
        total.merge(self.ours)
        if not self.is_shared:
            total.merge(self.unassigned)

    def start_incarnation(self) -> None:
        """The engine may have other settings now, so the old figures say nothing of it."""
        if (evictions := self.take_unassigned()) and not self.is_shared:
            self.carried_over.merge(evictions)
        self.carried_over.merge(self.ours)
        self.ours, self.others = Tally(), Tally()
