"""Observes a rank's blocks: keeps the store and hit times in step with the index, and counts evictions."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import takewhile

from kvrouter.events.types import DEVICE, Tier
from kvrouter.state.ages.eviction_history import EvictionHistory
from kvrouter.state.ages.runs import BlockRun, Runs
from kvrouter.state.ages.tally import (
    REUSE_BOUNDS,
    TIERS,
    UNKNOWN_TIME,
    RankTallies,
    Removals,
    ages_since,
)
from kvrouter.state.index.keys import stride_of
from kvrouter.state.index.tree import PrefixTree

_LEVELS = {tier: level for level, tier in enumerate(TIERS)}
_NO_COHORTS = [None] * len(TIERS)
_ONLY = [[each is tier for each in TIERS] for tier in TIERS]


class AgeTracker:
    """A `BlockObserver`. With single-token blocks, it tracks only the last key of each stride."""

    def __init__(
        self, tree: PrefixTree, block_size: int, tallies: RankTallies, blocks_of: Callable[[Tier, int], int]
    ) -> None:
        """`blocks_of` gives a tier's capacity, or if unknown, the blocks held plus those now leaving."""
        self.tree = tree
        self.tallies = tallies
        self.tokens_per_key = stride_of(block_size)
        self.blocks_per_key = self.tokens_per_key // block_size
        self.runs: Runs[AgeTracker] = Runs(self, tree, self.blocks_per_key)
        self.evicted = [EvictionHistory(self.runs, level) for level in range(len(TIERS))]
        self._blocks_of = blocks_of
        self._demoted, self._dropped = tallies.unassigned.demoted, tallies.unassigned.dropped
        self._evicting: list[BlockRun | None] = [None] * len(TIERS)

    def extending(self, parents: list[int], keys: list[int], now: float) -> None:
        """A generated block simply lengthens the run that it continues, unless that run has a past."""
        runs = self.runs
        tails = runs.tails if runs.members is None else {}
        for parent, key, is_known in zip(parents, keys, list(self.tree.has(keys)), strict=True):
            if (
                (run := tails.get(parent))
                and run.hit_at is None
                and run.held[0] == len(run.keys) < runs.longest
                and run.stored_at[-1] <= now
                and run.cohorts == _NO_COHORTS
                and not (is_known or key in runs.heads)
            ):
                tails[key] = tails.pop(parent)
                run.keys.append(key)
                run.stored_at.append(now)
                run.held[0] += 1
            else:
                self.storing(parent, [key], DEVICE, now)

    def storing(self, parent: int | None, keys: list[int], tier: Tier, now: float) -> None:
        runs = self.runs
        if runs.members is not None:
            parent, keys = self._strides(parent, keys, runs.members)
        if keys:
            if parent is not None and keys[0] not in runs.heads:
                self.cut_after(parent)
            self._store_chain(parent, keys, _LEVELS[tier], now)

    def copied(self, keys: list[int], tier: Tier) -> None:
        runs, level = self.runs, _LEVELS[tier]
        for run, start, stop in runs.ranges_of(self._tracked(keys), None, level):
            if (dead_from := max(start, *run.held)) < stop:  # A chunk can bring back evicted blocks.
                runs.drop(dead := runs.isolate(run, dead_from, stop))
                runs.track(dead.keys.tolist())
            self._hold(run, start, min(stop, dead_from), level)

    def losing(self, keys: list[int], tier: Tier, now: float | None) -> None:
        level, keys = _LEVELS[tier], self._tracked(keys)
        run = self._evicting[level]
        if now is None:
            # Track all keys first. Doing so later could revive an ancestor that has just left its run.
            list(self.runs.ranges_of(keys, run, level))
        for found, start, stop in self.runs.ranges_of(keys, run, level):
            if start < (stop := min(stop, found.held[level])):
                self._evicting[level] = found
                self._remove(found, start, stop, level, now, len(keys))

    def _tracked(self, keys: list[int]) -> list[int]:
        members = self.runs.members
        return keys if members is None else list(filter(members.__contains__, keys))

    def _strides(
        self, parent: int | None, keys: list[int], members: set[int]
    ) -> tuple[int | None, list[int]]:
        """The tracked key before this chain, and those keys of the chain that end a stride."""
        past, before, step = 0, None, self.blocks_per_key
        for ancestor in () if parent is None else self.tree.lineage(parent):
            if ancestor in members:
                before = ancestor if past < step else None
                break
            past += 1
        return before, keys[step - 1 - past % step :: step]

    def cut_after(self, key: int) -> None:
        """Split the key's run after it, so that any tracked child of the key starts a run."""
        if (found := self.runs.locate(key)) and found[1] + 1 < len(found[0].keys):
            self.runs.split(found[0], found[1] + 1)

    def _store_chain(self, parent: int | None, keys: list[int], level: int, now: float) -> None:
        runs, tree = self.runs, self.tree
        done = new_from = 0
        while done < len(keys):
            if run := runs.heads.get(keys[done]):
                shared, alive = run.shared(keys, done, len(keys)), max(run.held)
                if alive < shared:  # A block that is stored again after its last copy went starts at age 0.
                    runs.drop(runs.isolate(run, alive, shared))
                if alive := min(alive, shared):
                    self._add_new(parent, keys, new_from, done, level, now)
                    self._hold(run, 0, alive, level)
                    self._join(keys[done - 1] if done else parent, keys[done])
                    new_from = done + alive
                done += shared
            elif keys[done] not in tree:
                done = runs.next_head(keys, done, len(keys))
            elif tree.is_announced(keys[done]):
                untracked = keys[done : runs.next_head(keys, done, len(keys))]
                runs.track(list(takewhile(tree.is_announced, untracked)))
            else:
                done += 1
        self._add_new(parent, keys, new_from, done, level, now)

    def _add_new(
        self, parent: int | None, keys: list[int], start: int, stop: int, level: int, now: float
    ) -> None:
        if start < stop:
            self.runs.add(keys[start:stop], now, _ONLY[level])
            self._join(keys[start - 1] if start else parent, keys[start])

    def _join(self, parent: int | None, key: int) -> None:
        if parent is not None and (upper := self.runs.tails.get(parent)):
            self.runs.join(upper, self.runs.heads[key])

    def _hold(self, run: BlockRun, start: int, stop: int, level: int) -> None:
        """Record that a tier now holds `run.keys[start:stop]`."""
        if stop <= max(start, run.held[level]):
            return
        if start > run.held[level]:
            run, stop = self.runs.split(run, start), stop - start
        if cohort := run.cohorts[level]:
            cohort.keys -= stop - run.held[level]
            if stop == len(run.keys):
                self.runs.leave(run, level)
        run.held[level] = stop

    def _remove(
        self, run: BlockRun, start: int, stop: int, level: int, now: float | None, leaving: int
    ) -> None:
        evicted, held = self.evicted[level], run.held
        if now is None:
            if stop < len(run.keys):
                self.runs.prune(self.runs.split(run, stop))
            run.held[level] = start
            self.runs.prune(run)
            return
        if stop < held[level] or run.cohorts[level] is not evicted.newest or evicted.room <= 0:
            self._enter_newest(run, stop, level, leaving)
            held = run.held
        held[level] = start
        evicted.newest.keys += stop - start
        evicted.room -= stop - start
        if now != UNKNOWN_TIME:
            kept_below = held[2] if level or held[2] > held[1] else held[1]
            if kept_below <= start:
                self._count(self._dropped[level], run, start, stop, now)
            else:
                self._count(self._demoted[level], run, start, min(stop, kept_below), now)
                if kept_below < stop:
                    self._count(self._dropped[level], run, kept_below, stop, now)
        if not (start or any(held)):
            del run.stored_at[:]

    def _enter_newest(self, run: BlockRun, stop: int, level: int, leaving: int) -> None:
        """Put the run's keys before `stop` in the tier's newest cohort."""
        evicted = self.evicted[level]
        if evicted.room <= 0:
            blocks = self._blocks_of(TIERS[level], leaving * self.blocks_per_key)
            evicted.open_cohort(blocks // self.blocks_per_key)
        if stop < len(run.keys):
            self.runs.split(run, stop)
        self.runs.enter(run, level, evicted.newest)

    def _count(self, removals: Removals, run: BlockRun, start: int, stop: int, now: float) -> None:
        stored_at, keys = run.stored_at, stop - start
        blocks, tokens = self.blocks_per_key, self.tokens_per_key
        lifetimes = removals.never_hit if run.hit_at is None else removals.lifetimes
        if (oldest := stored_at[start]) == stored_at[stop - 1]:
            lifetimes.add_age(now - oldest, keys * blocks, keys * tokens)
        else:
            for count in ages_since(stored_at, start, stop, now):
                lifetimes.add(count, blocks, tokens)
        if run.hit_at is not None:
            removals.ages.add_age(now - run.hit_at, keys * blocks, keys * tokens)
            if oldest == UNKNOWN_TIME:  # We may have missed any number of its hits.
                keys = stop - bisect_right(stored_at, UNKNOWN_TIME, start, stop)
            removals.reuses.add(
                (bisect_left(REUSE_BOUNDS, run.reuses), keys, run.reuses * keys), blocks, tokens
            )
