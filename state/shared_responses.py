"""Stored responses in the memory of one process, which a router's other processes call over a socket pair.

The supervisor has them, so that they outlast any process that serves, and no prompt has to go to Redis.
"""

import asyncio
import pickle
import socket
import time
from collections import deque
from contextlib import closing, suppress
from typing import Any, cast

from kvrouter.events.time_slicer import end_tasks
from kvrouter.state.redis.link import StoreError
from kvrouter.state.responses import Chain, MemoryResponses, NewResponse, StoreOutcome

_TIMEOUT_S = 10.0
_LENGTH_BYTES = 8


async def serve_responses(store: MemoryResponses, end: socket.socket) -> None:
    """Answer one process's calls, in order, until it ends."""
    reader, writer = await asyncio.open_connection(sock=end)
    with closing(writer), suppress(EOFError, OSError):
        while not writer.is_closing():
            method, arguments = await _receive(reader)
            result = await getattr(store, method)(*arguments)
            evictions, store.evictions = store.evictions, 0  # Each is told to one process only.
            _send(writer, (result, store.size, evictions))
            await writer.drain()


class SharedResponses:
    """Its calls raise StoreError if the supervisor does not answer."""

    def __init__(self, end: socket.socket) -> None:
        self.size = self.evictions = 0
        self._streams = asyncio.create_task(asyncio.open_connection(sock=end))
        self._awaited: deque[tuple[float, asyncio.Future[Any]]] = deque()
        """Each call's deadline and reply, in order."""
        self._reading = asyncio.create_task(self._read())

    async def put(self, new: NewResponse) -> StoreOutcome:
        return cast(StoreOutcome, await self._call("put", new))

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        return cast(bytes | None, await self._call("get", tenant, response_id))

    async def chain(self, tenant: str, response_id: str, renews: bool) -> Chain | None:
        return cast(Chain | None, await self._call("chain", tenant, response_id, renews))

    async def items(self, chain: Chain) -> list[bytes] | None:
        return cast(list[bytes] | None, await self._call("items", chain))

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(await self._call("delete", tenant, response_id))

    async def sweep(self) -> None:
        await self._call("sweep")

    async def close(self) -> None:
        (await self._streams)[1].close()
        await end_tasks(self._reading)

    async def _call(self, method: str, *arguments: object) -> Any:
        _, writer = await asyncio.shield(self._streams)
        now, reply = time.monotonic(), asyncio.get_running_loop().create_future()
        # Nothing is added behind a call that is overdue, which bounds the queue.
        if not (writer.is_closing() or (self._awaited and now > self._awaited[0][0])):
            self._awaited.append((now + _TIMEOUT_S, reply))
            _send(writer, (method, arguments))
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT_S):
                    return await reply
        raise StoreError("the router's supervisor does not answer")

    async def _read(self) -> None:
        reader, _ = await asyncio.shield(self._streams)
        with suppress(EOFError, OSError):
            while True:
                result, self.size, evictions = await _receive(reader)
                self.evictions += evictions
                if not (reply := self._awaited.popleft()[1]).done():
                    reply.set_result(result)


# Both ends are ours, and of one release, so pickle is safe here.
def _send(writer: asyncio.StreamWriter, message: object) -> None:
    packed = pickle.dumps(message)
    if not writer.is_closing():
        writer.writelines([len(packed).to_bytes(_LENGTH_BYTES), packed])


async def _receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES))))
