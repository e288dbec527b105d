"""The histograms that cache ages are counted in."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import add

from kvrouter.events.types import Tier

AGE_BOUNDS_S = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
REUSE_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 256, 1024)
CAPACITY_FACTORS = (1.25, 1.5, 2.0, 3.0, 4.0)
TIERS = tuple(Tier)
"""A tier's place in this is its `level`."""

UNKNOWN_TIME = -math.inf
"""The time of whatever happened before we listened."""
UNKNOWN_AGE = len(AGE_BOUNDS_S) + 1
"""The bucket of ages that count from such a time. It follows the one for all above the last bound."""
_EDGES = (*map(float, AGE_BOUNDS_S), sys.float_info.max)

Piece = tuple[int, int, float]
"""A bucket, the number of keys in it, and the sum of their values."""


def at_age(age_s: float, keys: int) -> Piece:
    bucket = bisect_left(_EDGES, age_s)
    return bucket, keys, age_s * keys if age_s > 0 and bucket != UNKNOWN_AGE else 0.0


def is_one_bucket(age_s: float, other_age_s: float) -> bool:
    return bisect_left(_EDGES, age_s) == bisect_left(_EDGES, other_age_s)


def since_each(times: Sequence[float], start: int, stop: int, now: float) -> list[Piece]:
    """The ages of `times[start:stop]`, which ascend. It takes one step for each bucket."""
    pieces = []
    while start < stop:
        oldest = times[start]
        if oldest == times[stop - 1]:
            pieces.append(at_age(now - oldest, stop - start))
            break
        bucket = bisect_left(_EDGES, now - oldest)
        if bucket == UNKNOWN_AGE:
            end, total = bisect_right(times, oldest, start, stop), 0.0
        else:
            end = bisect_left(times, now - _EDGES[bucket - 1], start + 1, stop) if bucket else stop
            total = max(0.0, now * (end - start) - sum(times[start:end]))
        pieces.append((bucket, end - start, total))
        start = end
    return pieces


class BlockHistogram:
    """Blocks and tokens by bucket, not cumulative."""

    __slots__ = ("blocks", "tokens", "total")

    def __init__(self) -> None:
        self.blocks = [0] * (UNKNOWN_AGE + 1)
        self.tokens = [0] * (UNKNOWN_AGE + 1)
        self.total = 0.0

    def add(self, piece: Piece, blocks_per_key: int, tokens_per_key: int) -> None:
        bucket, keys, total = piece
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
    """Most blocks take one count here in place of three above. `merge` spreads it, so read only a sum."""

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
    """Those that a lower tier still had."""

    def merge(self, other: "Misses") -> None:
        self.recomputed[:] = map(add, self.recomputed, other.recomputed)
        self.loaded[:] = map(add, self.loaded, other.loaded)


class Tally:
    """Each table is by level."""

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
        self.others = Tally()
        """Only for the report: other replicas' hits, those of decode legs, and a shared rank's evictions."""
        self.also_exported = Tally()
        """Only for the series: earlier lives, and our part of a shared rank's evictions."""
        self.unsettled = Tally()
        """Evictions. On a shared rank they wait here until we ask whose they are."""
        self.is_shared = False
        self.flush: Callable[[], None] = lambda: None

    def take_unsettled(self) -> Tally | None:
        """They still count as seen."""
        self.flush()
        if not (self.unsettled.demoted or self.unsettled.dropped):
            return None
        taken = Tally()
        taken.merge(self.unsettled)
        self.others.merge(taken)
        self.unsettled.demoted.clear()
        self.unsettled.dropped.clear()
        return taken

    def add_seen_to(self, total: Tally) -> None:
        """All that has happened in the engine's present life, through whichever replica."""
        self.flush()
        for tally in (self.ours, self.others, self.unsettled):
            total.merge(tally)

    def add_exported_to(self, total: Tally) -> None:
        self.flush()
        total.merge(self.also_exported)
        total.merge(self.ours)
        if not self.is_shared:
            total.merge(self.unsettled)

    def start_incarnation(self) -> None:
        """The engine may have other settings now, so the old figures say nothing of it."""
        if (evictions := self.take_unsettled()) and not self.is_shared:
            self.also_exported.merge(evictions)
        self.also_exported.merge(self.ours)
        self.ours, self.others = Tally(), Tally()
