"""Asks a worker for a request's token ids, on routes that never run the model."""

import time
from typing import Annotated, Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.engines.prompts.chat import FROM_RESPONSES, Json
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, Api
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.counters import TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.media import MediaSpan, Rendering
from kvrouter.router.workers.worker import Worker

_TIMEOUT_S = 2.0
_MAX_CALLS = 256
_ASK_AGAIN_AFTER_S = 300.0
_LARGE_REPLY_BYTES = 16 * 1024
_TOKENIZE = "/tokenize"


class Unconverted(NamedTuple):
    """A Messages or Responses request, before its conversion to a chat."""

    api: Api
    fields: Json


class _TokenizeReply(Struct):
    tokens: list[int]


class _Placeholder(Struct):
    offset: Annotated[int, msgspec.Meta(ge=0)]
    length: int


class _Features(Struct):
    """Both are by modality."""

    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _RenderReply(Struct):
    token_ids: list[int]


class _MediaRenderReply(_RenderReply):
    features: _Features | None = None


class _CountReply(Struct):
    input_tokens: int


class RemoteTokenizer:
    """Each method asks one of `workers`, round robin. They must be of one kind and model."""

    def __init__(self, fleet: Fleet, slicer: TimeSlicer) -> None:
        self._fleet = fleet
        self._slicer = slicer
        self._turn = 0
        self._calls = 0
        self._missing_routes: WeakKeyDictionary[Worker, dict[str, float]] = WeakKeyDictionary()
        """The routes that a worker does not offer, and when to try each again."""

    async def encode(self, request: Json, workers: list[Worker], has_template: bool) -> bytes:
        """Tokenizes a completion or chat on the engine's render route, or failing that, on /tokenize."""
        request = {key: value for key, value in request.items() if key != FROM_RESPONSES}
        worker = self._next(workers, request)
        rendered = await self._render(worker, CHAT if "messages" in request else COMPLETIONS, request)
        if rendered is not None:
            return rendered
        body = worker.engine.prompt_rules.tokenize_body(request, has_template)
        return pack_tokens((await self._ask(worker, _TOKENIZE, body, _TokenizeReply)).tokens)

    async def render(self, original: Unconverted, workers: list[Worker]) -> bytes | None:
        """The engine's own ids, if it can give them."""
        if workers[0].engine.prompt_rules.render_path(*original) is None:
            return None  # Checked before `_next`, so that a call that is not made uses up no worker's turn.
        return await self._render(self._next(workers, original.fields), *original)

    async def render_media(self, original: Unconverted, workers: list[Worker]) -> Rendering | None:
        """The engine's own ids and its names for the media among them, if it can give them."""
        if (path := workers[0].engine.prompt_rules.render_path(*original)) is None:
            return None
        reply = await self._try(
            self._next(workers, original.fields), path, original.fields, _MediaRenderReply
        )
        if reply is None:
            return None
        features = reply.features or _Features()
        spans = [
            MediaSpan(identifier, place.offset, place.length)
            for modality, identifiers in features.mm_hashes.items()
            for identifier, place in zip(
                identifiers, features.mm_placeholders.get(modality, ()), strict=False
            )
        ]
        return Rendering(pack_tokens(reply.token_ids), tuple(sorted(spans, key=lambda each: each.offset)))

    async def count(self, original: Unconverted, workers: list[Worker]) -> int | None:
        """The engine's own count, if it can give one."""
        if (path := original.api.count_path) is None:
            return None
        counted = await self._try(self._next(workers, original.fields), path, original.fields, _CountReply)
        return counted.input_tokens if counted else None

    async def _render(self, worker: Worker, api: Api, request: Json) -> bytes | None:
        if (path := worker.engine.prompt_rules.render_path(api, request)) is None:
            return None
        rendered = await self._try(worker, path, request, _RenderReply | list[_RenderReply])
        if not rendered:
            return None
        # A completion is answered with one entry for each prompt of its batch.
        return pack_tokens((rendered[0] if isinstance(rendered, list) else rendered).token_ids)

    def _next(self, workers: list[Worker], request: Json) -> Worker:
        """Skips workers whose context may be too short, since an engine may refuse to tokenize then."""
        limits = {worker.facts.max_model_len or 0 for worker in workers}
        if len(limits) > 1:
            enough = min(len(msgspec.json.encode(request)), max(limits))
            workers = [worker for worker in workers if (worker.facts.max_model_len or enough) >= enough]
        self._turn += 1
        return workers[self._turn % len(workers)]

    async def _try(self, worker: Worker, path: str, body: Json, reply_type: Any) -> Any:
        """None if the worker lacks the route or refuses the request."""
        if self._missing_routes.get(worker, {}).get(path, 0.0) > time.monotonic():
            return None
        try:
            return await self._ask(worker, path, body, reply_type)
        except NoTokensError as error:
            if error.reason is TokenizeReason.NOT_OFFERED:
                self._missing_routes.setdefault(worker, {})[path] = time.monotonic() + _ASK_AGAIN_AFTER_S
            elif error.reason is not TokenizeReason.WORKER_REFUSED:
                raise
            return None

    async def _ask(self, worker: Worker, path: str, body: Json, reply_type: Any) -> Any:
        monitor = self._fleet.monitors.get(worker.id)
        if monitor is None or self._calls >= _MAX_CALLS:
            raise NoTokensError(TokenizeReason.WORKER_BUSY)
        if worker.facts.models:
            body = {"model": worker.facts.base_model, **body}
        self._calls += 1
        try:
            reply = await monitor.client.call(path, body, _TIMEOUT_S)
        except ProbeError as error:
            raise NoTokensError(_reason_for(error, path)) from None
        finally:
            self._calls -= 1
        if reply is None:
            raise NoTokensError(TokenizeReason.NOT_OFFERED)
        if len(reply) > _LARGE_REPLY_BYTES:
            await self._slicer.pause()
        try:
            return msgspec.json.decode(reply, type=reply_type)
        except UNREADABLE:
            raise NoTokensError(TokenizeReason.WORKER_REFUSED) from None


def _reason_for(error: ProbeError, path: str) -> TokenizeReason:
    if error.reason == WorkerWarning.UNAUTHORIZED and path != _TOKENIZE:
        return TokenizeReason.NOT_OFFERED  # vLLM answers 403 on render routes that are not enabled.
    is_unreachable = error.reason == WorkerWarning.UNREACHABLE
    return TokenizeReason.WORKER_UNREACHABLE if is_unreachable else TokenizeReason.WORKER_REFUSED
