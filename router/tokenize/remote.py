"""Asks a worker for a request's token ids, on routes that never run the model."""

import time
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.chat import NAME_FIRST, Json
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.local import CHAT_RULES
from kvrouter.router.workers.worker import Worker

TIMEOUT_S = 2.0
_MAX_CALLS = 256
_ASK_AGAIN_AFTER_S = 300.0
_LARGE_REPLY_BYTES = 16 * 1024
_TOKENIZE = "/tokenize"


class Original(NamedTuple):
    """A Messages or Responses request, before we made a chat of it. It holds no media."""

    api: str
    fields: Json


class _Tokenized(Struct):
    tokens: list[int]


class _Rendered(Struct):
    token_ids: list[int]


class _Counted(Struct):
    input_tokens: int


class RemoteTokenizer:
    """Each method asks one of `workers`, in turn. They must be of one kind and model."""

    def __init__(self, fleet: Fleet, slicer: TimeSlicer) -> None:
        self._fleet = fleet
        self._slicer = slicer
        self._turn = 0
        self._calls = 0
        self._lacking: WeakKeyDictionary[Worker, dict[str, float]] = WeakKeyDictionary()
        """The routes that a worker does not offer, and when to try each again."""

    async def encode(self, request: Json, workers: list[Worker], has_template: bool) -> bytes:
        """vLLM's render routes read a request as inference does. Its /tokenize leaves some fields out."""
        worker = self._next(workers, request)
        is_vllm = worker.facts.kind == "vllm"
        if is_vllm and "messages" in request:
            chat = {key: value for key, value in request.items() if key != NAME_FIRST}
            rendered = await self._try(worker, "/v1/chat/completions/render", chat, _Rendered)
        elif is_vllm and "suffix" in request:
            batch = await self._try(worker, "/v1/completions/render", request, list[_Rendered])
            rendered = batch and batch[0]
        else:
            rendered = None
        if rendered:
            return pack_tokens(rendered.token_ids)
        body = CHAT_RULES[worker.facts.kind].tokenize_request(request, has_template)
        return pack_tokens((await self._ask(worker, _TOKENIZE, body, _Tokenized)).tokens)

    async def render(self, original: Original, workers: list[Worker]) -> bytes | None:
        """The engine's own ids, if it can give them."""
        if workers[0].facts.kind != "vllm":
            return None
        worker = self._next(workers, original.fields)
        rendered = await self._try(worker, f"/v1/{original.api}/render", original.fields, _Rendered)
        return pack_tokens(rendered.token_ids) if rendered else None

    async def count(self, original: Original, workers: list[Worker]) -> int | None:
        """The engine's own count, if it can give one."""
        if original.api != "messages":
            return None
        worker = self._next(workers, original.fields)
        counted = await self._try(worker, "/v1/messages/count_tokens", original.fields, _Counted)
        return counted.input_tokens if counted else None

    def _next(self, workers: list[Worker], request: Json) -> Worker:
        """An engine may refuse to tokenize what its context cannot hold."""
        limits = {worker.facts.max_model_len or 0 for worker in workers}
        if len(limits) > 1:
            enough = min(len(msgspec.json.encode(request)), max(limits))
            workers = [worker for worker in workers if (worker.facts.max_model_len or enough) >= enough]
        self._turn += 1
        return workers[self._turn % len(workers)]

    async def _try(self, worker: Worker, path: str, body: Json, shape: Any) -> Any:
        """None if the worker lacks the route or refuses the request."""
        if self._lacking.get(worker, {}).get(path, 0.0) > time.monotonic():
            return None
        try:
            return await self._ask(worker, path, body, shape)
        except NoTokensError as error:
            if error.args[0] == "not_offered":
                self._lacking.setdefault(worker, {})[path] = time.monotonic() + _ASK_AGAIN_AFTER_S
            elif error.args[0] != "worker_refused":
                raise
            return None

    async def _ask(self, worker: Worker, path: str, body: Json, shape: Any) -> Any:
        monitor = self._fleet.monitors.get(worker.id)
        if monitor is None or self._calls >= _MAX_CALLS:
            raise NoTokensError("worker_busy")
        if worker.facts.models:
            body = {"model": worker.facts.base_model, **body}
        self._calls += 1
        try:
            reply = await monitor.client.call(path, body, TIMEOUT_S)
        except ProbeError as error:
            raise NoTokensError(_reason_for(error, path)) from None
        finally:
            self._calls -= 1
        if reply is None:
            raise NoTokensError("not_offered")
        if len(reply) > _LARGE_REPLY_BYTES:
            await self._slicer.pause()
        try:
            return msgspec.json.decode(reply, type=shape)
        except UNREADABLE:
            raise NoTokensError("worker_refused") from None


def _reason_for(error: ProbeError, path: str) -> str:
    if error.reason == WorkerWarning.UNAUTHORIZED and path != _TOKENIZE:
        return "not_offered"  # Without --enable-scale-out, vLLM answers 403 on its render routes.
    return "worker_unreachable" if error.reason == WorkerWarning.UNREACHABLE else "worker_refused"
