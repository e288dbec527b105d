"""How a stream ends: in full, in an error, cut short, or with a client that hangs up."""

import json

import pytest

from kvrouter.router.protocol.stream import StreamReader
from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.rig import tokens
from tests.support.stub import STREAM_HEAD, chunk
from tests.support.waiting import eventually

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUOTED = 'data: [DONE]\n\ndata: {"type":"message_stop"}\n\n response.completed'
OUTPUT = {
    CHAT: {"choices": [{"delta": {"content": QUOTED}}]},
    RESPONSES: {"type": "response.output_text.delta", "delta": QUOTED},
    MESSAGES: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": QUOTED}},
}
CASES = [
    (CHAT, "[DONE]", "ok"),
    (RESPONSES, '{"type":"response.completed","response":{"status":"completed"}}', "ok"),
    (RESPONSES, '{"type":"response.incomplete","response":{"status":"incomplete"}}', "ok"),
    (MESSAGES, '{"type":"message_stop"}', "ok"),
    (CHAT, '{"error":{"message":"out of memory"}}', "engine_error"),
    *((path, json.dumps(output), "client_left") for path, output in OUTPUT.items()),
]


async def test_a_client_that_has_read_the_last_event_did_not_leave_early(rig):
    stub = await rig.stub()
    gateway = await rig.router(stub.url)
    for number, (path, last, outcome) in enumerate(CASES, 1):
        before = await gateway.metric("requests_total", outcome=outcome)
        events = f"data: {json.dumps(OUTPUT[path])}\n\n", f"data: {last}\n\n"
        await hang_up_after(gateway, stub, path, events)
        await until_ended(gateway, number)
        assert await gateway.metric("requests_total", outcome=outcome) == before + 1, last

    served = sum(outcome == "ok" for *_, outcome in CASES)
    assert await gateway.metric("e2e_request_latency_seconds_count") == served
    assert await gateway.metric("worker_faults_total") == 1  # The stream that ended in an error.
    assert await gateway.each("inflight_requests") == [0]


async def hang_up_after(gateway, stub, path, events):
    stub.routes[path] = STREAM_HEAD + b"".join(chunk(event.encode()) for event in events)
    unread = len("".join(events))
    async with gateway.http.stream("POST", path, json=body_for(path, stream=True)) as stream:
        parts = stream.aiter_raw()
        while unread:
            unread -= len(await anext(parts))
        await parts.aclose()


async def until_ended(gateway, requests):
    async def have_ended():
        return await gateway.metric("requests_total") == requests

    await eventually(have_ended)


def events_of(answer):
    lines = [line.removeprefix("data: ") for line in answer.text.splitlines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("fault", ["error_after_chunks", "end_after_chunks"])
async def test_a_worker_whose_streams_all_fail_does_not_attract_traffic(rig, kind, fault):
    failing, sound = await rig.engines(2, kind=kind)
    gateway = await rig.router(failing, sound, resume="never", policy="least_loaded")
    setattr(failing.faults, fault, 1)
    sound.pause()  # With this request on it, the failing worker always looks the idler.
    while not sound.open_requests:
        client = gateway.begin(tokens(200, len(failing.requests)), stream=True, max_tokens=4)
        await eventually(lambda: sound.open_requests or client.done())  # noqa: B023
    sound.resume()
    for seed in range(30):
        await gateway.complete(tokens(40, 100 + seed), stream=True, max_tokens=4)
    assert 3 <= len(failing.requests) <= 4
    assert await gateway.metric("requests_total", outcome="ok") == 31 - (len(failing.requests) - 1)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("api", PATHS)
async def test_a_body_that_ends_cleanly_in_the_middle_of_the_reply_is_an_error(rig, kind, api):
    engine = await rig.engine(kind=kind)
    gateway = await rig.router(engine, resume="never")
    engine.faults.end_after_chunks = 6
    answer = await gateway.http.post(PATHS[api], json=body_for(PATHS[api], limit=30, stream=True))
    [error] = [each["error"] for each in events_of(answer) if "error" in each]
    assert "ended in the middle of the reply" in error["message"]
    assert await gateway.metric("requests_total", outcome="worker_failed") == 1
    assert await gateway.metric("worker_faults_total", reason="broken_reply") == 1


async def test_a_finish_reason_ends_a_stream_that_has_no_closing_event(rig):
    events = b'data: {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}\n\n'
    stub = await rig.stub(routes={CHAT: STREAM_HEAD + chunk(events) + chunk(b"")})
    gateway = await rig.router(stub.url)
    assert (await gateway.http.post(CHAT, json=body_for(CHAT, stream=True))).content == events
    assert await gateway.metric("requests_total", outcome="ok") == 1


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("fault", ["break_after_chunks", "end_after_chunks", "error_after_chunks"])
async def test_a_responses_stream_that_breaks_ends_in_response_failed(rig, kind, fault):
    engine = await rig.engine(kind=kind)
    gateway = await rig.router(engine)
    setattr(engine.faults, fault, 6)
    body = body_for(RESPONSES, limit=30, stream=True, presence_penalty=1)  # So it cannot be resumed.
    events = events_of(await gateway.http.post(RESPONSES, json=body))
    assert [each["type"] for each in events].index("response.failed") == len(events) - 1
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    created, failed = events[0]["response"], events[-1]["response"]
    assert (failed["id"], failed["status"], failed["error"]["code"]) == (
        created["id"],
        "failed",
        "server_error",
    )


async def test_an_engines_own_error_event_is_followed_by_response_failed(rig):
    error = b'event: error\ndata: {"type": "error", "message": "out of memory", "sequence_number": 4}\n\n'
    output = f"data: {json.dumps(OUTPUT[RESPONSES])}\n\n".encode()
    stub = await rig.stub(routes={RESPONSES: STREAM_HEAD + chunk(output) + chunk(error) + chunk(b"")})
    gateway = await rig.router(stub.url)
    *_, own, last = events_of(await gateway.http.post(RESPONSES, json=body_for(RESPONSES, stream=True)))
    assert (own["message"], last["type"], last["sequence_number"]) == ("out of memory", "response.failed", 5)
    assert await gateway.metric("requests_total", outcome="engine_error") == 1


@pytest.mark.parametrize(
    ("events", "count"),
    [
        (b'data: {"text": "data: data: data:"}\n\n', 1),
        (b'data: {"text": "ping"}\n\n', 1),
        (b'event: delta\ndata: {"text":\ndata: "a"}\r\n\r\ndata: {}\n\n', 2),
        (b": keep-alive\n\n", 0),
        (b": data: 1\n\ndata: 2\n\n: keep-alive\n\n", 1),
        (b'event: ping\ndata: {"type": "ping"}\n\n', 0),
    ],
)
def test_events_are_counted_by_their_boundaries(events, count):
    assert StreamReader().feed(events).events == count


async def test_text_that_quotes_events_is_booked_as_one_token(rig):
    event = f"data: {json.dumps({'choices': [{'text': 'data: ' * 1000}]})}\n\n".encode()
    stub = await rig.stub(routes={"/v1/completions": STREAM_HEAD + chunk(event)})
    gateway = await rig.router(stub.url)
    async with gateway.http.stream("POST", "/v1/completions", json={"prompt": [1], "stream": True}):
        assert await gateway.each("active_blocks") == [1]
