"""The reply of /admin/cache. Its field names are part of the public interface."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add

from kvrouter.events.types import Tier
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.exporters.cache_verdict import Evidence, Verdict, judge, without_events
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker
from kvrouter.state.ages.tally import AGE_BOUNDS_S, CAPACITY_FACTORS, TIERS, UNKNOWN_AGE, Tally

_NO_USABLE_EVENTS = {WorkerWarning.NO_EVENTS, WorkerWarning.EVENTS_UNREACHABLE, WorkerWarning.NO_MATCH}


@dataclass
class Gain:
    capacity_factor: float
    extra_hit_rate: float
    """How much the tier's own hit rate would rise."""
    saved_prefill_rate: float
    """The part of that which no lower tier serves now."""


@dataclass
class TierReport:
    tier: Tier
    hit_rate: float | None
    hit_tokens: list[int]
    demoted_tokens: list[int]
    dropped_tokens: list[int]
    undated_hit_tokens: int
    undated_evicted_tokens: int
    held_tokens: int
    never_reused_share: float | None
    missed_after_eviction_tokens: int
    gains: list[Gain]
    verdict: Verdict


@dataclass
class WorkerReport:
    id: str
    role: Role
    requests: int
    prompt_tokens: int
    tiers: list[TierReport]


@dataclass
class CacheReport:
    age_bounds_seconds: list[int] = field(default_factory=lambda: list(AGE_BOUNDS_S))
    requests: int = 0
    prompt_tokens: int = 0
    tiers: list[TierReport] = field(default_factory=list)
    """Over the workers that prefill, so that each request counts once."""
    workers: list[WorkerReport] = field(default_factory=list)


@dataclass
class _Group:
    tally: Tally = field(default_factory=Tally)
    held_tokens: Counter[Tier] = field(default_factory=Counter)
    engines: set[str] = field(default_factory=set)
    keeps_cache: bool = False
    hears_events: bool = False

    def add(self, worker: Worker) -> None:
        if worker.ranks and worker.engine.has_prefix_cache(worker.spec.role):
            self.keeps_cache = True
            is_linked = any(rank.state.index.has_live_events for rank in worker.ranks)
            is_warned_of = worker.warnings.keys() & _NO_USABLE_EVENTS
            # A warning of one rank leaves the others to judge by.
            self.hears_events |= not is_warned_of or (
                is_linked and WorkerWarning.NO_MATCH not in is_warned_of
            )
        for state in (rank.state for rank in worker.ranks):
            state.ages.tallies.add_seen_to(self.tally)
            self.engines.add(worker.facts.kind)
            for tier in TIERS:
                self.held_tokens[tier] += state.index.blocks.blocks_in(tier) * state.index.block_size

    def tiers(self) -> list[TierReport]:
        tally = self.tally
        used = {0, *tally.hits, *tally.demoted, *tally.dropped}
        return [
            self._tier(level) for level, tier in enumerate(TIERS) if level in used or self.held_tokens[tier]
        ]

    def _tier(self, level: int) -> TierReport:
        tally, tier, asked = self.tally, TIERS[level], max(1, self.tally.prompt_tokens)
        hits, misses = tally.hits[level].tokens, tally.misses[level]
        demoted, dropped = tally.demoted[level], tally.dropped[level]
        evicted = list(map(add, demoted.ages.tokens, dropped.ages.tokens))
        by_reuses = list(map(add, demoted.reuses.tokens, dropped.reuses.tokens))
        never_reused_share = by_reuses[0] / sum(by_reuses) if any(by_reuses) else None
        # A miss is charged to the worker that evicted the block, so a gain is capped at 1 - hit rate.
        room = 1 - sum(hits) / asked if tally.prompt_tokens else 0.0
        gains = [
            Gain(factor, min(room, (recomputed + loaded) / asked), min(room, recomputed / asked))
            for factor, recomputed, loaded in zip(
                CAPACITY_FACTORS, misses.recomputed, misses.loaded, strict=True
            )
        ]
        evidence = Evidence(
            tier=tier,
            requests=tally.requests,
            hits=hits[:UNKNOWN_AGE],
            evictions=evicted[:UNKNOWN_AGE],
            held=self.held_tokens[tier],
            evicted=sum(evicted),
            never_reused_share=never_reused_share or 0.0,
            hit_rate=sum(hits) / asked,
            any_tier_hit_rate=sum(sum(each.tokens) for each in tally.hits.values()) / asked,
            gains=[gain.extra_hit_rate for gain in gains],
            loaded_rate=misses.loaded[-1] / asked,
        )
        return TierReport(
            tier=tier,
            hit_rate=evidence.hit_rate if tally.prompt_tokens else None,
            hit_tokens=evidence.hits,
            demoted_tokens=demoted.ages.tokens[:UNKNOWN_AGE],
            dropped_tokens=dropped.ages.tokens[:UNKNOWN_AGE],
            undated_hit_tokens=hits[UNKNOWN_AGE],
            undated_evicted_tokens=evicted[UNKNOWN_AGE],
            held_tokens=evidence.held,
            never_reused_share=never_reused_share,
            missed_after_eviction_tokens=misses.recomputed[-1] + misses.loaded[-1],
            gains=gains,
            verdict=judge(evidence, self.engines)
            if self.hears_events or not self.engines
            else without_events(self.engines, self.keeps_cache),
        )


def fill_report(report: CacheReport, workers: Sequence[Worker]) -> Iterator[None]:
    """A generator with one step for each worker. Iterate it to fill `report`."""
    fleet, has_prefill = _Group(), any(worker.spec.role is Role.PREFILL for worker in workers)
    for worker in workers:
        own = _Group()
        own.add(worker)
        requests, tokens = own.tally.requests, own.tally.prompt_tokens
        report.workers.append(WorkerReport(worker.id, worker.spec.role, requests, tokens, own.tiers()))
        if not (has_prefill and worker.spec.role is Role.DECODE):
            fleet.add(worker)
        yield
    report.requests, report.prompt_tokens = fleet.tally.requests, fleet.tally.prompt_tokens
    report.tiers = fleet.tiers()
