"""What one request finds in a rank's cache.

Clocks move as it is sent, so that requests find them in order. It is counted once the rank has its prompt,
and an attempt that fails before then puts the clocks back.
"""

from collections.abc import Iterator
from itertools import takewhile

from state.ages.clocks import Clocks
from state.ages.runs import Run
from state.ages.tally import UNDATED, Books, Piece, Tally, at_age, since_each
from state.prefixes import known_depth

_Miss = tuple[Books, int, list[int]]
"""Whose eviction it was, the level, and the tokens that each of CAPACITY_FACTORS would have kept."""


class Visit:
    __slots__ = (
        "_clocks",
        "_earlier",
        "_hits",
        "_keys",
        "_loaded",
        "_recomputed",
        "_sent_at",
        "depth",
        "promised",
    )

    def __init__(
        self, clocks: Clocks, keys: list[int], limit: int, most: int, promised: int, now: float
    ) -> None:
        """Of the `limit` keys that it asks for, `most` may hit. Earlier requests are storing `promised`."""
        self._clocks = clocks
        self._keys = keys
        self._sent_at = now
        self._hits: list[tuple[int, Piece]] = []
        self._earlier: list[tuple[int, int, float | None]] = []
        self._loaded: list[_Miss] = []
        self._recomputed: list[_Miss] = []
        self.depth = self._hit(most)
        self.promised = promised = max(promised, self.depth)
        if promised < limit and clocks.runs.evictors:
            self._recomputed = self._find_evicted(promised, limit)

    @property
    def reach(self) -> tuple[int, int]:
        return self.depth, self.promised

    def count(self, prompt_tokens: int, is_exported: bool) -> None:
        clocks = self._clocks
        if self.promised > self.depth:
            self._hit_promised()
        for tally in _tallies(clocks.books, is_exported):
            tally.requests += 1
            tally.prompt_tokens += prompt_tokens
            for level, piece in self._hits:
                tally.hits[level].add(piece, clocks.blocks_per_key, clocks.tokens_per_key)
        for misses in (self._loaded, self._recomputed):
            for books, level, tokens in misses:
                for tally in _tallies(books, is_exported):
                    sums = (
                        tally.misses[level].loaded
                        if misses is self._loaded
                        else tally.misses[level].recomputed
                    )
                    sums[:] = map(sum, zip(sums, tokens, strict=True))

    def take_back(self) -> None:
        for start, stop, hit_at in self._earlier:
            for run in self._runs_between(start, stop):
                if run.reuses and run.stored_at[0] <= self._sent_at:
                    run.reuses -= 1
                    if run.hit_at == self._sent_at or not run.reuses:
                        run.hit_at = hit_at if run.reuses else None

    def _hit(self, limit: int) -> int:
        runs, keys, now, depth = self._clocks.runs, self._keys, self._sent_at, 0
        while depth < limit:
            if (run := runs.heads.get(keys[depth])) is None:
                if keys[depth] not in self._clocks.tree:
                    break
                depth = self._pass_unfollowed(depth, limit)
                if depth == limit or (run := runs.heads.get(keys[depth])) is None:
                    break
            if not (size := min(run.shared(keys, depth, limit), max(run.held))):
                break
            if size < len(run.keys):
                runs.split(run, size)
            self._note_hits(run, size)
            self._earlier.append((depth, depth + size, run.hit_at))
            run.hit_at = now
            run.reuses += 1
            depth += size
        return depth

    def _note_hits(self, run: Run, size: int) -> None:
        clocks, start = self._clocks, 0
        for level, held in enumerate(run.held):
            if held > start:
                if run.hit_at is None:
                    self._hits += [
                        (level, each) for each in since_each(run.stored_at, start, held, self._sent_at)
                    ]
                else:
                    self._hits.append((level, at_age(self._sent_at - run.hit_at, held - start)))
                if (start := held) == size:
                    return
            if run.cohorts[level]:
                self._loaded.append(_miss(clocks, run, level, size - start))

    def _pass_unfollowed(self, depth: int, limit: int) -> int:
        """Adopt restored blocks, and step over assumed ones, of which no event will ever tell."""
        runs, tree, keys = self._clocks.runs, self._clocks.tree, self._keys
        end = runs.next_head(keys, depth, known_depth(keys, tree, limit))
        if assumed := len(list(takewhile(tree.assumed.__contains__, keys[depth:end]))):
            self._hits.append((0, (UNDATED, assumed, 0.0)))
        runs.adopt(keys[depth + assumed : end])
        return depth + assumed

    def _hit_promised(self) -> None:
        """It has waited in the engine for blocks that an earlier request was storing when it was sent."""
        for run in self._runs_between(self.depth, self.promised):
            if run.held[0] < len(run.keys):
                return
            self._hits.append((0, at_age(0.0, len(run.keys))))
            run.hit_at = max(self._sent_at, run.stored_at[-1], run.hit_at or self._sent_at)
            run.reuses += 1

    def _runs_between(self, start: int, stop: int) -> Iterator[Run]:
        """Runs cut to fit `keys[start:stop]`, for as far as some tier holds those."""
        runs, keys = self._clocks.runs, self._keys
        if runs.is_abandoned:
            return
        if start and keys[start] not in runs.heads and keys[start] in self._clocks.tree:
            self._clocks.cut_after(keys[start - 1])
        while start < stop and (run := runs.heads.get(keys[start])):
            if not (size := min(run.shared(keys, start, stop), max(run.held))):
                return
            if size < len(run.keys):
                runs.split(run, size)
            yield run
            start += size

    def _find_evicted(self, start: int, stop: int) -> list[_Miss]:
        """Had another rank kept the prompt, the request would have gone there."""
        clocks, keys = self._clocks, self._keys
        own = _evicted_by(clocks, keys, start, stop)
        other = next(filter(None, map(clocks.runs.evictors.get, reversed(keys))), clocks)
        if other is clocks:
            return own
        return max(
            own, _evicted_by(other, keys, start, stop), key=lambda found: sum(sum(each[2]) for each in found)
        )


def _evicted_by(clocks: Clocks, keys: list[int], start: int, stop: int) -> list[_Miss]:
    runs, misses, depth = clocks.runs, [], 0
    while depth < stop:
        if (run := runs.heads.get(keys[depth])) is None:
            if keys[depth] not in clocks.tree:
                break
            depth = runs.next_head(keys, depth, stop)
            continue
        size = run.shared(keys, depth, stop)
        if depth + size > start and (lost := size - max(start - depth, *run.held)) > 0:
            misses += [_miss(clocks, run, level, lost) for level, each in enumerate(run.cohorts) if each]
        depth += size
    return misses


def _miss(clocks: Clocks, run: Run, level: int, keys: int) -> _Miss:
    cohort, tokens = run.cohorts[level], keys * clocks.tokens_per_key
    assert cohort is not None
    return clocks.books, level, [round(share * tokens) for share in clocks.evicted[level].shares_kept(cohort)]


def _tallies(books: Books, is_exported: bool) -> tuple[Tally, ...]:
    return (books.seen, books.exported) if is_exported else (books.seen,)
