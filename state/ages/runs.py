"""Runs: consecutive blocks of a prefix that the same requests have hit, and that so share one hit time.

Only a run's first and last key are indexed, so no operation costs Python time or a dict entry per block.
The garbage collector sees neither runs nor cohorts, which refer to each other: `leave` must part them.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby, islice
from operator import ne
from typing import Generic, TypeVar

from msgspec import Struct

from kvrouter.state.ages.evictors import Evictors
from kvrouter.state.ages.tally import TIERS, UNKNOWN_TIME
from kvrouter.state.ages.untracked import untrack
from kvrouter.state.index.tree import PrefixTree

LONGEST_RUN = 1024
"""In blocks. A key inside a run is found by walking up to the run's first."""
_RUNS_PER_STEP = 256

Owner = TypeVar("Owner")


class Cohort(Struct, eq=False, gc=False):
    """The blocks that a tier evicted at about the same time, and has not stored again."""

    runs: dict["BlockRun", None] = {}
    keys: int = 0


class BlockRun(Struct, eq=False, gc=False):
    keys: "array[int]"
    stored_at: "array[float]"
    """For each key, ascending."""
    held: list[int]
    """By level, how many of the leading keys the tier holds."""
    cohorts: list[Cohort | None]
    """By level, the cohort in which the tier evicted the rest of the keys, if it did."""
    hit_at: float | None = None
    reuses: int = 0

    def __post_init__(self) -> None:
        for each in (self.keys, self.stored_at, self.held, self.cohorts):
            untrack(each)

    def shared(self, keys: Sequence[int], start: int, stop: int) -> int:
        """The length of the run's common prefix with `keys[start:stop]`, which has the same first key."""
        own = self.keys
        most = min(len(own), stop - start)
        if own[most - 1] == keys[start + most - 1]:
            return most
        return bisect_left(range(most), True, 1, key=lambda at: own[at] != keys[start + at])


