"""The HTTP client for the control routes of one worker, such as /health and /v1/models."""

import asyncio
from typing import Any, TypeVar

import msgspec

from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import (
    UNREADABLE,
    MaybeUnreachableError,
    OutOfSocketsError,
    UnreachableError,
    UpstreamError,
)
from kvrouter.router.http.headers import Headers
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.stats.warnings import WorkerWarning

Shape = TypeVar("Shape")

_NOT_OFFERED = (404, 405, 501)


class ProbeError(Exception):
    def __init__(self, reason: WorkerWarning, message: str, certain: bool = False) -> None:
        """`certain` means that the engine or its host stated the failure. A timeout is never certain."""
        super().__init__(message)
        self.reason = reason
        self.certain = certain


class StatusError(ProbeError):
    def __init__(self, route: str, status: int) -> None:
        super().__init__(WorkerWarning.UNHEALTHY, f"{route} answered {status}")
        self.status = status


class WorkerClient:
    def __init__(self, connections: ConnectionPool, address: Address, credentials: Headers) -> None:
        self.address = address
        self._connections = connections
        self._credentials = credentials
        self._cached: dict[str, Any] = {}

    async def call(self, path: str, json: Any = None, timeout_s: float = 5.0) -> bytes | None:
        """The body of a successful reply, or None if the worker does not offer this route."""
        route = path.partition("?")[0]
        body = b"" if json is None else msgspec.json.encode(json)
        try:
            async with asyncio.timeout(timeout_s):
                status, reply = await self._connections.fetch(self.address, path, self._credentials, body)
        except TimeoutError:
            raise ProbeError(
                WorkerWarning.UNREACHABLE, f"{route} gave no answer within {timeout_s:g} s"
            ) from None
        except OutOfSocketsError as error:
            raise ProbeError(
                WorkerWarning.OUT_OF_SOCKETS, f"the router cannot open a connection: {error}"
            ) from None
        except UpstreamError as error:
            certain = isinstance(error, UnreachableError) and not isinstance(error, MaybeUnreachableError)
            if certain:
                self._cached.clear()
            raise ProbeError(WorkerWarning.UNREACHABLE, f"{route}: {error}", certain) from None
        if status in _NOT_OFFERED:
            return None
        if status in (401, 403):
            advice = "it refuses --worker-key" if self._credentials else "give its API key as --worker-key"
            raise ProbeError(WorkerWarning.UNAUTHORIZED, f"{route} answered {status}; {advice}", certain=True)
        if status != 200:
            raise StatusError(route, status)
        return reply

    async def read(
        self, path: str, shape: type[Shape], json: Any = None, timeout_s: float = 5.0
    ) -> Shape | None:
        """Like `call`, but decodes the JSON reply as `shape`."""
        reply = await self.call(path, json, timeout_s)
        try:
            return None if reply is None else msgspec.json.decode(reply, type=shape)
        except UNREADABLE as error:
            raise ProbeError(WorkerWarning.UNEXPECTED_REPLY, f"{path.partition('?')[0]}: {error}") from None

    async def read_once(self, path: str, shape: type[Shape], timeout_s: float) -> Shape | None:
        """Like `read`, for a costly route. The outcome is cached until the engine is unreachable."""
        if path not in self._cached:
            try:
                self._cached[path] = await self.read(path, shape, None, timeout_s)
            except ProbeError as error:
                if error.reason in (WorkerWarning.UNREACHABLE, WorkerWarning.OUT_OF_SOCKETS):
                    raise
                self._cached[path] = None
        reply: Shape | None = self._cached[path]
        return reply
