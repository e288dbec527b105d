"""Streams that outlive their engine: a real model on engines that die, and the engines' real parsers."""

import asyncio
import itertools
import math
import re
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.engines.launch import HOME, MODEL, WEIGHTS, sglang, vllm
from tests.engines.session import Session
from tests.support.apis import PATHS
from tests.support.bodies import body_for
from tests.support.streams import read_stream
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)
# In bfloat16, a token can depend on the batch, and on whether its context was a prompt or was generated.
EXACT = "--dtype float32"
REPLY_TOKENS = 48
STORY = "Write a long story about a baker."
GREEDY = {"temperature": 0}
# The router takes this for sampling, and yet the engine has no choice.
NARROW = {"temperature": 1, "top_p": 0.001}
REQUESTS = [
    ("completions", "世界你好 🌞 世界你好 🌞 世界你好 🌞 世界你好", GREEDY),
    ("completions", "1, 2, 3, 4, 5, 6, 7, 8,", NARROW | {"stop": ["17, 18"]}),
    ("chat", STORY, GREEDY),
    ("chat", STORY, NARROW | {"stop": ["no such words"]}),
    ("messages", STORY, GREEDY),
    ("messages", STORY, NARROW),
    ("responses", STORY, GREEDY),
    ("responses", STORY, NARROW),
]


async def stream(clients, api, prompt, options, arrivals):
    """Returns the text, the ending and the usage, as the official client has put them together."""
    body = body_for(PATHS[api], prompt, REPLY_TOKENS, MODEL)
    if api == "messages":
        async with clients.anthropic.messages.stream(**body, extra_body=options) as events:
            async for _ in events.text_stream:
                arrivals.append(time.monotonic())
            message = await events.get_final_message()
        usage = message.usage
        prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
        prompt_tokens += usage.cache_creation_input_tokens or 0
        return (
            [each.text for each in message.content],
            message.stop_reason,
            prompt_tokens,
            usage.output_tokens,
        )
    if api == "responses":
        deltas = []
        async with clients.openai.responses.stream(**body, **options) as events:
            async for event in events:
                if event.type == "response.output_text.delta":
                    arrivals.append(time.monotonic())
                    deltas.append(event.delta)
        response = event.response
        assert response.output_text == "".join(deltas)
        return (
            response.output_text,
            response.status,
            response.usage.input_tokens,
            response.usage.output_tokens,
        )
    create = (clients.openai.chat.completions if api == "chat" else clients.openai.completions).create
    chunks = []
    async for chunk in await create(**body, **options, stream=True, stream_options={"include_usage": True}):
        arrivals.append(time.monotonic())
        chunks.append(chunk)
    assert len({chunk.id for chunk in chunks}) == 1
    choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
    assert not any(getattr(choice, "token_ids", None) for choice in choices)
    text = "".join((each.delta.content or "") if api == "chat" else each.text for each in choices)
    return text, choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens


async def survive(session, serving, other, end_it):
    """Every request runs on `serving`, which ends in the middle of their replies."""
    gateway, ids = session.gateway, {each["url"]: each["id"] for each in await session.gateway.workers()}
    await gateway.admin.post(f"/admin/workers/{ids[other.url]}/drain")
    unbroken = await asyncio.gather(*(stream(session.clients, *each, []) for each in REQUESTS))

    arrivals = [[] for _ in REQUESTS]
    replies = asyncio.gather(
        *(stream(session.clients, *a, b) for a, b in zip(REQUESTS, arrivals, strict=True))
    )
    await eventually(lambda: replies.done() or min(map(len, arrivals)) >= 5, within=120)
    await gateway.admin.delete(f"/admin/workers/{ids[other.url]}/drain")
    end_it(serving)
    for request, times, got, expected in zip(REQUESTS, arrivals, await replies, unbroken, strict=True):
        pause_s = max(later - earlier for earlier, later in itertools.pairwise(times))
        print(f"\n  {request[0]:11} {request[2]} pause={pause_s:.1f}s {got!r}", end=" ")
        assert got == expected
    outcomes = [
        await gateway.metric("resumed_streams_total", outcome=each) for each in ("continued", "regenerated")
    ]
    print(f"\n  continued and regenerated: {outcomes}", end=" ")
    assert sum(outcomes) == await gateway.metric("resumed_streams_total") == len(REQUESTS)
    assert outcomes[0] >= len(REQUESTS) - 1


@pytest.mark.parametrize(
    ("start", "ending"),
    [(vllm, "kill"), (vllm, "terminate"), (sglang, "kill")],
    ids=["vllm_killed", "vllm_terminated", "sglang_killed"],
)
async def test_streams_outlive_an_unsplit_engine(rig, start, ending):
    engines = [start(rig.stack, name, flags=EXACT) for name in ("ending", "surviving")]
    session = await Session.start(
        rig, engines, ["--log-level=debug", *(f"--worker={each.url}" for each in engines)]
    )
    await survive(session, *engines, lambda engine: getattr(engine, ending)())


