"""What engines and clients receive through the front door."""

import asyncio
import json

import openai
import pytest

from kvrouter.router.http.connection import Connection
from kvrouter.router.protocol.body import Body
from tests.support.rig import tokens, words
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

MESSAGES = [{"role": "user", "content": words(60, 0)}]
ODD_BODY = (
    b'{ "z_unknown": {"b": 1.50, "a": [1e3, 123456789012345678901234567890, "\\u00e9\xc3\xa9"]},\n'
    b'  "model": "sim", "prompt": [5, 6, 7], "max_tokens": 2 }'
)


async def fleet_of(rig, shape, **config):
    return await rig.pair(**config) if shape == "pair" else [await rig.engine(kind=shape, **config)]


@pytest.mark.parametrize("shape", ["pair", "vllm", "sglang"])
async def test_the_openai_client_gets_the_same_text_as_from_one_engine(rig, shape):
    engines = await fleet_of(rig, shape)
    gateway = await rig.router(*engines)
    reference = await rig.engine(kind=engines[0].config.kind)

    async def texts(url):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            chat, text = {"model": "sim", "messages": MESSAGES}, {"model": "sim", "prompt": words(60, 1)}
            chat_chunks = await client.chat.completions.create(**chat, stream=True)
            text_chunks = await client.completions.create(**text, stream=True)
            return [
                [model.id async for model in client.models.list()],
                "".join([each.choices[0].delta.content or "" async for each in chat_chunks]),
                "".join([each.choices[0].text async for each in text_chunks]),
                (await client.chat.completions.create(**chat)).choices[0].message.content,
                (await client.completions.create(**text)).choices[0].text,
            ]

    through_us = await texts(gateway.url)
    assert through_us == await texts(reference.url)
    assert all(through_us)
    assert (engines[-1].transferred_blocks > 0) == (shape == "pair")


async def test_replies_name_the_request_and_its_workers(rig):
    prefill, decode = await rig.pair()
    gateway = await rig.router(prefill=[f"{prefill.url},name=p"], decode=[f"{decode.url},name=d"])
    await gateway.complete(tokens(40, 0))
    headers = (await gateway.complete(tokens(40, 0), headers={"x-request-id": "mine"}, stream=True)).headers
    names = ("x-request-id", "x-kvrouter-prefill", "x-kvrouter-decode", "x-kvrouter-cached-tokens")
    assert [headers[name] for name in names] == ["mine", "p", "d", "32"]

    await gateway.complete(tokens(40, 0), headers={"x-request-id": "mine"})
    on_prefill, on_decode = (
        [each.headers["x-request-id"] for each in engine.requests] for engine in (prefill, decode)
    )
    assert on_prefill == on_decode
    assert len(set(on_prefill)) == 3


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_fault_23_an_unsplit_worker_gets_the_clients_bytes(rig, kind):
    engine = await rig.engine(kind=kind)
    gateway = await rig.router(engine)
    headers = {"x-tenant": "t", "authorization": "Bearer theirs", "connection": "x-hop", "x-hop": "1"}
    assert (await gateway.http.post("/v1/completions", content=ODD_BODY, headers=headers)).status_code == 200
    [received] = engine.requests
    assert received.body == ODD_BODY
    assert (received.headers["x-tenant"], received.headers["authorization"]) == ("t", "Bearer theirs")
    assert not {"x-hop", "accept-encoding"} & received.headers.keys()


async def test_fault_23_both_legs_keep_every_other_value_byte_for_byte(rig):
    engines = await rig.pair()
    gateway = await rig.router(*engines)
    assert (await gateway.http.post("/v1/completions", content=ODD_BODY)).status_code == 200
    unknown_value = ODD_BODY[ODD_BODY.index(b'{"b"') : ODD_BODY.index(b",\n")]
    assert all(unknown_value in engine.requests[0].body for engine in engines)
    assert list(engines[1].requests[0].json) == [*json.loads(ODD_BODY), "kv_transfer_params"]


