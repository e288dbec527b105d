"""What a tenant's key decides: access, models, priority, a private cache, and whose usage it is."""

import pytest

from tests.support.apis import PATHS, Clients
from tests.support.bodies import body_for
from tests.support.doctor import run_doctor
from tests.support.raw_client import RawClient, head
from tests.support.rig import tokens, words
from tests.support.streams import read_stream
from tests.support.tenants import key_of, usage_by_tenant, write_tenants
from tests.support.waiting import eventually


@pytest.fixture
def config(tmp_path):
    return tmp_path / "router.yaml"


async def status_of(gateway, headers):
    return (await gateway.post(prompt="hello", headers=headers)).status_code


async def test_the_key_decides_the_tenant_and_never_reaches_an_engine(rig, config):
    engine = await rig.engine()
    gateway = await rig.router(engine, config=write_tenants(config, a={}, b={}), api_key="old-key")
    offered = [key_of("a"), {"x-api-key": "key-of-b"}, {"authorization": "Bearer old-key"}, key_of("c"), {}]
    assert [await status_of(gateway, each) for each in offered] == [200, 200, 200, 401, 401]
    usage = await usage_by_tenant(gateway)
    assert {name: each["requests"] for name, each in usage.items()} == {"default": 1, "a": 1, "b": 1}
    assert not any({"authorization", "x-api-key"} & each.headers.keys() for each in engine.requests)


async def test_tenants_and_key_files_are_reloaded_and_a_cut_file_opens_nothing(rig, config, monkeypatch):
    monkeypatch.setattr("kvrouter.router.discovery.reloader._POLL_INTERVAL_S", 0.02)
    gateway = await rig.router(await rig.engine(), config=write_tenants(config, a={}))
    assert await status_of(gateway, key_of("a")) == 200

    async def becomes(name, status):
        async def matches():
            return await status_of(gateway, key_of(name)) == status

        await eventually(matches)

    write_tenants(config, a={"keys": [{"file": "a.keys"}]}, b={})
    await gateway.until_source("failing", "cannot read")
    (config.parent / "a.keys").write_text("key-of-new\n")
    await becomes("new", 200)
    assert [await status_of(gateway, key_of(each)) for each in "ab"] == [401, 200]
    (config.parent / "a.keys").write_text("key-of-newer\n")
    await becomes("new", 401)
    await becomes("newer", 200)
    assert (await usage_by_tenant(gateway))["a"]["requests"] >= 2

    config.write_text("ttft_target: 5\n")
    await gateway.until_source("failing", "no longer lists tenants")
    assert [await status_of(gateway, each) for each in ({}, key_of("b"))] == [401, 200]
    (config.parent / "a.keys").unlink()
    await becomes("newer", 401)
    config.write_text("tenants: []\n")
    await becomes("b", 401)
    assert await status_of(gateway, {}) == 401


async def test_a_tenant_sees_and_uses_only_its_own_models(rig, config):
    engines = [await rig.engine(), await rig.engine(model="secret")]
    gateway = await rig.router(*engines, config=write_tenants(config, a={"models": ["sim"]}))
    await gateway.until("state", ["ready"] * 2)
    listed = await gateway.http.get("/v1/models", headers=key_of("a"))
    assert [each["id"] for each in listed.json()["data"]] == ["sim"]
    assert await status_of(gateway, key_of("a")) == 200
    refused = [
        await gateway.post(prompt="hi", headers=key_of("a"), **fields)
        for fields in ({"model": "secret"}, {"model": "typo"}, {"model": None}, {"lora_path": "other"})
    ] + [await gateway.http.get(f"/v1/models/{name}", headers=key_of("a")) for name in ("secret", "typo")]
    assert [(each.status_code, each.json()["error"]["code"]) for each in refused] == [
        (403, "model_not_allowed")
    ] * 6
    assert not any("secret" in each.text for each in refused)


