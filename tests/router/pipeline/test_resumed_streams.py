"""Which broken streams go on, where, and why others do not. tests/properties has the places of the breaks."""

import json

import pytest

from kvrouter.router.pipeline.resume.resumption import MAX_BREAKS
from kvrouter.router.pipeline.resumer import SHORT_RUN
from kvrouter.simulator import tokenizer
from kvrouter.simulator.api import chat
from tests.support.apis import PATHS, Clients
from tests.support.resuming import ANSWER, CALLS, THOUGHT, model, share_breaks, streamed_body
from tests.support.rig import tokens, warm
from tests.support.streams import read_stream
from tests.support.waiting import eventually

COMPLETIONS, CHAT, RESPONSES, MESSAGES = PATHS.values()
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
# Past the first few tokens of any stream here, and before its end.
MIDWAY = 2500


async def ask(gateway, path=CHAT, limit=30, **fields):
    return read_stream(path, (await gateway.http.post(path, json=streamed_body(path, limit, **fields))).text)


def outcomes(gateway):
    """Those since the last call."""
    counted = dict(gateway.router.stats.resumed_streams)
    gateway.router.stats.resumed_streams.clear()
    return counted


async def test_what_cannot_be_continued_is_generated_again_if_it_will_repeat_and_else_fails(rig):
    engines = await rig.engines(2)
    gateway, breaks = await rig.router(*engines), share_breaks(engines)
    for reason, fields in [
        ("grammar", {"response_format": {"type": "json_object"}}),
        ("grammar", {"tool_choice": "required"}),
        ("penalties", {"frequency_penalty": 0.5}),
        ("parser_state", {"include_reasoning": False}),
        ("tokens_unknown", {"messages": IMAGE}),
    ]:
        unbroken = await ask(gateway, **fields)
        breaks[:] = [MIDWAY]
        assert ((await ask(gateway, **fields)).has_error, outcomes(gateway)) == (True, {reason: 1})
        for repeats in ({"temperature": 0}, {"seed": 7}):
            breaks[:] = [MIDWAY]
            assert (await ask(gateway, **fields, **repeats), outcomes(gateway)) == (
                unbroken,
                {"regenerated": 1},
            )

    for reason, fields in [
        ("several_outputs", {"n": 2}),
        ("token_data", {"logprobs": 0}),
        ("token_data", {"return_token_ids": True}),
    ]:
        breaks[:] = [MIDWAY]
        answer = await gateway.http.post(
            COMPLETIONS, json=streamed_body(COMPLETIONS, 30, temperature=0, **fields)
        )
        assert ("worker_failed" in answer.text, outcomes(gateway)) == (True, {reason: 1})
        assert ('"token_ids":[' in answer.text) == ("return_token_ids" in fields)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_an_unbroken_stream_is_the_engines_own(rig, kind):
    engine = await rig.engine(model(THOUGHT, ANSWER), kind=kind, prefix_caching=False)
    gateway, direct = await rig.router(engine), await rig.gateway(engine.url)
    for path in (COMPLETIONS, CHAT):
        body, texts = streamed_body(path, 200, rid="same"), []
        for each in (gateway, direct):
            text = (await each.http.post(path, json=body, headers={"x-request-id": "same"})).text
            texts.append(
                [event.partition(',"model"')[2] for event in text.split("\n\n")]
            )  # The time may differ.
        assert texts[0] == texts[1]
    asked = [bool(each.json.get("return_token_ids")) for each in engine.requests]
    assert asked == [True, False, kind == "vllm", False]


async def test_an_engine_that_ignores_the_token_ids_is_found_out_before_it_repeats_the_reply(rig):
    engines = await rig.engines(2, version="0.20.0")
    gateway, breaks = await rig.router(*engines), share_breaks(engines)
    for path in (CHAT, MESSAGES, RESPONSES):
        unbroken = await ask(gateway, path)
        breaks[:] = [MIDWAY]
        got = await ask(gateway, path)
        assert (got.has_error, got.leads_to(unbroken), outcomes(gateway)) == (
            True,
            True,
            {"prompt_mismatch": 1},
        )


async def test_a_reply_that_comes_out_differently_is_not_passed_off_as_the_rest(rig):
    engines = [await rig.engine(model(text)) for text in (ANSWER, ANSWER.replace("warm", "cold"))]
    gateway = await rig.router(*engines, policy="round_robin")
    share_breaks(engines).append(MIDWAY)
    got = await ask(gateway, temperature=0, presence_penalty=1)
    assert (got.has_error, outcomes(gateway)) == (True, {"diverged": 1})


