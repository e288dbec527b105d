"""The side channel between engines: the simulator's own protocol, one JSON value a line."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from kvrouter.simulator.config import HIGHEST_PORT, network_of

_ANSWER_SECONDS = 10.0
_LONGEST_LINE = 4 * 1024 * 1024


class TransferError(Exception):
    """KV could not be moved, for the reason given."""

    def __init__(self, reason: str, status: int = 500) -> None:
        super().__init__(reason)
        self.status = status


class Link:
    """One connection between two engines."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, links: set["Link"]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._links = links
        links.add(self)

    def send(self, message: object) -> None:
        # uvloop raises on a closed transport, where asyncio drops the bytes.
        if not self._writer.is_closing():
            self._writer.write(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> Any:
        """The next message, or None once the peer is gone or speaks something else."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(await self._reader.readline())
        return None

    async def ask(self, message: object) -> Any:
        self.send(message)
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                if (answer := await self.receive()) is not None:
                    return answer
        raise TransferError("the peer did not answer")

    def close(self) -> None:
        self._links.discard(self)
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()


class SideChannel:
    """An engine's listeners and links. `ports` has each listener's port, and is kept across restarts."""

    def __init__(self, host: str, ports: dict[str, int]) -> None:
        self.host = "127.0.0.1" if host == "localhost" else host
        self.ports = ports
        self.alive = True
        self._servers: list[asyncio.Server] = []
        self._links: set[Link] = set()
        self._handlers: set[asyncio.Task[Any] | None] = set()

    async def listen(self, name: str, serve: Callable[[Link, list[Any]], Awaitable[None]]) -> None:
        """A caller's first message is `[name, *greeting]`. `serve` gets the link and the greeting."""

        async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            link, handler = Link(reader, writer, self._links), asyncio.current_task()
            self._handlers.add(handler)
            try:
                greeting = await link.receive() if self.alive else None
                if self.alive and isinstance(greeting, list) and greeting[:1] == [name]:
                    await serve(link, greeting[1:])
            finally:
                self._handlers.discard(handler)
                link.close()

        server = await asyncio.start_server(
            accept, self.host, self.ports.get(name, 0), backlog=2048, limit=_LONGEST_LINE
        )
        self._servers.append(server)
        self.ports[name] = server.sockets[0].getsockname()[1]

    async def dial(self, host: object, port: object, name: str, *greeting: object) -> Link:
        """Connect to the listener `name`, which must answer "welcome". The caller must close the link."""
        if not (isinstance(host, str) and network_of(host) == network_of(self.host)):
            raise TransferError(f"this simulator dials {network_of(self.host)} only, not {host!r}")
        if not (isinstance(port, int) and 0 < port <= HIGHEST_PORT):
            raise TransferError(f"{port!r} is not a port")
        try:
            reader, writer = await asyncio.open_connection(host.strip("[]"), port, limit=_LONGEST_LINE)
        except OSError as error:
            raise TransferError(f"cannot reach {host}:{port}") from error
        link = Link(reader, writer, self._links)
        try:
            if not self.alive:
                raise TransferError("the engine is stopping")
            if (answer := await link.ask([name, *greeting])) != "welcome":
                raise TransferError(str(answer))
        except BaseException:
            link.close()
            raise
        return link

    def halt(self) -> None:
        """Abort every link, as a killed process does, so that no peer is told to free its blocks."""
        self.alive = False
        for server in self._servers:
            server.close()
        for link in self._links:
            link.abort()

    async def wait_halted(self) -> None:
        if handlers := [handler for handler in self._handlers if handler]:
            await asyncio.wait(handlers)
