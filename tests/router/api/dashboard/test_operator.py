"""What an operator does at the dashboard. `kvrouter status` and the metrics must agree with the page."""

import asyncio
import re

from click.testing import CliRunner
from playwright.async_api import expect

from kvrouter.router.cli.status import status
from tests.support.resuming import share_breaks, streamed_body
from tests.support.rig import tokens
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
_CUT_OFF = """() => [...document.querySelectorAll("#panels *")].filter((node) => {
    const isScrolled = node.matches(".scroll, td, th") && node.scrollWidth > node.clientWidth + 1;
    return isScrolled || (!node.closest("svg") && node.getBoundingClientRect().right > innerWidth);
}).map((node) => node.outerHTML.slice(0, 120))"""


def named(engine, name):
    return f"{engine.spec},name={name}"


async def status_of(gateway):
    return (await asyncio.to_thread(CliRunner().invoke, status, ["--url", gateway.url])).output


async def search(tab, request_id):
    field = tab.page.get_by_label("What happened to a request?")
    await field.fill(request_id)
    await field.press("Enter")


async def test_looking_up_a_request_after_many_others_also_on_a_phone(rig, tab):
    engines = await rig.engines(2)
    gateway, odd = await rig.router(*map(named, engines, "ab")), "../<i>job</i>?1#"
    share_breaks(engines)[:] = [2500]
    broken = await gateway.http.post(CHAT, json=streamed_body(CHAT, 30), headers={"x-request-id": odd})
    first = broken.headers["x-kvrouter-decode"]
    second = "ab".replace(first, "")
    await gateway.post(prompt="x", model="smi", headers={"x-request-id": "typo"})
    for _ in range(51):
        await gateway.complete("x", max_tokens=1)
    await tab.open(gateway.url)

    await search(tab, odd)
    await tab.shows("#found", re.compile(rf"Attempt 1: broken_reply .* on {first}: .*2, a resumption: ok"))
    chosen, rival = await tab.rows("#found")
    assert (chosen["Worker"], chosen["Why"]) == (first, "A tie, and its turn")
    assert (rival["Choice"], rival["Worker"]) == ("Runner-up", second)
    assert re.match(r"prefill [\d.]+ m?s", rival["Terms of the cost"])
    await tab.shows("#found .terms-legend", "prefillComputing the part of the prompt")

    await tab.press("a")
    for width in (360, 768):
        assert await tab.fits(width)
        assert await tab.page.evaluate(_CUT_OFF) == []
    label = await tab.page.locator("#workers td").first.evaluate(
        "td => getComputedStyle(td, '::before').content"
    )
    assert label == '"Role"'

    await tab.page.get_by_label("Which requests to list").select_option("Only errors")
    await expect(tab.page.locator("#requests tbody tr")).to_have_text([re.compile("404 model_not_found")])
    await tab.press("typo")
    await tab.shows("#found", "A client error: The model 'smi' does not exist")
    await search(tab, "absent")
    await tab.shows("#found", "No request has the id absent.")


async def test_stopping_an_engine_and_then_the_last_of_its_model(rig, tab):
    engines = [*await rig.engines(2, model="chat"), await rig.engine(model="code")]
    gateway = await rig.router(ready=False)
    for engine, name in zip(engines, "abc", strict=True):
        await gateway.admin.post("/admin/workers", json={"url": engine.url, "role": "worker", "name": name})
    await gateway.ready()
    await gateway.until("state", ["ready"] * 3)
    await engines[0].stop()
    await gateway.until("state", ["down", "ready", "ready"])
    await tab.open(gateway.url)
    advice = "start the engine or correct its URL"
    await tab.shows("#problems", re.compile(rf"unreachablea: .*; {advice}"))
    await tab.shows("#health-answer", "Not fully")
    assert advice in await status_of(gateway)

    await engines[1].stop()
    await gateway.until("state", ["down", "down", "ready"])
    await tab.refresh()
    await tab.shows("#health-answer .answer.bad", "No: chat cannot be served")
    await tab.shows("#problems", "Requests for chat get a 503. Its workers: 2 worker down.")
    assert "model chat cannot be served: 2 worker down" in await status_of(gateway)
    assert [await gateway.metric("model_ready", model=each) for each in ("chat", "code")] == [0, 1]

    # A model whose workers have been removed may have been retired, unless clients still ask for it.
    for name in "ab":
        await gateway.admin.delete(f"/admin/workers/{name}")
    await tab.refresh()
    await tab.shows("#health-answer", re.compile(r"^Yes.*No worker is left for chat\."))
    assert (await gateway.post(prompt="x", model="chat")).status_code == 503
    await tab.refresh()
    await tab.shows("#health-answer", "No: chat cannot be served")


async def test_an_adapter_or_an_alias_that_cannot_be_served_is_named(rig, tab, tmp_path):
    plain, tuned = await rig.engine(), await rig.engine(adapters=("sql",))
    (tmp_path / "router.yaml").write_text("aliases: {only: sql, either: {sql: 1, sim: 1}, typo: smi}")
    gateway = await rig.router(named(plain, "a"), named(tuned, "b"), config=str(tmp_path / "router.yaml"))
    await gateway.until("state", ["ready"] * 2)
    await tab.open(gateway.url)
    await tab.shows("#problems", "Requests for typo fail, since no worker has smi.")
    assert "model typo cannot be served: it is an alias, and no worker has smi" in await status_of(gateway)

    await gateway.admin.post("/admin/workers/b/drain")
    await tab.refresh()
    await tab.shows("#health-answer", re.compile("No: sql.+only cannot be served"))
    lines = re.findall(
        r'^kvrouter_model_ready{model="(.+)"} (\d)', (await gateway.admin.get("/metrics")).text, re.M
    )
    assert dict(lines) == {"sim": "1", "either": "1", "sql": "0", "only": "0"}


