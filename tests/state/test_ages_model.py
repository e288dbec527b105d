"""Holds the cache ages, which work on runs, to a naive model that keeps a record for each block."""

import math
import random
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

import pytest

from kvrouter.state.ages import runs
from kvrouter.state.ages.tally import AGE_BOUNDS_S, REUSE_BOUNDS, UNKNOWN_AGE, Tally
from kvrouter.state.index.blocks import UNREMOVED_TIER_TTL_S
from kvrouter.state.index.keys import stride_of
from tests.support.publisher import CLEARED, removed, stored
from tests.support.ranks import StoredCopy, feed, new_rank, prompt

MEDIA = ["GPU", "CPU", "STORAGE"]
SEEDS = 6


@dataclass
class Block:
    stored_at: float
    hit_at: float | None = None
    reuses: int = 0
    tiers: set = field(default_factory=set)
    evicted_by: set = field(default_factory=set)


class Model:
    """A block is named by all the tokens up to its end."""

    def __init__(self, block_size):
        self.blocks, self.counts = {}, Counter()
        self.stride = stride_of(block_size)

    def holds(self, name):
        return name in self.blocks and bool(self.blocks[name].tiers)

    def store(self, name, level, now):
        if not self.holds(name):
            self.blocks[name] = Block(now)
        self.blocks[name].tiers.add(level)
        self.blocks[name].evicted_by.discard(level)

    def remove(self, name, level, now):
        block = self.blocks[name]
        block.tiers.remove(level)
        block.evicted_by.add(level)
        if len(name) % self.stride == 0:
            outcome = "demoted" if max(block.tiers, default=0) > level else "dropped"
            self.observe((outcome, level, "ages"), now - (block.hit_at or block.stored_at))
            self.observe((outcome, level, "lifetimes"), now - block.stored_at)
            if block.stored_at > -math.inf:
                self.observe((outcome, level, "reuses"), block.reuses, REUSE_BOUNDS)

    def serve(self, tokens, now):
        is_hit = True
        for end in range(self.stride, len(tokens) + 1, self.stride):
            block = self.blocks.get(tokens[:end], Block(now))
            is_hit = is_hit and bool(block.tiers)
            if is_hit:
                self.observe(("hits", min(block.tiers)), now - (block.hit_at or block.stored_at))
                block.hit_at, block.reuses = now, block.reuses + 1
            for level in block.evicted_by:
                if not block.tiers or (is_hit and level < min(block.tiers)):
                    self.counts["misses", level, "loaded" if is_hit else "recomputed"] += self.stride

    def observe(self, curve, value, bounds=AGE_BOUNDS_S):
        self.counts[*curve, UNKNOWN_AGE if value == math.inf else bisect_left(bounds, value)] += self.stride
        self.counts[*curve, "sum"] += 0 if value == math.inf else value * self.stride


def counts_of(rank):
    tally, counts = Tally(), Counter()
    rank.ages.tallies.add_exported_to(tally)
    curves = {("hits", level): curve for level, curve in tally.hits.items()}
    for outcome in ("demoted", "dropped"):
        for level, removals in getattr(tally, outcome).items():
            curves |= {
                (outcome, level, name): getattr(removals, name) for name in ("ages", "lifetimes", "reuses")
            }
    for name, curve in curves.items():
        assert curve.tokens == [blocks * rank.index.block_size for blocks in curve.blocks]
        counts.update({(*name, bucket): tokens for bucket, tokens in enumerate(curve.tokens)})
        counts[*name, "sum"] = round(curve.total * rank.index.block_size, 6)
    for level, misses in tally.misses.items():
        counts["misses", level, "loaded"] = misses.loaded[-1]
        counts["misses", level, "recomputed"] = misses.recomputed[-1]
    return +counts


