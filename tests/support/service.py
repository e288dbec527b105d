"""A stand-in for a Kubernetes Service: it balances connections, follows /ready late, and retries nothing."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress

import httpx

from tests.support.waiting import eventually

_PROBE_EVERY_S = 0.1


class Service:
    @classmethod
    async def start(cls, stack, lag_s):
        self = cls()
        self.connections = Counter()
        self._lag_s, self._ready_at, self._tasks = lag_s, {}, set()
        server = await asyncio.start_server(lambda *ends: self._spawn(self._relay(*ends)), "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stack.push_async_callback(self._stop, server)
        return self

    def add(self, gateway):
        self._spawn(self._follow(gateway))

    def _spawn(self, work):
        self._tasks.add(asyncio.create_task(work))

    async def _stop(self, server):
        server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, gateway):
        while True:
            asked_at = time.monotonic()
            with suppress(httpx.TransportError):
                if (await gateway.http.get("/ready")).status_code == 200:
                    self._ready_at[gateway] = asked_at
            await asyncio.sleep(_PROBE_EVERY_S)

    def _endpoints(self):
        # Counted from the last good probe, so that a pause of this process cannot lengthen the lag.
        return [each for each, at in self._ready_at.items() if time.monotonic() < at + self._lag_s]

    async def _relay(self, from_client, to_client):
        async with AsyncExitStack() as stack:
            stack.callback(to_client.close)
            endpoints = await eventually(self._endpoints)
            gateway = endpoints[self.connections.total() % len(endpoints)]
            self.connections[gateway] += 1
            from_router, to_router = await asyncio.open_connection("127.0.0.1", gateway.http.base_url.port)
            stack.callback(to_router.close)
            await asyncio.gather(_pipe(from_client, to_router), _pipe(from_router, to_client))


async def _pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
