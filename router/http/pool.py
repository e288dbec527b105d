"""Keep-alive connections to the engines. Those in use have no limit, and taking an idle one is O(1)."""

import asyncio
import errno
import socket
import ssl
import time
from collections import defaultdict, deque
from functools import partial

from kvrouter.router.http.address import Address
from kvrouter.router.http.batch import Batch
from kvrouter.router.http.connection import Connection, Payload, Response
from kvrouter.router.http.descriptors import Descriptors
from kvrouter.router.http.errors import (
    MaybeUnreachableError,
    NoReplyError,
    OutOfSocketsError,
    UnreachableError,
)
from kvrouter.router.http.headers import Headers

IDLE_EXPIRY_S = 3.0
"""Both engines close an idle connection after 5 s. Reusing one at that moment would lose the request."""
_CONNECT_TIMEOUT_S = 5.0
_OUT_OF_SOCKETS_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_MAX_IDLE_PER_WORKER = 512
_MAX_CONTROL_REPLY_BYTES = 64 * 2**20


class ConnectionPool:
    def __init__(self) -> None:
        self._idle: defaultdict[str, deque[tuple[float, Connection]]] = defaultdict(deque)
        self._tls: ssl.SSLContext | None = None
        self.descriptors = Descriptors()
        self.batch = Batch()

    async def send(
        self, address: Address, method: str, path: str, headers: Headers, body: Payload, fresh: bool = False
    ) -> Response:
        """Returns once the request is written. The caller must close the response.

        With `fresh`, it opens a new connection even if one is idle.
        """
        connection = None if fresh else self._take_idle(address)
        if connection is None:
            # Health probes are GETs, and use the file descriptors that their worker has reserved.
            connection = await self._open(address, is_leg=method == "POST")
        lines = [f"{method} {address.base_path}{path} HTTP/1.1\r\nhost: {address.authority}\r\n".encode()]
        lines += [b"%b: %b\r\n" % header for header in headers]
        pieces = body if isinstance(body, list) else [body]
        lines.append(b"content-length: %d\r\n\r\n" % sum(map(len, pieces)) if method == "POST" else b"\r\n")
        return connection.send(b"".join(lines), *pieces)

    async def request(
        self,
        address: Address,
        method: str,
        path: str,
        headers: Headers,
        body: bytes = b"",
        fresh: bool = False,
    ) -> Response:
        """Returns once the status and headers have arrived. The caller must close the response."""
        response = await self.send(address, method, path, headers, body, fresh)
        try:
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    async def fetch(
        self, address: Address, path: str, headers: Headers, json: bytes = b""
    ) -> tuple[int, bytes]:
        """The status and body of a GET, or of a POST if `json` is given. The request may be sent twice."""
        method = "POST" if json else "GET"
        if json:
            headers = [*headers, (b"content-type", b"application/json")]
        try:
            response = await self.request(address, method, path, headers, json)
        except NoReplyError:
            response = await self.request(address, method, path, headers, json, fresh=True)
        try:
            return response.status, await response.read_all(_MAX_CONTROL_REPLY_BYTES)
        finally:
            response.close()

    def expire_idle(self, now: float) -> None:
        self.descriptors.read_limit()
        for url, idle in list(self._idle.items()):
            while idle and idle[0][0] <= now:
                idle.popleft()[1].close()
            if not idle:
                del self._idle[url]

    def close(self) -> None:
        self.expire_idle(float("inf"))

    def _take_idle(self, address: Address) -> Connection | None:
        idle = self._idle.get(address.url)
        while idle:
            expires_at, connection = idle.pop()
            if connection.is_open and expires_at > time.monotonic():
                return connection
            connection.close()
        return None

    def _put_idle(self, address: Address, connection: Connection) -> None:
        idle = self._idle[address.url]
        if len(idle) >= min(_MAX_IDLE_PER_WORKER, self.descriptors.max_idle):
            idle.popleft()[1].close()
        idle.append((time.monotonic() + IDLE_EXPIRY_S, connection))

    async def _free_descriptors(self) -> None:
        for idle in self._idle.values():
            for _, connection in idle:
                if connection in self.descriptors.legs:
                    connection.close()
        await self.descriptors.close_idle_clients()
        if not self.descriptors.has_room_for_leg():
            raise OutOfSocketsError(self.descriptors.shortage)

    async def _open(self, address: Address, is_leg: bool) -> Connection:
        legs = self.descriptors.legs
        connection = Connection(self.batch, partial(self._put_idle, address), legs.discard)
        if is_leg:
            if not self.descriptors.has_room_for_leg():
                await self._free_descriptors()
            legs.add(connection)
        try:
            await self._connect(connection, address)
        except BaseException:
            legs.discard(connection)
            raise
        return connection

    async def _connect(self, connection: Connection, address: Address) -> None:
        if address.scheme == "https" and self._tls is None:
            self._tls = await asyncio.to_thread(ssl.create_default_context)
        tls = self._tls if address.scheme == "https" else None
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, address.host, address.port, ssl=tls)
        except TimeoutError:
            raise MaybeUnreachableError(f"no connection within {_CONNECT_TIMEOUT_S:g} s") from None
        except socket.gaierror as error:
            raise MaybeUnreachableError(str(error)) from None
        except ConnectionRefusedError:
            raise UnreachableError("connection refused") from None
        except OSError as error:
            kind = OutOfSocketsError if error.errno in _OUT_OF_SOCKETS_ERRNOS else UnreachableError
            raise kind(str(error) or type(error).__name__) from None
