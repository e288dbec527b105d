"""What an OTLP receiver gets."""

import asyncio
import socket
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.exporters.otel.points import as_otlp
from tests.support.collector import Collector, attributes
from tests.support.rig import tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

TRACE_ID, CLIENT_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-{CLIENT_SPAN}-01", "tracestate": "vendor=1"}
COMPLETION = reply({"choices": [{"finish_reason": "stop"}]})
ROUTE = "/v1/completions"


@pytest.fixture
def otel(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"OTEL_{name.upper()}", value)

    set_variables(bsp_schedule_delay="10", metric_export_interval="200")
    return set_variables


@pytest.mark.parametrize(("protocol", "kind"), [("http/protobuf", "vllm"), ("grpc", "sglang")])
async def test_a_receiver_gets_the_metrics_and_one_connected_trace_per_request(rig, otel, protocol, kind):
    collector = Collector()
    url = collector.over_grpc(rig) if protocol == "grpc" else await collector.over_http(rig)
    otel(exporter_otlp_endpoint=url, exporter_otlp_protocol=protocol, resource_attributes=f"cluster={kind}")
    gateway = await rig.router(*await rig.pair(kind=kind))
    replies = [await gateway.complete(tokens(64, seed), stream=seed > 0) for seed in range(3)]
    await eventually(lambda: len(collector.spans) >= 15)

    roots = [span for span in collector.spans if not span.parent_span_id]
    ids = [attributes(root)["kvrouter.request_id"] for root in roots]
    assert ids == [each.headers["x-request-id"] for each in replies]
    for root in roots:
        children = [span for span in collector.spans if span.trace_id == root.trace_id and span is not root]
        assert sorted(span.name for span in children) == ["decode", "prefill", "schedule", "tokenize"]
        assert {span.parent_span_id for span in children} == {root.span_id}
        leg = next(span for span in children if span.name == "decode")
        assert attributes(leg)["kvrouter.worker"] == replies[0].headers["x-kvrouter-decode"]

    async def both_are_scraped():
        return await gateway.metric("engine_scrape_up") == 2

    await eventually(both_are_scraped)
    await eventually(lambda: "num_requests_running" in collector.metrics)
    await gateway.stop()
    counts = collector.metrics["kvrouter_requests_total"].sum.data_points
    (served,) = [point for point in counts if point.as_double]
    assert (attributes(served), served.as_double) == ({"outcome": "ok"}, 3)
    (first_tokens,) = collector.metrics["kvrouter_time_to_first_token_seconds"].histogram.data_points
    assert first_tokens.count == sum(first_tokens.bucket_counts) == 2
    running = collector.metrics["num_requests_running"].gauge.data_points
    assert {(attributes(each)["engine_kind"], attributes(each)["role"]) for each in running} == {
        (kind, "prefill"),
        (kind, "decode"),
    }
    assert (collector.resource["service.name"], collector.resource["cluster"]) == ("kvrouter", kind)


async def test_each_leg_is_the_parent_that_its_engine_sees_and_a_failed_one_says_so(rig, otel):
    collector, answers = Collector(), iter([reply({}, 500), COMPLETION])

    async def answer(call):
        return next(answers)

    otel(exporter_otlp_traces_endpoint=f"{await collector.over_http(rig)}/v1/traces")
    stubs = [await rig.stub(routes={ROUTE: answer}) for _ in range(2)]
    gateway = await rig.router(*(stub.url for stub in stubs))
    assert (await gateway.post(headers=TRACEPARENT, prompt=[1, 2])).status_code == 200
    await gateway.stop()

    *children, root = collector.spans
    assert [span.name for span in children] == ["tokenize", "schedule", "generate", "schedule", "generate"]
    assert (root.trace_id.hex(), root.parent_span_id.hex(), root.name) == (
        TRACE_ID,
        CLIENT_SPAN,
        f"POST {ROUTE}",
    )
    assert [attributes(span).get("error.type") for span in (children[2], children[4], root)] == [
        "server_error",
        None,
        None,
    ]
    sent = [stub.calls_to(ROUTE)[0].headers for stub in stubs]
    assert {each["traceparent"][:-3] for each in sent} == {
        f"00-{TRACE_ID}-{leg.span_id.hex()}" for leg in children[2::2]
    }
    assert [each["tracestate"] for each in sent] == ["vendor=1"] * 2
    assert collector.metrics == {}


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"sdk_disabled": "true"}, None),
        ({"traces_exporter": "none", "metrics_exporter": "none"}, None),
        ({"exporter_otlp_protocol": "http/json"}, "bad_setting"),
        ({"traces_exporter": "zipkin", "metric_export_interval": "soon"}, "bad_setting"),
        ({"exporter_otlp_protocol": "grpc", "exporter_otlp_compression": "zstd"}, "bad_setting"),
        ({}, "not_installed"),
    ],
)
async def test_without_export_requests_are_served_and_keep_their_context(
    rig, otel, monkeypatch, variables, reason
):
    stub = await rig.stub(routes={ROUTE: COMPLETION})
    otel(exporter_otlp_endpoint=stub.url, **variables)
    if reason == "not_installed":
        for signal in ("traces", "metrics"):
            monkeypatch.setitem(sys.modules, f"kvrouter.router.exporters.otel.{signal}", None)
    gateway = await rig.router(stub.url)
    assert (await gateway.post(headers=TRACEPARENT, prompt=[1, 2])).status_code == 200
    assert TRACEPARENT.items() <= stub.calls_to(ROUTE)[0].headers.items()
    assert await gateway.metric("otlp_problems_total") == (2 if reason else 0)
    assert await gateway.metric("otlp_problems_total", reason=reason) == (2 if reason else 0)


