"""The latencies of streams whose timing is scripted."""

import json

import pytest

from kvrouter.router.pipeline.request_entry import Timings
from kvrouter.router.pipeline.stopwatch import Stopwatch
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.stream import StreamReader
from kvrouter.router.stats.latency import MEASURES


def event(text="", finish=None):
    choice = {"delta": {"content": text}, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


# The fifth token ends the sequence, and shows no text.
@pytest.mark.parametrize(
    ("usage_tokens", "decode_s", "per_token_s"), [(None, 0.7, 0.7 / 3), (4, 0.7, 0.7 / 3), (5, 1.0, 0.25)]
)
def test_the_phases_of_a_scripted_stream(usage_tokens, decode_s, per_token_s):
    stats, read = TrafficStats(), StreamReader().feed
    latencies = stats.latencies_of("m")
    watch = Stopwatch(latencies, stats.finish_reasons, 10.0, 10.5, Timings())
    watch.stream_began(12.0, prefilled_at=11.75, is_one_sequence=True)
    watch.streamed(read(event() + event("a")), 12.0)
    watch.streamed(read(event("b")), 12.1)
    watch.streamed(read(event('"delta":') + event("d")), 12.7)
    ending = event(finish="stop") + b'data: {"choices": [], "usage": {}}\n\ndata: [DONE]\n\n'
    watch.streamed(read(ending), 12.9)
    watch.stream_ended(usage_tokens, 13.0)
    assert {name: latencies[name].sum for name in MEASURES} == pytest.approx(
        {
            "time_to_first_token": 2.0,
            "request_queue_time": 0.0,
            "request_prefill_time": 1.25,
            "request_handoff_time": 0.25,
            "inter_token_latency": 0.7,
            "request_decode_time": decode_s,
            "time_per_output_token": per_token_s,
            "e2e_request_latency": 3.0,
        }
    )
    assert [count for count in latencies["inter_token_latency"].counts if count] == [1, 2]
    assert stats.finish_reasons == {"stop": 1}


def test_no_gap_is_lost_when_a_stream_opens_its_block_ahead_of_the_text():
    stats, text = TrafficStats(), b'data: {"type":"content_block_delta","delta":{"text":"a"}}\n\n'
    latencies = stats.latencies_of("m")
    watch, read = Stopwatch(latencies, stats.finish_reasons, 0, 0, Timings()), StreamReader().feed
    watch.stream_began(1.0, None, is_one_sequence=True)
    watch.streamed(read(b'data: {"type":"content_block_start"}\n\n'), 1.0)
    watch.streamed(read(3 * text), 2.0)
    assert sum(latencies["inter_token_latency"].counts) == 2