async def test_markup_that_we_do_not_know_rules_out_a_continuation(rig, monkeypatch, tmp_path):
    """As gpt-oss does, this model names a channel before its answer, in tokens that never show."""
    template = tokenizer.CHAT_TEMPLATE.replace(
        "message.role + '\\n'", "message.role + '\\n' + (MARK if bot else '')"
    )
    template = template.replace("MARK if bot", "'<|endoftext|>' if message.role == 'assistant'")
    for module in (tokenizer, chat):
        monkeypatch.setattr(module, "CHAT_TEMPLATE", template)
    engine = await rig.engine(model("<|endoftext|>", ANSWER), tokenizer_dir=tmp_path / "own")
    tokenizer.write_tokenizer(tmp_path / "own")
    gateway = await rig.router(engine)
    engine.faults.breaks_after_bytes.append(1000)
    assert ((await ask(gateway, MESSAGES)).has_error, outcomes(gateway)) == (True, {"parser_state": 1})


async def test_an_error_event_and_an_abort_are_breaks_too(rig):
    engines = await rig.engines(2)
    gateway = await rig.router(*engines)
    for path in PATHS.values():
        unbroken = await ask(gateway, path, 12)
        for fault in ("error_after_chunks", "abort_after_tokens"):
            for engine in engines:
                setattr(engine.faults, fault, 10)
            assert (await ask(gateway, path, 12), outcomes(gateway)) == (unbroken, {"continued": 1}), (
                path,
                fault,
            )
            for engine in engines:
                setattr(engine.faults, fault, None)
    assert set(gateway.router.stats.finish_reasons) == {"length"}
    assert await gateway.metric("time_to_first_token_seconds_count") == 3 * len(PATHS)


async def test_a_stream_is_resumed_only_so_often_and_only_on_its_kind_of_engine(rig):
    engine, other_kind = await rig.engine(), await rig.engine(kind="sglang")
    gateway = await rig.router(engine, other_kind)
    other_id = (await gateway.each("id"))[1]
    await gateway.admin.post(f"/admin/workers/{other_id}/drain")
    engine.faults.break_after_chunks = SHORT_RUN + 1
    assert (await ask(gateway, COMPLETIONS, 1000)).has_error
    assert outcomes(gateway) == {"continued": MAX_BREAKS, "too_many_breaks": 1}

    engine.faults.break_after_chunks, engine.faults.stall_after_chunks = None, 2
    async with gateway.http.stream("POST", COMPLETIONS, json=streamed_body(COMPLETIONS)) as answer:
        await gateway.admin.delete(f"/admin/workers/{other_id}/drain")
        await engine.stop()
        assert b"worker_failed" in await answer.aread()
    assert (outcomes(gateway), len(other_kind.requests)) == ({"no_worker": 1}, 0)


@pytest.mark.parametrize("fault", ["break_after_chunks", "error_after_chunks"])
async def test_a_request_that_breaks_every_engine_gets_the_usual_attempts_and_ejects_none(rig, fault):
    engines = await rig.engines(3)
    gateway = await rig.router(*engines, max_retries="2")
    for engine in engines:
        setattr(engine.faults, fault, 3)
    assert (await ask(gateway, COMPLETIONS)).has_error
    assert outcomes(gateway) == {"continued": 2, "too_many_breaks": 1}
    assert sum(len(each.requests) for each in engines) == 3
    assert await gateway.each("warnings") == [[]] * 3


async def test_a_worker_that_breaks_streams_which_others_finish_is_ejected(rig):
    failing, sound = await rig.engines(2)
    gateway = await rig.router(failing, sound, policy="round_robin")
    failing.faults.break_after_chunks = 3
    while len(failing.requests) < 3:
        assert not (await ask(gateway, COMPLETIONS, 8)).has_error
    await gateway.until_warned("failing")


async def test_defaults_that_count_generated_tokens_are_allowed_for(rig, tmp_path):
    folder = tokenizer.write_tokenizer(tmp_path / "own")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.05, "max_new_tokens": 20}')
    sglang, vllm = [await rig.engine(kind=kind, tokenizer_dir=folder) for kind in ("sglang", "vllm")]
    gateway = await rig.router(sglang)
    for fields, outcome in [({}, "penalties"), ({"repetition_penalty": 1}, "continued")]:
        sglang.faults.breaks_after_bytes.append(MIDWAY)
        await ask(gateway, **fields)
        assert outcomes(gateway) == {outcome: 1}
    gateway = await rig.router(vllm)
    for path, limit in [(CHAT, 20), (COMPLETIONS, 16)]:
        vllm.faults.breaks_after_bytes.append(MIDWAY)
        assert ((await ask(gateway, path, None)).usage["output"], outcomes(gateway)) == (
            limit,
            {"continued": 1},
        )


