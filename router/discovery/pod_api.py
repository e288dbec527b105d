"""The two calls that we make to the API server: list pods, and watch them."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, TypeVar

import httpx
import msgspec
from msgspec import Struct, field

from kvrouter.router.discovery.credentials import read_credentials
from kvrouter.router.discovery.pods import PodObject
from kvrouter.router.discovery.status import SourceError
from kvrouter.router.http.errors import UNREADABLE

Shape = TypeVar("Shape")

EXPIRED = "expired"
_REASONS = {400: "refused", 401: "unauthorized", 403: "forbidden", 410: EXPIRED, 429: "throttled"}
_TIMEOUT_S = 10.0
_PODS_PER_PAGE = 100  # A page is decoded in one step.
_MAX_REPLY_BYTES = 64 * 2**20


class _Position(Struct, rename="camel"):
    resource_version: str
    next_page: str = field(default="", name="continue")


class Page(Struct):
    # Required, so that no other server's reply is taken for a namespace without pods.
    kind: Literal["PodList"]
    metadata: _Position
    items: list[PodObject] | None


class _Event(Struct):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: msgspec.Raw


class _Failure(Struct):
    code: int = 0
    message: str = ""


class PodApi:
    """Every failure is a SourceError."""

    def __init__(self, kubeconfig: str | None, namespace: str, selector: str) -> None:
        self._kubeconfig = kubeconfig
        self._path = f"/api/v1/namespaces/{namespace}/pods"
        self._selector = selector

    async def page(self, after: Page | None) -> Page:
        position = {"continue": after.metadata.next_page} if after else {}
        async with self._get(limit=_PODS_PER_PAGE, **position) as reply:
            return _decode(await _body(reply), Page)

    @asynccontextmanager
    async def watch(
        self, version: str, seconds: float
    ) -> AsyncIterator[AsyncIterator[tuple[bool, PodObject]]]:
        """Each pod that changes after that version of the list, and whether it is still in the list."""
        # The caller ends it. The server's limit only frees a watch whose connection was lost.
        limit_s = math.ceil(seconds + _TIMEOUT_S)
        async with self._get(watch="true", resourceVersion=version, timeoutSeconds=limit_s) as reply:
            changes = _changes(reply)
            try:
                yield changes
            finally:
                await changes.aclose()

    @asynccontextmanager
    async def _get(self, **query: str | int) -> AsyncIterator[httpx.Response]:
        # Calls are rare, so each has fresh credentials and its own connection: neither can have gone stale.
        access = await asyncio.to_thread(read_credentials, self._kubeconfig)
        headers = {"accept": "application/json", "accept-encoding": "identity", "user-agent": "kvrouter"}
        if access.token:
            headers["authorization"] = f"Bearer {access.token}"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S) as patience,
                httpx.AsyncClient(verify=access.tls, trust_env=False, timeout=None) as client,
                client.stream(
                    "GET",
                    access.server + self._path,
                    params={"labelSelector": self._selector, **query},
                    headers=headers,
                    extensions={"sni_hostname": access.server_name},
                ) as reply,
            ):
                if reply.status_code != 200:
                    raise _refusal(reply.status_code, await _body(reply))
                if "watch" in query:
                    patience.reschedule(None)
                yield reply
        except TimeoutError:
            raise SourceError("unreachable", f"{access.server}: no answer within {_TIMEOUT_S:g} s") from None
        except (httpx.RequestError, OSError) as error:
            raise SourceError(
                "unreachable", f"{access.server}: {str(error) or type(error).__name__}"
            ) from None


async def _body(reply: httpx.Response) -> bytearray:
    body = bytearray()
    async for chunk in reply.aiter_bytes():
        _extend(body, chunk)
    return body


async def _changes(reply: httpx.Response) -> AsyncGenerator[tuple[bool, PodObject]]:
    # httpx's own lines have no limit, and also end at Unicode's separators, which an annotation may hold.
    pending = bytearray()
    async for chunk in reply.aiter_bytes():
        _extend(pending, chunk)
        if b"\n" not in chunk:
            continue
        *lines, pending = pending.split(b"\n")
        for line in filter(None, lines):
            event = _decode(line, _Event)
            if event.type == "ERROR":
                raise _refusal(_decode(event.object, _Failure).code, event.object)
            if event.type != "BOOKMARK":
                yield event.type != "DELETED", _decode(event.object, PodObject)


def _extend(buffer: bytearray, chunk: bytes) -> None:
    buffer += chunk
    if len(buffer) > _MAX_REPLY_BYTES:
        raise SourceError("bad_reply", f"a page or an event is larger than {_MAX_REPLY_BYTES} bytes")


def _decode(raw: bytearray | msgspec.Raw, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(raw, type=shape)
    except UNREADABLE as error:
        raise SourceError("bad_reply", f"the reply is not that of a Kubernetes API server: {error}") from None


def _refusal(status: int, body: bytearray | msgspec.Raw) -> SourceError:
    try:
        message = _decode(body, _Failure).message
    except SourceError:
        message = ""
    reason = _REASONS.get(status, "server_error" if status >= 500 else "bad_reply")
    return SourceError(reason, f"the API server answered {status}" + (message and f": {message}"))
