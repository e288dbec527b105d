"""Latencies, endings, request types and decisions, as /metrics and the admin API give them."""

import asyncio
import json

import pytest

from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.request_types import types_of
from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.rig import tokens
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually


async def counts(gateway):
    latency = (await gateway.admin.get("/admin/traffic")).json()["latency"]
    return {name: sum(each["counts"]) for name, each in latency.items()}


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_each_api_is_measured_alike_on_both_engines(rig, kind):
    gateway = await rig.router(*await rig.pair(kind=kind, time_scale=0.05))
    for path in PATHS.values():
        for stream in (True, False):
            answer = await gateway.http.post(path, json=body_for(path, "a few words", 6) | {"stream": stream})
            assert answer.status_code == 200, answer.text
            assert await gateway.metric("http_requests_total", route=path, status="200") == 1 + (not stream)
    found = await counts(gateway)
    # SGLang's prefill reply may trail decode's output, and then there is no hand-off to time.
    assert found.pop("request_handoff_time") in ([4] if kind == "vllm" else range(5))
    assert found.pop("request_prefill_time") in ([8] if kind == "vllm" else range(4, 9))
    assert found == {
        "time_to_first_token": 4,
        "inter_token_latency": 4 * 5,
        "time_per_output_token": 4,
        "request_decode_time": 4,
        "request_queue_time": 8,
        "e2e_request_latency": 8,
    }
    assert await gateway.metric("finish_reasons_total") == 8
    assert await gateway.metric("finish_reasons_total", reason="length") == 8
    assert await gateway.metric("inter_token_latency_seconds_bucket", model="sim", le="7680.0") == 20