@pytest.mark.parametrize("shape", ["pair", "vllm"])
async def test_the_report_mode_and_hand_off_fields_of_a_client_reach_no_engine(rig, shape):
    engines = await fleet_of(rig, shape)
    gateway = await rig.router(*engines)
    extra = {"kv_cache_report_mode": "full", "other": 1}
    await gateway.complete(
        [1, 2], vllm_xargs=extra, kv_transfer_params={"theirs": 1}, bootstrap_room="theirs"
    )
    for engine in engines:
        assert engine.requests[0].json["vllm_xargs"] == {"other": 1}
        assert b"theirs" not in engine.requests[0].body


@pytest.mark.parametrize(
    "limits", [{}, {"max_tokens": 9, "min_tokens": 5}, {"max_completion_tokens": 9, "min_tokens": 5}]
)
async def test_fault_7_prefill_is_one_unstreamed_token_and_decode_gets_the_clients_values(rig, limits):
    prefill, decode = await rig.pair()
    gateway = await rig.router(prefill, decode)
    body = {
        "model": "sim",
        "messages": MESSAGES,
        "stream": True,
        "stream_options": {"include_usage": True},
        **limits,
    }
    answer = await gateway.http.post("/v1/chat/completions", json=body)
    assert answer.text.endswith("data: [DONE]\n\n")

    to_prefill, to_decode = dict(prefill.requests[0].json), dict(decode.requests[0].json)
    assert to_prefill.pop("kv_transfer_params")["do_remote_decode"]
    one_token = {"max_tokens": 1} | (
        {"max_completion_tokens": 1} if "max_completion_tokens" in limits else {}
    )
    assert to_prefill == {"model": "sim", "messages": MESSAGES, "stream": False, **one_token}
    params = to_decode.pop("kv_transfer_params")
    assert to_decode.pop("return_token_ids")
    assert (params["do_remote_prefill"], params["do_remote_decode"], to_decode) == (True, False, body)


@pytest.mark.parametrize(
    ("answer", "fallback"),
    [
        (reply("<html>"), "no_prefill_worker"),
        (reply({"error": "inside a 200"}), "no_prefill_worker"),
        (reply({"choices": [], "kv_transfer_params": "text"}), "no_prefill_worker"),
        (reply({"choices": [], "kv_transfer_params": None}), "no_handoff_data"),
        (reply({"choices": [], "kv_transfer_params": {"do_remote_prefill": True}}), "no_handoff_data"),
    ],
    ids=["not json", "no choices", "bad params", "null params", "no coordinates"],
)
async def test_fault_7_the_prefill_reply_is_checked_before_use(rig, answer, fallback):
    prefill, decode = await rig.stub(routes={"/v1/completions": answer}), await rig.engine(role="decode")
    gateway = await rig.router(decode, prefill=[prefill.url])
    await gateway.complete([1, 2])
    assert ["kv_transfer_params" in each.json for each in decode.requests] == [False]
    assert await gateway.metric("handoff_fallbacks_total", reason=fallback) == 1
    assert await gateway.each("inflight_requests") == [0, 0]


async def test_fault_25_events_split_at_every_byte_arrive_whole_and_at_once(rig):
    events = ['data: {"text": "é世🙂"}\n\n'.encode(), b": note\ndata: a\ndata: b\n\n", b"data: [DONE]\n\n"]
    delivered = asyncio.Queue()

    async def trickle(call):
        call.writer.write(STREAM_HEAD)
        for event in events:
            for byte in event:
                call.writer.write(chunk(bytes([byte])))
                await asyncio.sleep(0)
            await delivered.get()  # Nothing more comes until the client has this event.
        return chunk(b"")

    gateway = await rig.router((await rig.stub(routes={"/v1/completions": trickle})).url)
    received = []
    async with gateway.http.stream("POST", "/v1/completions", json={"prompt": [1], "stream": True}) as stream:
        async for data in stream.aiter_raw():
            received.append(data)
            delivered.put_nowait(None)
    assert received == events


