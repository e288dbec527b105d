"""Responses that are continued, read and deleted, in either store."""

import asyncio
import json

import openai
import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.pipeline import stored_responses
from kvrouter.state.responses import MAX_DROPS_PER_CALL, Chain, NewResponse
from tests.support.apis import Clients
from tests.support.resuming import ANSWER, CALLS, THOUGHT, model, share_breaks
from tests.support.rig import tokens
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

PATH = "/v1/responses"
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]}


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(stored_responses, "_SWEEP_INTERVAL_S", 0.02)


@pytest.fixture
async def redis(rig):
    server = await rig.redis()
    rig.default_flags |= {"redis": server.url, "response_store": "redis"}
    return server


@pytest.fixture(params=["memory", "redis"])
async def kind(request, rig):
    if request.param == "redis":
        rig.default_flags |= {"redis": (await rig.redis()).url, "response_store": "redis"}
    return request.param


async def scripted(rig, output=(SAID,), **flags):
    """A router whose engine answers at once. `gateway.sent()` is the last body that the engine got."""

    async def answer(call):
        await gateway.may_answer.wait()
        name = json.loads(call.body).get("request_id", f"resp_{len(stub.calls)}_{id(call)}")
        return reply({"id": name, "object": "response", "status": "completed", "output": output})

    stub = await rig.stub(routes={PATH: answer})
    gateway = await rig.router(stub.url, **flags)
    gateway.stub, gateway.sent = stub, lambda: json.loads(stub.calls_to(PATH)[-1].body)
    gateway.may_answer = asyncio.Event()
    gateway.may_answer.set()
    return gateway


async def with_tenants(rig, folder, **flags):
    (folder / "config.yaml").write_text("tenants: [{name: a, keys: [a]}, {name: a.b, keys: [b]}]")
    return await scripted(rig, config=str(folder / "config.yaml"), **flags)


def send(gateway, text, previous=None, key="a", **fields):
    body = {"model": "sim", "input": text, "previous_response_id": previous, **fields}
    return gateway.http.post(PATH, json=body, headers={"x-api-key": key})


async def create(gateway, *arguments, **fields):
    answer = await send(gateway, *arguments, **fields)
    assert answer.status_code == 200, answer.text
    return answer.json()["id"]


async def exists(gateway, response_id, key="a"):
    status = (await gateway.http.get(f"{PATH}/{response_id}", headers={"x-api-key": key})).status_code
    assert status in (200, 404)
    return status == 200


def user(text):
    return {"role": "user", "content": text}


async def until_size(gateway, condition):
    async def holds():
        return condition(await gateway.metric("stored_response_bytes"))

    await eventually(holds)


@pytest.mark.parametrize(("engine", "stream"), [("vllm", True), ("sglang", False)])
async def test_a_chain_is_the_same_as_sending_the_whole_history(rig, kind, engine, stream):
    pair = await rig.pair(kind=engine, sampler=model(THOUGHT, ANSWER, CALLS))
    gateway = await rig.router(*pair)
    async with Clients(gateway) as clients:
        api = clients.openai.responses

        async def ask(**request):
            answer = await api.create(model="sim", max_output_tokens=200, stream=stream, **request)
            responses = (
                [each.response async for each in answer if hasattr(each, "response")] if stream else [answer]
            )
            assert {each.previous_response_id for each in responses} == {request.get("previous_response_id")}
            return responses[-1]

        first = await ask(input="Well?", instructions="Not carried over.")
        assert [each.type for each in first.output] == ["reasoning", "message", *["function_call"] * 2]
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "warm"}
            for each in first.output[2:]
        ]
        second = await ask(input=results, previous_response_id=first.id)
        await gateway.until_mirrors(pair)
        third = await ask(input="And now?", previous_response_id=second.id)
        history = [user("Well?"), *first.output, *results, *second.output, user("And now?")]
        assert third.usage.input_tokens == (await ask(input=history, store=False)).usage.input_tokens
        assert third.usage.input_tokens_details.cached_tokens > second.usage.input_tokens - 17

        assert await api.retrieve(third.id) == third
        listed = [each async for each in api.input_items.list(third.id, limit=5, order="asc")]
        assert [each.id for each in listed[1:5]] == [each.id for each in first.output]
        assert (len(listed), listed[0].content[0].text, listed[-1].role) == (len(history), "Well?", "user")
        assert [each async for each in api.input_items.list(third.id)] == listed[::-1]
        await api.delete(third.id)
        with pytest.raises(openai.NotFoundError):
            await api.retrieve(third.id)


