"""The two calls that we make to the Kubernetes API server: list objects, and watch them."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import httpx
import msgspec
from msgspec import Struct, field

from kvrouter.router.discovery.credentials import Credentials, CredentialSource
from kvrouter.router.discovery.status import ErrorReason, SourceError
from kvrouter.router.http.errors import UNREADABLE

Shape = TypeVar("Shape")
Decoded = TypeVar("Decoded")

_REASONS = {
    400: ErrorReason.REFUSED,
    401: ErrorReason.UNAUTHORIZED,
    403: ErrorReason.FORBIDDEN,
    410: ErrorReason.EXPIRED,
    429: ErrorReason.THROTTLED,
}
_TIMEOUT_S = 10.0
_ITEMS_PER_PAGE = 100  # Decoding a page holds the event loop, so pages are small.
_MAX_REPLY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Resource(Generic[Shape]):
    api_path: str
    plural: str
    kind: str
    shape: type[Shape]


class _ListMetadata(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")


class Page(Struct, Generic[Shape]):
    kind: str
    metadata: _ListMetadata
    items: list[Shape] | None


class _WatchEvent(Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _ApiStatus(Struct):
    code: int = 0
    message: str = ""


class KubeApi(Generic[Shape]):
    """Every failure is a SourceError."""

    def __init__(
        self, credentials: CredentialSource, resource: Resource[Shape], namespace: str, **selector: str
    ) -> None:
        self._credentials = credentials
        self._resource = resource
        self._path = f"{resource.api_path}/namespaces/{namespace}/{resource.plural}"
        self._selector = selector

    async def pages(self) -> AsyncIterator[Page[Shape]]:
        credentials = await asyncio.to_thread(self._credentials.read)
        kind, shape = self._resource.kind, self._resource.shape
        position: dict[str, str] = {}
        while True:
            async with self._get(credentials, limit=_ITEMS_PER_PAGE, **position) as reply:
                page = _decode(await _body(reply), Page[shape])  # type: ignore[valid-type]
            if page.kind != f"{kind}List":  # JSON from some other server must not pass for an empty list.
                raise SourceError(ErrorReason.BAD_REPLY, f"the reply is not a {kind}List")
            yield page
            if not page.metadata.next_page:
                return
            position = {"continue": page.metadata.next_page}

    @asynccontextmanager
    async def watch(self, version: str, seconds: float) -> AsyncIterator[AsyncIterator[tuple[bool, Shape]]]:
        """Each object that changes after that version of the list, and whether it is still in the list."""
        credentials = await asyncio.to_thread(self._credentials.read)
        # The caller ends the watch. The server's time limit only frees one whose connection was lost.
        limit_s = math.ceil(seconds + _TIMEOUT_S)
        async with self._get(
            credentials, watch="true", resourceVersion=version, timeoutSeconds=limit_s
        ) as reply:
            changes = _changes(reply, self._resource.shape)
            try:
                yield changes
            finally:
                await changes.aclose()

    @asynccontextmanager
    async def _get(self, credentials: Credentials, **query: str | int) -> AsyncIterator[httpx.Response]:
        # Calls are rare, so each opens its own connection, which cannot have gone stale.
        headers = {"accept": "application/json", "accept-encoding": "identity", "user-agent": "kvrouter"}
        if credentials.token:
            headers["authorization"] = f"Bearer {credentials.token}"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S) as deadline,
                httpx.AsyncClient(verify=credentials.tls, trust_env=False, timeout=None) as client,
                client.stream(
                    "GET",
                    credentials.server + self._path,
                    params={**self._selector, **query},
                    headers=headers,
                    extensions={"sni_hostname": credentials.server_name},
                ) as reply,
            ):
                if reply.status_code == 401:
                    self._credentials.forget_token()
                if reply.status_code == 404 and (group := self._resource.api_path.partition("/apis/")[2]):
                    cause = f"the API server has no {self._resource.kind} in {group}; install its CRD"
                    raise SourceError(ErrorReason.CRD_MISSING, cause)
                if reply.status_code != 200:
                    raise _status_error(reply.status_code, await _body(reply))
                if "watch" in query:
                    deadline.reschedule(None)
                yield reply
        except TimeoutError:
            raise SourceError(
                ErrorReason.UNREACHABLE, f"{credentials.server}: no answer within {_TIMEOUT_S:g} s"
            ) from None
        except (httpx.RequestError, OSError) as error:
            raise SourceError(
                ErrorReason.UNREACHABLE, f"{credentials.server}: {str(error) or type(error).__name__}"
            ) from None


async def _body(reply: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in reply.aiter_bytes():
        _extend(body, chunk)
    return body


async def _changes(reply: httpx.Response, shape: type[Shape]) -> AsyncGenerator[tuple[bool, Shape]]:
    # Not aiter_lines: it has no size limit, and splits at Unicode separators, which an annotation may hold.
    pending = bytearray()
    async for chunk in reply.aiter_bytes():
        _extend(pending, chunk)
        if b"\n" not in chunk:
            continue
        *lines, pending = pending.split(b"\n")
        for line in filter(None, lines):
            event = _decode(line, _WatchEvent)
            if event.type == "ERROR":
                raise _status_error(_decode(event.object, _ApiStatus).code, event.object)
            if event.type != "BOOKMARK":
                yield event.type != "DELETED", _decode(event.object, shape)


def _extend(buffer: bytearray, chunk: bytes) -> None:
    buffer += chunk
    if len(buffer) > _MAX_REPLY_BYTES:
        raise SourceError(
            ErrorReason.BAD_REPLY, f"a page or an event is larger than {_MAX_REPLY_BYTES} bytes"
        )


def _decode(raw: bytearray | msgspec.Raw, shape: type[Decoded]) -> Decoded:
    try:
        return msgspec.json.decode(raw, type=shape)
    except UNREADABLE as error:
        raise SourceError(
            ErrorReason.BAD_REPLY, f"the reply is not that of a Kubernetes API server: {error}"
        ) from None


def _status_error(status: int, body: bytearray | msgspec.Raw) -> SourceError:
    try:
        message = _decode(body, _ApiStatus).message
    except SourceError:
        message = ""
    reason = _REASONS.get(status, ErrorReason.SERVER_ERROR if status >= 500 else ErrorReason.BAD_REPLY)
    return SourceError(reason, f"the API server answered {status}" + (message and f": {message}"))
