"""An OTLP receiver on loopback, over HTTP or gRPC."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import (
    add_MetricsServiceServicer_to_server,
)
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.support.stub import reply


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


class Collector:
    def __init__(self):
        self.spans = []
        self.metrics = {}
        """The latest of each name."""
        self.resource = {}

    async def over_http(self, rig):
        def route(message):
            async def take(call):
                self.Export(message.FromString(call.body), None)
                return reply(b"")

            return take

        routes = {
            "/v1/traces": route(traces.ExportTraceServiceRequest),
            "/v1/metrics": route(metrics.ExportMetricsServiceRequest),
        }
        return (await rig.stub(routes=routes)).url

    def over_grpc(self, rig):
        server = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, server)
        add_MetricsServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        rig.stack.callback(lambda: server.stop(None).wait())
        return f"http://127.0.0.1:{port}"

    def Export(self, request, context):  # noqa: N802 - gRPC's name
        if isinstance(request, traces.ExportTraceServiceRequest):
            for resource in request.resource_spans:
                self.spans += [span for scope in resource.scope_spans for span in scope.spans]
            return traces.ExportTraceServiceResponse()
        for resource in request.resource_metrics:
            self.resource = attributes(resource.resource)
            self.metrics |= {each.name: each for scope in resource.scope_metrics for each in scope.metrics}
        return metrics.ExportMetricsServiceResponse()
