"""A reverse proxy that serves a router under a path prefix, and whose routes a test can break."""

import asyncio

from tests.support.rig import http_client
from tests.support.stub import reply

PREFIX = "/tools/router"


class PrefixProxy:
    def __init__(self, upstream):
        self.broken = {}
        """What to answer in the router's place, by the router's path."""
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._upstream = upstream

    @classmethod
    async def start(cls, rig, url):
        self = cls(await rig.stack.enter_async_context(http_client(url)))
        stub = await rig.stub()
        stub.routes = self
        rig.stack.callback(self.flowing.set)
        self.url = stub.url + PREFIX
        return self

    def get(self, path, not_found):
        return self._forward if path.startswith(f"{PREFIX}/") else not_found

    async def _forward(self, call):
        await self.flowing.wait()
        path = call.path.removeprefix(PREFIX)
        if path in self.broken or self._upstream.is_closed:
            return self.broken.get(path, reply("", 502))
        headers = {name: value.encode() for name, value in call.headers.items()}
        answer = await self._upstream.get(path, headers=headers)
        head = b"".join(b"%b: %b\r\n" % each for each in answer.headers.raw)
        return b"HTTP/1.1 %d X\r\n%b\r\n%b" % (answer.status_code, head, answer.content)
