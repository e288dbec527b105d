"""Turns a recording into requests that a simulated engine can repeat exactly."""

import json
from dataclasses import dataclass, field

from tests.simulator.clients import events_of, sse_events
from tests.support.recordings import frames_of, read_recording

INFERENCE = ("/v1/completions", "/v1/chat/completions")
RESETS = ("/reset_prefix_cache", "/flush_cache")
_SHARED = {"model": "smol", "max_model_len": 2048}
SETTINGS = {
    "vllm": {**_SHARED, "kind": "vllm", "block_size": 32, "num_blocks": 80},
    "sglang": {**_SHARED, "kind": "sglang", "block_size": 16, "num_blocks": 160},
}
FOLDERS = {"vllm": "vllm-0.32.0", "sglang": "sglang-1.0.1"}


@dataclass
class Call:
    engine: str
    step: str
    method: str
    path: str
    body: str | None
    status: int = 0
    reply: str = ""
    cached_tokens: int | None = None
    disconnected: bool = False
    prompt_tokens: list | None = None
    # Each block that the engine stored up to its next request, as all the tokens up to the block's end.
    chains: list = field(default_factory=list)

    @property
    def request(self):
        return json.loads(self.body)

    def repeatable_request(self):
        """The request as token ids, ending where the real one ended."""
        dropped = ("messages", "tools", "tool_choice", "chat_template")
        body = {name: value for name, value in self.request.items() if name not in dropped}
        if not isinstance(body.get("prompt"), list):
            body["prompt"] = self.prompt_tokens
        return body | self.real_length()

    def real_length(self):
        """The simulator never stops before `max_tokens`."""
        if self.disconnected:
            return {"max_tokens": len(sse_events(self.reply))}
        if '"finish_reason":"stop"' in self.reply:
            return {"max_tokens": json.loads(self.reply)["usage"]["completion_tokens"]}
        return {}


def read_calls(name):
    calls, tokenized, chains, latest = {}, None, {}, {}
    for line in read_recording(name):
        engine = line["engine"]
        if line["kind"] == "http_request":
            call = Call(engine, line["step"], line["method"], line["path"], line.get("body"))
            calls[line["id"]], call.prompt_tokens = call, tokenized
            latest |= {engine: call} if call.path in INFERENCE else {}
        elif line["kind"] == "http_response":
            call = calls[line["id"]]
            call.status, call.reply = line["status"], line["body"]
            call.cached_tokens = line.get("cached_tokens")
            call.disconnected = line.get("client_disconnected", False)
            if call.path == "/tokenize" and call.status == 200:
                tokenized = json.loads(call.reply)["tokens"]
        elif line["kind"] == "zmq" and engine in latest:
            latest[engine].chains += _extend_chains(chains, events_of(frames_of(line["frames"])))
    return list(calls.values())


def _extend_chains(chains, events):
    for event in events:
        if event["type"] == "BlockStored":
            before, size = chains.get(event["parent_block_hash"], []), event["block_size"]
            for count, block in enumerate(event["block_hashes"], start=1):
                chains[block] = before + event["token_ids"][: count * size]
                yield chains[block]


def read_batches(name, engine):
    lines = [line for line in read_recording(name) if line["kind"] == "zmq" and line["engine"] == engine]
    return [events_of(frames_of(line["frames"])) for line in lines]


class RecordedModel:
    """Generates what the real model did, wherever a stored block shows it."""

    def __init__(self):
        self.chains = []

    def __call__(self, sequence):
        known = len(sequence.tokens)
        for chain in reversed(self.chains):
            if len(chain) > known and chain[:known] == sequence.tokens:
                return chain[known]
        return 0


def renamed(batches):
    """Each event's fields in order, with hashes numbered by first appearance."""
    names = {None: None}

    def rename(name, value):
        if name == "block_hashes":
            return [names.setdefault(block, len(names)) for block in value]
        return names[value] if name == "parent_block_hash" else value

    return [
        [
            [(name, rename(name, value)) for name, value in event.items() if name != "session_id"]
            for event in batch
        ]
        for batch in batches
    ]


def shape(value):
    """Keys in order and the types of values, without the values."""
    if isinstance(value, dict):
        return [(name, shape(inner)) for name, inner in value.items()]
    if isinstance(value, list):
        return "ids" if all(isinstance(item, int) for item in value) else [shape(item) for item in value]
    return type(value).__name__
