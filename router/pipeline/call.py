"""A client's HTTP request and its reply, on top of ASGI."""

import asyncio
import io
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, cast

from starlette.types import Message, Receive, Scope, Send

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.errors import ApiError
from kvrouter.router.http.headers import Headers
from kvrouter.router.pipeline.body_budget import Share
from kvrouter.router.pipeline.inflater import inflater_for

_MIB = 2**20
_JOINED_BYTES = 64 * 1024


class ClientLeftError(Exception):
    pass


class ClientConnection(Protocol):
    """What the server tells us beyond ASGI, which needs an extra task per request to see a disconnect."""

    interruption: Exception | None
    """Why no request on this connection can go on: the client has left, or has sent invalid HTTP."""
    on_interruption: Callable[[Exception], None] | None
    is_reused: bool
    """It has carried a reply before."""

    @property
    def keeps_alive(self) -> bool: ...

    @property
    def has_whole_request(self) -> bool: ...

    def close_after_reply(self) -> None: ...

    def join_next_writes(self) -> None:
        """Call it just before a head and a body are sent in one turn of the event loop."""

    def write_chunk(self, data: bytes) -> bool:
        """Adds to a stream at less cost than `send`. If it returns False, `send` must do it."""


class ReplyEditor(Protocol):
    """Sees a 200 on its way to the client, and returns what to send in its place."""

    def whole(self, body: bytes) -> bytes: ...

    def events(self, data: bytes) -> bytes: ...

    def close(self) -> None: ...


