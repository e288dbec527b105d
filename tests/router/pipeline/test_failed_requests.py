"""How a request that fails is counted and logged, also after its 200 has gone out."""

import asyncio
import json
import logging

import pytest

from kvrouter.router.cli.logs import JsonFormatter
from kvrouter.router.stats.failure_log import FailureLog
from tests.support.bodies import body_for
from tests.support.collector import Collector, attributes
from tests.support.raw_client import RawClient, request
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
PROMPT = "a private prompt"
OUTPUT = chunk(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n')
QUOTING = {"error": {"message": f"cannot serve {PROMPT}", "code": 500}}
ERROR_EVENT = chunk(b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(QUOTING).encode()) + chunk(b"")


async def breaks_off(call):
    call.writer.write(STREAM_HEAD + OUTPUT)
    call.writer.close()


def logged(caplog):
    lines = (json.loads(JsonFormatter().format(record)) for record in caplog.records)
    return [line for line in lines if line["message"] == "request failed"]


@pytest.mark.parametrize(
    ("route", "sent", "counted", "outcome", "cause"),
    [
        (breaks_off, 200, 502, "worker_failed", "in the middle of the reply"),
        (STREAM_HEAD + OUTPUT + ERROR_EVENT, 200, 502, "engine_error", "error event"),
        (STREAM_HEAD + ERROR_EVENT, 500, 500, "worker_failed", "error event"),
        (reply(QUOTING, 500), 500, 500, "engine_error", "answered 500"),
    ],
    ids=["broken", "error event", "error event first", "error reply"],
)
async def test_a_failure_has_its_errors_status_everywhere_and_a_warning_without_the_prompt(
    rig, caplog, monkeypatch, route, sent, counted, outcome, cause
):
    collector = Collector()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", await collector.over_http(rig))
    gateway = await rig.router((await rig.stub(routes={CHAT: route})).url)
    (worker,) = await gateway.each("id")
    body = body_for(CHAT, PROMPT, stream=True)
    assert (await gateway.http.post(CHAT, json=body, headers={"x-request-id": "mine"})).status_code == sent

    assert await gateway.metric("http_requests_total", route=CHAT, status=str(counted)) == 1
    assert await gateway.metric("http_requests_total", route=CHAT) == 1
    assert (await gateway.admin.get("/admin/traffic")).json()["requests"] == {outcome: 1}
    (line,) = logged(caplog)
    expected = {"level": "warning", "request_id": "mine", "status": counted, "outcome": outcome}
    assert line.items() >= (expected | {"prefill": worker, "decode": worker}).items()
    assert cause in line["cause"]
    assert PROMPT not in json.dumps(line)
    await gateway.stop()
    (span,) = [attributes(each) for each in collector.spans if "kvrouter.request_id" in attributes(each)]
    assert span["http.response.status_code"] == counted


async def test_the_200_that_carries_keep_alives_counts_for_nothing(rig):
    released = asyncio.Event()

    async def refuses_late(call):
        await released.wait()
        return reply(QUOTING, 400)

    gateway = await rig.router((await rig.stub(routes={CHAT: refuses_late})).url, keep_alive_interval="0.02")
    clients = [
        await RawClient.open(rig, gateway, request(CHAT, body_for(CHAT, stream=True))) for _ in range(2)
    ]
    assert [(await each.reply()).status_code for each in clients] == [200, 200]
    clients[0].leave()
    await eventually(lambda: gateway.metric("http_requests_total", route=CHAT, status="499"))
    released.set()
    await eventually(lambda: gateway.metric("http_requests_total", route=CHAT, status="400"))
    assert await gateway.metric("http_requests_total", route=CHAT) == 2


async def test_a_clients_own_mistake_is_no_warning(rig, caplog):
    gateway = await rig.router((await rig.stub(routes={CHAT: reply(QUOTING, 400)})).url)
    for content in (b"{", json.dumps(body_for(CHAT))):
        assert (await gateway.http.post(CHAT, content=content)).status_code == 400
    assert await gateway.metric("http_requests_total", route=CHAT, status="400") == 2
    assert await gateway.metric("requests_total", outcome="refused_by_engine") == 1
    assert await gateway.metric("requests_total", outcome="engine_error") == 0
    assert logged(caplog) == []


def test_a_flood_of_failures_is_logged_at_a_bounded_rate_and_hides_no_other_kind(caplog):
    caplog.set_level(logging.WARNING)
    failures = FailureLog()
    for number in range(1000):
        failures.add("no_worker", {}, number / 1000)
    failures.add("timeout", {}, 1.0)
    failures.add("no_worker", {}, 10.0)
    lines = [(line["outcome"], line["left_out"]) for line in logged(caplog)]
    assert lines == [("no_worker", 0)] * 10 + [("timeout", 0), ("no_worker", 990)]
