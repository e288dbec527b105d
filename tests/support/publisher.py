"""A publisher whose every batch a test writes itself, and builders for its events."""

import asyncio
import itertools

import msgspec
import zmq
import zmq.asyncio

from tests.support.waiting import eventually

_timestamps = itertools.count()


def stored(hashes, tokens, parent=None, block_size=4, **fields):
    common = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": list(tokens)}
    return {"type": "BlockStored", **common, "block_size": block_size, "lora_id": None, **fields}


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), **fields}


def inactive(*hashes):
    return {"type": "BlockInactive", "block_hashes": list(hashes), "medium": "GPU"}


CLEARED = {"type": "AllBlocksCleared"}


def payload(*events):
    return msgspec.msgpack.encode([float(next(_timestamps)), events, 0])


class Publisher:
    def __init__(self, replay=True):
        self.offers_replay = replay
        self.endpoint = self.replay_endpoint = "tcp://127.0.0.1:*"
        self.topic = b"any topic"
        self.replay_is_silent = False
        self.replay_sends_topic = True
        self.replay_loses_tail_after = None
        self.replay_requests = []
        self.start()

    def start(self):
        self.buffer = {}
        self.next_seq = 0
        self._subscribers = 0
        self._is_deserted = False
        self._context = zmq.asyncio.Context()
        self._context.linger = 0
        self._live = zmq.Socket.shadow(self._bind(zmq.XPUB, "endpoint"))
        self._live.xpub_verbose = 1
        self._serving = asyncio.create_task(self._serve_replay(self._bind(zmq.ROUTER, "replay_endpoint")))

    def _bind(self, kind, attribute):
        socket = self._context.socket(kind)
        socket.sndhwm = 0
        socket.bind(getattr(self, attribute))
        setattr(self, attribute, socket.last_endpoint.decode())
        return socket

    async def stop(self):
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._context.destroy()

    async def restart(self):
        await self.stop()
        self.start()

    @property
    def spec(self):
        return f"events={self.endpoint},replay={self.replay_endpoint if self.offers_replay else 'off'}"

    @property
    def subscribers(self):
        while self._live.poll(0):
            joined = self._live.recv()[0]
            self._subscribers += joined
            self._is_deserted = not joined
        return self._subscribers

    async def subscribed(self, count=1):
        await eventually(lambda: self.subscribers >= count)

    async def deserted(self):
        await eventually(lambda: self.subscribers and self._is_deserted)

    def send(self, *events, live=True):
        return self.send_payload(payload(*events), live)

    def send_payload(self, data, live=True):
        seq, self.next_seq = self.next_seq, self.next_seq + 1
        self.buffer[seq] = data
        if live:
            self.send_frames([self.topic, seq.to_bytes(8), data])
        return seq

    def send_frames(self, frames):
        self._live.send_multipart(frames)

    async def _serve_replay(self, socket):
        while True:
            client, _, start = await socket.recv_multipart()
            self.replay_requests.append(int.from_bytes(start))
            if self.replay_is_silent:
                continue
            head = [client, b"", b"kv"] if self.replay_sends_topic else [client, b""]
            replies = [
                (seq.to_bytes(8), data) for seq, data in self.buffer.items() if seq >= int.from_bytes(start)
            ]
            for reply in [*replies, (b"\xff" * 8, b"")][: self.replay_loses_tail_after]:
                await socket.send_multipart([*head, *reply])


class Relay:
    """Passes an engine's live batches on to one router, except while told to drop them."""

    def __init__(self, engine):
        self.drop_batches = 0
        self._context = zmq.asyncio.Context()
        self._context.linger = 0
        source, sink = self._context.socket(zmq.SUB), self._context.socket(zmq.PUB)
        source.subscribe(b"")
        source.connect(engine.ranks[0].events_endpoint)
        sink.bind("tcp://127.0.0.1:*")
        self.spec = f"{engine.url},events={sink.last_endpoint.decode()}"
        self._forwarding = asyncio.create_task(self._forward(source, sink))

    async def _forward(self, source, sink):
        while True:
            frames = await source.recv_multipart()
            if self.drop_batches:
                self.drop_batches -= 1
            else:
                await sink.send_multipart(frames)

    async def stop(self):
        self._forwarding.cancel()
        await asyncio.wait([self._forwarding])
        self._context.destroy()