async def test_a_stop_string_inside_a_call_does_not_make_it_one_to_run(rig):
    engine = await rig.engine(model(ANSWER, CALLS))
    gateway = await rig.router(engine)
    engine.faults.breaks_after_bytes.append(1000)
    got = await ask(gateway, MESSAGES, 200, stop=["üße"])
    assert (got.ending, outcomes(gateway)) == (("stop_sequence", "üße"), {"continued": 1})


async def test_a_continuation_goes_where_its_prefix_is_cached(rig):
    engines, prompt = await rig.engines(4), tokens(1600, 0)
    gateway = await rig.router(*engines)
    for engine in engines[2:]:
        await warm(engine, prompt=prompt)
    await gateway.until_cached([0, 0, 1584, 1584], prompt)
    share_breaks(engines).append(12_000)
    got = await ask(gateway, COMPLETIONS, 40, prompt=prompt)
    assert (got.usage, outcomes(gateway)) == ({"prompt": 1600, "output": 40}, {"continued": 1})
    assert [len(each.requests) for each in engines] == [0, 0, 2, 2]


async def test_what_streams_keep_makes_way_for_a_new_request(rig):
    engines = await rig.engines(2)
    gateway = await rig.router(*engines, max_open_bytes="100000")
    budget = gateway.router.open_requests.bodies
    for engine in engines:
        engine.faults.stall_after_chunks = 2
    async with gateway.http.stream("POST", CHAT, json=streamed_body(CHAT, user="x" * 40_000)) as answer:
        assert (budget.used, budget.kept > 40_000) == (0, True)
        [serving] = [each for each in engines if each.open_requests]
        await gateway.complete([1], user="x" * 70_000)
        assert budget.kept == 0
        await serving.stop()
        assert read_stream(CHAT, (await answer.aread()).decode()).has_error
    assert outcomes(gateway) == {"memory": 1}


async def test_a_long_stream_keeps_a_few_bytes_for_each_token(rig):
    engines = await rig.engines(2)
    gateway = await rig.router(*engines)
    unbroken = await ask(gateway, limit=600)
    for engine in engines:
        engine.faults.stall_after_chunks = 520
    async with gateway.http.stream("POST", CHAT, json=streamed_body(CHAT, 600)) as answer:
        text, parts = "", answer.aiter_text()
        while text.count("\n\n") < 520:
            text += await anext(parts)
        assert 0 < gateway.router.open_requests.bodies.kept < 520 * 40
        await next(each for each in engines if each.open_requests).stop()
        assert read_stream(CHAT, text + "".join([each async for each in parts])) == unbroken


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_the_official_clients_put_a_resumed_call_together(rig, kind):
    engines = await rig.engines(2, kind=kind, sampler=model(THOUGHT, ANSWER, CALLS))
    gateway, breaks = await rig.router(*engines), share_breaks(engines)
    bodies = {path: streamed_body(path) for path in (CHAT, RESPONSES, MESSAGES)}
    async with Clients(gateway) as clients:
        for path, body in bodies.items():
            # In the second call, and then in the continuation's first.
            breaks[:] = [(await gateway.http.post(path, json=body)).text.rindex("city"), MIDWAY]
            del body["stream"]
            if path == CHAT:
                async with clients.openai.chat.completions.stream(**body) as events:
                    message = (await events.get_final_completion()).choices[0].message
                got = message.content, [json.loads(each.function.arguments) for each in message.tool_calls]
            elif path == RESPONSES:
                async with clients.openai.responses.stream(**body) as events:
                    response = await events.get_final_response()
                got = response.output_text, [json.loads(each.arguments) for each in response.output[2:]]
            else:
                async with clients.anthropic.messages.stream(**body) as events:
                    _, text, *calls = (await events.get_final_message()).content
                got = text.text, [each.input for each in calls]
            assert (got, breaks) == ((ANSWER, [{"city": "Grüße 🙂"}, {"city": "home"}]), [])
    await eventually(lambda: not any(each.open_requests for each in engines))
