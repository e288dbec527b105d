"""uvicorn's HTTP/1.1 protocol, with the limits that it lacks.

uvicorn bounds neither the size of a request's head nor the time that it takes to arrive, and it waits for
ever on a client that has stopped reading. Parsing, pipelining and replies are left to it, except
for the chunks in the middle of a stream.
"""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from kvrouter.router.app.writer import Writer
from kvrouter.router.errors import ApiError
from kvrouter.router.http.batch import Batch
from kvrouter.router.pipeline.call import ClientLeftError
from kvrouter.router.protocol.apis import error_api_for

# Longer than load balancers and clients keep an idle connection, so that they close it and we do not.
IDLE_TIMEOUT_S = 650
_MAX_HEAD_BYTES = 64 * 1024
_MAX_PIPELINED = 64


@dataclass(frozen=True)
class ConnectionRules:
    head_timeout_s: float
    read_timeout_s: float
    """How long a client may leave a reply unread."""
    is_stopping: Callable[[], bool]
    on_refusal: Callable[[ApiError], None]
    """Called for a refusal that no route has seen."""
    batch: Batch
    """The one in which the engines' chunks are relayed."""


class LimitedProtocol(HttpToolsProtocol):
    """Routes find it in `scope["state"]["connection"]`, as a `ClientConnection`."""

    interruption: Exception | None = None
    on_interruption: Callable[[Exception], None] | None = None
    is_reused = False
    _running: RequestResponseCycle
    """The request that is being served. uvicorn's `cycle` is the last one read, which may still wait in
    `pipeline`, its queue of pipelined requests."""
    _is_in_head = _is_in_body = False
    """Where the parser is."""
    _is_discarding = False
    """We take no more requests, and read only so that our last reply is not lost to a reset."""
    _head_bytes = 0
    """Bytes of a head or of trailers that the parser is holding."""
    _unsent_bytes = 0

    def __init__(self, config: Config, state: ServerState, rules: ConnectionRules) -> None:
        super().__init__(config, state, {"connection": self})
        self._rules = rules
        self._client_read_at = self._used_at = time.monotonic()
        self._deadline = self._used_at + rules.head_timeout_s

    @property
    def keeps_alive(self) -> bool:
        return self._running.keep_alive

    def close_after_reply(self) -> None:
        self._running.keep_alive = False

    @property
    def has_whole_request(self) -> bool:
        return not self._running.more_body

    def join_next_writes(self) -> None:
        self._writer.joins_next = True

    def write_chunk(self, data: bytes) -> bool:
        cycle = self._running
        if self.flow.write_paused or cycle.disconnected or not (data and cycle.chunked_encoding):
            return False
        self._writer.write_in_batch(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    @property
    def idle_since(self) -> float:
        is_busy = self._is_serving or self.transport.is_closing() or self.transport.get_write_buffer_size()
        return math.inf if is_busy else self._used_at

    def close_to_free_descriptor(self) -> None:
        """Free this idle connection's file descriptor."""
        if not self.is_reused:  # Its first request may be on its way.
            self._refuse(ApiError(503, "out_of_sockets", "The router has no room for an idle connection."))
        self._socket.close()

    def shutdown(self) -> None:
        if self._is_serving:
            self.close_after_reply()
        else:
            self._socket.close()

    def enforce_timeouts(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent_bytes:
            self._client_read_at = now
        self._unsent_bytes = unsent
        if now > self._client_read_at + self._rules.read_timeout_s:
            self.transport.abort()
        elif now > self._deadline and not (unsent or self._is_serving):
            if self._is_in_head and not self._is_discarding:
                message = (
                    f"The request came too slowly: its headers may take {self._rules.head_timeout_s:g} s."
                )
                self._refuse(ApiError(408, "upload_stalled", message))
            else:
                self._socket.close()

    # Called by asyncio

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = transport
        self._writer = Writer(transport, self._rules.batch)
        super().connection_made(
            cast(asyncio.Transport, _Transport(transport, self._writer, self._close_gently))
        )

    def eof_received(self) -> None:
        self._client_left()  # At once, since `connection_lost` waits for our unsent bytes.

    def connection_lost(self, exc: Exception | None) -> None:
        self._client_left()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        while data and not self._is_discarding:
            try:
                self.parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers HTTP/2, as Java's client does by default.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self._refuse(ApiError(400, "invalid_http", "The request is not valid HTTP."))
        self._limit_head(self._head_bytes)

    # Called by the parser, which stops if one of these raises

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head, self._deadline = True, time.monotonic() + self._rules.head_timeout_s

    def on_headers_complete(self) -> None:
        if self._head_bytes > _MAX_HEAD_BYTES or self._is_serving:  # Some of those bytes may be a body's.
            self._limit_head(len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers))
        if (
            self._is_discarding
            or len(self.pipeline) >= _MAX_PIPELINED
            or self.parser.get_method() == b"CONNECT"
        ):
            raise ValueError("not served")  # `data_received` then refuses it as invalid HTTP.
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if not self.pipeline:
                self._running = self.cycle
            self._is_in_head, self._is_in_body, self._head_bytes = False, True, 0
            self.headers = []  # Trailers go here, and so never become the request's headers.
            if self._rules.is_stopping():  # The client's next request should find another replica.
                self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:  # Otherwise it was an offer to upgrade, and is about to be parsed again.
            self._is_in_body, self._head_bytes = False, 0
            super().on_message_complete()
            # uvicorn pauses after a large body or a pipelined request, but only a read shows a client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self.is_reused, self.on_interruption, self._used_at = True, None, time.monotonic()
        if not self._is_discarding:
            self._deadline = self._used_at + (
                self._rules.head_timeout_s if self._is_in_head else IDLE_TIMEOUT_S
            )
        if self.pipeline:
            self._running = self.pipeline[-1][0]
        super().on_response_complete()

    @property
    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _limit_head(self, size: int) -> None:
        if size > _MAX_HEAD_BYTES:
            self._refuse(ApiError(431, "headers_too_large", f"Headers may take {_MAX_HEAD_BYTES} bytes."))

    def _client_left(self) -> None:
        self.pipeline.clear()
        if self._is_serving:  # Otherwise uvicorn would log the unfinished reply as an error of ours.
            self._running.disconnected = True
        self._interrupt(ClientLeftError())

    def _interrupt(self, error: Exception) -> None:
        self.interruption = error
        if self.on_interruption:
            self.on_interruption(error)

    def _refuse(self, error: ApiError) -> None:
        """Read no more requests. A running one gets the error, since it may have understated its length."""
        if self._is_discarding:
            return
        self._is_discarding = True
        if self._is_serving:
            self.cycle.keep_alive = False
            if not (self.pipeline or self.cycle.response_started):
                self._interrupt(error)
            return
        if not self._is_in_body:  # Otherwise its request has been answered.
            self._rules.on_refusal(error)
            self._socket.write(_whole_reply(error, getattr(self, "url", b"").decode("latin-1")))
        self._close_gently()

    def _close_gently(self) -> None:
        """Closing on a client that is still sending would reset the connection, and lose it our reply."""
        self._writer.flush()
        self.pipeline.clear()
        if (self._is_discarding or self._is_in_body) and not self._socket.is_closing():
            self._is_discarding, self._deadline = True, time.monotonic() + self._rules.head_timeout_s
            self._socket.write_eof()
        else:
            self._socket.close()

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))


class _Transport:
    """Wraps the socket's transport, so that uvicorn writes through our writer and closes gently."""

    def __init__(self, transport: asyncio.Transport, writer: Writer, close: Callable[[], None]) -> None:
        self._transport = transport
        self.write, self.is_closing, self.close = writer.write, transport.is_closing, close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _whole_reply(error: ApiError, path: str) -> bytes:
    body = error_api_for(path).errors.body(error)
    retry_after = b"retry-after: %d\r\n" % error.retry_after_s if error.retry_after_s else b""
    head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
    return STATUS_LINE[error.status] + retry_after + head + body
