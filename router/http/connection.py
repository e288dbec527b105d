"""One HTTP/1.1 connection to an engine, carrying one request at a time."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from kvrouter.router.errors import drop_tracebacks
from kvrouter.router.http.batch import Batch
from kvrouter.router.http.errors import NoReplyError, UpstreamError
from kvrouter.router.http.headers import Headers

_PAUSE_AT_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 256 * 1024

Payload = bytes | list[bytes | memoryview]
"""A body to send. A large one that was edited comes in pieces, so that its bulk is not copied."""


class Response:
    """Owns its connection until `close`, which is safe to repeat and never raises."""

    __slots__ = (
        "_batch",
        "_buffered",
        "_chunks",
        "_connection",
        "_consume",
        "_error",
        "_waiter",
        "has_ended",
        "headers",
        "status",
    )

    def __init__(self, connection: "Connection | Pipe", batch: Batch) -> None:
        self.status = 0
        self.headers: Headers = []
        """Names are in lower case."""
        self._connection: Connection | Pipe | None = connection
        self._batch = batch
        self._chunks: list[bytes] = []
        self._buffered = 0
        self.has_ended = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._consume: Callable[[bytes], bool] | None = None

    def header(self, name: bytes) -> bytes:
        for key, value in self.headers:
            if key == name:
                return value
        return b""

    @property
    def ends_at_close(self) -> bool:
        """Whether the body has no framing, so that closing the connection is what ends it."""
        return not (self.header(b"content-length") or self.header(b"transfer-encoding"))

    @property
    def is_awaited(self) -> bool:
        """Whether a task is waiting for the engine. It is not while a slow client holds up the stream."""
        return self._waiter is not None and not self._waiter.done()

    def fail(self, error: UpstreamError) -> None:
        """Cut the connection. The reader gets `error` after what has already arrived."""
        if self._connection is not None and not self.has_ended:
            self._connection.fail(error)

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._next_data()

    async def read(self) -> bytes:
        """All of the body that has arrived since the last call. Empty at its end."""
        while not self._chunks:
            if self.has_ended:
                return b""
            await self._next_data()
        return self._take_buffer()

    async def forward(self, consume: Callable[[bytes], bool]) -> bool:
        """Passes the body to `consume` in the pool's batch, since waking a task for each chunk is costly.

        Returns True at the end of the body, or False as soon as `consume` returns False.
        """
        try:
            self._consume = consume
            while self._consume is not None and (not self._chunks or consume(self._take_buffer())):
                if self.has_ended:
                    return True
                await self._next_data()
            return False
        finally:
            self._consume = None

    def interrupt(self) -> None:
        """Makes a `forward` that is running return False. The body can still be read afterwards."""
        if self._consume is not None:
            self._consume = None
            self._wake()

    def _deliver(self, data: bytes) -> None:
        """What has just arrived goes to `forward`'s callback, or else wakes the task that reads."""
        if data:
            self._chunks.append(data)
            self._buffered += len(data)
            if self._buffered > _PAUSE_AT_BYTES and self._connection is not None:
                self._connection.pause()
        if self._consume and not self.has_ended:
            self._batch.add(self._pass_on)
        else:
            self._wake()

    def _pass_on(self) -> None:
        consume, waiter = self._consume, self._waiter
        # If the task has been woken meanwhile, it takes the buffer itself.
        if self._chunks and consume and waiter and not waiter.done():
            try:
                if not consume(self._take_buffer()):
                    self.interrupt()
            except Exception as error:  # noqa: BLE001 - `forward` raises it
                waiter.set_exception(error)

    def _take_buffer(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        if self._buffered > _PAUSE_AT_BYTES and self._connection is not None:
            self._connection.resume()
        self._buffered = 0
        return data

    async def read_all(self, limit: int) -> bytes:
        if self.has_ended and self._buffered <= limit:
            return self._take_buffer()
        parts = []
        while data := await self.read():
            limit -= len(data)
            if limit < 0:
                raise UpstreamError("the reply is too large")
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        """Before the body's end this cuts the connection, which makes the engine abort the request."""
        drop_tracebacks(self._error)
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.finish(self.has_ended)

    def _next_data(self) -> asyncio.Future[None]:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Pipe:
    """Takes a connection's place under a 200 that the router puts together itself."""

    def __init__(self) -> None:
        self.response = Response(self, Batch())
        self.on_close: Callable[[], object] | None = None
        self._has_room = asyncio.Event()
        self._has_room.set()

    def begin(self, headers: Headers) -> None:
        """Only the first call counts."""
        if not self.response.status:
            self.response.status, self.response.headers = 200, headers

    async def write(self, data: bytes) -> None:
        """Waits while the reader is far behind."""
        if data:
            self.response._deliver(data)
        await self._has_room.wait()

    def end(self, data: bytes) -> None:
        self.response.has_ended = True
        self.response._deliver(data)

    def fail(self, error: Exception) -> None:
        """The reader gets `error` after what has been written."""
        self.response._error = self.response._error or error
        self.response._wake()

    # Called by the response

    def pause(self) -> None:
        self._has_room.clear()

    def resume(self) -> None:
        self._has_room.set()

    def finish(self, complete: bool) -> None:
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()


class Connection(asyncio.Protocol):
    def __init__(
        self, batch: Batch, on_idle: Callable[["Connection"], None], on_closed: Callable[["Connection"], None]
    ) -> None:
        self._batch = batch
        self.is_open = False
        self._on_idle = on_idle
        self._on_closed = on_closed
        self._body: list[bytes] = []
        self.on_body = self._body.append  # The parser then calls no Python code for a chunk.
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._head_bytes = 0
        self._reusable = False

    def send(self, head: bytes, *body: bytes | memoryview) -> Response:
        if not self.is_open:
            raise NoReplyError("the connection closed before the request was sent")
        response = self._response = Response(self, self._batch)
        self._head_bytes = 0
        self._transport.writelines([head, *filter(None, body)])
        return response

    def pause(self) -> None:
        self._transport.pause_reading()

    def resume(self) -> None:
        if self.is_open:
            self._transport.resume_reading()

    def finish(self, complete: bool) -> None:
        """Returns the connection to the pool if another request can use it, and closes it otherwise."""
        self._response = None
        # An engine can answer before it has read the whole request. The rest would corrupt the next one.
        if complete and self._reusable and self.is_open and not self._transport.get_write_buffer_size():
            self.resume()
            self._on_idle(self)
        else:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()

    def fail(self, error: UpstreamError) -> None:
        if self._response is not None and not self._response.has_ended and self._response._error is None:
            self._response._error = error
            self._response._wake()
        self.close()

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.is_open = True
        # While we pause, TLS would read ahead, and drop what it holds if it met the end of the connection.
        if limit_read_ahead := getattr(transport, "set_read_buffer_limits", None):
            limit_read_ahead(high=1, low=0)

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None:
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(UpstreamError("the reply is not valid HTTP"))
        if not response.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.fail(UpstreamError("the reply's headers are too large"))
        # Invalid bytes may follow good ones, or even a whole reply.
        body = b"".join(self._body)
        self._body.clear()
        response._deliver(body)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._on_closed(self)
        response = self._response
        if response is None or response._error is not None:
            return
        if not (response.status or self._head_bytes):
            self.fail(NoReplyError("the connection closed before any reply"))
        elif response.status and exc is None and response.ends_at_close:
            response.has_ended = True
            response._wake()
        else:
            self.fail(UpstreamError("the connection closed in the middle of the reply"))

    # Called by the parser

    def on_message_begin(self) -> None:
        if self._response is None or self._response.has_ended:
            raise UpstreamError("a reply that nobody asked for")
        self._receiving = self._response

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._receiving.status:
            self._receiving.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise UpstreamError("a status that HTTP does not have")
        if status < 200:
            self._receiving.headers.clear()
        else:
            self._receiving.status = status
            self._reusable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._receiving.has_ended = self._receiving.status > 0
