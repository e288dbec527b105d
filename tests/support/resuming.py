"""Engines that recite a script, and streamed requests that make them do so."""

from kvrouter.simulator.sampler import CUE, reciting
from kvrouter.simulator.tokenizer import encode
from tests.support.bodies import body_for

# Each emoji takes four tokens.
THOUGHT = "<think>\nThe user asks 🙂 about the weather.\n</think>"
ANSWER = "\n\nIt is warm in 世界 🌞🌞 today, so stop here. Then stop now and go home."
CALLS = '<tool_call>weather {"city": "Grüße 🙂"}</tool_call><tool_call>weather {"city": "home"}</tool_call>'


def model(*texts):
    """Each text is tokenized on its own."""
    return reciting([token for text in texts for token in encode(text)])


def streamed_body(path, limit=200, stop=None, **fields):
    body = body_for(
        path, f"Well?{CUE}" if path == "/v1/completions" else "Well?", limit, stream=True, **fields
    )
    if stop:
        body["stop_sequences" if path == "/v1/messages" else "stop"] = stop
    if path.endswith("completions"):
        body.setdefault("stream_options", {"include_usage": True})
    return body


def share_breaks(engines):
    """A list of byte counts. The next stream of any of these engines is cut after the first."""
    breaks = []
    for engine in engines:
        engine.faults.breaks_after_bytes = breaks
    return breaks
