"""Just enough of an HTTP client and an event subscriber to watch an engine from outside."""

import asyncio
import json
from contextlib import asynccontextmanager

import msgspec
import zmq
from prometheus_client.parser import text_string_to_metric_families

END_OF_REPLAY = b"\xff" * 8
HELLO = [{"role": "user", "content": "Hello"}]


def ids(count, first=1000):
    return list(range(first, first + count))


def sse_events(text):
    payloads = [block.removeprefix("data: ") for block in text.split("\n\n") if block]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def samples_of(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def events_of(frames):
    return msgspec.msgpack.decode(frames[-1])[1]


def number_of(frames):
    return int.from_bytes(frames[-2], "big")


class Client:
    def __init__(self, http):
        self.get, self.post, self.request, self.stream = http.get, http.post, http.request, http.stream

    async def send(self, prompt, headers=None, **fields):
        body = {"prompt": prompt, "max_tokens": 1, **fields}
        return await self.post("/v1/completions", json=body, headers=headers)

    async def complete(self, prompt, headers=None, **fields):
        return (await self.send(prompt, headers, **fields)).raise_for_status().json()

    async def text(self, prompt, **fields):
        return (await self.complete(prompt, max_tokens=8, **fields))["choices"][0]["text"]

    async def chat(self, messages, **fields):
        response = await self.post("/v1/chat/completions", json={"messages": messages, **fields})
        return response.raise_for_status().json()

    async def json(self, path):
        return (await self.get(path)).raise_for_status().json()

    async def metrics(self):
        return {sample.name: sample.value for sample in samples_of((await self.get("/metrics")).text)}

    @asynccontextmanager
    async def pending(self, prompt, **fields):
        """A request in flight, whose client leaves at the end of the block."""
        task = asyncio.create_task(self.send(prompt, **fields))
        try:
            yield task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


class Subscriber:
    def __init__(self, sockets, rank):
        self._sockets = sockets
        self._rank = rank
        self.live = sockets(zmq.SUB)
        self.live.subscribe(b"")

    async def frames(self):
        return await asyncio.wait_for(self.live.recv_multipart(), 20)

    async def events(self):
        return events_of(await self.frames())

    async def ask_replay(self, start):
        dealer = self._sockets(zmq.DEALER)
        dealer.connect(self._rank.replay_endpoint)
        await dealer.send_multipart([b"", start.to_bytes(8, "big")])
        return dealer

    async def replay(self, start=0):
        """Every message of the answer, the end marker included."""
        dealer, messages = await self.ask_replay(start), []
        while not messages or messages[-1][-2] != END_OF_REPLAY:
            messages.append(await asyncio.wait_for(dealer.recv_multipart(), 20))
        return messages

    async def history(self):
        return [event for frames in (await self.replay())[:-1] for event in events_of(frames)]