class Runs(Generic[Owner]):
    """One rank's runs. A key is in one run at most, and a restored key is in none until it is next used."""

    def __init__(self, owner: Owner, tree: PrefixTree, blocks_per_key: int) -> None:
        self.heads: dict[int, BlockRun] = {}
        self.tails: dict[int, BlockRun] = {}
        self.evictors: Evictors[Owner] = Evictors()
        self.members: set[int] | None = set() if blocks_per_key > 1 else None
        """With single-token blocks, the keys that are tracked. Otherwise None, and all are."""
        self.longest = max(2, LONGEST_RUN // blocks_per_key)
        self.is_abandoned = False
        self._owner = owner
        self._tree = tree
        self._blocks_per_key = blocks_per_key

    def add(self, keys: list[int], stored_at: float, levels: Sequence[bool]) -> None:
        for start in range(0, len(keys), self.longest):
            part = keys[start : start + self.longest]
            held = [len(part) * is_held for is_held in levels]
            run = BlockRun(_packed(part), array("d", [stored_at]) * len(part), held, [None] * len(TIERS))
            self.heads[part[0]] = self.tails[part[-1]] = run
        if self.members is not None:
            self.members.update(keys)

    def track(self, keys: list[int]) -> None:
        """Start tracking a chain's announced keys, with unknown store times. No key may be in a run yet."""
        for levels, alike in groupby(keys, self._tree.tiers_holding):
            if any(levels):
                self.add(list(alike), UNKNOWN_TIME, levels)

    def split(self, run: BlockRun, at: int) -> BlockRun:
        """Returns a new run of the keys from `at` on."""
        device, host, storage = run.held
        lower_held = [max(0, device - at), max(0, host - at), max(0, storage - at)]
        lower = BlockRun(
            run.keys[at:], run.stored_at[at:], lower_held, [None] * len(TIERS), run.hit_at, run.reuses
        )
        del run.keys[at:], run.stored_at[at:]
        run.held[:] = [device - lower_held[0], host - lower_held[1], storage - lower_held[2]]
        self.heads[lower.keys[0]] = self.tails[lower.keys[-1]] = lower
        self.tails[run.keys[-1]] = run
        for level, cohort in enumerate(run.cohorts):
            if cohort:
                self.enter(lower, level, cohort)
                if run.held[level] == at:
                    self.leave(run, level)
        return lower

    def isolate(self, run: BlockRun, start: int, stop: int) -> BlockRun:
        if stop < len(run.keys):
            self.split(run, stop)
        return self.split(run, start) if start else run

    def join(self, upper: BlockRun, lower: BlockRun) -> None:
        """Merge a run with its continuation, if only a past eviction had split them."""
        size = len(upper.keys)
        if (
            (upper.hit_at, upper.reuses) == (lower.hit_at, lower.reuses)
            and size + len(lower.keys) <= self.longest
            and not any(upper.cohorts + lower.cohorts)
            and max(upper.held) == size
            and upper.stored_at[-1] <= lower.stored_at[0]
            and all(above == size for above, below in zip(upper.held, lower.held, strict=True) if below)
        ):
            del self.tails[upper.keys[-1]], self.heads[lower.keys[0]]
            self.tails[lower.keys[-1]] = upper
            upper.keys += lower.keys
            upper.stored_at += lower.stored_at
            upper.held[:] = [above + below for above, below in zip(upper.held, lower.held, strict=True)]
            lower.held[:] = [0] * len(TIERS)

    def drop(self, run: BlockRun) -> None:
        """Forget a run that no tier holds."""
        for level, cohort in enumerate(run.cohorts):
            if cohort:
                cohort.keys -= len(run.keys)
                self.leave(run, level)
        del self.heads[run.keys[0]], self.tails[run.keys[-1]]
        if self.members is not None:
            self.members.difference_update(run.keys)

    def prune(self, run: BlockRun) -> None:
        """Forget the run's keys that are neither in a tier nor in an eviction history."""
        if not any(run.cohorts) and (alive := max(run.held)) < len(run.keys):
            self.drop(self.isolate(run, alive, len(run.keys)))

    def enter(self, run: BlockRun, level: int, cohort: Cohort) -> None:
        run.cohorts[level] = cohort
        cohort.runs[run] = None
        self.evictors.note(run.keys[0], self._owner)

    def leave(self, run: BlockRun, level: int) -> None:
        if cohort := run.cohorts[level]:
            cohort.runs.pop(run, None)
            run.cohorts[level] = None
            if not any(run.cohorts):
                self.evictors.forget(run.keys[0], self._owner)

    def next_head(self, keys: list[int], start: int, stop: int) -> int:
        rest = keys[start:stop]
        if self.heads.keys().isdisjoint(rest):
            return stop
        return next(compress(count(start), map(self.heads.__contains__, rest)))

    def locate(self, key: int) -> tuple[BlockRun, int] | None:
        """The run of a key that is in the tree, and its place there."""
        if run := self.tails.get(key):
            return run, len(run.keys) - 1
        heads = self.heads
        for place, ancestor in enumerate(islice(self._lineage(key), self.longest)):
            if ancestor in heads:
                run = heads[ancestor]
                return (run, place) if place < len(run.keys) and run.keys[place] == key else None
        return None

    def ranges_of(
        self, keys: list[int], likely: BlockRun | None, level: int
    ) -> Iterator[tuple[BlockRun, int, int]]:
        """Map announced keys, in any order, to (run, start, stop). The end of `likely` is tried first."""
        done, wanted = 0, _packed(keys)
        while done < len(keys):
            if likely and (held := likely.held[level]) and likely.keys[held - 1] == keys[done]:
                run, place = likely, held - 1
            elif found := self.locate(keys[done]) or self._track_around(keys, done):
                run, place = found
            else:
                done += 1
                continue
            if done + 1 < len(keys) and place + 1 < len(run.keys) and run.keys[place + 1] == keys[done + 1]:
                size = _agreement(run.keys[place:], wanted[done : done + len(run.keys) - place])
            else:
                size = _agreement(run.keys[place::-1], wanted[done : done + place + 1])
                place -= size - 1
            yield run, place, place + size
            done += size

    def free(self) -> Iterator[None]:
        """Free the runs in short steps. Their cohorts cannot be used afterwards."""
        self.is_abandoned, self.members = True, None
        self.tails.clear()
        while self.heads:
            for _ in range(min(_RUNS_PER_STEP, len(self.heads))):
                run = self.heads.popitem()[1]
                for level in range(len(TIERS)):
                    self.leave(run, level)
            yield

    def _lineage(self, key: int) -> Iterator[int]:
        return islice(self._tree.lineage(key), 0, None, self._blocks_per_key)

    def _track_around(self, keys: list[int], at: int) -> tuple[BlockRun, int] | None:
        """Start tracking a key, its ancestors, and those of its descendants that come next in `keys`."""
        last = at
        while last + 1 < len(keys) and self._tree.parents_of([keys[last + 1]]) == [keys[last]]:
            if keys[last + 1] in self.heads:
                break
            last += 1
        chain = []
        for ancestor in self._lineage(keys[last]):
            chain.append(ancestor)
            if ancestor in self.heads:
                break
        chain.reverse()
        above = self.heads.get(chain[0])
        self.track(chain[above.shared(chain, 0, len(chain)) :] if above else chain)
        return self.locate(keys[at])


def _packed(keys: list[int]) -> "array[int]":
    return array("L", keys)  # Several times quicker to fill than "Q", and as wide wherever we run.


def _agreement(own: "array[int]", other: "array[int]") -> int:
    """The length of the common prefix. `other` must not be the longer array."""
    return len(other) if own[: len(other)] == other else next(compress(count(), map(ne, own, other)))
