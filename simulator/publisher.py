"""One rank's event stream and replay socket."""

import asyncio
import time
from collections import deque
from typing import Any

import zmq
import zmq.asyncio

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Change
from kvrouter.simulator.faults import Faults
from kvrouter.simulator.wire import encode_batch

HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = b"\xff" * 8
_GARBAGE = b"\xc1 is the one byte that msgpack never uses"


class Publisher:
    def __init__(self, context: "zmq.Context[Any]", config: EngineConfig, faults: Faults, rank: int) -> None:
        self._config = config
        self._faults = faults
        self._rank = rank
        self._topic = config.topic.encode()
        self._next_number = 0
        self._subscribers = 0
        self._history: deque[tuple[int, bytes]] = deque(maxlen=config.replay_buffer)
        # XPUB is PUB on the wire, and also tells us who has subscribed.
        self.live: zmq.Socket[bytes] = context.socket(zmq.XPUB)
        self.live.setsockopt(zmq.XPUB_VERBOSER, 1)
        self.live.setsockopt(zmq.IMMEDIATE, 1)
        self.replay: zmq.asyncio.Socket = context.socket(zmq.ROUTER, zmq.asyncio.Socket)
        for socket in (self.live, self.replay):
            socket.setsockopt(zmq.LINGER, 0)
            socket.setsockopt(zmq.SNDHWM, HIGH_WATER_MARK)
            socket.setsockopt(zmq.IPV6, ":" in config.host or "[" in (config.events_endpoint or ""))
        self._replaying = asyncio.create_task(self._serve_replays())
        # A context blocks when it ends with a socket open, so close them even if only the loop shuts down.
        self._replaying.add_done_callback(lambda _: self._close_sockets())

    async def close(self) -> None:
        self._replaying.cancel()
        self._close_sockets()
        await asyncio.wait([self._replaying])

    def _close_sockets(self) -> None:
        self.live.close()
        self.replay.close()

    def count_subscribers(self) -> int:
        while self.live.getsockopt(zmq.EVENTS) == zmq.POLLIN | zmq.POLLOUT:
            message = self.live.recv()
            if message[:1] in (b"\0", b"\1") and self._topic.startswith(message[1:]):
                self._subscribers += 1 if message[0] else -1
        return self._subscribers

    def publish(self, changes: list[Change]) -> None:
        faults = self._faults
        if faults.mute_events:
            return
        payload = encode_batch(changes, self._config, self._rank, time.time())
        if faults.corrupt_batches > 0:
            faults.corrupt_batches -= 1
            payload = _GARBAGE
        number = self._next_number
        self._next_number += 1
        self._history.append((number, payload))
        # Reading the subscriptions also keeps them from piling up in the socket.
        self.count_subscribers()
        if faults.drop_batches > 0:
            faults.drop_batches -= 1
        else:
            self.live.send_multipart([self._topic, number.to_bytes(8, "big"), payload])

    async def _serve_replays(self) -> None:
        while True:
            frames = await self.replay.recv_multipart()
            if len(frames) != 3 or self._faults.replay_silent:
                continue
            client, start = frames[0], int.from_bytes(frames[2], "big")
            for number, payload in [batch for batch in self._history if batch[0] >= start]:
                await self.replay.send_multipart(
                    [client, b"", self._topic, number.to_bytes(8, "big"), payload]
                )
            await self.replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])