@pytest.mark.parametrize(("kind", "sign"), [("vllm", -1), ("sglang", 1)])
async def test_no_engine_reads_a_priority_above_the_tenants_highest(rig, config, kind, sign):
    engine = await rig.engine(kind=kind)
    gateway = await rig.router(engine, config=write_tenants(config, a={"max_priority": 2}, b={}))
    cases = [
        ("a", 50 * sign, 2 * sign),
        ("a", 1, 1),
        ("a", -7 * sign, -2 * sign),
        ("a", "50", None),
        ("b", 0, None),
    ]
    for name, asked, passed_on in cases:
        headers = key_of(name) | {"x-vllm-priority": "-50"}
        assert (await gateway.post(prompt="hi", headers=headers, priority=asked)).status_code == 200
        assert engine.requests[-1].json.get("priority") == passed_on
        assert "x-vllm-priority" not in engine.requests[-1].headers
    assert await gateway.metric("tenant_lowered_priorities_total", tenant="a") == 1


async def test_a_tenant_cannot_choose_its_id_in_the_engine_or_turn_its_counts_off(rig, config):
    engine = await rig.engine(kind="sglang")
    gateway = await rig.router(engine, config=write_tenants(config, a={}))
    options = {"continuous_usage_stats": True}
    await gateway.post(prompt="hi", headers=key_of("a"), rid="a", stream=1, stream_options=options)
    sent = engine.requests[-1].json
    assert ("rid" in sent, sent["stream_options"]) == (False, options | {"include_usage": True})


async def test_a_tenants_uploads_leave_room_for_another(rig, config):
    gateway = await rig.router(
        await rig.engine(), config=write_tenants(config, a={}, b={}), max_open_bytes="2MB"
    )
    upload = (
        head("/v1/completions", "authorization: Bearer key-of-a", "content-length: 195000") + b" " * 194_000
    )
    for _ in range(10):
        await RawClient.open(rig, gateway, upload)
    await eventually(lambda: gateway.router.stats.outcomes["overloaded"] == 3)
    assert (await gateway.post(prompt="hi", user="x" * 300_000, headers=key_of("b"))).status_code == 200


async def test_a_header_cannot_raise_a_priority_past_the_tenants_highest(rig, config):
    path = write_tenants(config, a={}, b={"max_priority": 5}, c={"max_priority": -1})
    gateway, granted = await rig.router(await rig.engine(), config=path, api_key="old-key"), []
    for name in ("a", "b", "c", "default"):
        reply = await gateway.admin.post(
            f"/admin/explain?tenant={name}", json={"prompt": "hi"}, headers={"x-kvrouter-priority": "99"}
        )
        granted.append(reply.json()["queue"]["priority"])
    assert granted == [0, 5, -1, 99]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_second_tenant_gets_no_cached_tokens_on_any_api(rig, config, kind):
    path = write_tenants(config, a={}, b={}, c={"cache": "shared"}, d={"cache": "shared"})
    gateway = await rig.router(*await rig.pair(kind=kind), config=path)
    for seed, api in enumerate(PATHS):
        text, hits = words(200, seed), []
        for name in "aabcd":
            async with Clients(gateway, f"key-of-{name}") as clients:
                hits.append((await clients.ask(api, text, stream=False)).cached_tokens)
        assert [hit > 100 for hit in hits] == [False, True, False, False, True], api
    assert (await usage_by_tenant(gateway))["b"]["cached_tokens"] < 100


async def test_a_client_cannot_name_another_tenants_salt(rig, config):
    engine = await rig.engine()
    gateway = await rig.router(engine, config=write_tenants(config, a={}, b={}, c={"cache": "shared"}))
    prompt = tokens(200, 1)
    await gateway.post(prompt=prompt, headers=key_of("a"))

    async def predicted(name):
        reply = await gateway.admin.post(f"/admin/explain?tenant={name}", json={"prompt": prompt})
        return reply.json()["candidates"][0]["cached_tokens"]

    assert (await predicted("a"), await predicted("b")) == (192, 0)
    for salt in ("a", engine.requests[-1].json["cache_salt"]):
        for name in "bc":
            assert (
                await gateway.post(prompt=prompt, headers=key_of(name), cache_salt=salt)
            ).status_code == 200
            assert engine.requests[-1].cached_tokens == 0