async def test_streams_outlive_a_nixl_decode_engine(rig):
    transfer = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    prefill, *decode = [
        vllm(rig.stack, name, transfer | {"kv_role": role}, flags=EXACT)
        for name, role in [
            ("prefill", "kv_producer"),
            ("ending", "kv_consumer"),
            ("surviving", "kv_consumer"),
        ]
    ]
    flags = [f"--prefill={prefill.url}", *(f"--decode={each.url}" for each in decode)]
    session = await Session.start(rig, [prefill, *decode], flags)
    await survive(session, *decode, lambda engine: engine.kill())
    # The continuations were handed off too: the survivor computed at most the last token of each.
    assert await decode[1].computed_tokens() <= len(REQUESTS)


class CuttingProxy:
    def __init__(self, url):
        self.cuts = {}
        """By request id: after how many events to cut the next stream."""
        self._port = int(url.rpartition(":")[2])

    async def start(self, stack):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        stack.callback(server.close)
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _serve(self, client_reader, client):
        events_left = math.inf

        async def pass_requests():
            nonlocal events_left
            while data := await client_reader.read(2**20):
                if found := re.search(rb"x-request-id: (\S+)", data):
                    events_left = self.cuts.pop(found[1].decode(), math.inf)
                engine.write(data)
            engine.close()

        async def pass_replies():
            nonlocal events_left
            while data := await engine_reader.read(2**20):
                *events, _ = data.split(b"\n\n")
                if len(events) >= events_left:
                    client.write(b"\n\n".join([*events[:events_left], b""]))
                    break
                events_left -= len(events)
                client.write(data)
            client.close()

        with suppress(OSError):
            engine_reader, engine = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(pass_requests(), pass_replies())
        client.close()


def tools_for(api):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "weather", "description": "", "parameters": schema}
    return {
        "chat": [{"type": "function", "function": function}],
        "responses": [{"type": "function", **function}],
        "messages": [{"name": "weather", "description": "", "input_schema": schema}],
    }[api]


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        (vllm, "--max-num-seqs 48 --enable-auto-tool-choice --tool-call-parser hermes"),
        (sglang, "--max-running-requests 48 --tool-call-parser qwen"),
    ],
    ids=["vllm", "sglang"],
)
async def test_the_real_parsers_go_on_after_each_event(rig, tmp_path, start, flags):
    writer = [HOME / "vllm/bin/python", Path(__file__).with_name("reciting_model.py"), WEIGHTS, tmp_path]
    await asyncio.to_thread(subprocess.run, writer, check=True)
    engine = start(
        rig.stack, "reciting", flags=f"{EXACT} --model {tmp_path} --reasoning-parser qwen3 {flags}"
    )
    proxy = CuttingProxy(engine.url)
    session = await Session.start(rig, [engine], [f"--worker={await proxy.start(rig.stack)}"])

    async def ask(path, body, events=math.inf):
        name = uuid.uuid4().hex
        proxy.cuts[name] = events
        return (await session.gateway.http.post(path, json=body, headers={"x-request-id": name})).text

    wrong = 0
    for api, stop, temperature in itertools.product(
        ["chat", "messages", "responses"], [[], [" halt now"]], [0, 1]
    ):
        path = PATHS[api]
        body = body_for(path, "Well?", 100, MODEL, stream=True, temperature=temperature, tools=tools_for(api))
        body |= {"stream_options": {"include_usage": True}} if api == "chat" else {}
        body |= {"stop_sequences" if api == "messages" else "stop": stop} if stop else {}
        unbroken = await ask(path, body)
        expected = read_stream(path, unbroken)
        print(f"\n  {api:9} {stop} {temperature=} {expected}", end=" ")
        assert [kind for kind, _ in expected.parts][:3] == ["reasoning", "text", "weather"]
        places = range(1, unbroken.count("\n\n"))
        for events, text in zip(
            places, await asyncio.gather(*(ask(path, body, each) for each in places)), strict=True
        ):
            got = read_stream(path, text)
            if stop and engine.kind == "vllm":  # Its own count then varies, between unbroken runs too.
                for each in (got, expected):
                    each.usage.pop("reasoning", None)
            if got != expected:
                wrong += 1
                print(f"\n    after {events} events: {got}", end=" ")
    lines = (await session.gateway.admin.get("/metrics")).text.splitlines()
    print(
        "", *(each for each in lines if "resumed_streams_total{" in each and each[-4:] != " 0.0"), sep="\n  "
    )
    assert wrong == 0
    assert await session.gateway.metric("resumed_streams_total", outcome="continued") > 150
