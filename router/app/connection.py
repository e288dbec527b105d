"""One client's HTTP/1.1 connection: it reads requests within our limits, and runs them one at a time."""

import asyncio
import math
import time
from collections import deque
from typing import Protocol, cast
from urllib.parse import unquote

import httptools

from kvrouter.router.app.read_turns import LARGE_READ_BYTES, ReadTurns
from kvrouter.router.errors import ApiError
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.call import Call, ClientLeftError

_MAX_HEAD_BYTES = 64 * 1024
_UNWANTED_BODY_BYTES = 256 * 1024
_MAX_WAITING = 8
_MIB = 2**20
# Longer than load balancers and clients keep an idle connection, so that they close it and we do not.
_KEEP_ALIVE_S = 650


class Host(Protocol):
    upload_timeout_s: float
    stall_timeout_s: float
    connections: set["Connection"]
    read_turns: ReadTurns

    def start(self, call: Call) -> None: ...

    def refuse(self, call: Call, error: ApiError) -> None:
        """Answer a request that never got as far as a handler."""


class Connection(asyncio.Protocol):
    def __init__(self, host: Host) -> None:
        self._due_at = time.monotonic() + host.upload_timeout_s
        self._unsent_bytes = 0
        self._client_read_at = self._used_at = time.monotonic()
        self._host = host
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = []
        self._unparsed_bytes = 0
        """Read since a head last ended or some body came. The parser keeps them all."""
        self._incoming: Call | None = None
        """The call whose body is arriving."""
        self._running: Call | None = None
        self._waiting: deque[Call] = deque()
        self._is_deaf = self._is_congested = self._is_paused = self._is_in_head = self._has_answered = False
        self._awaits_turn = False

    def check_time(self, now: float) -> None:
        unsent = self._transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent_bytes:
            self._client_read_at = now
        self._unsent_bytes = unsent
        if now > self._client_read_at + self._host.stall_timeout_s:
            self.abort()
        elif now > self._due_at and not unsent:
            self._time_is_up()

    def _time_is_up(self) -> None:
        seconds = self._host.upload_timeout_s
        if self._is_paused and self._running and not self._awaits_turn:
            self._allow(seconds)  # It is we who are not reading.
        elif not self._is_deaf and (self._is_in_head or (self._incoming and not self._incoming.is_answered)):
            message = f"The request came too slowly: its headers, and each MiB, may take {seconds:g} s."
            self._refuse(ApiError(408, "upload_stalled", message))
        else:
            self._transport.close()

    def close_when_idle(self) -> None:
        if self._running:
            self._running.keeps_alive = False
        else:
            self._transport.close()

    @property
    def idle_since(self) -> float:
        is_busy = self._running or self._transport.is_closing() or self._transport.get_write_buffer_size()
        return math.inf if is_busy else self._used_at

    def give_way(self) -> None:
        if not self._has_answered:  # Its first request may be on its way.
            self._refuse(ApiError(503, "out_of_sockets", "The router has no room for an idle connection."))
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._host.connections.add(self)

    def eof_received(self) -> None:
        if self._running:  # The connection ends only once our last bytes are out.
            self._running.interrupt(ClientLeftError())

    def connection_lost(self, exc: Exception | None) -> None:
        self._host.connections.discard(self)
        self._waiting.clear()
        self.eof_received()
        self._running = self._incoming = None
        del self._parser  # It refers back to us.

    def data_received(self, data: bytes) -> None:
        self._unparsed_bytes += len(data)
        if len(data) >= LARGE_READ_BYTES:
            self._awaits_turn = True
            self._host.read_turns.wait(self._take_turn)
        while data and not self._is_deaf:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as offer:
                # The parser skips the body of a request that offers HTTP/2, as Java's do. So read it again.
                data = self._head_without_upgrade() + data[offer.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self._refuse(ApiError(400, "invalid_http", "The request is not valid HTTP."))
        self._check_head_size(self._unparsed_bytes)
        self._advance()

    def _take_turn(self) -> None:
        self._awaits_turn = False
        self._advance()

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._set_congested(False)
        self._advance()

    # Called by the parser

    def on_message_begin(self) -> None:
        self._target, self._headers, self._is_in_head = b"", [], True
        self._allow(self._host.upload_timeout_s)

    def on_url(self, target: bytes) -> None:
        self._target += target

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # Else it is a trailer.
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, method = self._parser, self._parser.get_method()
        if self._unparsed_bytes > _MAX_HEAD_BYTES or self._waiting:  # Some of those may be its body.
            self._check_head_size(len(self._target) + sum(len(a) + len(b) + 4 for a, b in self._headers))
        if self._is_deaf or method == b"CONNECT":
            raise ValueError("stops the parser")
        if parser.should_upgrade():
            return
        url = httptools.parse_url(self._target)
        path, is_modern = unquote(url.path.decode("ascii")), parser.get_http_version() == "1.1"
        self._incoming = Call(
            self._transport,
            self._advance,
            method,
            path,
            url.query or b"",
            self._headers,
            is_modern,
            parser.should_keep_alive(),
        )
        self._waiting.append(self._incoming)
        self._is_in_head, self._unparsed_bytes = False, 0
        self._allow(self._host.upload_timeout_s)

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if call := self._incoming:
            call.take_body(data)
            if call.body_bytes % _MIB < len(data) and not call.is_answered:
                self._allow(self._host.upload_timeout_s)

    def on_message_complete(self) -> None:
        if call := self._incoming:  # Else it was an offer to upgrade.
            self._incoming, self._unparsed_bytes, call.has_body = None, 0, True
            call.wake()
            self._allow(_KEEP_ALIVE_S if call.is_answered else math.inf)

    # The order of things

    def _advance(self) -> None:
        if self._transport.is_closing():
            return
        if self._running and self._running.is_answered:
            answered, self._running, self._has_answered = self._running, None, True
            self._used_at = time.monotonic()
            if not answered.keeps_alive:
                self._hang_up()
            elif not (self._incoming or self._is_in_head):
                self._allow(_KEEP_ALIVE_S)
        if self._waiting and not (self._running or self._is_congested):
            self._running = self._waiting.popleft()
            self._running.reuses_connection = self._has_answered
            self._host.start(self._running)
        if self._running and not (self._incoming or self._is_in_head):
            self._allow(math.inf)
        # Reading goes on for as long as it can, since that is how we learn that the client has left.
        call = self._incoming
        is_unwanted = call is not None and call.body_limit is None and not call.is_answered
        has_enough = call is not None and is_unwanted and call.body_bytes > _UNWANTED_BODY_BYTES
        must_pause = (has_enough or len(self._waiting) > _MAX_WAITING) and not self._is_deaf
        must_pause |= self._awaits_turn
        if must_pause != self._is_paused and not self._transport.is_closing():
            self._is_paused = must_pause
            (self._transport.pause_reading if must_pause else self._transport.resume_reading)()

    def _refuse(self, error: ApiError) -> None:
        """Read no more requests. The last call gives the answer, since what follows it may be its body."""
        if self._is_deaf:
            return
        self._is_deaf = True
        self._allow(math.inf)
        if last := self._waiting[-1] if self._waiting else self._running:
            last.keeps_alive = False
            if last.status is None:
                last.interrupt(error)
        elif self._incoming:
            self._hang_up()
        else:
            path = self._target.decode("latin-1").partition("?")[0]
            self._running = Call(self._transport, self._advance, b"", path, b"", [], True, False)
            self._host.refuse(self._running, error)

    def _hang_up(self) -> None:
        self._waiting.clear()
        if self._is_deaf or self._incoming:
            # Closing on a client that is still sending would reset the connection, and lose it our reply.
            self._is_deaf = True
            self._transport.write_eof()
            self._allow(self._host.upload_timeout_s)
        else:
            self._transport.close()

    def _allow(self, seconds: float) -> None:
        self._due_at = time.monotonic() + seconds

    def _set_congested(self, is_congested: bool) -> None:
        self._is_congested = is_congested
        if self._running:
            self._running.is_congested = is_congested
            self._running.wake()

    def _check_head_size(self, size: int) -> None:
        if size > _MAX_HEAD_BYTES:
            self._refuse(ApiError(431, "headers_too_large", f"Headers may take {_MAX_HEAD_BYTES} bytes."))

    def _head_without_upgrade(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self._headers if header[0] != b"upgrade"]
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))
