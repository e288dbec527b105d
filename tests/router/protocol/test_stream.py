"""What the stream reader finds in the events of each API."""

import json

import pytest

from kvrouter.router.protocol.outputs import EngineError, read_output
from kvrouter.router.protocol.stream import StreamReader

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": 'data: [DONE] "error" "usage"'}}]}
STREAMS = {
    "chat": [
        ROLE,
        TOKEN,
        {"choices": [{"delta": {"content": ""}}]},  # The first bytes of a character are a token too.
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}},
        "[DONE]",
    ],
    "responses": [
        {"type": "response.created", "response": {"status": "in_progress", "usage": None}},
        *2 * [{"type": "response.output_text.delta", "delta": "a"}],
        {
            "type": "response.incomplete",
            "response": {"status": "incomplete", "usage": {"input_tokens": 7, "output_tokens": 2}},
        },
    ],
    "messages": [
        {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 0}}},
        *2 * [{"type": "content_block_delta", "delta": {"text": "a"}}],
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ],
}


def encoded(*events):
    return "".join(f"data: {each if each == '[DONE]' else json.dumps(each)}\n\n" for each in events).encode()


@pytest.mark.parametrize("piece_bytes", [1, 50, 10_000])
@pytest.mark.parametrize("api", STREAMS)
def test_every_api_reads_alike_however_the_stream_is_cut(api, piece_bytes):
    preamble, *middle, final = STREAMS[api]
    reader, data = StreamReader(), encoded(*middle)
    total = reader.feed(encoded(preamble, {"type": "ping"}))
    assert not reader.has_output
    for at in range(0, len(data), piece_bytes):
        total.extend(reader.feed(data[at : at + piece_bytes]))
    assert reader.has_output
    assert not reader.has_final_event
    total.extend(reader.feed(encoded(final)))
    assert reader.has_final_event
    assert (total.events, total.deltas, total.finish_reasons) == (len(STREAMS[api]), 2, ("length",))
    assert (reader.usage.prompt_tokens, reader.output_tokens, reader.error) == (7, 2, None)


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ({"error": {"code": 400, "message": "too long"}}, EngineError(400, "too long")),
        ({"object": "error", "type": "BadRequestError", "message": "no"}, EngineError(400, "no")),
        ({"type": "response.failed", "response": {"error": {"message": "oom"}}}, EngineError(500, "oom")),
        ({**TOKEN, "error": "oom"}, EngineError(500, "oom")),
    ],
)
@pytest.mark.parametrize("earlier", [[ROLE], [ROLE, TOKEN]])
def test_an_error_is_final_and_counts_as_no_output(earlier, event, error):
    reader = StreamReader()
    reader.feed(encoded(*earlier, event, TOKEN))
    assert (reader.error, reader.has_final_event, reader.has_output) == (error, True, TOKEN in earlier)


def test_a_field_of_an_unexpected_type_hides_neither_an_error_nor_usage():
    assert read_output(b'{"status": 503, "error": {"code": 503, "message": "busy"}}').error == (503, "busy")
    assert read_output(b'{"choices": 3, "usage": {"prompt_tokens": 7}}').usage.prompt_tokens == 7