async def test_the_engine_gets_the_history_in_a_form_that_any_engine_takes(rig, kind):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    gateway = await scripted(rig, [thought | {"encrypted_content": "x", "status": None}, SAID])
    first = await create(gateway, 'Grüße "🙂"')
    second = await create(gateway, [], first)
    branch = await create(gateway, [user("b")], first, store=False, temperature=0)
    assert gateway.sent() == {
        "model": "sim",
        "store": False,
        "temperature": 0,
        "input": [user('Grüße "🙂"'), thought, SAID, user("b")],
    }
    assert not await exists(gateway, branch)
    await create(gateway, "c", second)
    assert gateway.sent()["input"][1:] == [thought, SAID, thought, SAID, user("c")]


async def test_a_resumed_stream_is_stored_as_its_client_got_it_and_a_failed_one_is_not(rig):
    engines = await rig.engines(2, sampler=model(THOUGHT, ANSWER, CALLS))
    for resume in ("auto", "never"):
        gateway = await rig.router(*engines, resume=resume)
        share_breaks(engines).append(6000)
        text = (await send(gateway, "Well?", stream=True, max_output_tokens=200)).text
        last = json.loads(text.rpartition("data: ")[2])["response"]
        stored = await gateway.http.get(f"{PATH}/{last['id']}")
        if resume == "auto":
            assert await gateway.metric("resumed_streams_total", outcome="continued") == 1
            assert (stored.json(), len(last["output"])) == (last, 4)
            await create(gateway, "More?", last["id"], max_output_tokens=2)
        else:
            assert (last["status"], stored.status_code) == ("failed", 404)


async def test_no_tenant_can_reach_the_response_of_another(rig, kind, tmp_path):
    gateway = await with_tenants(rig, tmp_path)
    secret = await create(gateway, "secret")

    async def attempts(name, key):
        routes = [("GET", name), ("GET", f"{name}/input_items"), ("DELETE", name)]
        answers = [
            await gateway.http.request(a, f"{PATH}/{b}", headers={"x-api-key": key}) for a, b in routes
        ]
        answers.append(await send(gateway, "Repeat it.", name, key))
        return [(each.status_code, each.text.replace(name, "ID")) for each in answers]

    refusals = await attempts(secret, "b")
    assert ({status for status, _ in refusals}, refusals) == ({404}, await attempts("resp_never", "b"))
    assert {status for status, _ in await attempts(secret, "wrong")} == {401}
    await create(gateway, "forged", key="b", request_id=secret)
    await create(gateway, "next", secret)
    assert gateway.sent()["input"] == [user("secret"), SAID, user("next")]


async def test_a_pairs_response_can_be_read_whatever_the_request_id(rig):
    gateway, body = await rig.router(*await rig.pair()), {"input": "Well?", "max_output_tokens": 2}
    answer = await gateway.http.post(PATH, json=body, headers={"x-request-id": "team/job?1#"})
    assert answer.headers["x-kvrouter-prefill"] != answer.headers["x-kvrouter-decode"]
    assert await exists(gateway, answer.json()["id"])


async def test_a_deleted_response_stays_only_as_history(rig, kind):
    gateway = await scripted(rig)
    first = await create(gateway, "one")
    second = await create(gateway, "two", first)
    assert (await gateway.http.delete(f"{PATH}/{first}")).json()["deleted"] is True
    assert (await send(gateway, "two again", first)).status_code == 404
    assert await create(gateway, "three", second, request_id=second) == second
    await create(gateway, "four", second, store=False)
    assert gateway.sent()["input"][::2] == list(map(user, ["one", "two", "three", "four"]))

    await until_size(gateway, lambda size: size > 0)
    gateway.may_answer.clear()
    running = asyncio.create_task(create(gateway, "five", second))
    await eventually(lambda: gateway.sent()["input"][-1] == user("five"))
    await gateway.http.delete(f"{PATH}/{second}")
    gateway.may_answer.set()
    assert not await exists(gateway, await running)
    assert await gateway.metric("stored_responses_total", outcome="history_gone") == 1
    await until_size(gateway, lambda size: size == 0)


