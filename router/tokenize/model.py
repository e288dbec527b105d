"""Tokenizes for one model on one kind of engine: here where that agrees with the engine, else there."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kvrouter.router.tokenize.chat import Json, shape_of
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.formats import LearntFormats, is_plain
from kvrouter.router.tokenize.local import CHAT_RULES, LocalTokenizer, load_tokenizers
from kvrouter.router.tokenize.remote import Original, RemoteTokenizer
from kvrouter.router.tokenize.sampling import SpotChecks
from kvrouter.router.tokenize.template_features import TemplateFeatures
from kvrouter.router.tokenize.threads import Threads
from kvrouter.router.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOAD_TIMEOUT_S = 20.0
_RELOAD_AFTER_S = 300.0
_PROBE_TEXT = "Grüße, 世界!  A tokenizer check:\n\t12345 + x_y = 🙂."
PROBES: list[Json] = [{"prompt": _PROBE_TEXT}, {"messages": [{"role": "user", "content": _PROBE_TEXT}]}]


class ModelTokenizer:
    def __init__(
        self,
        kind: str,
        source: str | None,
        may_download: bool,
        remote: RemoteTokenizer,
        threads: Threads,
        count: Callable[[str, str], None],
    ) -> None:
        """`count` takes how a request was tokenized, and why."""
        self.settled = source is None
        """The local tokenizer has loaded and been checked, has failed, or has been waited for enough."""
        self.workers: list[Worker] = []
        self._kind = kind
        self.source = source
        self._remote = remote
        self._threads = threads
        self._count = count
        self._local: LocalTokenizer | None = None
        self._readings: list[LocalTokenizer] = []
        self._load_error = "the worker names none" if source is None else None
        self._checks = SpotChecks()
        self._formats = LearntFormats()
        self._engine_has_chat = False
        """Many embedding models have no chat template, and need none."""
        self._loading = asyncio.create_task(self._load(source, may_download)) if source else None

    @property
    def warning(self) -> str | None:
        if self._load_error:
            return (
                f"no local tokenizer ({self._load_error}), so each request asks a worker for its tokens; "
                "give --tokenizer"
            )
        if self._checks.disagreeing:
            return (
                f"tokenizer '{self.source}' disagrees with the engine on {self._checks.summary} requests, so "
                "those ask a worker; give --tokenizer a folder with the engine's own tokenizer and chat "
                "template"
            )
        if self._local and not self._has_template and self._engine_has_chat:
            return (
                f"tokenizer '{self.source}' has no chat template, so each chat that is more than questions "
                "and answers in turn, such as one with tool calls, asks a worker for its tokens; if the "
                "model has a template, give --tokenizer a folder with it"
            )
        return None

    @property
    def features(self) -> TemplateFeatures:
        return self._local.features if self._local else TemplateFeatures()

    @property
    def _has_template(self) -> bool:
        return self._local is not None and self._local.has_template

    def close(self) -> None:
        self._checks.close()
        if self._loading:
            self._loading.cancel()

    async def encode(
        self, request: Json, workers: list[Worker], is_large: bool, original: Original | None = None
    ) -> bytes:
        """Raises NoTokensError if neither way works."""
        if request.get("chat_template") is not None:
            reason = "request_template"  # A client's template is code, and we never run it.
        elif self._local is None:
            reason = "no_local_tokenizer"
        else:
            shape, can_encode = shape_of(request), self._can_encode(request)
            if can_encode or is_plain(request):
                self._checks.sample(shape, partial(self._compare, request, workers, is_large), not can_encode)
            reason = "disagreement" if can_encode else "no_chat_template"
            if can_encode and shape not in self._checks.disagreeing:
                try:
                    ids = await self._encode_here(self._local, request, is_large)
                except NoTokensError as error:
                    reason = error.args[0]
                else:
                    self._count("local", "")
                    return ids
        rendered = await self._remote.render(original, workers) if original else None
        ids = rendered or await self._encode_there(request, workers)
        self._count("worker", reason)
        return ids

    async def agrees(self, request: Json, workers: list[Worker]) -> bool | None:
        """None if it needs a template that we lack. Raises NoTokensError if either side gives no tokens."""
        if "messages" in request and not self._has_template:
            return None
        return await self._compare(request, workers, is_large=False)

    async def gives(
        self, chat: Json, is_right: Callable[[bytes], bool], workers: list[Worker], is_large: bool
    ) -> bool:
        """Whether its tokens are right, here or on a worker. Raises NoTokensError if that cannot be told."""
        if self._local and self._can_encode(chat):
            with suppress(NoTokensError):
                if is_right(await self._encode_here(self._local, chat, is_large)):
                    return True
        try:
            return is_right(await self._encode_there(chat, workers))
        except NoTokensError as error:
            if error.args[0] != "worker_refused":
                raise
            return False

    def _can_encode(self, request: Json) -> bool:
        return "messages" not in request or self._has_template or self._formats.knows(request)

    async def _encode_here(self, local: LocalTokenizer, request: Json, is_large: bool) -> bytes:
        def encode() -> bytes | None:
            try:
                if "messages" in request and not local.has_template:
                    return local.encode_rendered(self._formats.render(request))
                return local.encode(request, self._kind)
            except Exception:  # noqa: BLE001 - a template can raise anything, and its message may quote the prompt
                return None

        if (ids := await self._threads.run(encode, is_large)) is None:
            raise NoTokensError("local_error")
        return ids

    async def _encode_there(self, request: Json, workers: list[Worker]) -> bytes:
        ids = await self._remote.encode(request, workers, self._has_template)
        self._engine_has_chat |= "messages" in request
        return ids

    async def _compare(self, request: Json, workers: list[Worker], is_large: bool) -> bool | None:
        local = self._local
        if local is None or not workers:
            return None
        if "messages" in request and not local.has_template:

            async def prompt_of(chat: Json) -> str:
                return local.decode(await self._encode_there(chat, workers))

            await self._formats.learn(request, prompt_of)
            if not self._formats.knows(request):
                return None
        else:
            # Where /tokenize differs from the engine's own routes, that is no fault of our tokenizer.
            request = CHAT_RULES[self._kind].as_tokenize_reads(request)
        theirs = await self._encode_there(request, workers)
        for reading in dict.fromkeys([local, *self._readings]):
            if await self._encode_here(reading, request, is_large) == theirs:
                self._local = reading
                return True
        return False

    async def _load(self, source: str, may_download: bool) -> None:
        while not await self._try_to_load(source, may_download):
            self.settled = True
            await asyncio.sleep(_RELOAD_AFTER_S)
        log.info("loaded a tokenizer", extra={"source": source})
        for probe in PROBES:
            await self._checks.check(shape_of(probe), partial(self._compare, probe, self.workers, False))
        self.settled = True

    async def _try_to_load(self, source: str, may_download: bool) -> bool:
        loading = asyncio.wrap_future(in_daemon_thread(lambda: load_tokenizers(source, may_download)))
        try:
            if not (await asyncio.wait([loading], timeout=_LOAD_TIMEOUT_S))[0]:
                self.settled, self._load_error = True, f"'{source}' is still loading"
            self._readings = await loading
        except Exception as error:  # noqa: BLE001 - the hub and the tokenizers library raise many kinds
            first_line = str(error).partition("\n")[0]
            self._load_error = f"'{source}': {first_line or type(error).__name__}"
            return False
        finally:
            loading.cancel()
        self._local, self._load_error = self._readings[0], None
        return True


def in_daemon_thread(load: Callable[[], Result]) -> Future[Result]:
    """A download cannot be cancelled, and in an executor's thread it would hold up the router's exit."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:  # noqa: BLE001 - handed to whoever awaits the future
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
