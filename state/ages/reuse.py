"""One request's prefix cache hits on a rank, and its misses on blocks that were evicted.

Hit times move when the request is sent, so that requests see them in order. The hits are counted once the
rank has prefilled the prompt. An attempt that fails before then undoes its hits.
"""

from collections.abc import Iterator
from itertools import takewhile
from operator import add
from typing import NamedTuple

from kvrouter.state.ages.runs import BlockRun, Runs
from kvrouter.state.ages.tally import UNKNOWN_AGE, BucketCount, RankTallies, ages_since, at_age
from kvrouter.state.ages.tracker import AgeTracker
from kvrouter.state.index.prefixes import known_depth

HitDepths = tuple[int, int]
"""How many leading keys may count as hits: of cached blocks, and of provisional ones once they are stored."""


class _Miss(NamedTuple):
    evictor: RankTallies
    level: int
    tokens: list[int]
    """The tokens that a tier larger by each of CAPACITY_FACTORS would have kept."""
    is_loaded: bool
    """A lower tier still had them, so they were loaded and not recomputed."""


class PrefixReuse:
    __slots__ = ("_hits", "_keys", "_misses", "_moved", "_sent_at", "_tracker", "depths")

    def __init__(
        self, tracker: AgeTracker, keys: list[int], prompt_tokens: int, depths: HitDepths, now: float
    ) -> None:
        self._tracker = tracker
        self._keys = keys
        self._sent_at = now
        self._hits: list[tuple[int, BucketCount]] = []
        self._misses: list[_Miss] = []
        self._moved: list[tuple[int, int, float | None, int]] = []
        """For `undo`: each range of keys that was hit, with its earlier hit time and reuse count."""
        limit = min(len(keys), (prompt_tokens - 1) // tracker.tokens_per_key)  # The last token never hits.
        most, provisional = depths
        depth = self._hit(most if most < limit else limit)
        provisional = min(provisional, limit) if provisional > depth else depth
        self.depths = depth, provisional
        if provisional < limit and tracker.runs.evictors:
            self._misses += self._find_evicted(provisional, limit)

    def count(self, prompt_tokens: int, is_exported: bool) -> None:
        tracker, (depth, provisional) = self._tracker, self.depths
        if provisional > depth:
            self._hit_provisional(depth, provisional)
        tally = tracker.tallies.ours if is_exported else tracker.tallies.others
        tally.requests += 1
        tally.prompt_tokens += prompt_tokens
        for level, hits in self._hits:
            tally.hits[level].add(hits, tracker.blocks_per_key, tracker.tokens_per_key)
        for evictor, level, tokens, is_loaded in self._misses:
            misses = (evictor.ours if is_exported else evictor.others).misses[level]
            sums = misses.loaded if is_loaded else misses.recomputed
            sums[:] = map(add, sums, tokens)

    def undo(self) -> None:
        for start, stop, hit_at, reuses in self._moved:
            for run in self._runs_between(start, stop):
                if run.reuses and run.stored_at[0] <= self._sent_at:
                    run.reuses -= 1
                    if not run.reuses:
                        run.hit_at = None
                    elif run.reuses == reuses and run.hit_at == self._sent_at:
                        run.hit_at = hit_at

    def _hit(self, limit: int) -> int:
        runs, keys, now, depth = self._tracker.runs, self._keys, self._sent_at, 0
        while depth < limit:
            if (run := runs.heads.get(keys[depth])) is None:
                if keys[depth] not in self._tracker.tree:
                    break
                depth = self._pass_untracked(depth, limit)
                if depth == limit or (run := runs.heads.get(keys[depth])) is None:
                    break
            size = run.held[0]
            is_whole = (
                size == len(run.keys) and depth + size <= limit and run.keys[-1] == keys[depth + size - 1]
            )
            if is_whole and run.hit_at is not None:
                self._hits.append((0, at_age(now - run.hit_at, size)))
            elif size := _cut_to_fit(runs, run, keys, depth, limit):
                self._note_hits(run, size)
            else:
                break
            self._moved.append((depth, depth + size, run.hit_at, run.reuses))
            run.hit_at = now
            run.reuses += 1
            depth += size
        return depth

    def _note_hits(self, run: BlockRun, size: int) -> None:
        now, start = self._sent_at, 0
        for level, held in enumerate(run.held):
            if held > start:
                if run.hit_at is None:
                    self._hits += [(level, each) for each in ages_since(run.stored_at, start, held, now)]
                else:
                    self._hits.append((level, at_age(now - run.hit_at, held - start)))
                if (start := held) == size:
                    return
            if run.cohorts[level]:
                self._misses.append(_miss(self._tracker, run, level, size - start, is_loaded=True))

    def _pass_untracked(self, depth: int, limit: int) -> int:
        """Start tracking restored blocks, and step over assumed ones, which no event will ever mention."""
        runs, tree, keys = self._tracker.runs, self._tracker.tree, self._keys
        end = runs.next_head(keys, depth, known_depth(keys, tree, limit))
        if assumed := len(list(takewhile(tree.assumed.__contains__, keys[depth:end]))):
            self._hits.append((0, (UNKNOWN_AGE, assumed, 0.0)))
        runs.track(keys[depth + assumed : end])
        return depth + assumed

    def _hit_provisional(self, start: int, stop: int) -> None:
        """Count hits, at age 0, on blocks that an earlier request was still prefilling when ours was sent."""
        for run in self._runs_between(start, stop):
            if run.held[0] < len(run.keys):
                return
            self._hits.append((0, at_age(0.0, len(run.keys))))
            run.hit_at = max(self._sent_at, run.stored_at[-1], run.hit_at or self._sent_at)
            run.reuses += 1

    def _runs_between(self, start: int, stop: int) -> Iterator[BlockRun]:
        """Runs cut to fit `keys[start:stop]`, for as far as some tier holds those."""
        runs, keys = self._tracker.runs, self._keys
        if runs.is_abandoned:
            return
        if start and keys[start] not in runs.heads and keys[start] in self._tracker.tree:
            self._tracker.cut_after(keys[start - 1])
        while start < stop and (run := runs.heads.get(keys[start])):
            if not (size := _cut_to_fit(runs, run, keys, start, stop)):
                return
            yield run
            start += size

    def _find_evicted(self, start: int, stop: int) -> list[_Miss]:
        """Misses may count against another rank: had that kept the prefix, we would have routed there."""
        tracker, keys = self._tracker, self._keys
        own = _evicted_by(tracker, keys, start, stop)
        other = tracker.runs.evictors.of_deepest(keys) or tracker
        if other is tracker:
            return own
        return max(
            own,
            _evicted_by(other, keys, start, stop),
            key=lambda found: sum(sum(each.tokens) for each in found),
        )


def _evicted_by(tracker: AgeTracker, keys: list[int], start: int, stop: int) -> list[_Miss]:
    runs, misses, depth = tracker.runs, [], 0
    while depth < stop:
        if (run := runs.heads.get(keys[depth])) is None:
            if keys[depth] not in tracker.tree:
                break
            depth = runs.next_head(keys, depth, stop)
            continue
        size = run.shared(keys, depth, stop)
        if depth + size > start and (lost := size - max(start - depth, *run.held)) > 0:
            misses += [_miss(tracker, run, level, lost) for level, each in enumerate(run.cohorts) if each]
        depth += size
    return misses


def _miss(tracker: AgeTracker, run: BlockRun, level: int, keys: int, is_loaded: bool = False) -> _Miss:
    cohort, tokens = run.cohorts[level], keys * tracker.tokens_per_key
    assert cohort is not None
    kept = [round(share * tokens) for share in tracker.evicted[level].shares_kept(cohort)]
    return _Miss(tracker.tallies, level, kept, is_loaded)


def _cut_to_fit(runs: Runs[AgeTracker], run: BlockRun, keys: list[int], start: int, stop: int) -> int:
    """Cut off what `keys[start:stop]` would not hit. Returns the size that is left, or 0 for no hit."""
    size = min(run.shared(keys, start, stop), max(run.held))
    if 0 < size < len(run.keys):
        runs.split(run, size)
    return size
