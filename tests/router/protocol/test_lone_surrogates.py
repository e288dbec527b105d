"""Half an emoji, as JavaScript's `slice` leaves it, in a body of any size."""

import json

import pytest

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.nesting import SLICE_BYTES
from tests.support.stub import reply

CHAT = "/v1/chat/completions"
HALVES = {
    r"\ud83d": r"\ufffd",
    r"\uD83D": r"\ufffd",
    r"\ude00": r"\ufffd",
    r"\ud83d\ud83d\ude00": r"\ufffd\ud83d\ude00",
    r"\\ud83d \\\ud83d\n\ud55c é": r"\\ud83d \\\ufffd\n\ud55c é",
}


def chat(text, padding=0):
    content = "x" * padding + text
    return f'{{"model": "sim", "messages": [{{"role": "user", "content": "{content}"}}], "n": 1.0}}'.encode()


@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize("half", HALVES)
def test_only_the_halves_are_replaced(half, padding):
    body = Body(chat(half, padding))
    assert body.raw == chat(HALVES[half], padding)
    assert body.get("messages") == json.loads(body.raw)["messages"]


def test_an_escape_may_lie_across_two_slices():
    start = chat("\\ud83d").index(b"\\")
    for half, whole in HALVES.items():
        for before in range(len(half) + 1):
            padding = SLICE_BYTES - start - before
            assert Body(chat(half, padding)).raw == chat(whole, padding)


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
    assert [call.body for call in stub.calls_to(CHAT)] == [
        each.replace(b"ud83d", b"ufffd") for each in bodies
    ]
    answer = await gateway.http.post(CHAT, content=b'{"model": "\\ud83d"}')
    assert (answer.status_code, answer.json()["error"]["code"]) == (404, "model_not_found")
