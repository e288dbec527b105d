"""Starts the exporters that the standard OTEL_* variables ask for. No mistake in those stops the router."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from prometheus_client import Metric

from kvrouter.router.pipeline.traffic_stats import TrafficStats

log = logging.getLogger(__name__)

# Redis's leases are released after this, and that must come before the pod is killed.
_LAST_EXPORT_S = 7.0

Collect = Callable[[], AsyncIterator[list[Metric]]]


@asynccontextmanager
async def exporting(stats: TrafficStats, collect: Collect, since_ns: int) -> AsyncIterator[None]:
    """`since_ns` is the Unix time from which the counters count."""
    logging.getLogger("opentelemetry.util.re").addFilter(_hide_header)
    async with AsyncExitStack() as stack:
        for signal in filter(_is_wanted, ("traces", "metrics")):
            try:
                await _start(signal, stack, stats, collect, since_ns)
            except ImportError:
                stats.export_problems[signal, "not_installed"] += 1
                log.warning("OTEL_* variables need kvrouter's otel extra", extra={"signal": signal})
            except Exception as error:  # noqa: BLE001 - the exporters raise types of their own
                stats.export_problems[signal, "bad_setting"] += 1
                log.warning("cannot export over OTLP", extra={"signal": signal, "cause": str(error)})
        try:
            yield
        finally:
            closing = asyncio.create_task(stack.pop_all().aclose())
            await asyncio.wait([closing], timeout=_LAST_EXPORT_S)
            if closing.cancel():
                log.warning("stopping without the collector's last answer")


def _hide_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot read, and most such headers hold a key."""
    record.args = tuple("(hidden)" for _ in record.args or ())
    return True


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()


def _is_wanted(signal: str) -> bool:
    if _setting("sdk_disabled") == "true":
        return False
    if chosen := _setting(f"{signal}_exporter"):
        return chosen != "none"
    return bool(_setting(f"exporter_otlp_{signal}_endpoint") or _setting("exporter_otlp_endpoint"))


async def _start(
    signal: str, stack: AsyncExitStack, stats: TrafficStats, collect: Collect, since_ns: int
) -> None:
    if _setting(f"{signal}_exporter") not in ("", "otlp"):
        raise ValueError(f"OTEL_{signal.upper()}_EXPORTER must be otlp or none")
    protocol = _setting(f"exporter_otlp_{signal}_protocol") or _setting("exporter_otlp_protocol")
    if protocol not in ("", "http/protobuf", "grpc"):
        raise ValueError("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc")
    if signal == "traces":
        from kvrouter.router.exporters.otel.traces import OtelTracer

        stats.tracer = tracer = OtelTracer(protocol == "grpc", stats.export_problems)
        stack.push_async_callback(asyncio.to_thread, tracer.close)
    else:
        from kvrouter.router.exporters.otel.metrics import MetricsPusher

        pusher = MetricsPusher(protocol == "grpc", collect, since_ns, stats.export_problems)
        stack.push_async_callback(pusher.close)