async def test_an_engine_that_ignores_salts_is_named_by_a_warning_and_by_doctor(rig, config):
    old, new = await rig.engine(version="0.24.0"), await rig.engine()
    gateway = await rig.router(old, new, config=write_tenants(config, a={}, b={}))
    assert "/v1/messages" in await gateway.until_warned("salt_ignored")
    assert await gateway.metric("worker_warning", reason="salt_ignored") == 1
    report = await run_doctor(old, config=str(config))
    assert [each.status for each in report.checks if "ignores cache salts" in each.detail] == ["warn"]
    assert "fail" not in [each.status for each in report.checks]


@pytest.mark.parametrize("has_tenants", [False, True])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_stream_that_asked_for_no_usage_is_counted_and_shows_none(rig, config, kind, has_tenants):
    flags = {"config": write_tenants(config, default={})} if has_tenants else {"api_key": "key-of-default"}
    gateway = await rig.router(*await rig.pair(kind=kind), **flags)
    expected = {"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}
    for seed, path in enumerate((PATHS["chat"], PATHS["completions"])):
        body = body_for(path, words(100, seed), 9, stream=True)
        for options in ({"include_usage": True}, None, {"include_usage": False}):
            reply = await gateway.http.post(
                path, json=body | {"stream_options": options}, headers=key_of("default")
            )
            if usage := read_stream(path, reply.text).usage:
                prompt_tokens = usage["prompt"]
            assert ("prompt_tokens" in reply.text) == (options == {"include_usage": True})
            expected["prompt_tokens"] += prompt_tokens
            expected["cached_tokens"] += int(reply.headers["x-kvrouter-cached-tokens"])
            expected["completion_tokens"] += 9

    async def is_counted():
        return expected.items() <= (await usage_by_tenant(gateway))["default"].items()

    await eventually(is_counted)
    assert expected["cached_tokens"] > 0
    assert await gateway.metric("tenant_completion_tokens_total", tenant="default") == 54


@pytest.mark.parametrize("api", PATHS)
async def test_a_stream_that_is_cut_short_is_counted(rig, config, api):
    engine = await rig.engine()
    gateway = await rig.router(engine, config=write_tenants(config, a={}, b={}))
    body = body_for(PATHS[api], words(100, 1), 50, stream=True)
    engine.faults.stall_after_chunks = 20
    async with gateway.http.stream("POST", PATHS[api], json=body, headers=key_of("a")) as reply:
        events = 0
        async for line in reply.aiter_lines():
            if (events := events + line.startswith("data:")) == 19:
                break
    await eventually(lambda: gateway.router.tenants.accounts["a"].requests)
    usage = (await usage_by_tenant(gateway))["a"]
    assert usage["prompt_tokens"] == len(engine.requests[-1].sequences[0].prompt.tokens)
    assert 14 <= usage["completion_tokens"] <= 21
    assert (usage["inflight_requests"], usage["gpu_seconds"] > 0) == (0, True)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_resumed_stream_is_counted_once_and_stays_private(rig, config, kind):
    engines = await rig.engines(2, kind=kind)
    gateway = await rig.router(*engines, config=write_tenants(config, a={}, b={}))
    await gateway.until("state", ["ready"] * 2)
    breaks = [14_000]
    for engine in engines:
        engine.faults.breaks_after_bytes = breaks
    body = body_for(PATHS["chat"], words(100, 1), 80, stream=True, temperature=0)
    reply = await gateway.http.post(PATHS["chat"], json=body, headers=key_of("a"))
    assert not read_stream(PATHS["chat"], reply.text).has_error
    assert "prompt_tokens" not in reply.text
    assert await gateway.metric("resumed_streams_total", outcome="continued") == 1
    first, second = sorted((each.requests[-1] for each in engines), key=lambda each: each.outcome)
    assert first.json["cache_salt"] == second.json["cache_salt"]
    usage = (await usage_by_tenant(gateway))["a"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(first.sequences[0].prompt.tokens), 80)
