"""What /admin/requests says of one request."""

import asyncio
import json
from urllib.parse import quote

import pytest

from kvrouter.router.pipeline import history
from tests.support.bodies import body_for
from tests.support.collector import Collector, attributes
from tests.support.rig import prefill_of, tokens, until_acquainted
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
PROMPT = "a private prompt"


def named(request_id):
    return {"x-request-id": request_id}


async def look_up(gateway, request_id):
    return (await gateway.admin.get(f"/admin/requests/{quote(request_id)}")).json()


async def test_it_gives_the_workers_their_rivals_and_the_phases(rig):
    engines = [*await rig.pair(), *await rig.pair()]
    gateway, prompt = await rig.router(*engines), tokens(320, seed=1)
    holder = prefill_of(await gateway.complete(prompt))
    served = await gateway.complete([*prompt, 11, 12], stream=True, max_tokens=5)

    found = await look_up(gateway, served.headers["x-request-id"])
    expected = {"tenant": "default", "model": "sim", "status": 200, "outcome": "ok", "blame": None}
    assert found.items() >= (expected | {"earlier": [], "incomplete": None}).items()
    assert [found[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [322, 320, 5]
    (attempt,) = found["attempts"]
    prefill, decode = attempt["prefill"], attempt["decode"]
    assert (attempt["kind"], attempt["outcome"], attempt["prompt_tokens"]) == ("first", "ok", 322)
    assert (prefill["id"], prefill["why"], prefill["cached_tokens"]) == (holder, "cheapest", 320)
    assert prefill["runner_up"]["cached_tokens"] == 0
    assert prefill["cost"] < prefill["runner_up"]["cost"] == sum(prefill["runner_up"]["terms"].values())
    assert decode["id"] == served.headers["x-kvrouter-decode"]
    everyone = {each["id"] for side in (prefill, decode) for each in (side, side["runner_up"])}
    assert everyone == set(await gateway.each("id"))
    seconds = {name.removesuffix("_seconds"): value for name, value in found["timings"].items()}
    before_output = sum(seconds[name] for name in ("prepare", "queue", "prefill", "handoff"))
    assert before_output == pytest.approx(seconds["first_token"])
    assert seconds["first_token"] + seconds["decode"] == pytest.approx(seconds["total"])


async def test_the_span_has_the_model_and_the_token_counts(rig, monkeypatch):
    collector = Collector()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", await collector.over_http(rig))
    gateway = await rig.router(await rig.engine())
    for _ in range(2):
        await gateway.complete(tokens(40, seed=1), max_tokens=3)
    await gateway.stop()
    *_, span = [attributes(each) for each in collector.spans if "kvrouter.request_id" in attributes(each)]
    assert (span["gen_ai.request.model"], span["kvrouter.tenant"]) == ("sim", "default")
    counts = [span[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "cache_read.input", "output")]
    assert counts == [40, 32, 3]


async def test_a_bypass_names_the_prefill_rank_that_it_spared(rig):
    gateway = await rig.router(*await rig.pair(), bypass="auto", ttft_target="0.000001")
    served = await gateway.complete(tokens(64, seed=1))
    (attempt,) = (await look_up(gateway, served.headers["x-request-id"]))["attempts"]
    choice = attempt["prefill"]
    assert [choice["runner_up"]["id"], choice["id"]] == await gateway.each("id")
    assert (choice["why"], attempt["decode"]) == ("bypass", None)


async def test_an_open_request_shows_its_failed_attempts_and_no_word_of_the_engine(rig):
    released, calls = asyncio.Event(), []

    async def answer(call):
        calls.append(call)
        if len(calls) == 1:
            return reply({"error": {"message": PROMPT}}, 500)
        await released.wait()
        return STREAM_HEAD + chunk(
            b"data: %b\n\n" % json.dumps({"error": {"message": PROMPT, "code": 400}}).encode()
        )

    gateway = await rig.router(*[(await rig.stub(routes={CHAT: answer})).url for _ in range(2)])
    body = body_for(CHAT, PROMPT, stream=True)
    sending = asyncio.create_task(gateway.http.post(CHAT, json=body, headers=named("r")))
    await eventually(lambda: len(calls) == 2)
    found = await look_up(gateway, "r")
    first, second = found["attempts"]
    assert (found["outcome"], found["status"], found["timings"]["total_seconds"] > 0) == ("open", None, True)
    assert (first["outcome"], first["cause"]) == ("server_error", "the engine answered 500")
    assert first["failed_worker"] == first["prefill"]["id"] != second["prefill"]["id"]
    assert (second["kind"], second["outcome"], second["prefill"]["why"]) == (
        "retry",
        "open",
        "only_candidate",
    )

    released.set()
    assert (await sending).status_code == 400
    found = await look_up(gateway, "r")
    assert (found["outcome"], found["blame"]) == ("refused_by_engine", "client")
    assert found["attempts"][1]["outcome"] == "refused"
    assert PROMPT not in json.dumps(found)


async def test_any_replica_finds_odd_and_repeated_ids_and_says_when_it_could_not_ask(rig):
    engine, redis = await rig.engine(), await rig.redis()
    one, other = [await rig.router(engine, redis=redis.url) for _ in range(2)]
    await until_acquainted(one, other)
    questions, odd = other.router.store.questions, "team/a//job?1#%20<b>"
    questions.timeout_s = 60
    await other.post(prompt="x", headers=named(odd), model="m" * 5000)
    await one.complete("x", headers=named(odd))

    found = await look_up(other, odd)
    (earlier,) = found["earlier"]
    assert (found["id"], found["outcome"], found["replica"]) == (odd, "ok", (await one.store())["replica"])
    assert (earlier["outcome"], earlier["blame"], earlier["attempts"]) == ("model_not_found", "client", [])
    assert (earlier["model"], earlier["replica"]) == ("m" * 200, (await other.store())["replica"])
    listed = (await other.admin.get("/admin/requests", params={"id": odd})).json()["requests"]
    assert [each["outcome"] for each in listed] == ["ok", "model_not_found"]
    for absent in ("absent", "é", "a b", "x" * 300):
        error = (await look_up(other, absent))["error"]
        assert (error["code"], "Other replicas" in error["message"]) == ("request_not_found", False)

    questions.timeout_s = 0.05
    await redis.kill()

    async def blames_redis():
        return "but Redis is down" in (await look_up(other, "absent"))["error"]["message"]

    await eventually(blames_redis)
    assert (await look_up(other, odd))["incomplete"].startswith("Redis is down")


async def test_the_oldest_are_forgotten_but_failures_outlast_them(rig, monkeypatch):
    assert history.KEPT >= 10_000
    monkeypatch.setattr(history, "KEPT", 3)
    stub = await rig.stub(routes={"/v1/completions": reply({}, 500)})
    gateway = await rig.router(stub.url, max_retries="0")
    await gateway.post(prompt="x", headers=named("failed"))
    assert (await look_up(gateway, "failed"))["earlier"] == []
    stub.routes["/v1/completions"] = reply({"choices": []})
    for name in "abcd":
        await gateway.complete("x", headers=named(name))

    assert (await gateway.admin.get("/admin/requests/a")).status_code == 404
    assert (await look_up(gateway, "failed"))["blame"] == "fleet"
    for query, expected in (("", ["d", "c", "b"]), ("?errors=true", ["failed"])):
        listed = (await gateway.admin.get(f"/admin/requests{query}")).json()["requests"]
        assert [each["id"] for each in listed] == expected
