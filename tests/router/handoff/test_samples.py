"""Several prompts, and `n` above 1, on SGLang pairs."""

import asyncio
import json

import pytest

from kvrouter.router.http.connection import Pipe
from kvrouter.router.protocol.joining import ChoicesJoiner
from kvrouter.router.protocol.outputs import read_output
from tests.support.choices import STREAMED, content_of, events_of
from tests.support.fleets import split_engines, split_fleet
from tests.support.raw_client import RawClient, request
from tests.support.rig import tokens, words
from tests.support.waiting import eventually

PROMPTS = [words(40, 0), words(70, 1)]
SAMPLING = {"max_new_tokens": 5, "n": 3, "sampling_seed": 7}
COMMON = {"model": "sim", "max_tokens": 5, "seed": -7}
REQUESTS = [
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": words(40, 2)}], "n": 3, **COMMON}),
    ("/v1/completions", {"prompt": words(40, 3), "n": 2, "rid": "mine", **COMMON}),
    ("/v1/completions", {"prompt": [tokens(20, 0), tokens(30, 1), tokens(40, 2)], **COMMON}),
    ("/v1/completions", {"prompt": PROMPTS, "n": 3, **COMMON}),
    ("/generate", {"text": words(40, 4), "sampling_params": SAMPLING}),
    ("/generate", {"text": [words(40, 5), words(50, 6)], "sampling_params": SAMPLING}),
]


@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_pair_answers_as_one_engine_does(rig, is_stream):
    fleet = await split_fleet(rig, "sglang", ranks=2)
    unsplit = await rig.gateway((await rig.engine(kind="sglang")).url)
    for path, body in REQUESTS:
        ours, theirs = [
            content_of(await each.http.post(path, json=body | (STREAMED if is_stream else {})), is_stream)
            for each in (fleet.gateway, unsplit)
        ]
        assert ours == theirs
        assert len(set(ours[0].values())) == len(ours[0]) > 1
    await fleet.until_idle()
    assert [each.json.get("rid") for each in fleet.decode[0].requests].count("mine") == 1
    assert await fleet.gateway.metric("requests_total", outcome="ok") == len(REQUESTS)


async def test_the_prompt_is_computed_once(rig):
    fleet = await split_fleet(rig, "sglang", prefill=2)
    await fleet.gateway.complete(tokens(200, 0), n=4)
    assert [each.cached_tokens for engine in fleet.prefill for each in engine.requests] == [0, 192, 192, 192]


async def test_more_samples_than_decode_can_run_at_once_take_turns(rig):
    fleet = await split_fleet(rig, "sglang", max_running=2)
    answer = await fleet.gateway.complete(PROMPTS[0], n=8, max_tokens=20, **STREAMED)
    texts, (usage,) = content_of(answer, is_stream=True)
    assert (sorted(texts), usage["completion_tokens"]) == (list(range(8)), 160)
    assert len({each["id"] for each in events_of(answer.text)}) == 1


async def test_a_failure_before_any_output_retries_every_sample(rig):
    fleet = await split_fleet(rig, "sglang", decode=2)
    fleet.decode[0].faults.fail_status = 500
    for seed in range(2):
        assert len((await fleet.gateway.complete(tokens(50, seed), n=3)).json()["choices"]) == 3
    assert fleet.decode[0].requests
    await fleet.until_idle()


async def test_an_engines_refusal_is_relayed_and_sent_once(rig):
    fleet = await split_fleet(rig, "sglang")
    answer = await fleet.gateway.post(prompt="Hello", n=5, max_tokens=10**6)
    assert (answer.status_code, "maximum context length" in answer.text) == (400, True)
    assert len(fleet.prefill[0].requests) == 1
    await fleet.until_idle()


