"""Responses, Messages and embeddings requests get the tokens that the engines give them."""

import copy
import random
import zlib
from base64 import urlsafe_b64encode
from functools import cache

import pytest

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.protocol.apis import APIS
from kvrouter.router.tokenize.conversion import as_chat
from kvrouter.simulator.tokenizer import encode
from tests.support.reading import Reading
from tests.support.recordings import read_recording
from tests.support.rig import words

CASES = read_recording("api-rules")
SYSTEM, QUESTION = words(60, 1), words(60, 2)
USER = {"role": "user", "content": QUESTION}
CHAT = {"messages": [{"role": "system", "content": SYSTEM}, USER]}


@cache
def template_of(source):
    return ChatTemplate(source, {})


def converted(request, api, rules, template, version="0.32.0"):
    return as_chat(
        request, APIS[f"/v1/{api}"], rules, rules.conversion_options({"default": template}, version)
    )


@pytest.mark.parametrize(("engine", "api"), sorted({(case["engine"], case["api"]) for case in CASES}))
def test_each_prompt_equals_the_engines(engine, api):
    rules = profile_of(engine).prompt_rules
    for case in (case for case in CASES if (case["engine"], case["api"]) == (engine, api)):
        template, request = template_of(case["template"]), copy.deepcopy(case["request"])
        chat = converted(request, api, rules, template, case.get("version", "0.32.0"))
        rendered = rules.render(chat, template)
        assert ("".join(rendered), request) == (case["text"], case["request"]), case["name"]


def test_what_tokenize_cannot_express_is_left_out_of_a_comparison():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    request = {"input": [USER, call], "tools": [{"type": "function", "name": "f", "parameters": {}}]}
    template = template_of("{{ messages | tojson }} {{ tools | tojson }}")
    for kind, served, compared in (
        ("vllm", '{"name": "f", "arguments": {}}', '{"arguments": {}, "name": "f"}'),
        ("sglang", '"description": null, "parameters"', '"strict": false, "description": null'),
    ):
        rules = profile_of(kind).prompt_rules
        chat = converted(request, "responses", rules, template)
        assert served in rules.render(chat, template).text
        assert compared in rules.render(rules.as_tokenize_reads(chat), template).text
    rules = profile_of("vllm").prompt_rules
    no_tools = converted({"messages": [USER], "tools": []}, "messages", rules, template)
    assert (no_tools["tools"], rules.as_tokenize_reads(no_tools)) == ([], {"messages": [USER]})


@pytest.mark.parametrize("source", ["local", "worker"])
@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_one_conversation_has_the_same_tokens_in_every_api(rig, kind, source):
    read = await Reading().start(rig, kind=kind, **({} if source == "local" else {"tokenizer_dir": None}))
    tokens = (await read("chat", **CHAT)).tokens
    for padding in ("", " " * 200_000):  # A large body is converted off the event loop.
        assert (await read("responses", instructions=SYSTEM, input=QUESTION, user=padding)).tokens == tokens
        assert (await read("messages", system=SYSTEM, messages=[USER], user=padding)).tokens == tokens
    assert read.reader.sources == {source: 5}


async def test_embeddings_take_text_ids_batches_and_messages(rig):
    read = await Reading().start(rig)
    ids = encode(QUESTION)
    for given in (QUESTION, ids, [QUESTION, SYSTEM], [ids, [1, 2]]):
        assert (await read("embeddings", input=given)).tokens == pack_tokens(ids)
    assert (await read("embeddings", input=[ids, [1, 2]])).length == len(ids) + 2
    tokens = pack_tokens(encode(f"<|im_start|>user\n{QUESTION}<|im_end|>\n"))
    for request in ({"messages": [USER]}, {"input": [USER]}, {"input": [[USER], CHAT["messages"]]}):
        assert (await read("embeddings", **request)).tokens == tokens


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_apis_images_are_told_apart_by_their_bytes(rig, kind):
    read = await Reading().start(rig, kind=kind)
    parts = {
        "chat": lambda data: {"type": "image_url", "image_url": {"url": f"data:,{data}"}},
        "messages": lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        "responses": lambda data: {"type": "input_image", "image_url": f"data:,{data}"},
    }
    for api, part in parts.items():
        keys = []
        for image in (part("AA"), part("AA") | {"cache_control": {"type": "ephemeral"}}, part("BB")):
            content = [{"type": "text", "text": SYSTEM}, image, {"type": "text", "text": SYSTEM}]
            turns = [USER, {"role": "user", "content": content}]
            keys.append((await read(api, **{"input" if api == "responses" else "messages": turns})).keys(16))
        assert keys[0] == keys[1]
        assert keys[0][-1] not in keys[2]
        assert (keys[0][0] == keys[2][0]) == (kind == "vllm")


def damaged(value, dice):
    if not value or not isinstance(value, dict | list) or dice.random() < 0.15:
        return dice.choice([None, 7, True, "", "x", [], [7], [[]], [{}], {}, {"type": 7}])
    value = copy.copy(value)
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged(value[key], dice)
    return value


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_damaged_request_still_gets_a_prompt(rig, kind):
    read, dice = await Reading().start(rig, kind=kind), random.Random(3)
    for case in CASES:
        key = dice.choice(sorted(case["request"].keys() - {"model", "max_tokens"}))
        assert (
            await read(case["api"], **{**case["request"], key: damaged(case["request"][key], dice)})
        ).length
    assert read.reader.fallbacks["load_only", "unreadable_request"] > 50


async def test_a_request_that_is_or_would_become_huge_is_not_read(rig):
    vllm, sglang = [await Reading().start(rig, kind=kind) for kind in ("vllm", "sglang")]
    packed = "sglang-reasoning-v1." + urlsafe_b64encode(zlib.compress(b"a" * 600_000)).decode()
    namespace = {"type": "namespace", "name": "n" * 5000, "tools": [{"type": "function", "name": "f"}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "i" * 5000,
        "content": [{"type": "tool_reference", "name": "f"}],
    }
    await vllm("responses", input="hi", tools=[namespace])
    await vllm("responses", input=[{"role": "user"}] * 60_000)
    await vllm("messages", system="word " * 200_000, messages=[USER])
    await sglang("responses", input=[{"type": "reasoning", "encrypted_content": packed}] * 2)
    await sglang("messages", messages=[{"role": "user", "content": [result]}])
    assert vllm.reader.fallbacks == {("load_only", "too_large"): 3}
    assert sglang.reader.fallbacks == {("load_only", "too_large"): 2}


async def test_warnings_are_put_on_the_workers_only_after_a_change(rig, monkeypatch):
    read = await Reading().start(rig)
    (worker,), warned = read.router.fleet.workers, []
    read.reader.follow_fleet()
    monkeypatch.setattr(worker, "warn", lambda reason, message: warned.append(reason))
    read.reader.follow_fleet()
    assert not warned
    read.router.fleet.set_draining(worker, True)
    read.reader.follow_fleet()
    assert warned == ["tokenizer", "conversion"]
