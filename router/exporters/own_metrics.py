"""Reads our series into metric families, a few at a time."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from kvrouter.router.discovery.sources import Discovery
from kvrouter.router.exporters import metrics
from kvrouter.router.exporters.cache_ages import CacheAgeFamilies
from kvrouter.router.exporters.joint_metrics import JointMetrics
from kvrouter.router.exporters.metrics import Series, Subject
from kvrouter.router.exporters.tenant_series import FAIR_QUEUE_SERIES, TENANT_SERIES
from kvrouter.router.handoff.exchange import Services
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.pipeline.aliases import Aliases
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.stored_responses import StoredResponses
from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.service import Sizing
from kvrouter.router.stats.latency import BOUNDS_S, MEASURES, Histogram
from kvrouter.router.tokenize.reader import PromptReader
from kvrouter.state.store import Store, StoreStatus

_PROCESS = ProcessCollector(registry=None)
_BOUND_LABELS = [*map(floatToGoString, BOUNDS_S), "+Inf"]
_SUBJECTS_PER_STEP = 64


@dataclass
class OwnMetrics:
    """The parts that /metrics reads."""

    fleet: Fleet
    store: Store
    store_status: Callable[[], StoreStatus]
    discovery: Discovery
    open_requests: OpenRequests
    responses: StoredResponses
    aliases: Aliases
    services: Services
    prompts: PromptReader
    admission: AdmissionQueue
    scheduler: Scheduler
    sizing: Sizing
    stats: TrafficStats
    tenants: Tenants
    joint: JointMetrics | None = None
    """Only in a router of several processes."""

    async def families(self) -> list[Metric]:
        if self.joint is None:
            return await self.of_this_process()
        return [
            *await self.joint.families(),
            *filter(None, _read(metrics.PROCESS_SERIES, (), [([], self.joint)])),
        ]

    async def of_this_process(self) -> list[Metric]:
        families = []
        for family in self._read_all():
            if family:
                families.append(family)
            await self.store.slicer.pause()
        ages = CacheAgeFamilies()
        await self.store.slicer.run(map(ages.add, self.fleet.workers))
        return families + ages.families

    def _read_all(self) -> Iterator[Metric | None]:
        """None is a chance to pause."""
        workers = [([worker.id, worker.spec.role.value], worker) for worker in self.fleet.workers]
        ranks = [([*names, str(rank.number)], rank) for names, worker in workers for rank in worker.ranks]
        stored = [(names, status) for names, rank in ranks if (status := self.store.rank_status(rank.id))]
        yield from _read(metrics.RANK_SERIES, ("worker", "role", "rank"), ranks)
        yield from _read(metrics.STORED_RANK_SERIES, ("worker", "role", "rank"), stored)
        yield from _read(metrics.STORE_SERIES, (), [([], self.store_status())])
        yield from _read(metrics.WORKER_SERIES, ("worker", "role"), workers)
        yield from _read(metrics.PROBE_SERIES, (), [([], self.fleet.probes)])
        discovery = self.discovery.status()
        yield from _read(
            metrics.SOURCE_SERIES, ("source",), [([each.source], each) for each in discovery.sources]
        )
        yield from _read(metrics.DISCOVERY_SERIES, (), [([], discovery)])
        yield from _read(metrics.OPEN_REQUEST_SERIES, (), [([], self.open_requests)])
        yield from _read(metrics.RESPONSE_SERIES, (), [([], self.responses)])
        yield from _read(metrics.ALIAS_SERIES, (), [([], self.aliases)])
        yield from _read(metrics.SERVICE_SERIES, (), [([], self.services)])
        yield from _read(metrics.TOKENIZE_SERIES, (), [([], self.prompts)])
        yield from _read(
            metrics.FALLBACK_SERIES, (), [([], self.services.fallbacks + self.scheduler.bypasses)]
        )
        yield from _read(metrics.ADMISSION_SERIES, (), [([], self.admission)])
        censuses = self.admission.dispatcher.gate.census(time.monotonic())
        yield from _read(metrics.CONVERSATION_SERIES, ("model",), [([each.model], each) for each in censuses])
        accounts = [([name], account) for name, account in self.tenants.accounts.items()]
        yield from _read(TENANT_SERIES, ("tenant",), accounts)
        yield from _read(FAIR_QUEUE_SERIES, (), [([], self.admission.dispatcher.fair_queue)])
        yield from _read(
            metrics.SIZING_SERIES, ("model",), [([each.model], each) for each in self.sizing.report().models]
        )
        yield from _read(metrics.SCHEDULER_SERIES, (), [([], self.scheduler)])
        yield from _read(metrics.TRAFFIC_SERIES, (), [([], self.stats)])
        yield from _latencies(self.stats, self.fleet.catalog.base_models)
        yield from _PROCESS.collect()


def _read(
    table: list[Series[Subject]], labels: tuple[str, ...], subjects: list[tuple[list[str], Subject]]
) -> Iterator[Metric | None]:
    for series in table:
        kind = CounterMetricFamily if series.name.endswith("_total") else GaugeMetricFamily
        family = kind(f"kvrouter_{series.name}", series.about, labels=labels + series.labels)
        zeros: dict[Any, float] = dict.fromkeys(series.start_at_zero, 0)
        for number, (names, subject) in enumerate(subjects, 1):
            if number % _SUBJECTS_PER_STEP == 0:
                yield None
            values = series.read(subject)
            by_labels = zeros | dict(values.items()) if isinstance(values, Mapping) else {(): values}
            for key, value in by_labels.items():
                family.add_metric([*names, key] if isinstance(key, str) else [*names, *key], value)
        yield family


def _latencies(stats: TrafficStats, models: Collection[str]) -> Iterator[Metric]:
    for name, about in MEASURES.items():
        family = HistogramMetricFamily(f"kvrouter_{name}_seconds", about, labels=("model",))
        for model in models:
            histogram = stats.latencies[model][name] if model in stats.latencies else Histogram()
            family.add_metric(
                [model], list(zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True)), histogram.sum
            )
        yield family
