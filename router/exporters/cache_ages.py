"""The cache ages as Prometheus series, by worker."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from kvrouter.router.workers.worker import Worker
from kvrouter.state.ages.tally import (
    AGE_BOUNDS_S,
    REUSE_BOUNDS,
    TIERS,
    UNKNOWN_AGE,
    BlockHistogram,
    Removals,
    Tally,
)
from kvrouter.state.ages.untracked import untrack

_AGE_LABELS = [*map(str, AGE_BOUNDS_S), "+Inf"]
_WHOSE = ["worker", "role"]
_EVENT = [*_WHOSE, "event", "tier", "outcome"]
_REMOVAL = [*_WHOSE, "tier", "outcome"]


class CacheAgeFamilies:
    """Call `add` for each worker, pausing between them, and then take `families`."""

    def __init__(self) -> None:
        self._ages = HistogramMetricFamily(
            "kvrouter_kv_age_seconds", "Time since a block's last hit, or its first store.", labels=_EVENT
        )
        self._tokens = CounterMetricFamily(
            "kvrouter_kv_age_tokens_total",
            "Tokens hit or evicted, by their age. Each is in one bucket only.",
            labels=[*_EVENT, "age_le"],
        )
        self._lifetimes = HistogramMetricFamily(
            "kvrouter_kv_lifetime_seconds", "Time from a block's first store to its removal.", labels=_REMOVAL
        )
        self._reuses = HistogramMetricFamily(
            "kvrouter_kv_reuses", "Later requests that hit a block before its removal.", labels=_REMOVAL
        )
        self._undated = CounterMetricFamily(
            "kvrouter_kv_undated_tokens_total",
            "Tokens hit or evicted whose age is unknown, since they were restored or replayed.",
            labels=_EVENT,
        )
        self._missed = CounterMetricFamily(
            "kvrouter_kv_missed_tokens_total",
            "Tokens asked for soon after the tier evicted them.",
            labels=_REMOVAL,
        )
        self.families: list[Metric] = [
            self._ages,
            self._tokens,
            self._lifetimes,
            self._reuses,
            self._undated,
            self._missed,
        ]

    def add(self, worker: Worker) -> None:
        sizes = [len(family.samples) for family in self.families]
        self._add(worker)
        for family, size in zip(self.families, sizes, strict=True):
            for sample in family.samples[size:]:
                untrack(sample)  # A large fleet has so many that collections would be slow.

    def _add(self, worker: Worker) -> None:
        tally, whose = Tally(), [worker.id, worker.spec.role.value]
        for rank in worker.ranks:
            rank.state.ages.tallies.add_exported_to(tally)
        for level, hits in sorted(tally.hits.items()):
            self._add_ages([*whose, "hit", TIERS[level].value, "hit"], hits)
        for tier, outcome, removals in _removals(tally):
            self._add_ages([*whose, "evict", tier, outcome], removals.ages)
            _add_histogram(self._lifetimes, [*whose, tier, outcome], removals.lifetimes, AGE_BOUNDS_S)
            _add_histogram(self._reuses, [*whose, tier, outcome], removals.reuses, REUSE_BOUNDS)
        for level, misses in sorted(tally.misses.items()):
            self._missed.add_metric([*whose, TIERS[level].value, "loaded"], misses.loaded[-1])
            self._missed.add_metric([*whose, TIERS[level].value, "recomputed"], misses.recomputed[-1])

    def _add_ages(self, labels: list[str], curve: BlockHistogram) -> None:
        _add_histogram(self._ages, labels, curve, AGE_BOUNDS_S)
        for bound, tokens in zip(_AGE_LABELS, curve.tokens[:UNKNOWN_AGE], strict=True):
            self._tokens.add_metric([*labels, bound], tokens)
        self._undated.add_metric(labels, curve.tokens[UNKNOWN_AGE])


def _removals(tally: Tally) -> Iterator[tuple[str, str, Removals]]:
    for outcome, by_level in (("demoted", tally.demoted), ("dropped", tally.dropped)):
        for level, removals in sorted(by_level.items()):
            yield TIERS[level].value, outcome, removals


def _add_histogram(
    family: HistogramMetricFamily, labels: list[str], curve: BlockHistogram, bounds: Sequence[int]
) -> None:
    edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
    family.add_metric(labels, list(zip(edges, accumulate(curve.blocks), strict=False)), curve.total)