async def test_a_response_expires_unless_it_is_continued(rig, kind, monkeypatch):
    now = [2e9]
    clock = type("Clock", (), {"monotonic": lambda: now[0], "time_ns": lambda: int(now[0] * 1e9)})
    for module in ("kvrouter.state.responses", "kvrouter.state.redis.responses"):
        monkeypatch.setattr(f"{module}.time", clock)
    gateway = await scripted(rig, response_ttl="1h")
    continued, left = await create(gateway, "one"), await create(gateway, "other")
    now[0] += 3000
    await create(gateway, "two", continued, store=False)
    now[0] += 3000
    assert (await exists(gateway, continued), await exists(gateway, left)) == (True, False)
    await until_size(gateway, lambda size: size > 0)
    now[0] += 3000
    await until_size(gateway, lambda size: size == 0)


async def test_a_long_chain_takes_linear_room_and_outlives_its_early_responses(rig, kind):
    # The turns take about 45 kB and the responses 17 kB. With a history each, they would take 500 kB.
    gateway, names = await scripted(rig, response_store_bytes="70kB"), [None]
    for turn in range(30):
        names.append(await create(gateway, f"{turn:1000}", names[-1]))
    assert await gateway.metric("stored_response_evictions_total") == 0
    await create(gateway, "x" * 15_000)
    assert not await exists(gateway, names[1])
    await create(gateway, "last", names[-1], store=False)
    assert gateway.sent()["input"][:-1:2] == [user(f"{turn:1000}") for turn in range(30)]


@pytest.mark.parametrize(("light", "heavy"), ["ab", "ba"])
async def test_the_tenant_that_holds_most_makes_room(rig, kind, tmp_path, light, heavy):
    gateway = await with_tenants(rig, tmp_path, response_store_bytes="50kB")
    kept = await create(gateway, "small", key=light)
    flood = [await create(gateway, "x" * 10_000, key=heavy) for _ in range(8)]
    assert [await exists(gateway, each, heavy) for each in flood] == [False] * 4 + [True] * 4
    assert await exists(gateway, kept, light)
    assert not await exists(gateway, await create(gateway, "x" * 30_000))
    assert await gateway.metric("stored_responses_total", outcome="too_large") == 1
    await until_size(gateway, lambda size: 30_000 < size <= 50_000)


async def test_a_history_counts_against_the_limits_on_bodies(rig, monkeypatch):
    gateway = await scripted(rig, max_body_bytes="100kB", max_open_bytes="150kB")
    first = await create(gateway, "x" * 60_000)
    assert "With its history" in (await send(gateway, "x" * 60_000, first)).json()["error"]["message"]
    gateway.may_answer.clear()
    running = []
    for size in (60_000, 40_000):
        running.append(asyncio.create_task(create(gateway, "x" * size)))
        await eventually(lambda: len(gateway.stub.calls_to(PATH)) == 1 + len(running))
    assert (await send(gateway, "small", first)).status_code == 503
    gateway.may_answer.set()
    assert [await exists(gateway, await each) for each in running] == [False, True]
    assert await gateway.metric("stored_responses_total", outcome="open_bytes") == 1
    budget = gateway.router.open_requests.bodies
    assert (budget.used, budget.kept) == (0, 0)
    monkeypatch.setattr(stored_responses, "MAX_TURNS", 2)
    assert (await send(gateway, "three", await create(gateway, "two", first))).status_code == 413


async def test_bad_requests_name_their_field(rig):
    gateway = await scripted(rig)
    name = await create(gateway, "one")
    answers = {
        "previous_response_id": await send(gateway, "two", ["resp_1"]),
        "input": await send(gateway, 7, name),
        "stream": await gateway.http.get(f"{PATH}/{name}?stream=true"),
        "after": await gateway.http.get(f"{PATH}/{name}/input_items?after=msg_none"),
        "limit": await gateway.http.get(f"{PATH}/{name}/input_items?limit=0"),
    }
    assert [(each.status_code, each.json()["error"]["param"]) for each in answers.values()] == [
        (400, each) for each in answers
    ]
    with pytest.raises(ConfigError, match="no redis is given"):
        load_settings({"response_store": "redis"}, {})


