"""The tokenizer, each kind's chat rules, generated text and the demo's traffic."""

import json
from itertools import islice

import pytest
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from kvrouter.simulator.api.chat import chat_prompt
from kvrouter.simulator.http.body import parse_body
from kvrouter.simulator.sampler import word_tokens
from kvrouter.simulator.tokenizer import decode, encode, write_tokenizer
from kvrouter.simulator.traffic import conversations
from tests.simulator.clients import HELLO, cached_tokens, ids, sse_events

WEATHER = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "weather"}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Zeit für dich"}}


def rendered(kind, messages=HELLO, **fields):
    return decode(chat_prompt(parse_body({"messages": messages, **fields}), kind).tokens)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_engines_tokenize_as_the_written_folder_does(launch, tmp_path, kind):
    folder = write_tokenizer(tmp_path / "tokenizer")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    messages = [{"role": "user", "content": "Grüße, 世界 🙂\tzxqv"}]
    text = SandboxedEnvironment().from_string(template).render(messages=messages, add_generation_prompt=True)
    engine, client = await launch(kind=kind, tokenizer_dir=folder)

    for body in ({"messages": messages}, {"prompt": text}):
        assert (await client.post("/tokenize", json=body)).json()["tokens"] == tokenizer.encode(text).ids
    assert engine.tokenize_calls == 2
    assert tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=False) == text
    root = (await client.json("/v1/models"))["data"][0]["root"]
    reported = root if kind == "vllm" else (await client.json("/model_info"))["tokenizer_path"]
    assert reported == str(folder)


def test_plain_english_takes_more_than_three_bytes_a_token():
    text = "When the rain stopped, we walked down to the harbour and watched the fishing boats come home."
    assert len(encode(text)) < len(text) / 3


def test_every_generated_word_is_one_token():
    words = [decode([token]) for token in word_tokens()]
    assert all(word[0] == " " and word[1:].isalpha() for word in words)
    assert encode("".join(words)) == word_tokens()
    assert not all(word.isascii() for word in words)


async def test_text_depends_on_the_prompt_alone(launch):
    (_, one), (_, other) = await launch(), await launch(kind="sglang", seed=5)
    text = await one.text(ids(40))
    assert text == await one.text(ids(40)) == await other.text(ids(40))
    assert text != await one.text(ids(40, 1001))
    events = sse_events((await one.send(ids(40), max_tokens=8, stream=True)).text)
    assert [event["choices"][0]["text"] for event in events[:-1]] == [f" {word}" for word in text.split()]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_a_follow_up_turn_hits_the_generated_blocks(launch, kind):
    _, client = await launch(kind=kind)
    first = await client.chat(HELLO)
    second = await client.chat([*HELLO, first["choices"][0]["message"], *HELLO])
    assert first["usage"]["completion_tokens"] == 32
    assert cached_tokens(second) == (first["usage"]["total_tokens"] - 1) // 16 * 16


@pytest.mark.parametrize(("kind", "joined"), [("vllm", "one\ntwo"), ("sglang", "one two")])
def test_text_parts_are_joined_by_each_kinds_separator(kind, joined):
    parts = [{"type": "text", "text": word} for word in ("one", "two")]
    assert rendered(kind, [{"role": "user", "content": parts}]) == f"user\n{joined}\nassistant\n"


def test_tools_take_each_kinds_shape():
    assert '{"name": "weather", "description": null, "parameters": {"type"' in rendered(
        "vllm", tools=[WEATHER]
    )
    assert '"object"}, "name": "weather", "description": null}' in rendered("sglang", tools=[WEATHER])
    assert "Zeit für dich" in rendered("vllm", tools=[CLOCK])


def test_only_sglang_hides_tools_that_cannot_be_chosen():
    tools, named = [WEATHER, CLOCK], {"type": "function", "function": {"name": "clock"}}
    assert rendered("vllm", tools=tools, tool_choice="none") == rendered("vllm", tools=tools)
    assert rendered("sglang", tools=tools, tool_choice="none") == rendered("sglang")
    assert rendered("sglang", tools=tools, tool_choice=named) == rendered("sglang", tools=[CLOCK])


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_template_variables_and_tool_calls_reach_the_template(kind):
    assert rendered(kind, chat_template_kwargs={"enable_thinking": False}).endswith("<think></think>\n")
    assert rendered(kind, reasoning_effort="none").endswith("<think></think>\n")
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"zone":"UTC"}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}, *HELLO]
    assert '<tool_call>clock {"zone": "UTC"}</tool_call>' in rendered(kind, messages)


def test_a_final_assistant_message_follows_each_kinds_rule():
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert rendered("vllm", messages) == "user\nHello\nassistant\nWell\nassistant\n"
    assert rendered("sglang", messages) == "user\nHello\nuser\nWell\nassistant\n"
    for kind in ("vllm", "sglang"):
        assert rendered(kind, messages, continue_final_message=True) == "user\nHello\nassistant\nWell"


def test_only_vllm_runs_a_requests_own_template():
    template = "{{ messages[0].content }}!"
    assert rendered("vllm", chat_template=template) == "Hello!"
    assert rendered("sglang", chat_template=template) == rendered("sglang")


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ messages.__class__.__mro__ }}"},
        {"chat_template": "{% if %}"},
        {"chat_template": "{# nothing #}"},
        {"messages": [{"content": "no role"}]},
        {"messages": [{"role": "user", "content": 7}]},
        {"messages": []},
        {"tools": [{}]},
        {"n": 0},
        {"n": 5000},
        {"max_tokens": 0},
    ],
)
async def test_a_bad_chat_request_is_a_400(launch, fields):
    engine, client = await launch(events="off")
    response = await client.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    assert (response.status_code, engine.requests[-1].outcome) == (400, "rejected")


def test_conversations_are_seeded_and_share_a_few_long_system_prompts():
    sample = list(islice(conversations(1), 200))
    assert sample == list(islice(conversations(1), 200)) != list(islice(conversations(2), 200))
    assert {len(conversation.questions) for conversation in sample} == {2, 3, 4, 5}
    lengths = [len(encode(system)) for system in {conversation.system for conversation in sample}]
    assert len(lengths) == 4
    assert 300 < min(lengths) < max(lengths) < 2100
