"""Limits on a request's head, which uvicorn would read for any length and time."""

import asyncio
from http import HTTPStatus
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from router.core import Router
from router.errors import ApiError
from router.proxy.apis import APIS, CHAT

_MAX_HEAD_BYTES = 64 * 1024


def protocol_for(owner: Router) -> type[asyncio.Protocol]:
    class Bound(_GuardedProtocol):
        router = owner

    return Bound


class _GuardedProtocol(HttpToolsProtocol):
    router: ClassVar[Router]
    url = b""
    _is_in_head = True
    _head_bytes = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.router.settings.upload_timeout, self._time_is_up)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        was_in_head, cycle = self._is_in_head, self.cycle
        super().data_received(data)
        if was_in_head and cycle is self.cycle:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._refuse(ApiError(431, "headers_too_large", f"Headers may take {_MAX_HEAD_BYTES} bytes."))
        # With no request running, nothing else keeps time.
        if self._timer is None and (self.cycle is None or self.cycle.response_complete):
            self._timer = self.loop.call_later(self.router.settings.upload_timeout, self._time_is_up)

    def on_headers_complete(self) -> None:
        self._stop_timer()
        super().on_headers_complete()
        self._is_in_head, self._head_bytes = False, 0

    def on_message_complete(self) -> None:
        self._is_in_head = True
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(ApiError(400, "invalid_http", "The request is not valid HTTP."))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_is_up(self) -> None:
        if self._head_bytes:
            message = f"The headers took more than {self.router.settings.upload_timeout:g} s to arrive."
            self._refuse(ApiError(408, "upload_stalled", message))
        self.transport.close()

    def _refuse(self, error: ApiError) -> None:
        cycle = self.cycle
        is_our_turn = cycle is None or (
            cycle.response_complete if self._is_in_head else not cycle.response_started
        )
        if is_our_turn and not self.transport.is_closing():
            self.router.outcomes[error.code] += 1
            body = APIS.get(self.url.decode("latin-1").partition("?")[0], CHAT).error_body(error)
            head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()
