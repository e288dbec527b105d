"""An HTTP client whose requests a test writes itself, byte for byte."""

import asyncio
import json
from contextlib import suppress
from urllib.parse import urlsplit

import httpx


def head(path, *lines, method="POST"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "host: 127.0.0.1", *lines, "", ""]).encode()


def request(path, body, *lines):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, f"content-length: {len(body)}", *lines) + body


class RawClient:
    @classmethod
    async def open(cls, rig, gateway, data=b""):
        self, address = cls(), urlsplit(gateway.url)
        self._reader, self._writer = await asyncio.open_connection(address.hostname, address.port)
        rig.stack.callback(self.leave)
        await self.send(data)
        return self

    async def send(self, data):
        """Like the simplest clients, it reads nothing until all is written."""
        self._writer.write(data)
        await self._writer.drain()

    async def trickle(self, data, pause_s):
        """Repeats `data` until there is a reply, and returns that."""
        replying = asyncio.create_task(self.reply())
        while not (await asyncio.wait([replying], timeout=pause_s))[0]:
            with suppress(RuntimeError):  # The reply is in, and the connection has closed.
                self._writer.write(data)
        return replying.result()

    async def reply(self, within=20):
        async with asyncio.timeout(within):
            status, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            body = await self._reader.readexactly(int(headers.get("content-length", 0)))
        return httpx.Response(int(status.split()[1]), headers=headers, content=body)

    async def rest(self):
        """Waits for the router to close the connection."""
        async with asyncio.timeout(20):
            return await self._reader.read()

    def leave(self):
        self._writer.transport.abort()
