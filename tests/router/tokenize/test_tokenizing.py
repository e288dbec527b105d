"""Our token ids equal the engine's, and a tokenizing problem never fails a request."""

import asyncio
import json
import shutil
import struct

import pytest

from kvrouter.router.engines.registry import profile_of
from kvrouter.router.tokenize.local import load_tokenizers
from tests.support.recordings import DATA
from tests.support.rig import words
from tests.support.stub import reply

TOOLS = [
    {
        "type": "function",
        "function": {"parameters": {"type": "object"}, "name": name, "description": words(40, 3)},
    }
    for name in ("look_up", "book")
]
USER = {"role": "user", "content": words(100, 0)}
CALL = {"id": "c1", "type": "function", "function": {"name": "book", "arguments": '{"b": "é", "a": 1}'}}
REQUESTS = [
    {"prompt": words(100, 0) + " Grüße 🙂"},
    {"messages": [USER], "tools": TOOLS},
    {"messages": [USER], "tools": TOOLS, "tool_choice": "none"},
    {"messages": [USER], "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "book"}}},
    {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [USER], "add_generation_prompt": "false"},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": words(50, seed)} for seed in (1, 2)]}
        ]
    },
    {
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": "ok", "tool_call_id": "c1"},
        ]
    },
]


async def assert_predicted(gateway, engine, request):
    """Send it, then ask what the events say of it: any wrong token would lose the blocks after it."""
    served = await gateway.post(
        "/v1/chat/completions" if "messages" in request else "/v1/completions", **request
    )
    length = served.json()["usage"]["prompt_tokens"]
    await gateway.until_mirrors([engine])
    explained = await gateway.explain(**request)
    assert explained["prompt_tokens"] == length
    assert explained["candidates"][0]["cached_by_source"]["device"] == (length - 1) // 16 * 16


@pytest.mark.parametrize("source", ["local", "worker"])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_2_tools_variables_and_parts_give_the_engines_tokens(rig, kind, source):
    engine = await rig.engine(kind=kind, **({} if source == "local" else {"tokenizer_dir": None}))
    gateway = await rig.router(engine)
    for request in REQUESTS:
        await assert_predicted(gateway, engine, request)
    assert await gateway.metric("tokenized_total", source=source) == 2 * len(REQUESTS)
    if source == "worker":
        assert "--tokenizer" in await gateway.until_warned("tokenizer")


async def test_each_kind_in_a_mixed_fleet_gets_its_own_tokens(rig):
    engines = [await rig.engine(kind="vllm"), await rig.engine(kind="sglang")]
    gateway = await rig.router(*engines, policy="round_robin")
    for _ in engines:
        await gateway.chat(**REQUESTS[6])
    await gateway.until_mirrors(engines)
    candidates = (await gateway.explain(**REQUESTS[6]))["candidates"]
    assert min(each["cached_by_source"]["device"] for each in candidates) >= 96