async def test_unless_it_is_asked_to_no_replica_puts_text_in_redis(rig):
    redis = await rig.redis()
    ours, other = [await scripted(rig, redis=redis.url) for _ in range(2)]
    name = await create(ours, "one")
    refusal = await send(other, "two", name)
    assert (refusal.status_code, "--response-store redis" in refusal.text) == (404, True)
    assert await redis.keys("*responses*") == []
    storeless = await scripted(rig, response_store="none")
    assert "stores no responses" in (await send(storeless, "two", await create(storeless, "one"))).text


async def test_the_last_event_waits_until_another_replica_can_find_the_response(rig, redis):
    def event(name, status):
        response = {"id": "resp_1", "status": status, "output": [SAID]}
        return chunk(b"data: %b\n\n" % json.dumps({"type": name, "response": response}).encode())

    async def stream_without_end(call):
        delta = chunk(b'data: {"type": "response.output_text.delta", "delta": "Yes."}\n\n')
        call.writer.write(STREAM_HEAD + event("response.created", "in_progress") + delta)
        await has_begun.wait()
        await redis.call("CLIENT", "PAUSE", 200, "WRITE")
        return event("response.completed", "completed")

    has_begun = asyncio.Event()
    ours = await rig.router((await rig.stub(routes={PATH: stream_without_end})).url, resume="never")
    async with ours.http.stream("POST", PATH, json={"input": "one", "stream": True}) as stream:
        async for line in stream.aiter_lines():
            has_begun.set()
            if "response.completed" in line:
                assert len(await redis.keys("*{responses}*")) == 3
                break
    other = await scripted(rig)
    await create(other, "two", "resp_1")
    assert other.sent()["input"] == [user("one"), SAID, user("two")]


async def test_without_redis_replies_go_on_and_a_next_turn_is_told_to_retry(rig, redis):
    gateway = await scripted(rig)
    first = await create(gateway, "one")
    await redis.call("DEL", "kvrouter:v1:default:{responses}:order")  # As an eviction policy may.
    assert not await exists(gateway, first)
    second = await create(gateway, "one")
    await redis.kill()
    await create(gateway, "unrelated")
    assert await gateway.metric("stored_responses_total", outcome="redis_failed") == 1
    assert (await send(gateway, "two", second)).json()["error"]["code"] == "response_store_down"


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
async def test_responses_leave_redis_before_the_index_must(rig, policy):
    rights = "~kvrouter:v1:default:* +ping +select +eval +@read +@write -@dangerous +info"
    redis = await rig.redis("maxmemory 8mb", f"maxmemory-policy {policy}", f"user router on >pass {rights}")
    rig.default_flags |= {"redis": redis.url.replace("//", "//router:pass@"), "response_store": "redis"}
    gateway = await scripted(rig)
    indexing = await rig.router(await rig.engine())
    await indexing.complete(tokens(2000, 1))
    await indexing.until_stored()
    for _ in range(30):
        last = await create(gateway, [{"type": "other", "padding": "x" * 400_000}])
    assert await exists(gateway, last)
    for part in range(50):  # As if the index grew.
        await redis.call("SETRANGE", f"other{part}", 100_000, "x")
        await gateway.router.responses.store.sweep()
    await until_size(gateway, lambda size: size == 0)
    await create(gateway, "x" * 1000)
    assert await gateway.metric("stored_responses_total", outcome="redis_full") == 1
    assert b"evicted_keys:0\r" in await redis.call("INFO", "stats")
    assert (await indexing.store())["problems"] == {}


async def test_a_large_response_makes_all_its_room_in_redis_before_its_reply_ends(rig, redis, monkeypatch):
    monkeypatch.setattr(stored_responses, "_SWEEP_INTERVAL_S", 3600)
    gateway = await scripted(rig, response_store_bytes="3MB")
    store = gateway.router.responses.store
    for first in range(0, 3700, 100):  # They fill it.
        names = map(str, range(first, first + 100))
        small = (NewResponse("default", each, b"{}", Chain(each, 1, 0), "", b"", b"") for each in names)
        await asyncio.gather(*map(store.put, small))
    assert await exists(gateway, await create(gateway, [{"type": "other", "padding": "x" * 1_400_000}]))
    assert store.evictions > MAX_DROPS_PER_CALL
    assert int(await redis.call("HGET", "kvrouter:v1:default:{responses}:data", "size")) <= 3_000_000