class Script:
    def __init__(self, seed, engine, block_size, capacity_tokens):
        self.chance, self.size, self.now = random.Random(seed), block_size, 1.0
        self.rank = new_rank(engine, block_size=block_size, capacity_tokens=capacity_tokens)
        self.model, self.hashes = Model(block_size), {}

    def path(self):
        # Single tokens go in steps of 7, so that events begin and end inside a stride.
        steps = self.chance.choices([0, 1], [5, 1], k=self.chance.randint(1, 14))
        return tuple(token for token in steps for _ in range(7 if self.size == 1 else self.size))

    def some_of_a_path(self):
        tokens = self.path()
        names = [tokens[:end] for end in range(self.size, len(tokens) + 1, self.size)]
        return names[self.chance.choice([0, len(names) - 1, self.chance.randrange(len(names))]) :]

    def hashes_of(self, names):
        return [self.hashes.setdefault(name, len(self.hashes) + 1) for name in names]

    def store(self):
        names, level = self.some_of_a_path(), self.chance.choice([0, 0, 0, 1, 1, 2])
        parent = names[0][: -self.size]
        if level and self.chance.random() < 0.5:
            names = [name for name in names if self.model.holds(name)]
            event = stored(self.hashes_of(names), [], None, self.size, medium=MEDIA[level])
        elif not parent or self.model.holds(parent):
            parent_hash = self.hashes[parent] if parent else None
            tokens = names[-1][len(parent) :]
            event = stored(self.hashes_of(names), tokens, parent_hash, self.size, medium=MEDIA[level])
        else:
            return
        feed(self.rank, event, now=self.now)
        for name in names:
            self.model.store(name, level, self.now)

    def remove(self):
        level, blocks = self.chance.choice([0, 0, 0, 1, 1, 2]), self.model.blocks
        names = [name for _ in range(2) for name in self.some_of_a_path()[:: self.chance.choice([1, -1, -1])]]
        names = [name for name in dict.fromkeys(names) if name in blocks and level in blocks[name].tiers]
        feed(self.rank, removed(*self.hashes_of(names), medium=MEDIA[level]), now=self.now)
        for name in names:
            self.model.remove(name, level, self.now)

    def evict_one_by_one(self):
        blocks = self.model.blocks
        for name in self.some_of_a_path()[::-1][:6]:
            if name in blocks and 0 in blocks[name].tiers:
                self.now += self.chance.choice([0, 0.25, 0.25, 3])
                feed(self.rank, removed(self.hashes[name]), now=self.now)
                self.model.remove(name, 0, self.now)

    def request(self):
        tokens, is_served = self.path(), self.chance.random() < 0.8
        entry = self.rank.book(prompt([*tokens, 9]), self.now, (1, 0.1), (len(tokens), 0))
        if is_served and entry.keys:
            self.rank.load.prefilled(entry, self.now + 0.25)
            self.model.serve(tokens, self.now)
        self.rank.load.release(entry, self.now + 0.25)

    def restore(self):
        list(self.rank.restore_from(StoredCopy(self.rank).restore()))
        self.model.blocks = {
            name: Block(-math.inf, tiers=old.tiers) for name, old in self.model.blocks.items()
        }

    def play(self, steps):
        for _ in range(steps):
            self.now += self.chance.choice([0, 0.5, 1, 1, 3, 40])
            self.chance.choice([self.store, self.store, self.remove, self.evict_one_by_one, self.request])()


@pytest.fixture(params=[3, runs.LONGEST_RUN], autouse=True)
def longest_run(request, monkeypatch):
    monkeypatch.setattr(runs, "LONGEST_RUN", request.param)


def without_misses(counts):
    return {name: count for name, count in counts.items() if name[0] != "misses"}


@pytest.mark.parametrize("block_size", [4, 1])
def test_every_count_and_sum_is_that_of_the_model(block_size):
    for seed in range(SEEDS):
        script = Script(seed, "sglang", block_size, capacity_tokens=10**6)
        script.play(250)
        ours, expected = counts_of(script.rank), +script.model.counts
        assert without_misses(ours) == without_misses(expected), seed
        # Only the device is so large here that it forgets nothing that it evicted.
        for outcome in ("loaded", "recomputed"):
            assert ours["misses", 0, outcome] == expected["misses", 0, outcome], seed