async def test_sglang_gives_a_messages_output_tokens_apart_from_its_input_tokens(rig):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 0}}},
        {"type": "content_block_delta", "delta": {"text": "several tokens at once"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
    ]
    stream = b"".join(b"data: %b\n\n" % json.dumps(each).encode() for each in events)
    stub = await rig.stub("sglang", routes={PATHS["messages"]: STREAM_HEAD + chunk(stream) + chunk(b"")})
    gateway = await rig.router(stub.url)
    await gateway.post(PATHS["messages"], messages=[{"role": "user", "content": "hi"}], stream=True)
    assert await gateway.metric("time_per_output_token_seconds_count") == 1
    assert await gateway.metric("time_per_output_token_seconds_sum") == pytest.approx(
        await gateway.metric("request_decode_time_seconds_sum") / 4
    )


async def test_interleaved_choices_have_endings_but_no_token_gaps(rig):
    gateway = await rig.router(await rig.engine())
    await gateway.complete("some words", n=3, max_tokens=4, stream=True)
    found = await counts(gateway)
    assert (found["time_to_first_token"], found["inter_token_latency"], found["time_per_output_token"]) == (
        1,
        0,
        0,
    )
    assert await gateway.metric("finish_reasons_total", reason="length") == 3


@pytest.mark.parametrize(
    ("payload", "reasons"),
    [
        (
            {"choices": [{"finish_reason": "tool_calls"}, {"finish_reason": "new"}, {}]},
            ["tool_calls", "other"],
        ),
        ({"type": "message", "stop_reason": "end_turn"}, ["stop"]),
        ({"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, ["tool_calls"]),
        ({"type": "response.created", "response": {"status": "in_progress"}}, []),
        ({"response": {"status": "completed", "output": [{"type": "function_call"}]}}, ["tool_calls"]),
        ({"status": "completed", "output": [{"type": "custom_tool_call"}]}, ["tool_calls"]),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, ["content_filter"]),
        ({"choices": 3}, []),
    ],
)
def test_endings_are_put_in_one_set_of_words(payload, reasons):
    assert read_output(json.dumps(payload).encode()).finish_reasons == reasons


def saying(*parts, field="messages"):
    return {field: [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("body", "types"),
    [
        (saying({"type": "image_url"}, {"type": "image_url"}, {"type": "video_url"}), {"image", "video"}),
        (saying({"type": "input_image"}, field="input"), {"image"}),
        (saying({"type": "tool_result", "content": [{"type": "image"}]}), {"image"}),
        (saying({"image_url": "x"}), {"image"}),
        (saying({"type": "text", "text": '{"type": "image_url"} video_url'}, 7, {"type": []}), set()),
        ({"tools": [{}]}, {"tool_call"}),
        ({"tools": [{}], "tool_choice": {"type": "function"}}, {"tool_call"}),
        ({"tools": [{}], "tool_choice": "none"}, set()),
        ({"tools": [{}], "tool_choice": {"type": "none"}}, set()),
        ({"tools": [], "tool_choice": "auto", "regex": None}, set()),
        ({"structured_outputs": {"choice": ["a"]}, "regex": "a"}, {"structured_output"}),
        ({"ebnf": "root ::= 'a'"}, {"structured_output"}),
        ({"response_format": {"type": "json_object"}}, {"structured_output"}),
        ({"text": {"format": {"type": "json_schema"}}}, {"structured_output"}),
        ({"response_format": {"type": "text"}, "text": {"format": {"type": "text"}}}, set()),
        ({"response_format": "image", "text": [], "messages": "image"}, set()),
    ],
)
def test_request_types(body, types):
    assert types_of(Body(json.dumps(body).encode())) == types


async def test_a_retried_request_counts_once_and_each_attempt_is_a_decision(rig):
    answers = iter([reply({}, 500), reply({"choices": [{"finish_reason": "stop"}]})])

    async def answer(call):
        return next(answers)

    stubs = [await rig.stub(routes={PATHS["chat"]: answer}) for _ in range(2)]
    gateway = await rig.router(*(stub.url for stub in stubs))
    messages = [{"role": "user", "content": "secret words"}]
    served = await gateway.post(PATHS["chat"], {"x-request-id": "r1"}, messages=messages, tools=[{}])
    assert served.status_code == 200
    assert await gateway.metric("request_type_tool_call_total") == 1
    assert await gateway.metric("request_queue_time_seconds_count") == 1
    listed = await gateway.admin.get("/admin/decisions")
    second, first = listed.json()["decisions"]
    assert [(each["request_id"], each["attempt"], each["decode"]) for each in (first, second)] == [
        ("r1", 1, None),
        ("r1", 2, None),
    ]
    assert first["prefill"]["id"] != second["prefill"]["id"] == served.headers["x-kvrouter-prefill"]
    assert "secret" not in listed.text


async def test_decisions_show_the_terms_of_their_cost_and_only_the_latest_stay(rig):
    gateway = await rig.router(*await rig.pair(), *await rig.pair(), admin_key="k")
    for seed in range(52):
        await gateway.complete(tokens(40 + seed, seed))
    decisions = (await gateway.admin.get("/admin/decisions")).json()["decisions"]
    assert [each["prompt_tokens"] for each in decisions] == list(range(91, 41, -1))
    for side in (each[role] for each in decisions for role in ("prefill", "decode")):
        assert side["cost"] == pytest.approx(sum(side["terms"].values()))
        assert side["cost"] > 0
    for path in ("/admin/decisions", "/admin/traffic"):
        assert (await gateway.http.get(path)).status_code == 401


async def test_routes_are_labelled_by_their_pattern(rig):
    stub = await rig.stub(routes={"/v1/completions": lambda call: call.reader.read()})
    gateway = await rig.router(stub.url)
    for path in ("/admin/workers/a", "/admin/workers/b", "/made/up", "/v1/completions"):
        await gateway.http.get(path)
    await gateway.post(model="absent")
    waiting = gateway.begin("words")
    await eventually(lambda: stub.calls_to("/v1/completions"))
    waiting.cancel()
    await asyncio.wait([waiting])
    await eventually(lambda: gateway.metric("http_requests_total", route="/v1/completions", status="499"))
    assert await gateway.metric("http_requests_total", route="/admin/workers/{worker_id}", status="404") == 2
    assert await gateway.metric("http_requests_total", route="other", status="404") == 1
    assert await gateway.metric("http_requests_total", route="/v1/completions", status="404") == 1
    assert await gateway.metric("http_requests_total", route="/v1/completions", status="405") == 1


async def test_a_worker_whose_hits_part_from_our_predictions_is_named(rig):
    def reporting(cached):
        usage = {"prompt_tokens": 513, "prompt_tokens_details": {"cached_tokens": cached}}
        return reply({"choices": [], "usage": usage})

    stub = await rig.stub(routes={"/v1/completions": reporting(0)})
    gateway = await rig.router(stub.url)
    for _ in range(20):
        await gateway.complete(tokens(513, 1))
    assert "predicted 9728 cached tokens and it reported 0" in await gateway.until_warned("hits_mispredicted")
    stub.routes["/v1/completions"] = reporting(512)
    for _ in range(20):
        await gateway.complete(tokens(513, 1))
    assert await gateway.metric("worker_warning", reason="hits_mispredicted") == 0
