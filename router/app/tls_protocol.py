"""HTTPS: `LimitedProtocol`, with its bytes encrypted on their way to and from the socket.

The event loop's own TLS would escape that protocol's limits. It shows a connection only after its handshake,
hides the bytes that a client has yet to read, and keeps a closed socket until the client has answered.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any, cast

from uvicorn import Config
from uvicorn.server import ServerState

from kvrouter.router.app.http_protocol import ConnectionRules, LimitedProtocol
from kvrouter.router.errors import ApiError

_RECORD_BYTES = 16 * 1024


class TlsProtocol(LimitedProtocol):
    _has_data = False

    def __init__(
        self, config: Config, state: ServerState, rules: ConnectionRules, context: ssl.SSLContext
    ) -> None:
        super().__init__(config, state, rules)
        self._context = context

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._plain, self._tls = transport, _TlsTransport(transport, self._context)
        super().connection_made(cast(asyncio.Transport, self._tls))
        self.scheme = "https"

    def data_received(self, data: bytes) -> None:
        if not self._has_data and data[:1].isalpha():  # A method's name, where a handshake should begin.
            self._socket = self._plain
            self._refuse(ApiError(400, "invalid_http", "This port serves HTTPS. Use an https:// URL."))
        self._has_data = True
        if self._is_discarding:
            return
        request_bytes, has_ended = self._tls.decrypt(data)
        if request_bytes:
            super().data_received(request_bytes)
        if has_ended:
            self.eof_received()
            self._tls.close()


class _TlsTransport:
    def __init__(self, transport: asyncio.Transport, context: ssl.SSLContext) -> None:
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def decrypt(self, data: bytes) -> tuple[bytes, bool]:
        """Also runs the handshake. Returns what is whole so far, and whether nothing more can follow."""
        self._incoming.write(data)
        records, has_ended = [], True
        try:
            while record := self._session.read(_RECORD_BYTES):
                records.append(record)
        except ssl.SSLError as error:
            has_ended = not isinstance(error, ssl.SSLWantReadError)
        self._send_records()
        return b"".join(records), has_ended

    def write(self, data: bytes) -> None:
        with suppress(ssl.SSLError):  # Before the handshake or after a failure, the client can read nothing.
            self._session.write(data)
        self._send_records()

    def write_eof(self) -> None:
        self._notify_close()
        self._transport.write_eof()

    def close(self) -> None:
        self._notify_close()
        self._transport.close()

    def _notify_close(self) -> None:
        with suppress(ssl.SSLError):  # It wants the client's answer, which we do not wait for.
            self._session.unwrap()
        self._send_records()

    def _send_records(self) -> None:
        if (records := self._outgoing.read()) and not self._transport.is_closing():
            self._transport.write(records)