@pytest.mark.parametrize("fault", ["break_after_chunks", "error_after_chunks", "end_after_chunks"])
async def test_one_broken_sample_ends_the_stream_and_the_others(rig, fault):
    fleet = await split_fleet(rig, "sglang")
    (prefill,), (decode,) = fleet.prefill, fleet.decode
    decode.faults.stall_after_chunks = 2  # A stream takes its faults when it begins.
    prefill.pause()
    body = {"prompt": "Hello", "n": 3, "max_tokens": 9, **STREAMED}
    async with asyncio.TaskGroup() as group:
        asking = group.create_task(fleet.gateway.post(**body))
        await eventually(lambda: decode.open_requests)
        decode.faults.stall_after_chunks = None
        setattr(decode.faults, fault, 3)
        prefill.resume()
    *tokens_sent, last = events_of(asking.result().text)
    assert tokens_sent
    assert (last["error"]["code"], any("error" in each for each in tokens_sent)) == ("worker_failed", False)
    await fleet.until_idle()


@pytest.mark.parametrize("has_output", [False, True])
async def test_a_client_that_leaves_ends_every_sample(rig, caplog, has_output):
    fleet = await split_fleet(rig, "sglang")
    if has_output:
        fleet.decode[0].faults.stall_after_chunks = 2
    else:
        fleet.prefill[0].pause()
    body = {"prompt": PROMPTS, "n": 3, "max_tokens": 9, "stream": True}
    client = await RawClient.open(rig, fleet.gateway, request("/v1/completions", body))
    await eventually(lambda: fleet.decode[0].open_requests == (3 if has_output else 1))
    client.leave()
    await eventually(lambda: fleet.gateway.metric("requests_total", outcome="client_left"))
    fleet.prefill[0].resume()
    await fleet.until_idle()
    assert len(fleet.decode[0].requests) == (3 if has_output else 1)
    assert [each.message for each in caplog.records if each.levelname == "ERROR"] == []


async def test_what_a_pair_cannot_carry_is_refused_at_once(rig):
    fleet = await split_fleet(rig, "sglang")
    for param, fields in [
        ("n", {"n": 129}),
        ("prompt", {"prompt": ["a"] * 2049, "n": 2}),
        ("best_of", {"n": 2, "best_of": 3}),
        ("return_routed_experts", {"n": 2, "return_routed_experts": True}),
    ]:
        error = (await fleet.gateway.post(**{"prompt": "Hello"} | fields)).json()["error"]
        assert (error["code"], error["param"]) == ("cannot_split", param)
    assert not fleet.prefill[0].requests


async def test_beside_a_vllm_pair_one_worker_serves_all_samples(rig):
    pairs = [await split_engines(rig, connector) for connector in ("sglang", "nixl")]
    gateway = await rig.router(*(engine for prefill, decode, _ in pairs for engine in prefill + decode))
    await gateway.until("state", ["ready"] * 4)
    await gateway.complete("Hello", n=2)
    assert [each.json["n"] for each in pairs[1][1][0].requests] == [2]


async def test_samples_wait_while_the_client_does_not_read():
    pipe = Pipe()
    writing = asyncio.create_task(pipe.write(b"x" * 2**20))
    await asyncio.sleep(0)
    assert not writing.done()
    assert len(await pipe.response.read()) == 2**20
    await writing


def test_usage_and_extensions_are_joined_whatever_the_order_of_replies():
    joiner = ChoicesJoiner(2)
    for sample, generated in [(1, 5), (0, 3)]:
        usage = {"prompt_tokens": 9, "completion_tokens": generated, "reasoning_tokens": 1}
        usage |= {"prompt_tokens_details": {"cached_tokens": 8 * sample}}
        usage |= {"completion_tokens_details": {"reasoning_tokens": 1, "audio_tokens": None}}
        extension = {"input_ids": [1], "output_ids": [[generated]]}
        reply = {"id": sample, "choices": [{"index": 0, "text": sample}], "usage": usage, "sglext": extension}
        joiner.add_reply(sample, json.dumps(reply).encode())
    assert json.loads(joiner.reply()) == {
        "id": 0,
        "choices": [{"index": 0, "text": 0}, {"index": 1, "text": 1}],
        "usage": {
            "prompt_tokens": 9,
            "completion_tokens": 8,
            "total_tokens": 17,
            "reasoning_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 2, "audio_tokens": None},
        },
        "sglext": {"input_ids": [1], "output_ids": [[3], [5]]},
    }


def test_the_counts_of_a_native_batch_are_added_up():
    counts = {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": 4}
    usage = read_output(json.dumps([{"meta_info": counts}] * 3).encode()).usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens) == (27, 12, 6)
