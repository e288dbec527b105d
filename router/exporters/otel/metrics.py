"""Pushes the series of /metrics and /metrics/engines to a collector, under the same names."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from opentelemetry.sdk.metrics import export as otlp
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from prometheus_client import Metric

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.router.exporters.otel.points import as_otlp
from kvrouter.router.exporters.otel.resource import own_resource

log = logging.getLogger(__name__)

_INTERVAL_MS = 60_000
# Collectors take 4 MiB a message by default, and a histogram's point has some 600 bytes.
_POINTS_PER_MESSAGE = 4000


class MetricsPusher:
    def __init__(
        self,
        over_grpc: bool,
        collect: Callable[[], AsyncIterator[list[Metric]]],
        since_ns: int,
        problems: Counter[tuple[str, str]],
    ) -> None:
        self._interval_s = _interval_s()
        self._exporter = _exporter(over_grpc)
        self._collect = collect
        self._problems = problems
        self._resource = own_resource()
        self._since_ns = since_ns
        self._is_closing = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        # A cancelled round would go on in its thread, and its older figures could arrive last.
        self._is_closing.set()
        await self._task
        await asyncio.to_thread(self._exporter.shutdown)

    async def _run(self) -> None:
        is_last = False
        while not is_last:
            await wait_at_most(self._is_closing, self._interval_s)
            is_last = self._is_closing.is_set()
            await self._push()

    async def _push(self) -> None:
        try:
            async for families in self._collect():
                if not await asyncio.to_thread(self._send, families):
                    self._problems["metrics", "export_failed"] += 1
                    return
        except Exception:
            log.exception("exporting metrics failed")
            self._problems["metrics", "export_failed"] += 1

    def _send(self, families: list[Metric]) -> bool:
        now_ns = time.time_ns()
        metrics = [metric for family in families for metric in as_otlp(family, self._since_ns, now_ns)]
        scoped = otlp.ScopeMetrics(InstrumentationScope("kvrouter"), metrics, "")
        data = otlp.MetricsData([otlp.ResourceMetrics(self._resource, [scoped], "")])
        return self._exporter.export(data) is otlp.MetricExportResult.SUCCESS


def _interval_s() -> float:
    try:
        interval_ms = float(os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") or _INTERVAL_MS)
    except ValueError:
        interval_ms = 0
    if not 0 < interval_ms < math.inf:
        raise ValueError("OTEL_METRIC_EXPORT_INTERVAL must be a number of milliseconds above 0")
    return interval_ms / 1000


def _exporter(over_grpc: bool) -> otlp.MetricExporter:
    if over_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc

        return grpc.OTLPMetricExporter(max_export_batch_size=_POINTS_PER_MESSAGE)
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as http

    return http.OTLPMetricExporter(max_export_batch_size=_POINTS_PER_MESSAGE)
