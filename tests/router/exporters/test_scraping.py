"""`/metrics/engines` on a running router."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from kvrouter.router.api import metrics as engine_metrics
from kvrouter.router.engines import scrapes
from kvrouter.router.exporters import scrape_parser
from kvrouter.router.exporters.exposition import as_text
from tests.support.fleets import split_engines
from tests.support.promtool import complaints
from tests.support.rig import tokens
from tests.support.scrapes import samples_of, values_of
from tests.support.stub import reply
from tests.support.waiting import eventually

KINDS = ["vllm", "sglang"]


async def exposition(gateway, **headers):
    answer = await gateway.admin.get("/metrics/engines", headers=headers)
    assert answer.status_code == 200, answer.text
    return answer.text


async def until_values(gateway, name, expected, **labels):
    async def matches():
        return values_of(await exposition(gateway), name, **labels) == expected

    await eventually(matches)


async def until_problem(gateway, reason):
    await eventually(lambda: gateway.metric("engine_scrape_problems_total", reason=reason))


async def scraped_stub(rig, kind):
    stub = await rig.stub(kind, routes={"/metrics": reply(f"{kind}:x 1\n")})
    gateway = await rig.router(stub.url, probe_interval="0.02")
    await until_values(gateway, "x", [1])
    return stub, gateway


async def test_both_kinds_are_served_alike_and_leave_with_their_workers(rig):
    [prefill], [decode], _ = await split_engines(rig, "nixl")
    sglang = await rig.engine(kind="sglang", model="other", ranks=2)
    gateway = await rig.router(prefill, decode)
    await gateway.admin.post("/admin/workers", json={"url": sglang.url, "role": "worker"})
    await gateway.until("state", ["ready"] * 3)
    for model in ("sim", "other"):
        await gateway.complete(tokens(40, 0), model=model)
    workers = await gateway.workers()
    for worker in workers:
        labels = {"worker": worker["id"], "role": worker["role"], "engine_kind": worker["engine"]}
        await until_values(gateway, "prompt_tokens_total", [40], **labels)
        await until_values(gateway, "num_requests_running", [0] * len(worker["ranks"]), **labels)
    assert complaints(await exposition(gateway)) == []
    assert complaints((await gateway.admin.get("/metrics")).text) == []

    await gateway.admin.delete(f"/admin/workers/{workers[2]['id']}")
    left = {each.labels["worker"] for each in samples_of(await exposition(gateway))}
    assert left == {worker["id"] for worker in workers[:2]}


@pytest.mark.parametrize("kind", KINDS)
async def test_a_scrape_outlives_two_failures_but_not_three(rig, kind):
    stub, gateway = await scraped_stub(rig, kind)
    waiting = asyncio.Queue()

    async def fail_when_told(call):
        await waiting.put(told := asyncio.Event())
        await told.wait()
        return reply("no", 500)

    stub.routes["/metrics"] = fail_when_told
    # vLLM's discovery reads the route too, so the count must be the router's.
    while True:
        told = await waiting.get()
        text = await exposition(gateway)
        if await gateway.metric("engine_scrape_problems_total") >= 3:
            break
        assert values_of(text, "x") == [1]
        told.set()
    assert await gateway.metric("engine_scrape_problems_total", reason="error_status")
    assert await exposition(gateway) == ""
    assert await gateway.metric("engine_scrape_up") == 0
    assert await gateway.each("state") == ["ready"]
    stub.routes["/metrics"] = reply(f"{kind}:x 2\n")
    told.set()
    await until_values(gateway, "x", [2])
    assert await gateway.metric("engine_scrape_up") == 1


@pytest.mark.parametrize("kind", KINDS)
async def test_nothing_is_served_of_a_worker_that_is_down_or_whose_scrape_is_unusable(rig, kind, monkeypatch):
    monkeypatch.setattr(scrapes, "MAX_SCRAPE_BYTES", 1000)
    stub, gateway = await scraped_stub(rig, kind)
    good = dict(stub.routes)
    for reason, answer in {"oversized": reply("x 1\n" * 251), "not_offered": reply("", 404)}.items():
        stub.routes["/metrics"] = answer
        await until_problem(gateway, reason)
        assert await exposition(gateway) == ""
        stub.routes = dict(good)
        await until_values(gateway, "x", [1])
    await stub.stop()
    await gateway.until("state", ["down"])
    assert await exposition(gateway) == ""
    assert await gateway.metric("engine_scrape_up") == 0


async def test_a_silent_metrics_route_holds_up_neither_sglangs_checks_nor_a_reader(rig):
    stub, gateway = await scraped_stub(rig, "sglang")
    silent = []

    async def never(call):
        silent.append(call)
        await call.reader.read()

    stub.routes["/metrics"] = never
    await eventually(lambda: silent)
    checks = len(stub.calls_to("/health"))
    await eventually(lambda: len(stub.calls_to("/health")) > checks + 12)
    assert values_of(await exposition(gateway), "x") == [1]
    assert len(silent) <= 1 + await gateway.metric("engine_scrape_problems_total", reason="unreachable")


async def test_nothing_is_parsed_until_somebody_asks(rig, monkeypatch):
    parsed, read = [], scrape_parser.ParsedScrape.read
    monkeypatch.setattr(scrape_parser.ParsedScrape, "read", lambda *both: parsed.append(1) or read(*both))
    stubs = [await rig.stub(kind, routes={"/metrics": reply("x 1\nbad\n")}) for kind in KINDS]
    gateway = await rig.router(*(stub.url for stub in stubs), probe_interval="0.02")
    await eventually(lambda: len(stubs[1].calls_to("/metrics")) >= 3 <= len(stubs[0].calls_to("/metrics")))
    assert len(stubs[1].calls_to("/health")) >= 10, "SGLang is scraped at every fifth check"
    assert await gateway.metric("engine_scrape_up") == 2
    assert not parsed
    assert values_of(await exposition(gateway), "x") == [1, 1]
    assert len(parsed) == 2
    assert await gateway.metric("engine_scrape_problems_total", reason="malformed_line") == 2


async def test_readers_share_one_rendering_even_if_the_first_leaves(rig, monkeypatch):
    gateway = await rig.router((await rig.stub()).url)
    renderings, shields, may_end = [], [], asyncio.Event()

    async def slow_text(workers, layouts):
        renderings.append(workers)
        await may_end.wait()
        return [b"x ", b"1\n"]

    def shield(task):
        shields.append(asyncio.shield(task))
        return shields[-1]

    monkeypatch.setattr(engine_metrics, "unified_text", slow_text)
    monkeypatch.setattr(engine_metrics, "shield", shield)
    first = asyncio.create_task(exposition(gateway))
    await eventually(lambda: renderings)
    others = asyncio.gather(exposition(gateway), exposition(gateway))
    await eventually(lambda: len(shields) == 3)
    first.cancel()
    shields[0].cancel()
    may_end.set()
    assert await others == ["x 1\n"] * 2
    assert len(renderings) == 1


async def test_the_reply_is_compressed_only_for_those_who_accept_that(rig):
    _, gateway = await scraped_stub(rig, "vllm")
    cases = {"gzip": True, "br, GZIP;q=0.5": True, "identity": False, "gzip; q=0.0, br": False}
    for accepted, is_compressed in cases.items():
        answer = await gateway.admin.get("/metrics/engines", headers={"accept-encoding": accepted})
        assert ("content-encoding" in answer.headers) == is_compressed, accepted
        assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
        assert values_of(answer.text, "x") == [1]


async def test_a_reply_that_is_written_in_pieces_is_the_same(rig, monkeypatch):
    _, gateway = await scraped_stub(rig, "vllm")

    whole = await exposition(gateway)
    monkeypatch.setattr(engine_metrics, "_LARGEST_WRITE", 0)
    assert [await exposition(gateway, **{"accept-encoding": each}) for each in ("gzip", "identity")] == [
        whole
    ] * 2


async def test_our_own_series_are_written_as_the_library_would_in_one_go(rig, monkeypatch):
    _, gateway = await scraped_stub(rig, "vllm")
    families = await gateway.router.own_metrics.families()
    whole = generate_latest(SimpleNamespace(collect=lambda: families))
    monkeypatch.setattr("kvrouter.router.exporters.exposition._SAMPLES_PER_STEP", 3)
    assert b"".join(await as_text(families)) == whole


async def test_scrapes_change_no_figure_and_bring_no_probe_forward(rig):
    engine = await rig.engine(kind="sglang")
    gateway = await rig.router(engine, probe_interval="600")
    await gateway.complete(tokens(40, 0))
    await eventually(lambda: gateway.metric("cached_blocks"))
    [worker] = gateway.router.fleet.workers
    await eventually(lambda: worker.scrapes.last)

    async def figures():
        await exposition(gateway)
        samples = samples_of((await gateway.admin.get("/metrics")).text)
        return [
            each for each in samples if re.match("kvrouter_(kv_|.*_seconds_|requests_|routed_)", each.name)
        ]

    before = vars(worker.scrapes).copy()
    assert await figures() == await figures() != []
    assert vars(worker.scrapes) == before
