"""uvicorn's HTTP protocol, run in the caller's event loop so that faults can cut connections."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn, cast

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

MAX_BODY_BYTES = 64 * 1024 * 1024

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class _Connection(HttpToolsProtocol):
    requests_seen = 0
    accepting: Callable[[], bool]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Set here because uvicorn's own switch rewires a logger that the whole process shares.
        self.access_log = False
        self.app_state = {"connection": self}
        if not self.accepting():
            transport.abort()


class Exchange:
    """One request and the means to answer it."""

    def __init__(self, scope: Message, body: bytes, send: Send) -> None:
        self._connection: _Connection = scope["state"]["connection"]
        self._send = send
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.body = body
        self.client_port: int = scope["client"][1] if scope["client"] else 0
        self.reused_connection = self._connection.requests_seen > 0
        self._connection.requests_seen += 1

    async def reply(self, status: int, body: bytes = b"", content_type: str | None = None) -> None:
        headers = [(b"content-length", b"%d" % len(body))]
        if content_type:
            headers.append((b"content-type", content_type.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def reply_json(self, document: Any, status: int = 200) -> None:
        await self.reply(status, msgspec.json.encode(document), "application/json")

    async def begin_stream(self) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, chunk: bytes) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def end_stream(self) -> None:
        await self._send({"type": "http.response.body"})

    async def hang(self) -> NoReturn:
        """Wait until the connection ends, which cancels the handler."""
        while True:
            await asyncio.Event().wait()

    async def cut(self) -> NoReturn:
        """Close the connection after what has been written so far."""
        self._connection.transport.close()
        await self.hang()


class HttpServer:
    """Runs a handler per request, and cancels it when the client leaves."""

    def __init__(self, handler: Callable[[Exchange], Coroutine[Any, Any, None]], keep_alive: float) -> None:
        self._handler = handler
        self._state = ServerState()
        self._listener: asyncio.Server | None = None
        self._accepting = False
        self._config = uvicorn.Config(
            self._application,
            interface="asgi3",
            http=HttpToolsProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=cast(int, keep_alive),
        )

    async def start(self, host: str, port: int) -> int:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._accepting = True
        self._listener = await asyncio.get_running_loop().create_server(
            self._accept, host, port, family=family, backlog=2048
        )
        return int(self._listener.sockets[0].getsockname()[1])

    def halt(self) -> None:
        self._accepting = False
        if self._listener:
            self._listener.close()
        for connection in list(self._state.connections):
            connection.transport.abort()

    async def wait_halted(self) -> None:
        # Aborted transports close their sockets on the loop's next turn.
        await asyncio.sleep(0)
        if self._state.tasks:
            await asyncio.wait(self._state.tasks)

    def _accept(self) -> _Connection:
        connection = _Connection(self._config, self._state, {})
        connection.accepting = lambda: self._accepting
        return connection

    async def _application(self, scope: Message, receive: Receive, send: Send) -> None:
        body = await _read_body(receive)
        if body is None:
            return
        exchange = Exchange(scope, body, send)
        if len(body) > MAX_BODY_BYTES:
            await exchange.reply_json({"detail": "Request body too large"}, 413)
            return
        handling = asyncio.create_task(self._handler(exchange))
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: handling.cancel())
        try:
            await handling
        except asyncio.CancelledError:
            if not leaving.done():
                raise
        finally:
            leaving.cancel()


async def _read_body(receive: Receive) -> bytes | None:
    """Read the body, or just past the limit. None means that the client left."""
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message["body"]
        if not message["more_body"]:
            break
    return bytes(body)
