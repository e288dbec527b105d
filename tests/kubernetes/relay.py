"""A TCP relay between a router and the API server, which a test can delay, silence and cut."""

import asyncio
from contextlib import suppress


class Relay:
    def __init__(self, far_port):
        self._far_port = far_port
        self._writers, self._silenced = set(), set()
        self._allowance = None
        self._released = asyncio.Event()
        self.held = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        self.release()

    def hold(self, after=0):
        """Let so many more connections through, and keep the rest waiting."""
        self._allowance = after
        self._released.clear()

    def release(self):
        self._allowance, self.held = None, 0
        self._released.set()

    def silence(self):
        """The open connections stay open, and carry nothing more."""
        self._silenced |= self._writers

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _relay(self, reader, writer):
        if self._allowance == 0:
            self.held += 1
            await self._released.wait()
        elif self._allowance:
            self._allowance -= 1
        self._writers.add(writer)
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._far_port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        self._writers.remove(writer)
        writer.close()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not writer.is_closing():
                if writer not in self._silenced:
                    writer.write(data)
        writer.close()
