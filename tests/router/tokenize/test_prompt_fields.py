"""Whatever shapes a prompt on the engine shapes it here, with or without a local template."""

import json
import struct

import pytest

from kvrouter.events.types import pack_tokens
from kvrouter.simulator.tokenizer import CHAT_TEMPLATE, encode
from tests.support.reading import Reading, with_template
from tests.support.rig import eventually, http_client, words
from tests.support.stub import reply

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
USER = {"role": "user", "content": words(40, 0)}
ANSWER = {"role": "assistant", "content": words(10, 1)}
SYSTEM = {"role": "system", "content": words(10, 2)}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SHARED = [
    {"response_format": {"type": "json_object"}},
    {"reasoning_effort": "high"},
    {"tools": TOOLS, "tool_choice": "required"},
]
SGLANG_ONLY = [{"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}, {"task": "title"}]


async def served_tokens(engine, path, **request):
    async with http_client(engine.url) as http:
        (await http.post(path, json={"model": "sim", "max_tokens": 1, **request})).raise_for_status()
    return pack_tokens(engine.requests[-1].sequences[0].prompt.tokens)


async def until_right(read, api, path, **request):
    """Send it until a check in the background has taken effect."""
    served = await served_tokens(read.engine, path, **request)

    async def is_right():
        return (await read(api, **request)).tokens == served

    await eventually(is_right)


@pytest.mark.parametrize(
    ("config", "requests"),
    [
        ({"kind": "sglang"}, SHARED + SGLANG_ONLY),
        ({"version": "0.36.0"}, SHARED),
        ({"version": "0.32.0", "render_routes": True}, SHARED),
    ],
    ids=["sglang", "tokenize", "render"],
)
async def test_a_worker_is_given_the_fields_that_its_encoder_reads(rig, config, requests):
    read = await Reading().start(rig, builtin_encoder=True, tokenizer_dir=None, **config)
    seen = {(await read("chat", messages=[USER])).tokens}
    for fields in requests:
        prompt = await read("chat", messages=[USER], **fields)
        assert prompt.tokens == await served_tokens(read.engine, CHAT, messages=[USER], **fields), fields
        seen.add(prompt.tokens)
    assert len(seen) == 1 + len(requests)


async def test_the_local_template_gets_sglangs_thinking_and_reasoning(rig):
    read = await Reading().start(rig, kind="sglang")
    for fields in SGLANG_ONLY[:2]:
        prompt = await read("chat", messages=[USER], **fields)
        assert prompt.tokens == await served_tokens(read.engine, CHAT, messages=[USER], **fields)
        assert prompt.tokens.endswith(pack_tokens(encode("<think></think>\n")))
    assert read.reader.sources == {"local": 2}


async def test_a_field_that_the_engine_renders_otherwise_is_noticed_by_itself(rig, tokenizer_dir, tmp_path):
    opening = "{{- '<|im_start|>options\\n{}<|im_end|>\\n' }}"
    folder = with_template(tokenizer_dir, tmp_path, opening + CHAT_TEMPLATE)
    read = await Reading().start(rig, tokenizer=folder, builtin_encoder=True, version="0.36.0")
    await until_right(read, "chat", CHAT, messages=[USER], reasoning_effort="high")
    assert "on chat+reasoning_effort requests" in read.warning("tokenizer")
    read.reader.sources.clear()
    await read("chat", messages=[USER])
    assert read.reader.sources == {"local": 1}


async def test_unknown_fields_reach_the_worker_and_a_refused_route_is_not_asked_again(rig):
    render = f"{CHAT}/render"
    stub = await rig.stub(routes={render: reply({}, 403), "/tokenize": reply({"tokens": [7]})})
    read = await Reading().start(rig, stub.url)
    unused = {"stream": True, "max_tokens": 5, "prompt": "a", "return_token_ids": True, "user": "u"}
    for _ in range(3):
        assert (await read("chat", messages=[USER], tools=[], tomorrow=1, **unused)).tokens == pack_tokens(
            [7]
        )
    assert json.loads(stub.calls_to("/tokenize")[-1].body) == {
        "model": "sim",
        "messages": [USER],
        "tomorrow": 1,
    }
    assert len(stub.calls_to(render)) == 1


async def test_a_suffix_is_rendered_by_the_worker(rig):
    routes = {"/v1/completions/render": reply([{"token_ids": [8, 9]}]), "/tokenize": reply({"tokens": [8]})}
    read = await Reading().start(rig, (await rig.stub(routes=routes)).url)
    assert (await read("completions", prompt="a", suffix="b")).tokens == pack_tokens([8, 9])
    assert (await read("completions", prompt="a")).tokens == pack_tokens([8])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_model_without_a_template_has_its_plain_chats_tokenized_here(
    rig, kind, tokenizer_dir, tmp_path
):
    folder = with_template(tokenizer_dir, tmp_path, None)
    read = await Reading().start(rig, tokenizer=folder, kind=kind, builtin_encoder=True, version="1.0.1")
    assert "has no chat template" in read.warning("tokenizer")

    async def source_of(**request):
        read.reader.sources.clear()
        assert (await read("chat", **request)).tokens == await served_tokens(read.engine, CHAT, **request)
        return next(iter(read.reader.sources))

    for messages in ([USER], [SYSTEM, USER], [USER, ANSWER, USER], [SYSTEM, *[USER, ANSWER] * 5, USER]):
        assert await source_of(messages=messages) == "local"
    other = {"messages": [USER, ANSWER, USER], "tools": TOOLS, "reasoning_effort": "none"}
    assert await source_of(**other) == "worker"

    async def is_learned():
        return await source_of(**other) == "local"

    await eventually(is_learned)
    result = {"role": "tool", "tool_call_id": "c", "content": "ok"}
    for messages in ([USER, {**ANSWER, "tool_calls": [CALL]}, result], [USER, USER, USER], [USER, ANSWER]):
        assert await source_of(messages=messages) == "worker"
    billed = {"role": "system", "content": "x-anthropic-billing-header: 1\nBe brief."}
    assert await source_of(messages=[billed, USER]) == "worker"
    assert read.reader.fallbacks.keys() == {("worker", "no_chat_template")}


@pytest.mark.parametrize("form", ["{n}:{text}", "{trimmed}", None], ids=["numbered", "trimmed", "no chat"])
async def test_a_format_that_is_more_than_separators_is_not_learned(rig, tokenizer_dir, tmp_path, form):
    def prompt_of(messages):
        texts = [each["content"] for each in messages]
        return encode("".join(form.format(n=n, text=t, trimmed=t.strip()) for n, t in enumerate(texts)))

    async def tokenize(call):
        request = json.loads(call.body)
        if "prompt" in request:
            return reply({"tokens": encode(request["prompt"])})
        return reply({"tokens": prompt_of(request["messages"])}) if form else reply({}, 400)

    stub = await rig.stub(routes={"/tokenize": tokenize})
    read = await Reading().start(rig, stub.url, tokenizer=with_template(tokenizer_dir, tmp_path, None))
    assert bool(read.warning("tokenizer")) == bool(form)  # An embedding model needs no template.
    await read("chat", messages=[USER])
    assert read.reader.sources == {"worker" if form else "none": 1}


@pytest.mark.parametrize("render_routes", [False, True], ids=["count", "render"])
async def test_the_engines_way_with_a_late_system_message_is_adopted(rig, render_routes):
    read = await Reading().start(rig, builtin_encoder=True, render_routes=render_routes, version="0.36.0")
    request = {"system": "Be brief.", "messages": [USER, SYSTEM, ANSWER, USER]}
    await until_right(read, "messages", MESSAGES, **request)
    assert read.warning("conversion") is None


async def test_thinking_between_tools_is_thinking_off(rig):
    read = await Reading().start(rig, version="0.36.0")
    request = {"messages": [USER], "thinking": {"type": "between_tools"}}
    assert (await read("messages", **request)).tokens == await served_tokens(read.engine, MESSAGES, **request)


async def disagreeing(rig, tokenizer_dir, routes):
    """A worker that tokenizes chats as we do, but makes other chats of other APIs' requests."""
    engine = await rig.engine()

    async def tokenize(call):
        async with http_client(engine.url) as http:
            return reply((await http.post("/tokenize", content=call.body)).content)

    stub = await rig.stub(routes={"/tokenize": tokenize, **routes})
    return await Reading().start(rig, stub.url, tokenizer=tokenizer_dir), stub


@pytest.mark.parametrize(("api", "field"), [("messages", "messages"), ("responses", "input")])
async def test_a_wrong_conversion_is_named_and_left_to_the_render_route(rig, tokenizer_dir, api, field):
    read, stub = await disagreeing(rig, tokenizer_dir, {f"/v1/{api}/render": reply({"token_ids": [7, 8]})})
    await read(api, **{field: [USER]})
    assert f"of {api} requests" in await eventually(lambda: read.warning("conversion"))
    prompt = await read(api, **{field: [USER]})
    assert (prompt.tokens, prompt.is_exact) == (pack_tokens([7, 8]), True)
    assert read.reader.fallbacks == {("worker", "conversion"): 1}

    image = {"type": "image" if api == "messages" else "input_image", "source": {"data": "pixels"}}
    await read(api, **{field: [USER, {"role": "user", "content": [image]}]})
    assert not [call for call in stub.calls if b"pixels" in call.body]


async def test_a_wrong_count_is_named_and_makes_the_length_a_guess(rig, tokenizer_dir):
    read, stub = await disagreeing(
        rig, tokenizer_dir, {f"{MESSAGES}/count_tokens": reply({"input_tokens": 3})}
    )
    before = await read("messages", messages=[USER])
    await eventually(lambda: read.warning("conversion"))
    after = await read("messages", messages=[USER])
    assert (after.tokens, before.is_exact, after.is_exact) == (before.tokens, True, False)
    assert read.reader.fallbacks == {("approximate", "conversion"): 1}

    async def is_lifted():
        return (await read("messages", messages=[USER])).is_exact and not read.warning("conversion")

    stub.routes[f"{MESSAGES}/count_tokens"] = reply({"input_tokens": before.length})
    await eventually(is_lifted)


@pytest.mark.parametrize("source", ["local", "worker"])
async def test_the_longest_context_in_the_pool_bounds_the_tokens(rig, source):
    config = {} if source == "local" else {"tokenizer_dir": None}
    short, long = [await rig.engine(max_model_len=length, **config) for length in (64, 40_000)]
    read = await Reading().start(rig, short.url, long.url)
    text, before = words(30_000, 0), short.tokenize_calls
    for _ in range(2):
        prompt = await read("completions", prompt=text, user=" " * 200_000)
        assert (prompt.tokens, prompt.is_exact) == (pack_tokens(encode(text)), True)
    assert short.tokenize_calls == before


async def test_only_one_whole_prompt_has_an_exact_length(rig):
    read = await Reading().start(rig, max_model_len=16)
    too_long = await read("completions", prompt=list(range(50)))
    assert (too_long.length, too_long.is_exact, len(too_long.tokens)) == (50, True, 16 * struct.calcsize("I"))
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for api, request in (
        ("completions", {"prompt": ["a", "b"]}),
        ("completions", {"prompt": USER["content"], "truncate_prompt_tokens": 4}),
        ("chat", {"messages": [USER, image]}),
        ("chat", {"messages": 7}),
    ):
        assert not (await read(api, **request)).is_exact


@pytest.mark.parametrize("source", ["local", "worker"])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_half_an_emoji_is_served_with_cache_routing(rig, kind, source):
    engine = await rig.engine(kind=kind, **({} if source == "local" else {"tokenizer_dir": None}))
    gateway = await rig.router(engine)
    paths = (CHAT, MESSAGES, "/v1/responses", "/v1/completions")
    for seed, (path, field) in enumerate(
        zip(paths, ("messages", "messages", "input", "prompt"), strict=True)
    ):
        text = "\ud83d" + words(80, seed)
        value = text if field == "prompt" else [{"role": "user", "content": text}]
        request = {"model": "sim", "max_tokens": 1, "max_output_tokens": 1, field: value}
        async with http_client(engine.url) as http:
            assert (await http.post(path, content=json.dumps(request))).status_code == 400
        assert (await gateway.http.post(path, content=json.dumps(request))).status_code == 200
        await gateway.until_mirrors([engine])
        again = await gateway.http.post(path, content=json.dumps(request | {"user": " " * 600_000}))
        assert again.status_code == 200
        assert int(again.headers["x-kvrouter-cached-tokens"]) >= 80
