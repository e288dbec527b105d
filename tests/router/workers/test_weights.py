"""Aliases and worker weights, which divide conversations between sides."""

import asyncio
import json
from collections import Counter

import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.discovery import reloader
from kvrouter.router.pipeline.aliases import conversation_hash
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from kvrouter.router.protocol.body import Body
from kvrouter.router.workers.sides import by_preference
from tests.support.bodies import body_for
from tests.support.kube_stub import KubeStub
from tests.support.pods import pod_object, replace_file
from tests.support.rig import prefill_of, words
from tests.support.waiting import eventually

SYSTEM = {"role": "system", "content": words(50, 0)}
ANSWER = {"role": "assistant", "content": "Yes."}


def user(content):
    return {"role": "user", "content": content}


def messages(seed, turns=1):
    """All conversations share a system prompt and a first user message, as an agent's do."""
    return [
        SYSTEM,
        user("The rules of this repository."),
        user(f"Task {seed}"),
        *[ANSWER, user("Go on.")] * (turns - 1),
    ]


def hash_of(api, headers=(), **fields):
    return conversation_hash(api, Body(json.dumps(fields).encode()), list(headers))


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(reloader, "_POLL_INTERVAL_S", 0.01)

    def write(text):
        replace_file(tmp_path / "config.yaml", text + "\n")
        return str(tmp_path / "config.yaml")

    return write


async def served(gateway, read, count=24, turns=1, **fields):
    replies = (gateway.chat(messages(seed, turns), max_tokens=1, **fields) for seed in range(count))
    return list(map(read, await asyncio.gather(*replies)))


def model_of(reply):
    return reply.json()["model"]


def moves(before, after):
    return {(old, new) for old, new in zip(before, after, strict=True) if old != new}


def test_shares_follow_the_weights_and_a_raise_moves_conversations_one_way():
    conversations = [hash_of(CHAT, messages=messages(seed)) for seed in range(10_000)]
    before, after = [
        [by_preference(each, {"a": 75, "b": 20, "new": new, "off": 0})[0] for each in conversations]
        for new in (5, 30)
    ]
    assert Counter(before) == pytest.approx({"a": 7500, "b": 2000, "new": 500}, rel=0.1)
    assert Counter(after) == pytest.approx({"a": 6000, "b": 1600, "new": 2400}, rel=0.1)
    assert moves(before, after) == {("a", "new"), ("b", "new")}


def test_what_changes_between_turns_does_not_change_the_side():
    image = {"type": "image", "source": {"data": "AAAA"}}
    marker = {"cache_control": {"type": "ephemeral"}}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}

    def system(number):
        return [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {number}", "Be kind.")
        ]

    conversations = [
        {hash_of(CHAT, messages=messages(1, turns)) for turns in (1, 2, 9)},
        {hash_of(CHAT, messages=[SYSTEM, ANSWER, user("Hi"), *more]) for more in ([], [ANSWER, user("So?")])},
        {hash_of(CHAT, messages=[SYSTEM, ANSWER, user("Ho")])},
        {
            hash_of(MESSAGES, system=system(1), messages=[user([image | marker, {"text": "Hi", **marker}])]),
            hash_of(MESSAGES, system=system(2), messages=[user([image, "Hi"]), ANSWER, user("So?")]),
        },
        {hash_of(MESSAGES, system=system(1), messages=[user([image | {"source": {}}, "Hi"])])},
        {
            hash_of(RESPONSES, input="Hi", instructions="One"),
            hash_of(RESPONSES, input=[user([{"type": "input_text", "text": "Hi"}]), call, user("So?")]),
        },
        {hash_of(COMPLETIONS, [(b"x-session-id", b"7")], prompt=each) for each in ("One", [1, 2])},
        *({hash_of(COMPLETIONS, prompt=each)} for each in ("One", [1, 2], [1, 3], None, [{}, 7])),
    ]
    assert [len(each) for each in conversations] == [1] * len(conversations)
    assert len(set.union(*conversations)) == len(conversations)