async def test_only_a_sample_of_traffic_is_checked_against_the_worker(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    for seed in range(30):
        await gateway.complete(words(20, seed))
    assert 2 <= engine.tokenize_calls <= 3


async def test_a_large_request_is_tokenized_like_a_small_one(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    await assert_predicted(
        gateway, engine, {"messages": [{"role": "user", "content": str(n)} for n in range(300)]}
    )
    assert await gateway.metric("tokenized_total", source="local") == 2


async def test_a_template_that_disagrees_hands_chat_alone_to_the_worker(rig, tmp_path, tokenizer_dir):
    shutil.copytree(tokenizer_dir, tmp_path / "other")
    (tmp_path / "other" / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    engine = await rig.engine()
    gateway = await rig.router(engine, tokenizer=str(tmp_path / "other"))
    assert "on chat requests" in await gateway.until_warned("tokenizer")
    await assert_predicted(gateway, engine, {"messages": [USER]})
    await assert_predicted(gateway, engine, {"prompt": words(100, 0)})
    assert await gateway.metric("tokenize_fallbacks_total", fallback="worker", reason="disagreement") == 2
    assert await gateway.metric("tokenized_total", source="local") == 2


async def test_the_variant_of_the_tokenizer_that_the_engine_uses_is_adopted(rig):
    source = str(DATA / "smollm2-tokenizer")
    rebuilt = load_tokenizers(source, may_download=False)[1]

    async def tokenize(call):
        packed = rebuilt.encode(json.loads(call.body), profile_of("vllm").prompt_rules)
        return reply({"tokens": [token for (token,) in struct.iter_unpack("<I", packed)]})

    gateway = await rig.router((await rig.stub(routes={"/tokenize": tokenize})).url, tokenizer=source)
    assert (await gateway.explain(":\n\t1"))["prompt_tokens"] == 4
    assert await gateway.metric("tokenized_total", source="local") == 1


async def test_a_clients_template_is_left_to_the_worker(rig):
    engine = await rig.engine()
    gateway = await rig.router(engine)
    template = "{% for m in messages %}> {{ m.content }}{% endfor %}"
    await assert_predicted(gateway, engine, {"messages": [USER], "chat_template": template})
    assert await gateway.metric("tokenize_fallbacks_total", reason="request_template") == 2


@pytest.mark.parametrize(("status", "reason"), [(500, "worker_refused"), (404, "not_offered")])
async def test_fault_2_without_tokens_a_request_is_routed_by_load_and_counted(rig, status, reason):
    busy, idle = await rig.engines(2, tokenizer_dir=None)
    busy.faults.tokenize_status = idle.faults.tokenize_status = status
    gateway = await rig.router(busy, idle)
    busy.pause()
    gateway.begin(words(400, 0), stream=True)
    await gateway.until("inflight_requests", [1, 0])
    assert (await gateway.chat([USER])).headers["x-kvrouter-cached-tokens"] == "0"
    assert len(idle.requests) == 1
    assert await gateway.metric("tokenize_fallbacks_total", fallback="load_only", reason=reason) == 2


async def test_a_tokenize_route_that_hangs_is_given_up(rig):
    async def never(call):
        await asyncio.Event().wait()

    stub = await rig.stub(routes={"/tokenize": never, "/v1/completions": reply({"choices": []})})
    gateway = await rig.router(stub.url)
    await gateway.complete("hello")
    assert await gateway.metric("tokenize_fallbacks_total", reason="worker_unreachable") == 1


@pytest.mark.parametrize(
    "body",
    [
        '"prompt": []',
        '"prompt": [1, "a"]',
        '"prompt": [-1]',
        '"prompt": [[1], 2]',
        '"prompt": {"a": 1}',
        '"prompt": "\\ud800"',
        '"prompt": [1, 2], "n": "x", "max_tokens": 1e999, "cache_salt": 5, "stream": {}',
        '"messages": []',
        '"messages": "hi"',
        '"messages": [7]',
        '"messages": [{"role": "user", "content": "hi"}], "chat_template_kwargs": "abc"',
        '"messages": [{"role": "user", "content": 7}]',
        '"messages": [{"role": "user", "content": [{"type": "text", "text": 7}, {"type": "image_url"}]}]',
        '"messages": [{"role": "user", "content": "hi"}], "tools": [1]',
    ],
)
async def test_whatever_the_prompt_holds_the_engine_gets_to_judge_it(rig, tokenizer_dir, body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    stub = await rig.stub(routes={path: reply({"error": "the engine's words"}, 400)})
    gateway = await rig.router(stub.url, tokenizer=str(tokenizer_dir))
    answer = await gateway.http.post(path, content=f'{{"model": "sim", {body}}}')
    assert (answer.status_code, answer.json()) == (400, {"error": "the engine's words"})


@pytest.mark.parametrize("prompt", ["word " * 200_000, [[]] * 300_000], ids=["long", "many values"])
async def test_a_prompt_that_no_engine_would_take_is_not_read(rig, prompt):
    gateway = await rig.router(await rig.engine())
    assert not (await gateway.explain(prompt))["tokens_known"]
    assert await gateway.metric("tokenize_fallbacks_total", reason="too_large") == 1
