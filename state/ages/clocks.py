"""Keeps a rank's runs in step with its index, and counts what is evicted."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import takewhile

from events.types import Tier
from state.ages.evicted import Evicted
from state.ages.runs import LONGEST_RUN, Run, Runs
from state.ages.tally import REUSE_BOUNDS, TIERS, UNKNOWN, Books, Removals, at_age, since_each
from state.keys import stride_of
from state.tree import PrefixTree

_LEVELS = {tier: level for level, tier in enumerate(TIERS)}
_ONLY = [[each is tier for each in TIERS] for tier in TIERS]


class Clocks:
    """Where blocks are single tokens, it follows those that prompts are matched by: one in each stride."""

    def __init__(
        self, tree: PrefixTree, block_size: int, books: Books, blocks_of: Callable[[Tier], int]
    ) -> None:
        """`blocks_of` gives a tier's capacity, or failing that what it holds."""
        self.tree = tree
        self.books = books
        self.tokens_per_key = stride_of(block_size)
        self.blocks_per_key = self.tokens_per_key // block_size
        self.runs = Runs(self, tree, self.blocks_per_key)
        self.evicted = [Evicted(self.runs, level) for level in range(len(TIERS))]
        self._blocks_of = blocks_of
        self._evicting: list[Run | None] = [None] * len(TIERS)

    def storing(self, parent: int | None, keys: list[int], tier: Tier, now: float) -> None:
        """The tree is about to get a copy of this chain."""
        runs, level = self.runs, _LEVELS[tier]
        if runs.members is not None:
            parent, keys = self._strides(parent, keys, runs.members)
        if not keys:
            return
        if parent is not None and keys[0] not in runs.heads:
            if (above := runs.tails.get(parent)) is None:
                self.cut_after(parent)
            elif len(keys) == 1 and keys[0] not in self.tree and self._append(above, keys[0], level, now):
                return
        self._store_chain(parent, keys, level, now)

    def copied(self, keys: list[int], tier: Tier) -> None:
        """The tree has got a copy of these, which another tier holds."""
        level = _LEVELS[tier]
        for run, start, stop in self.runs.stretches(self._followed(keys), None, level):
            self._hold(run, start, min(stop, max(run.held)), level)

    def losing(self, keys: list[int], tier: Tier, now: float | None) -> None:
        """The tier is about to lose these. Without a time, it is not an eviction."""
        level = _LEVELS[tier]
        run = self._evicting[level]
        if self.runs.members is not None:
            keys = self._followed(keys)
        if run and 0 < len(keys) <= (held := run.held[level]):
            # Engines work through a run from its end, mostly a block or two at a time.
            start = held - len(keys)
            if run.keys[start] == keys[-1] and (
                len(keys) == 1 or run.keys[start:held].tolist() == keys[::-1]
            ):
                self._remove(run, start, held, level, now)
                return
        for found, start, stop in self.runs.stretches(keys, run, level):
            if start < (stop := min(stop, found.held[level])):
                self._evicting[level] = found
                self._remove(found, start, stop, level, now)

    def _followed(self, keys: list[int]) -> list[int]:
        members = self.runs.members
        return keys if members is None else list(filter(members.__contains__, keys))

    def _strides(
        self, parent: int | None, keys: list[int], members: set[int]
    ) -> tuple[int | None, list[int]]:
        """The keys that end a stride, and the one before them."""
        past, before, step = 0, None, self.blocks_per_key
        for ancestor in () if parent is None else self.tree.lineage(parent):
            if ancestor in members:
                before = ancestor if past < step else None
                break
            past += 1
        return before, keys[step - 1 - past % step :: step]

    def cut_after(self, key: int) -> None:
        """Make it the last of its run, so that each of its children is the first of one or in none."""
        if (found := self.runs.locate(key)) and found[1] + 1 < len(found[0].keys):
            self.runs.split(found[0], found[1] + 1)

    def _append(self, run: Run, key: int, level: int, now: float) -> bool:
        """Each generated block comes by itself, and would be too costly as a run of its own."""
        keys, runs = run.keys, self.runs
        if not (
            run.held[level] == len(keys) < LONGEST_RUN
            and run.hit_at is None
            and run.stored_at[-1] <= now
            and not any(run.cohorts)
        ):
            return False
        runs.tails[key] = runs.tails.pop(keys[-1])
        keys.append(key)
        run.stored_at.append(now)
        run.held[level] += 1
        if runs.members is not None:
            runs.members.add(key)
        return True

    def _store_chain(self, parent: int | None, keys: list[int], level: int, now: float) -> None:
        runs, tree = self.runs, self.tree
        done = new_from = 0
        while done < len(keys):
            if run := runs.heads.get(keys[done]):
                shared, alive = run.shared(keys, done, len(keys)), max(run.held)
                if alive < shared < len(run.keys):
                    runs.split(run, shared)
                if alive < shared:  # Stored again after its last copy went, a block starts a new life.
                    runs.drop(runs.split(run, alive) if alive else run)
                if alive := min(alive, shared):
                    self._add_new(parent, keys, new_from, done, level, now)
                    self._hold(run, 0, alive, level)
                    self._join(keys[done - 1] if done else parent, keys[done])
                    new_from = done + alive
                done += shared
            elif keys[done] not in tree:
                done = runs.next_head(keys, done, len(keys))
            elif tree.is_announced(keys[done]):
                runs.adopt(
                    list(takewhile(tree.is_announced, keys[done : runs.next_head(keys, done, len(keys))]))
                )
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

    def _hold(self, run: Run, start: int, stop: int, level: int) -> None:
        if stop <= max(start, run.held[level]):
            return
        if start > run.held[level]:
            run, stop = self.runs.split(run, start), stop - start
        if cohort := run.cohorts[level]:
            cohort.keys -= stop - run.held[level]
            if stop == len(run.keys):
                self.runs.leave(run, level)
        run.held[level] = stop

    def _remove(self, run: Run, start: int, stop: int, level: int, now: float | None) -> None:
        runs, evicted = self.runs, self.evicted[level]
        if now is not None and evicted.room <= 0:
            evicted.open_cohort(self._blocks_of(TIERS[level]) // self.blocks_per_key)
        cohort = None if now is None else evicted.newest
        if stop < len(run.keys) and (stop < run.held[level] or run.cohorts[level] is not cohort):
            runs.split(run, stop)
        held = run.held
        held[level] = start
        if now is None:
            runs.tidy(run)
            return
        if run.cohorts[level] is None:
            runs.enter(run, level, evicted.newest)
        evicted.newest.keys += stop - start
        evicted.room -= stop - start
        if now != UNKNOWN:
            unsettled = self.books.unsettled
            kept_below = held[2] if level or held[2] > held[1] else held[1]
            if kept_below > start:
                self._count(unsettled.demoted[level], run, start, min(stop, kept_below), now)
                start = kept_below
            if start < stop:
                self._count(unsettled.dropped[level], run, start, stop, now)
        if not any(held):
            del run.stored_at[:]

    def _count(self, removals: Removals, run: Run, start: int, stop: int, now: float) -> None:
        blocks, tokens = self.blocks_per_key, self.tokens_per_key
        for piece in since_each(run.stored_at, start, stop, now):
            removals.lifetimes.add(piece, blocks, tokens)
            if run.hit_at is None:
                removals.ages.add(piece, blocks, tokens)
        if run.hit_at is not None:
            removals.ages.add(at_age(now - run.hit_at, stop - start), blocks, tokens)
        # Of a block that was stored before we listened, we may have missed any number of hits.
        dated = stop - (
            bisect_right(run.stored_at, UNKNOWN, start, stop) if run.stored_at[start] == UNKNOWN else start
        )
        removals.reuses.add(
            (bisect_left(REUSE_BOUNDS, run.reuses), dated, run.reuses * dated), blocks, tokens
        )
