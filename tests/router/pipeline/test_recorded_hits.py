"""The recorded frames go through a real socket, and /admin/explain must predict each recorded hit."""

import json

import pytest

from tests.support.recordings import DATA, frames_of, read_recording
from tests.support.stub import reply

# Where the engine's own figure is not what its events show.
UNPREDICTABLE = {
    "vllm-0.32.0": {
        "n2-cold",  # The second sample hits the first one's blocks.
        "n2-exact-multiple",
        "batch-hit-then-cold",  # Usage reports the last prompt's hit alone.
        "batch-cold-then-hit",
        "prompt-logprobs-skips-cache",
        "reset-then-repeat",  # The clear event comes only with this request.
    },
    "sglang-1.0.1": set(),
}


def exchanges(lines):
    replies = {line["id"]: line for line in lines if line["kind"] == "http_response"}
    return [(line, replies[line["id"]]) for line in lines if line["kind"] == "http_request"]


def prompt_of(body):
    return json.dumps([body.get(key) for key in ("prompt", "messages", "tools", "chat_template")])


async def recorded_worker(rig, engine, lines):
    """Answers probes and /tokenize with what the real engine answered."""
    probes = exchanges(read_recording("vllm-0.32.0/endpoints") if engine.startswith("vllm") else lines)
    routes = {asked["path"]: reply(answer["body"]) for asked, answer in probes if asked["method"] == "GET"}
    tokenized = {
        prompt_of(json.loads(asked["body"])): reply(answer["body"])
        for asked, answer in exchanges(lines)
        if asked["path"] == "/tokenize"
    }

    async def tokenize(call):
        return tokenized.get(prompt_of(json.loads(call.body)), reply({}, 400))

    return await rig.stub(routes=routes | {"/tokenize": tokenize})


@pytest.mark.parametrize("tokenizer", ["local", "worker"])
@pytest.mark.parametrize(("engine", "replies"), [("vllm-0.32.0", 120), ("sglang-1.0.1", 45)])
async def test_explain_predicts_every_recorded_hit(rig, tmp_path, engine, replies, tokenizer):
    lines = read_recording(f"{engine}/scenario")
    worker, publisher = await recorded_worker(rig, engine, lines), rig.publisher(replay=False)
    source = DATA / "smollm2-tokenizer" if tokenizer == "local" else tmp_path
    gateway = await rig.router(f"{worker.url},{publisher.spec}", tokenizer=str(source))
    await publisher.subscribed()
    recorded = {asked["id"]: answer.get("cached_tokens") for asked, answer in exchanges(lines)}

    compared, wrong = 0, set()
    for line in lines:
        if line["kind"] == "zmq":
            frames = frames_of(line["frames"])
            publisher.send_frames(frames)
            await gateway.until_applied(int.from_bytes(frames[1]))
        elif line["kind"] == "http_request" and recorded[line["id"]] is not None:
            compared += 1
            if await gateway.cached(**json.loads(line["body"])) != [recorded[line["id"]]]:
                wrong.add(line["step"])

    assert (compared, wrong) == (replies, UNPREDICTABLE[engine])
    assert await gateway.metric("tokenized_total", source=tokenizer) > 5
    assert await gateway.metric("tokenize_fallbacks_total", reason="disagreement") == 0
    assert await gateway.metric("tokenized_total", source="none") == 0
