"""Limits on a request's head, which uvicorn would read for any length and time, and refusals that arrive."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, ClassVar, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from router.core import Router
from router.errors import ApiError
from router.proxy.apis import APIS, CHAT

_MAX_HEAD_BYTES = 64 * 1024
_TOO_LARGE = ApiError(431, "headers_too_large", f"Headers may take {_MAX_HEAD_BYTES} bytes.")
_INVALID = ApiError(400, "invalid_http", "The request is not valid HTTP.")


def protocol_for(owner: Router) -> type[asyncio.Protocol]:
    class Bound(_GuardedProtocol):
        router = owner

    return Bound


class _StopParsingError(Exception):
    pass


class _WithOwnClose:
    """A transport, but for its `close`."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport = transport
        self.write = transport.write
        self.close = close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _GuardedProtocol(HttpToolsProtocol):
    router: ClassVar[Router]
    url = b""
    _is_in_head = True
    _is_lingering = False
    _pending_bytes = 0
    """Read since a head last ended or some body came. The parser keeps them all."""
    _timer: asyncio.TimerHandle | None = None
    _running: RequestResponseCycle | None = None
    """The request being answered. `cycle` is the last that was read, which may be waiting behind it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()  # After a reset, uvicorn's timer would keep us in memory.
        if self._running is not None:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._running = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()

    def data_received(self, data: bytes) -> None:
        if self._is_lingering:
            return
        self._unset_keepalive_if_required()
        self._pending_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse(_INVALID)
        if self._pending_bytes > _MAX_HEAD_BYTES:
            self._refuse(_TOO_LARGE)
        is_running = self.cycle is not None and not self.cycle.response_complete
        if not (is_running or self._timer or self.timeout_keep_alive_task):
            self._start_timer()

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                # The parser skips the body of a request that offers HTTP/2, as Java's do. So read it again.
                data = self._head_without_upgrade() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    # Called by the parser

    def on_message_begin(self) -> None:
        self._unset_keepalive_if_required()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # uvicorn would add trailers to the headers.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > _MAX_HEAD_BYTES:
            self._refuse(_TOO_LARGE)
        if self._is_lingering or self.parser.get_method() == b"CONNECT":
            raise _StopParsingError
        if self.parser.should_upgrade():
            return
        self._stop_timer()
        super().on_headers_complete()
        self.cycle.transport = cast(asyncio.Transport, _WithOwnClose(self.transport, self._end_reply))
        self._running = self._running or self.cycle
        self._is_in_head, self._pending_bytes = False, 0

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_head:
            return  # An offer to upgrade.
        self._is_in_head, self._pending_bytes = True, 0
        if self.cycle.response_complete:  # It was refused early, and only now is the connection idle.
            self._stop_timer()
            self.on_response_complete()
        super().on_message_complete()

    # Endings

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self.router.settings.upload_timeout, self._time_is_up)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_is_up(self) -> None:
        if self._is_in_head and self._pending_bytes and not self._is_lingering:
            message = f"The headers took more than {self.router.settings.upload_timeout:g} s to arrive."
            self._refuse(ApiError(408, "upload_stalled", message))
        else:
            self.transport.close()

    def _refuse(self, error: ApiError) -> None:
        if self._is_lingering or self.transport.is_closing():
            return
        cycle, path = self.cycle, self.url.decode("latin-1").partition("?")[0]
        if cycle is not None and not (cycle.response_complete and self._is_in_head):
            if cycle.response_started or self.pipeline:
                self.transport.close()
                return
            # We answer in its place. What follows a body may be the rest of it, under a wrong length.
            path, cycle.waiting_for_100_continue = cycle.scope["path"], False
            cycle.disconnected = cycle.response_complete = True
            cycle.message_event.set()
        self.router.outcomes[error.code] += 1
        body = APIS.get(path, CHAT).error_body(error)
        head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        self._linger()

    def _end_reply(self) -> None:
        if self._is_in_head or self.pipeline or self.transport.is_closing():
            self.transport.close()
        else:
            self._linger()

    def _linger(self) -> None:
        """Closing on a client that is still sending would reset the connection, and lose it our reply."""
        self._is_lingering = True
        self.transport.write_eof()
        self.flow.resume_reading()
        self._start_timer()
