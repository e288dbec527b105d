"""One request of a client, and the means to answer it."""

import asyncio
import io
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from kvrouter.router.errors import ApiError
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.body_budget import Share

_STATUS_LINES = {each.value: b"HTTP/1.1 %d %b\r\n" % (each, each.phrase.encode()) for each in HTTPStatus}


class ClientLeftError(Exception):
    pass


@lru_cache(1)
def _date_line(second: int) -> bytes:
    return b"date: %b\r\n" % formatdate(second, usegmt=True).encode()


class Call:
    """Inside `with call:`, an interruption is raised at whatever is being awaited."""

    has_body = False
    """All of the body has arrived."""
    body_bytes = 0
    body_limit: int | None = None
    """Set once the handler wants the body."""
    status: int | None = None
    is_answered = False
    reuses_connection = False
    is_congested = False
    """The client is not reading as fast as we write."""
    _interruption: Exception | None = None
    _task: asyncio.Task[Any] | None = None
    _waiter: asyncio.Future[None] | None = None

    def __init__(
        self,
        transport: asyncio.Transport,
        on_change: Callable[[], None],
        method: bytes,
        path: str,
        query: bytes,
        headers: Headers,
        is_modern: bool,
        keeps_alive: bool,
    ) -> None:
        """`on_change` is called when it wants its body, and when it has been answered."""
        self.method = method
        self.path = path
        self.query = query
        self.headers = headers
        """Names are in lower case."""
        self.is_modern = is_modern
        """It is HTTP/1.1, and so takes chunks."""
        self.keeps_alive = keeps_alive and is_modern
        self.header = dict(reversed(headers)).get
        self._transport = transport
        self._on_change = on_change
        self._body = io.BytesIO()  # It grows in place, and gives up its bytes without a copy.

    def __enter__(self) -> None:
        if self._interruption is not None:
            raise self._interruption
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if task and self._interruption and not task.uncancel() and kind is asyncio.CancelledError:
            raise self._interruption from None

    def interrupt(self, error: Exception) -> None:
        if self._interruption is None and not self.is_answered:
            self._interruption = error
            if self._task is not None:
                self._task.cancel()

    @property
    def client_has_left(self) -> bool:
        return isinstance(self._interruption, ClientLeftError)

    # The request

    async def body(self, limit: int, share: Share | None = None) -> bytes:
        """Raises ApiError if it is over the limit, or if `share` cannot grow to hold it."""
        declared = int(self.header(b"content-length", b"").lstrip(b"0") or 0)
        self.body_limit = limit
        if not self.has_body and declared <= limit:
            if share:
                share.reserve(declared)
            if self._awaits_permission:
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._on_change()
        while max(declared, self.body_bytes) <= limit:
            if share:
                share.arrived(self.body_bytes)
            if self.has_body:
                with self._body:
                    return self._body.getvalue()
            await self._wait()
        raise ApiError(413, "body_too_large", f"The request body is over the limit of {limit} bytes.")

    def take_body(self, data: bytes) -> None:
        self.body_bytes += len(data)
        if not self.is_answered:
            self._body.write(data)
            self.wake()

    @property
    def _awaits_permission(self) -> bool:
        return not self.body_bytes and self.header(b"expect", b"").lower() == b"100-continue"

    # The reply

    def answer(self, status: int, headers: Headers, body: bytes) -> None:
        head = self._head(status, headers, b"content-length: %d\r\n" % len(body))
        self._write(head if self.method == b"HEAD" else head + body)
        self._end()

    def stream(self, headers: Headers, data: bytes) -> None:
        """Begin a 200 of unknown length."""
        framing = b"transfer-encoding: chunked\r\n" if self.is_modern else b""
        self._write(self._head(200, headers, framing) + self._framed(data))

    def stream_more(self, data: bytes) -> None:
        self._write(self._framed(data))

    def end_stream(self, data: bytes) -> None:
        self._write((self._framed(data) if data else b"") + (b"0\r\n\r\n" if self.is_modern else b""))
        self._end()

    async def until_uncongested(self) -> None:
        while self.is_congested:
            await self._wait()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _head(self, status: int, headers: Headers, framing: bytes) -> bytes:
        self.status = status
        if not self.has_body and self._awaits_permission:
            self.keeps_alive = False  # There is no telling whether its body will follow.
        lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status, _date_line(int(time.time()))]
        lines += [b"%b: %b\r\n" % header for header in headers]
        lines += framing, b"\r\n" if self.keeps_alive else b"connection: close\r\n\r\n"
        return b"".join(lines)

    def _framed(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if self.is_modern else data

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _end(self) -> None:
        self.is_answered = True
        self._body.close()
        self._on_change()