async def test_a_header_that_cannot_be_read_stays_out_of_the_log(rig, otel, caplog):
    url = await Collector().over_http(rig)
    otel(exporter_otlp_endpoint=url, exporter_otlp_headers="Authorization: Bearer hunter2")
    await rig.router(ready=False)
    assert ("Header format invalid" in caplog.text, "hunter2" in caplog.text) == (True, False)


async def test_the_last_metrics_do_not_overtake_a_round_that_is_on_its_way(rig, otel):
    may_answer, overlaps = asyncio.Event(), []

    async def take(call):
        overlaps.append(bool(overlaps) and not may_answer.is_set())
        await may_answer.wait()
        return reply(b"")

    url = (await rig.stub(routes={"/v1/metrics": take})).url
    otel(exporter_otlp_metrics_endpoint=f"{url}/v1/metrics", exporter_otlp_timeout="60")
    gateway = await rig.router(ready=False)
    await eventually(lambda: overlaps)
    stopping = asyncio.create_task(gateway.stop())
    await asyncio.wait([stopping], timeout=0.3)
    may_answer.set()
    await stopping
    assert len(overlaps) > 1
    assert not any(overlaps)


async def test_a_collector_that_hangs_costs_only_spans_and_they_are_counted(rig, otel):
    silent = rig.stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    otel(exporter_otlp_endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}", exporter_otlp_timeout="0.3")
    otel(bsp_max_queue_size="2", bsp_max_export_batch_size="2")
    gateway = await rig.router((await rig.stub(routes={ROUTE: COMPLETION})).url)

    async def has_dropped():
        await gateway.complete([1, 2])
        return await gateway.metric("otlp_problems_total", signal="traces", reason="queue_full")

    await eventually(has_dropped)
    await eventually(lambda: gateway.metric("otlp_problems_total", signal="traces", reason="export_failed"))
    await eventually(lambda: gateway.metric("otlp_problems_total", signal="metrics", reason="export_failed"))


def test_buckets_stop_being_cumulative_and_a_broken_histogram_is_left_out():
    rows = [("a", 1, 2), ("a", 5, 3), ("a", "+Inf", 7), ("b", 1, 2), ("b", "+Inf", 1), ("c", 1, 1)]
    text = "".join(
        f'wait_bucket{{worker="{worker}",le="{bound}"}} {count}\n' for worker, bound, count in rows
    )
    (family,) = text_string_to_metric_families(f'# TYPE wait histogram\n{text}wait_sum{{worker="a"}} 9.5\n')
    (metric,) = as_otlp(family, 1, 2)
    (point,) = metric.data.data_points
    assert (point.explicit_bounds, point.bucket_counts, point.count, point.sum) == ([1, 5], [2, 1, 4], 7, 9.5)


async def test_a_silent_collector_does_not_hold_up_the_rest_of_a_stop(rig, otel, monkeypatch, caplog):
    monkeypatch.setattr("kvrouter.router.exporters.otel.export._LAST_EXPORT_S", 0.01)
    stopped, answered = asyncio.Event(), asyncio.Event()

    async def answer_late(call):
        await stopped.wait()
        answered.set()
        return reply(b"")

    collector = await rig.stub(routes={"/v1/metrics": answer_late})
    otel(exporter_otlp_metrics_endpoint=f"{collector.url}/v1/metrics", exporter_otlp_timeout="60")
    gateway = await rig.router(ready=False)
    await eventually(lambda: collector.calls)
    await gateway.stop()
    stopped.set()
    assert "without the collector's last answer" in caplog.text
    await eventually(answered.is_set)
