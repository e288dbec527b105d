"""Sends one request to an OpenAI-compatible server, and times its reply."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from kvrouter.simulator.loadgen.bodies import PATHS, body
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.stream import ReplyError, StreamReader, error_message
from kvrouter.simulator.workloads.request import Request

_MAX_PLAIN_REPLY_BYTES = 16 * 2**20
_MAX_CAUSES = 20
_DISCOVERY_TIMEOUT_S = 30


class HttpResponse(Protocol):
    status: int

    def header(self, name: bytes) -> bytes: ...
    async def read(self) -> bytes: ...
    async def read_all(self, limit: int) -> bytes: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Http:
    """A keep-alive HTTP client for one server. The CLI passes it in, since we may not import the router."""

    request: Callable[[str, str, list[tuple[bytes, bytes]], bytes], Awaitable[HttpResponse]]
    """Takes the method, path, headers and body."""
    error: type[Exception]


@dataclass(frozen=True)
class ClientOptions:
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    prompt_format: str = "tokens"
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    request_timeout_s: float = 600.0
    session_header: str | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Client:
    def __init__(self, http: Http, options: ClientOptions) -> None:
        self.model = options.model or ""
        self._http = http
        self._options = options
        self._headers = [(b"content-type", b"application/json")]
        if options.api_key:
            self._headers.append((b"authorization", f"Bearer {options.api_key}".encode()))
        self._causes: dict[str, str] = {}

    async def discover_model(self) -> None:
        """Takes the first model that the server lists, unless one was named. Raises ReplyError."""
        if self.model:
            return
        try:
            async with asyncio.timeout(_DISCOVERY_TIMEOUT_S):
                reply = await self._http.request("GET", "/v1/models", self._headers, b"")
                try:
                    listing = await reply.read_all(_MAX_PLAIN_REPLY_BYTES)
                finally:
                    reply.close()
        except (self._http.error, TimeoutError) as error:
            raise ReplyError(f"no server answers: {str(error) or 'it timed out'}") from None
        if reply.status in (401, 403):
            raise ReplyError(f"it refused us ({reply.status}), and needs the right --api-key")
        try:
            self.model = msgspec.json.decode(listing, type=_Models).data[0].id
        except (msgspec.DecodeError, UnicodeError, IndexError):
            raise ReplyError(f"/v1/models ({reply.status}) lists no model; name one with --model") from None

    def body(self, request: Request) -> bytes:
        return body(request, self.model, self._options.prompt_format, self._options.extra_body)

    async def send(
        self, payload: bytes, outcome: Outcome, clock: Callable[[], float], session: str | None = None
    ) -> None:
        """Fills in the outcome, whatever the server does."""
        headers = self._headers
        if session and self._options.session_header:
            headers = [*headers, (self._options.session_header.encode(), session.encode())]
        try:
            async with asyncio.timeout(self._options.request_timeout_s):
                path = PATHS[self._options.prompt_format]
                reply = await self._http.request("POST", path, headers, payload)
                try:
                    await _read(reply, outcome, clock)
                finally:
                    reply.close()
        except TimeoutError:
            outcome.error = f"timed out after {self._options.request_timeout_s:g} s"
        except (self._http.error, ReplyError) as error:
            outcome.error = self._cause(str(error))
        if not outcome.completed:
            outcome.end_s = clock()

    def _cause(self, message: str) -> str:
        """Messages that differ only in their figures are grouped under the first of them."""
        if self._options.api_key:
            message = message.replace(self._options.api_key, "***")
        kind, _, words = message.partition(":")
        shape = kind + re.sub(r"\w*\d\w*", "", words)
        if shape not in self._causes and len(self._causes) >= _MAX_CAUSES:
            return kind
        return self._causes.setdefault(shape, message)


async def _read(reply: HttpResponse, outcome: Outcome, clock: Callable[[], float]) -> None:
    outcome.status = reply.status
    outcome.prefill_worker = reply.header(b"x-kvrouter-prefill").decode("latin-1") or None
    outcome.decode_worker = reply.header(b"x-kvrouter-decode").decode("latin-1") or None
    if reply.status != 200:
        refusal = await reply.read_all(_MAX_PLAIN_REPLY_BYTES)
        outcome.shed = reply.status == 429
        if outcome.shed:
            return
        raise ReplyError(f"HTTP {reply.status}: {error_message(refusal)}")
    if re.fullmatch(rb"\d{1,12}", predicted := reply.header(b"x-kvrouter-cached-tokens")):
        outcome.cached_tokens, outcome.cached_is_predicted = int(predicted), True
    reader = StreamReader(outcome)
    while data := await reply.read():
        reader.feed(data, clock())
    reader.close(clock())