async def test_a_stream_that_breaks_inside_an_event_ends_in_a_whole_error_event(rig):
    async def break_off(call):
        call.writer.write(STREAM_HEAD + chunk(b'data: {"n": 1}\n\ndata: {"n'))
        call.writer.close()

    stub = await rig.stub(routes={"/v1/completions": break_off})
    gateway = await rig.router(stub.url)
    first, error, done, end = (await gateway.complete([1], stream=True)).text.split("\n\n")
    assert (first, done, end) == ('data: {"n": 1}', "data: [DONE]", "")
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "worker_failed"
    assert len(stub.calls_to("/v1/completions")) == 1


@pytest.mark.parametrize("shape", ["pair", "vllm", "sglang"])
async def test_an_engines_refusal_is_relayed_as_it_came(rig, shape):
    engines = await fleet_of(rig, shape, max_model_len=64)
    gateway, direct = await rig.router(*engines), await rig.gateway(engines[0].url)
    ours = await gateway.post(prompt=tokens(100, 0), max_tokens=1, stream=True)
    theirs = await direct.post(prompt=tokens(100, 0), max_tokens=1, stream=True)
    assert (ours.status_code, ours.content) == (400, theirs.content)
    assert await gateway.cached(tokens(60, 0)) == [0] * len(engines)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("shape", "phase"),
    [
        *(("pair", phase) for phase in ("queued for prefill", "queued", "before headers", "generating")),
        *(
            (kind, phase)
            for kind in ("vllm", "sglang")
            for phase in ("queued", "before headers", "generating")
        ),
    ],
)
async def test_fault_26_a_client_that_leaves_frees_its_engine_and_its_booking(
    rig, shape, phase, stream, path
):
    engines = await fleet_of(rig, shape, time_scale=0.1, usage_gauge=False)
    gateway = await rig.router(*engines)
    holder = engines[0] if phase == "queued for prefill" else engines[-1]
    holder.faults.hang = phase == "before headers"
    if phase.startswith("queued"):
        holder.pause()
    body = {"messages": MESSAGES} if "chat" in path else {"prompt": words(60, 0)}
    client = asyncio.create_task(gateway.post(path, **body, stream=stream, max_tokens=20_000))
    await eventually(lambda: holder.ranks[0].active_blocks > 8 if phase == "generating" else holder.requests)
    expected = [1] if shape != "pair" else [1, 1] if holder is engines[0] else [0, 1]
    assert await gateway.each("inflight_requests") == expected

    client.cancel()
    await eventually(lambda: holder.requests[0].outcome == "aborted")
    await gateway.until("inflight_requests", [0] * len(engines))
    assert await gateway.each("active_blocks") == [0] * len(engines)
    assert await gateway.metric("pending_prefill_tokens") == 0
    assert await gateway.metric("requests_total", outcome="client_left") == 1


async def test_fault_26_the_booking_ends_even_if_closing_the_upstream_raises(rig, monkeypatch):
    engine = await rig.engine(time_scale=0.1, usage_gauge=False)
    gateway = await rig.router(engine, probe_interval="600")
    client = gateway.begin(tokens(40, 0), stream=True, max_tokens=20_000)
    await eventually(lambda: engine.ranks[0].active_blocks > 4)
    close = Connection.close
    monkeypatch.setattr(Connection, "close", lambda self: close(self) or 1 / 0)
    client.cancel()
    await gateway.until("inflight_requests", [0])
    monkeypatch.undo()


