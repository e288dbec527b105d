"""Spans, on OpenTelemetry's SDK."""

import os
from collections import Counter
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrouter.router.exporters.otel.resource import own_resource
from kvrouter.router.http.headers import Headers
from kvrouter.router.stats.spans import Attributes

_W3C = TraceContextTextMapPropagator()
_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_QUEUE_SPANS = 2048


class OtelSpan:
    __slots__ = ("_span", "_tracer")

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span

    def child(self, name: str, attributes: Attributes | None = None, is_client: bool = False) -> "OtelSpan":
        kind = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL
        parent = trace.set_span_in_context(self._span)
        return OtelSpan(self._tracer, self._tracer.start_span(name, parent, kind, attributes))

    def inject(self, headers: Headers) -> Headers:
        ours: dict[str, str] = {}
        _W3C.inject(ours, trace.set_span_in_context(self._span))
        kept = [header for header in headers if header[0] not in _CONTEXT_HEADERS]
        return kept + [(name.encode(), value.encode()) for name, value in ours.items()]

    def note(self, attributes: Attributes) -> None:
        self._span.set_attributes(attributes)

    def end(self, error: str | None = None) -> None:
        if self._span.is_recording():
            if error:
                self._span.set_attribute("error.type", error)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()


class OtelTracer:
    def __init__(self, over_grpc: bool, problems: Counter[tuple[str, str]]) -> None:
        self._provider = TracerProvider(resource=own_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(_Queue(_Sender(_exporter(over_grpc), problems), problems))
        self._tracer = self._provider.get_tracer("kvrouter")

    def begin(self, route: str, headers: Headers) -> OtelSpan:
        theirs = {
            name.decode(): value.decode("latin-1") for name, value in headers if name in _CONTEXT_HEADERS
        }
        attributes = {"http.request.method": "POST", "http.route": route}
        span = self._tracer.start_span(
            f"POST {route}", _W3C.extract(theirs), trace.SpanKind.SERVER, attributes
        )
        return OtelSpan(self._tracer, span)

    def close(self) -> None:
        """Blocks while it sends what is left, for at most the SDK's 30 s."""
        self._provider.shutdown()


def _exporter(over_grpc: bool) -> SpanExporter:
    if over_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter()


class _Sender(SpanExporter):
    """Counts the spans that the collector did not take. It runs on the SDK's thread."""

    def __init__(self, exporter: SpanExporter, problems: Counter[tuple[str, str]]) -> None:
        self.taken = 0
        self._exporter = exporter
        self._problems = problems
        problems["traces", "export_failed"] += 0  # So that this thread never resizes it under a scrape.

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        result = self._exporter.export(spans)
        if result is not SpanExportResult.SUCCESS:
            self._problems["traces", "export_failed"] += len(spans)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Queue(BatchSpanProcessor):
    """Drops spans itself when it is full, since the SDK would log each one and count none."""

    def __init__(self, sender: _Sender, problems: Counter[tuple[str, str]]) -> None:
        self._room = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _QUEUE_SPANS)
        super().__init__(sender, self._room)
        self._sender = sender
        self._problems = problems
        self._queued = 0

    def on_end(self, span: ReadableSpan) -> None:
        if self._queued - self._sender.taken >= self._room:
            self._problems["traces", "queue_full"] += 1
        elif span.context and span.context.trace_flags.sampled:
            self._queued += 1
            super().on_end(span)