async def test_clients_mistakes_and_old_failures_leave_the_fleet_well(rig, tab):
    engine = await rig.engine()
    gateway = await rig.router(named(engine, "a"))
    await gateway.admin.post("/admin/workers/a/drain")
    assert (await gateway.post(prompt="x")).status_code == 503
    await gateway.admin.delete("/admin/workers/a/drain")
    gateway.router.stats.started_at -= 3600  # That failure is now an hour old.

    async def has_sampled():
        return (await gateway.admin.get("/admin/traffic")).json()["period"]["seconds"] <= 60

    await eventually(has_sampled)
    mistakes = [
        await gateway.post(prompt="x", model="smi"),
        await gateway.post(prompt="x", max_tokens=10**9),
        await gateway.http.post("/v1/completions", content="{"),
    ]
    assert [each.status_code for each in mistakes] == [404, 400, 400]
    await tab.open(gateway.url)
    await tab.page.locator("#health-answer .answer").wait_for()
    first_sight = await tab.page.locator("#health-answer").text_content()
    assert re.match(r"YesWorkers: 1 ready\. 0 of 3 requests failed in the last ", first_sight)
    assert "Client errors: 1 model_not_found, 1 refused_by_engine, 1 invalid_json." in first_sight
    assert await gateway.metric("requests_total", outcome="engine_error") == 0

    await tab.page.get_by_label("Period of the traffic figures").select_option("Since start")
    await tab.shows("#problems", "1 of 4 requests since the router started 1 h ago: 1 no_worker.")


async def test_draining_a_worker_and_stopping_it_raises_no_alarm_and_a_restart_is_foretold(rig, tab):
    engines, note = await rig.engines(2), "a drain lasts only until the router restarts"
    gateway = await rig.router(*map(named, engines, "ab"))
    await tab.open(gateway.url)
    await tab.press("a")
    await tab.shows(".drain", note)
    await tab.press("Drain")
    await tab.shows(".drain", "It is idle, so its engine can be stopped.")
    assert note in (await gateway.worker("a"))["drain_note"]

    await engines[0].stop()
    await gateway.until("is_stopped", [True, False])
    await tab.refresh()
    await tab.shows("#workers", "drained, stopped")
    await expect(tab.page.locator("#health-answer .answer")).to_have_text("Yes")
    assert await gateway.metric("worker_warning") == await gateway.metric("worker_state", state="down") == 0
    shown = await status_of(gateway)
    assert ("draining, stopped" in shown, note in shown, "unreachable" in shown) == (True, True, False)

    await tab.press("Undo the drain")
    await tab.shows("#problems", "unreachable")


async def test_tenants_have_a_card_only_if_they_are_listed(rig, tab, tmp_path):
    engine = await rig.engine()
    (tmp_path / "router.yaml").write_text(
        f"tenants: [{{name: {'idle' * 32}, keys: k1}}, {{name: busy, keys: k2, share: 3}}]"
    )
    gateway = await rig.router(engine, config=str(tmp_path / "router.yaml"))
    await gateway.complete(tokens(40, seed=1), headers={"authorization": "Bearer k2"})
    await tab.open(gateway.url)
    await tab.shows("#tenants", "busy")
    busy, idle = await tab.rows("#tenants")
    expected = {
        "Tenant": "busy",
        "GPU time": "100%",
        "Share": "3",
        "Prompt tokens": "40",
        "Output tokens": "2",
    }
    assert (busy.items() >= expected.items(), idle["Requests"]) == (True, "0")
    await tab.shows("#requests", "busy · sim")
    assert await tab.fits(1280)
    assert await tab.page.locator("#tenants .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")

    await tab.open((await rig.router(named(engine, "a"))).url)
    await tab.shows("#workers", "ready")
    await expect(tab.page.locator("#tenants-card")).to_be_hidden()


async def test_with_redis_a_drain_needs_no_note_until_redis_is_down(rig):
    redis = await rig.redis()
    gateway = await rig.router(named(await rig.engine(), "a"), redis=redis.url)
    await gateway.until_store("state", "ok")
    assert (await gateway.admin.post("/admin/workers/a/drain")).json()["drain_note"] is None
    await redis.kill()
    await gateway.until_store("state", "down")
    assert "Redis is down" in (await gateway.admin.get("/admin/workers")).json()["drain_note"]


async def test_engines_without_events_and_a_rank_with_more_requests_than_fit(rig, tab):
    engine = await rig.engine(events="off", num_blocks=40)
    gateway = await rig.router(named(engine, "a"), working_set="never")
    await gateway.until_warned("no_events")
    engine.pause()
    for seed in range(3):
        gateway.begin(tokens(320, seed), stream=True)
    await gateway.until("waiting_blocks", [20])
    await tab.open(gateway.url)

    await tab.shows("#size-answer", re.compile("^Cannot tell: no KV events.*--kv-events-config"))
    (tier,) = (await gateway.admin.get("/admin/cache")).json()["tiers"]
    assert tier["verdict"]["code"] == "no_events"
    (row,) = await tab.rows("#workers")
    assert (row["Device blocks"], row["Active"], row["Cache"]) == ("of 40", "4020 more waiting", "no events")
    assert [await gateway.metric(name) for name in ("active_blocks", "waiting_blocks")] == [40, 20]
    assert "requests wait for 20 more blocks" in await status_of(gateway)
