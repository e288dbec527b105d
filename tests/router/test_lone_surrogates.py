"""Half an emoji, as JavaScript's `slice` leaves it, in a body of any size."""

import json

import pytest

from router.errors import ApiError
from router.proxy.body import Body
from router.proxy.nesting import SLICE_BYTES
from tests.support.stub import reply

CHAT = "/v1/chat/completions"
HALVES = ["\\ud83d", "\\uD83D", "\\ude00", "\\ud83d\\ud83d\\ude00", "\\\\ud83d \\ud83d\\n\\ud55c é"]


def chat(text, padding=0):
    content = "x" * padding + text
    return f'{{"model": "sim", "messages": [{{"role": "user", "content": "{content}"}}], "n": 1.0}}'.encode()


@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize("half", HALVES)
def test_the_text_is_read_as_an_engine_reads_it_and_keeps_its_bytes(half, padding):
    raw = chat(half, padding)
    body = Body(raw)
    assert body.get("messages") == json.loads(raw)["messages"]
    assert body.raw == raw
    assert f'{half}"'.encode() in body.edited({"stream": False})


def test_an_escape_may_lie_across_two_slices():
    start = chat("\\ud83d").index(b"\\")
    for before in range(7):
        raw = chat("\\ud83d", 9 * SLICE_BYTES - start - before)
        assert Body(raw).get("messages")[0]["content"][-2:] == "x\ud83d"


@pytest.mark.parametrize("text", ["\\ud83d\\udzzz", '\\ud83d"'])
def test_a_large_body_with_another_fault_is_refused_for_that_fault(text):
    with pytest.raises(ApiError, match="malformed"):
        Body(chat(text, 2**20))


async def test_it_is_served_at_any_size_and_a_model_of_that_name_is_unknown(rig):
    stub = await rig.stub(routes={CHAT: reply({"choices": []})})
    gateway = await rig.router(stub.url)
    bodies = [chat("\\ud83d", padding) for padding in (0, 2**20)]
    for body in bodies:
        assert (await gateway.http.post(CHAT, content=body)).status_code == 200
    assert [call.body for call in stub.calls_to(CHAT)] == bodies
    answer = await gateway.http.post(CHAT, content=b'{"model": "\\ud83d"}')
    assert (answer.status_code, answer.json()["error"]["code"]) == (404, "model_not_found")
