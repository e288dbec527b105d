"""A client hangs up while the engine still has its stream open."""

import json

from tests.support.bodies import body_for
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
    assert await gateway.metric("worker_faults_total") == 0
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