def test_restored_blocks_have_no_age_until_they_are_hit():
    for seed in range(SEEDS):
        script = Script(seed, "sglang", 4, capacity_tokens=None)
        for _ in range(4):
            script.play(60)
            script.restore()
        assert without_misses(counts_of(script.rank)) == without_misses(+script.model.counts), seed
        assert script.model.counts["hits", 0, UNKNOWN_AGE] > 0


class UnrulyScript(Script):
    """Also what the model leaves out: overlapping requests, orphans, chunks, flushes and time limits."""

    def __init__(self, seed, engine, block_size):
        super().__init__(seed, engine, block_size, capacity_tokens=None)
        self.running = []

    def store(self):
        names, medium = self.some_of_a_path(), self.chance.choice([MEDIA[0], *MEDIA])
        parent, hashes, size = names[0][: -self.size], self.hashes_of(names), self.size
        tokens = names[-1][len(parent) :]
        if medium != "GPU" and self.chance.random() < 0.6:
            hashes, size, tokens = hashes[-1:], len(tokens), self.chance.choice([tokens, []])
        event = stored(hashes, tokens, self.hashes_of([parent])[0] if parent else None, size, medium=medium)
        feed(self.rank, event, now=self.now)

    def remove(self):
        names = self.some_of_a_path()[:: self.chance.choice([1, -1, -2])]
        feed(self.rank, removed(*self.hashes_of(names), medium=self.chance.choice(MEDIA[:2])), now=self.now)

    def evict_one_by_one(self):
        for engine_hash in self.hashes_of(self.some_of_a_path()[::-1][:6]):
            feed(self.rank, removed(engine_hash), now=self.now)

    def request(self):
        rank, asked, fate = self.rank, prompt([*self.path(), 9]), self.chance.random()
        self.running.append(rank.book(asked, self.now, (1, 0.1), rank.ages.hit_depths(asked)))
        if len(self.running) > 3:
            entry = self.running.pop(self.chance.randrange(4))
            if fate < 0.6:
                rank.load.prefilled(entry, self.now)
            rank.load.release(entry, self.now)
        if fate > 0.98:
            feed(rank, CLEARED, now=self.now)
        elif fate > 0.96:
            self.restore()
        rank.tick(self.now + UNREMOVED_TIER_TTL_S * (fate < 0.05))

    def audit(self):
        kept, tree = self.rank.ages.tracker.runs, self.rank.index.tree
        every_key, evicted_keys = [], Counter()
        assert {run.keys[-1]: run for run in kept.heads.values()} == kept.tails
        for head, run in kept.heads.items():
            every_key += run.keys
            assert run.keys[0] == head
            assert any(run.cohorts) or max(run.held) == len(run.keys), "nothing would ever free it"
            assert any(run.cohorts) == (head in kept.evictors.table)
            for place, key in enumerate(run.keys):
                assert tuple(place < held for held in run.held) == tree.tiers_holding(key)
            evicted_keys.update(
                {
                    cohort: len(run.keys) - held
                    for cohort, held in zip(run.cohorts, run.held, strict=True)
                    if cohort
                }
            )
        assert len(every_key) == len(set(every_key))
        assert kept.members in (None, set(every_key))
        assert all(cohort.keys == count for cohort, count in evicted_keys.items())


@pytest.mark.parametrize("shape", [("vllm", 4), ("sglang", 4), ("sglang", 1)])
def test_the_runs_agree_with_the_index_whatever_happens(shape):
    for seed in range(SEEDS):
        script = UnrulyScript(seed, *shape)
        for _ in range(60):
            script.play(4)
            script.audit()