async def test_a_client_that_leaves_during_its_upload_books_nothing(rig):
    gateway = await rig.router(await rig.engine())
    _, writer = await asyncio.open_connection("127.0.0.1", gateway.http.base_url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n{")
    await writer.drain()
    writer.close()
    await eventually(lambda: gateway.metric("requests_total", outcome="client_left"))
    assert await gateway.metric("routed_requests_total") == 0


@pytest.mark.parametrize(("shape", "resets"), [("vllm", 0), ("pair", 0), ("pair", 1)])
async def test_fault_28_a_reset_before_any_byte_is_retried_once_on_a_new_connection(rig, shape, resets):
    engines = await fleet_of(rig, shape)
    gateway = await rig.router(*engines)
    expected = (await gateway.complete(tokens(100, 0))).json()["choices"][0]["text"]
    engines[resets].faults.reset_reused_connections = 1
    assert (await gateway.complete(tokens(100, 0))).json()["choices"][0]["text"] == expected

    first, reset, retried = engines[resets].requests
    assert first.client_port == reset.client_port != retried.client_port
    assert await gateway.metric("retries_total", reason="no_reply") == 1
    if resets == 1:  # The first hand-off data may have been consumed, so the retry prefills again.
        assert reset.json["kv_transfer_params"] != retried.json["kv_transfer_params"]
        assert len(engines[0].requests) == 3


async def test_fault_28_a_second_reset_is_the_clients_error(rig):
    async def reset(call):
        call.writer.transport.abort()

    stub = await rig.stub(routes={"/v1/completions": reset})
    gateway = await rig.router(stub.url)
    answer = await gateway.post(prompt=[1])
    assert (answer.status_code, answer.json()["error"]["code"]) == (502, "worker_failed")
    assert len(stub.calls_to("/v1/completions")) == 2


async def test_a_worker_that_died_since_its_last_probe_costs_no_request(rig):
    dead, alive = await rig.engines(2)
    gateway = await rig.router(dead, alive, probe_interval="600")
    await dead.stop()
    await gateway.complete(tokens(40, 0))
    assert await gateway.each("state") == ["down", "ready"]


async def test_a_request_that_outlives_its_limit_is_ended(rig):
    engine = await rig.engine()
    engine.faults.hang = True
    gateway = await rig.router(engine, request_timeout="200ms")
    assert (await gateway.post(prompt=[1])).status_code == 504
    await eventually(lambda: engine.requests[0].outcome == "aborted")


@pytest.mark.parametrize(
    ("method", "path", "content", "status", "code"),
    [
        ("POST", "/v1/completions", b'{"model": "sim", "prompt":', 400, "invalid_json"),
        ("POST", "/v1/completions", b"[1]", 400, "invalid_json"),
        ("POST", "/v1/completions", b"", 400, "invalid_json"),
        ("POST", "/v1/completions", b'{"\xff": 1}', 400, "invalid_json"),
        ("POST", "/v1/completions", b'{"a": ' + b"[" * 90_000, 400, "invalid_json"),
        ("POST", "/v1/completions", b" " * 100_001, 413, "body_too_large"),
        ("POST", "/v1/completions", b'{"model": "nope", "prompt": "hi"}', 404, "model_not_found"),
        ("GET", "/v1/models/nope", b"", 404, "model_not_found"),
        ("GET", "/v1/completions", b"", 405, "wrong_method"),
        ("POST", "/flush_cache", b"", 404, "unknown_route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_our_own_errors_name_their_cause_and_reach_no_engine(rig, method, path, content, status, code):
    engine = await rig.engine(kind="sglang")
    gateway = await rig.router(engine, max_body_bytes="100000")
    answer = await gateway.http.request(method, path, content=content)
    error = answer.json()["error"]
    assert (answer.status_code, error["code"], list(error)) == (
        status,
        code,
        ["message", "type", "param", "code"],
    )
    assert not engine.requests


def test_the_report_mode_is_dropped_from_a_body_that_is_not_strict_json():
    body = Body(b'{"vllm_xargs": {"kv_cache_report_mode": "full", "x": NaN}}')
    assert body.raw == b'{"vllm_xargs":{"x":NaN}}'