async def test_an_alias_keeps_conversations_on_every_replica_and_is_reloaded(rig, config):
    engines = [await rig.engine(model="old"), await rig.engine(model="new", max_model_len=4096)]
    path = config("aliases: {plain: new, old: {old: 3, new: 1}, typo: odl}")
    one, other = [await rig.router(*engines, config=path) for _ in range(2)]
    for each in (one, other):
        await each.until("state", ["ready"] * 2)
    before = await served(one, model_of, model="old")
    assert set(before) == {"old", "new"}
    assert await served(other, model_of, turns=3, model="old") == before
    for seed, model in list(enumerate(before))[:8]:
        previous = None
        for items in (messages(seed), "Go on."):
            reply = await one.post(
                "/v1/responses", model="old", input=items, previous_response_id=previous, max_output_tokens=1
            )
            previous = reply.json()["id"]
            assert model_of(reply) == model
    for path in ("/v1/completions", "/v1/messages", "/v1/embeddings"):
        assert model_of(await one.http.post(path, json=body_for(path, model="plain"))) == "new"
    assert [each["url"] for each in (await one.explain("Hi", model="plain"))["candidates"]] == [
        engines[1].url
    ]

    cards = (await one.http.get("/v1/models")).json()["data"]
    assert {each["id"]: each["max_model_len"] for each in cards} == dict.fromkeys(
        ("old", "new", "plain"), 4096
    )
    assert (await one.http.get("/v1/models/plain")).json()["id"] == "plain"
    refusal = await one.post(prompt="Hi", model="typo")
    assert (refusal.status_code, "'typo' is an alias for odl" in refusal.text) == (404, True)

    config("aliases: {old: {old: 3, new: 6}}")
    await eventually(lambda: "plain" not in one.router.aliases.table)
    assert moves(before, await served(one, model_of, model="old")) == {("old", "new")}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_that_fails_or_is_gone_loses_no_request(rig, config, stream):
    old, new = await rig.engine(model="old"), await rig.engine(model="new")
    gateway = await rig.router(old, new, config=config("aliases: {chat: {old: 0, new: 1}}"))
    await gateway.until("state", ["ready"] * 2)

    async def ask(**fields):
        return await gateway.post(prompt="Hi", model="chat", stream=stream, **fields)

    assert '"new"' in (await ask()).text
    assert ((await ask(max_tokens=-1)).status_code, len(old.requests)) == (400, 0)
    new.faults.fail_status = 500
    assert '"old"' in (await ask()).text
    assert await gateway.metric("alias_fallbacks_total", reason="failed") == 1
    await new.stop()
    await gateway.until("state", ["ready", "down"])
    assert '"old"' in (await ask()).text
    assert await gateway.metric("alias_fallbacks_total", reason="not_ready") == 1
    await old.stop()
    await gateway.until("state", ["down"] * 2)
    assert (await ask()).status_code == 503


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aliases: [a]", "line 1: aliases takes 'name: model' lines"),
        ("aliases:\n  a: [b, c]", "line 2: aliases: a: give a model"),
        ("aliases: {a: }", "needs a name and a model"),
        ("aliases: {a: {b: 5%}}", "'5%' is not a weight"),
        ("aliases: {a: {b: 0}}", "some model needs a weight above 0"),
        ("aliases: {a: b, b: c}", "'b' is an alias itself"),
        ("worker: gpu1:8000,weight=-1", "weight: '-1' is not a weight"),
        ("worker: gpu1:8000,weight=nan", "'nan' is not a weight"),
    ],
)
def test_mistakes_are_named(config, text, message):
    with pytest.raises(ConfigError, match=message):
        load_settings({"config": config(text)}, {})


async def test_a_worker_gets_its_part_and_keeps_its_cache_when_that_is_raised(rig, config):
    engines = await rig.engines(3)

    def listing(weight):
        specs = zip(engines, ("name=a", "name=b", f"name=new,weight={weight}"), strict=True)
        return config("worker:\n" + "\n".join(f"  - {engine.spec},{keys}" for engine, keys in specs))

    def side_of(reply):
        return "new" if prefill_of(reply) == "new" else "old"

    one, other = [await rig.router(config=listing(0.5)) for _ in range(2)]
    for each in (one, other):
        await each.until("state", ["ready"] * 3)
    before = await served(one, side_of, 60)
    assert 6 <= before.count("new") <= 18
    assert await served(other, side_of, 20, turns=2) == before[:20]
    listing(4)
    await one.until("weight", [1, 1, 4])
    assert (await one.rank(2))["routed_requests"] == before.count("new")
    assert moves(before[:20], await served(one, side_of, 20)) == {("old", "new")}

    engines[2].faults.fail_status = 500
    assert set(await served(one, side_of, 8)) == {"old"}
    engines[2].faults.fail_status = None
    listing(0)
    await other.until("weight", [1, 1, 0])
    assert set(await served(other, side_of, 8)) == {"old"}
    for name in "ab":
        await other.admin.post(f"/admin/workers/{name}/drain")
    assert set(await served(other, side_of, 2)) == {"new"}


async def test_a_new_pair_from_the_admin_api_gets_both_legs_of_its_conversations(rig):
    rig.default_flags["redis"] = (await rig.redis()).url
    old, new = await rig.pair(), await rig.pair()
    one, other = [await rig.router(*old) for _ in range(2)]
    for each in new:
        keys = {"url": each.url, "role": each.config.role, "name": f"new-{each.config.role}", "weight": 0.5}
        assert (await one.admin.post("/admin/workers", json=keys)).json()["weight"] == 0.5
    await other.until("state", ["ready"] * 4)
    legs = await served(other, lambda reply: (prefill_of(reply)[:3], reply.headers["x-kvrouter-decode"][:3]))
    assert set(legs) == {("new", "new"), ("127", "127")}


async def test_a_pods_weight_comes_from_its_annotation(rig, tmp_path):
    kube, engine = await KubeStub.start(rig, tmp_path), await rig.engine()
    kube.create(pod_object("new", engine, annotations={"weight": "0.1"}))
    gateway = await rig.router(kubeconfig=kube.kubeconfig, worker_selector="role=worker")
    await gateway.complete("Hi")
    kube.update("new", annotations={"kvrouter/weight": "0.2"})
    await gateway.until("weight", [0.2])
    assert (await gateway.rank())["routed_requests"] == 1


async def test_a_refusal_lists_only_the_models_that_the_tenant_may_use(rig, config):
    path = config("aliases: {chat: absent}\ntenants: [{name: a, keys: a, models: [sim, absent, chat]}]")
    gateway, key = await rig.router(await rig.engine(adapters=("secret",)), config=path), {"x-api-key": "a"}
    refusals = [await gateway.post(prompt="Hi", model=each, headers=key) for each in ("absent", "chat")]
    for each in (*refusals, await gateway.http.get("/v1/models/absent", headers=key)):
        assert each.status_code == 404
        assert each.json()["error"]["message"].endswith("'absent' does not exist. Served here: sim.")