class Call:
    """Inside `with call:`, an interruption is raised at whatever is being awaited."""

    _holding: asyncio.Task[None] | None = None
    _unsent: deque[Message]

    def __init__(self, scope: Scope, receive: Receive, send: Send | None = None) -> None:
        """Without `send`, it serves only to read the request."""
        self.headers: Headers = scope["headers"]
        self.header = dict(reversed(self.headers)).get
        self.connection: ClientConnection = scope["state"]["connection"]
        self.status: int | None = None
        self.is_answered = False
        self.is_congested = False
        """The client reads more slowly than we write, so some of the reply waits here."""
        self.editor: ReplyEditor | None = None
        """It is closed at the end of the `with` block."""
        self._task: asyncio.Task[Any] | None = None
        self._held: list[Message] | None = None
        self._interruption = self.connection.interruption
        self._receive = receive
        self._send = cast("Callable[[Message], Coroutine[Any, Any, None]]", send)

    def __enter__(self) -> None:
        if self._interruption is not None:
            raise self._interruption
        self._task = asyncio.current_task()
        self.connection.on_interruption = self.interrupt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task, self._task = self._task, None
        if self.editor:
            self.editor.close()
            self.editor = None
        if task and self._interruption:  # Turn our own cancellation of the task into its cause.
            other_cancellations = task.uncancel()
            if kind is asyncio.CancelledError and not other_cancellations:
                raise self._interruption from None

    def interrupt(self, error: Exception) -> None:
        if self._interruption is None and not self.is_answered:
            self._interruption = error
            if self._task is not None:
                self._task.cancel()

    @property
    def client_has_left(self) -> bool:
        return isinstance(self.connection.interruption, ClientLeftError)

    # The request

    async def read_body(self, limit: int, timeout_s: float, share: Share, slicer: TimeSlicer) -> bytes:
        """Raises ApiError if it is over `limit` or the budget, or if a MiB of it takes over `timeout_s`.

        A compressed body is returned inflated, and counts with that size.
        """
        encoding = self.header(b"content-encoding")
        inflater = inflater_for(encoding) if encoding else None
        # HTTP allows any number of leading zeros, and `int` refuses a very long text.
        declared = int(self.header(b"content-length", b"").lstrip(b"0") or 0)
        _check_size(declared, limit)
        share.reserve(declared)
        if self.connection.has_whole_request and not inflater:  # A small body needs no timer.
            if (message := await self._receive())["type"] != "http.request":
                raise ClientLeftError
            _check_size(len(whole := cast(bytes, message["body"])), limit)
            share.arrived(len(whole))
            return whole
        body = io.BytesIO()  # It grows in place, and gives up its bytes without a copy.
        append, received = partial(_append, body, limit, share), 0
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                while (message := await self._receive())["type"] == "http.request":
                    data = message["body"]
                    received += len(data)
                    _check_size(received, limit)
                    if inflater:
                        await slicer.run(map(append, inflater.feed(data)))
                    else:
                        append(data)
                    if not message["more_body"]:
                        if inflater:
                            inflater.finish()
                        return body.getvalue()
                    if received % _MIB < len(data):  # Another MiB is complete.
                        timeout.reschedule(asyncio.get_running_loop().time() + timeout_s)
                    await slicer.pause()  # Many large uploads would otherwise fill a turn of the loop.
        except TimeoutError:
            self.connection.close_after_reply()
            cause = f"The request came too slowly: each MiB of its body may take {timeout_s:g} s."
            raise ApiError(408, "upload_stalled", cause) from None
        raise ClientLeftError

    # The reply. These do not wait, so that a chunk can be relayed with no task woken.

    def answer(self, status: int, headers: Headers, body: bytes) -> None:
        if self.editor and status == 200:
            body = self.editor.whole(body)
        if len(body) <= _JOINED_BYTES and self._held is None:
            self.connection.join_next_writes()
        self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        self._end(body)

    def stream(self, headers: Headers, data: bytes) -> None:
        """Begin a 200 of unknown length."""
        if self.editor:
            data = self.editor.events(data)
        if len(data) <= _JOINED_BYTES and self._held is None:
            self.connection.join_next_writes()
        self._start(200, headers)
        self._send_or_keep({"type": "http.response.body", "body": data, "more_body": True})

    def stream_more(self, data: bytes) -> None:
        if self.editor:
            data = self.editor.events(data)
        if self.is_congested or self._held is not None or not self.connection.write_chunk(data):
            self._send_or_keep({"type": "http.response.body", "body": data, "more_body": True})

    def end_stream(self, data: bytes) -> None:
        self._end(self.editor.events(data) if self.editor else data)

    def hold_reply(self, until: Coroutine[Any, Any, None]) -> None:
        """The rest of the reply waits until this has run. Call it at most once."""
        self._held = []
        self._holding = asyncio.create_task(self._release_after(until, self._held))

    async def flush(self) -> None:
        if self._holding:
            await asyncio.shield(self._holding)
        while self.is_congested and not self.client_has_left:
            await self._send(self._unsent[0])
            self._unsent.popleft()
            self.is_congested = bool(self._unsent)

    async def _release_after(self, work: Coroutine[Any, Any, None], held: list[Message]) -> None:
        try:
            await work
        finally:
            self._held = None
            for message in held:
                self._send_or_keep(message)

    def _end(self, data: bytes) -> None:
        self.is_answered = True
        self._send_or_keep({"type": "http.response.body", "body": data})

    def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        self._send_or_keep({"type": "http.response.start", "status": status, "headers": headers})

    def _send_or_keep(self, message: Message) -> None:
        """Runs the `send` coroutine by hand, since it nearly always finishes without suspending.

        uvicorn's suspends only for a full socket, and before it writes anything. So if it does suspend, it
        is closed, and `flush` sends the message later.
        """
        if self._held is not None:
            self._held.append(message)
        elif self.is_congested:
            self._unsent.append(message)
        elif not self.client_has_left:
            sending = self._send(message)
            try:
                sending.send(None)
            except StopIteration:
                return
            sending.close()
            self.is_congested, self._unsent = True, deque([message])


def _append(body: io.BytesIO, limit: int, share: Share, data: bytes) -> None:
    body.write(data)
    _check_size(body.tell(), limit)
    share.arrived(body.tell())


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, "body_too_large", f"The request body is over the limit of {limit} bytes.")
