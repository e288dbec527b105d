"""Tokenizes for one model on one kind of engine: here where that agrees with the engine, else there."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import TypeVar

from events.types import EngineKind
from router.prompts.chat import MALFORMED, Json, shape_of
from router.prompts.local import CHAT_RULES, LocalTokenizer, load_tokenizers
from router.prompts.remote import NoTokensError, RemoteTokenizer
from router.prompts.traits import Traits
from router.workers.worker import Worker

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOAD_PATIENCE_S = 20.0
_RELOAD_AFTER_S = 300.0
_CHECK_EVERY = 200
_RECHECK_EVERY = 10
_THREAD_PATIENCE_S = 5.0
_MAX_THREAD_JOBS = 32
_PROBE_TEXT = "Grüße, 世界!  A tokenizer check:\n\t12345 + x_y = 🙂."
PROBES: list[Json] = [{"prompt": _PROBE_TEXT}, {"messages": [{"role": "user", "content": _PROBE_TEXT}]}]


class ModelTokenizer:
    def __init__(
        self,
        kind: EngineKind,
        source: str | None,
        may_download: bool,
        remote: RemoteTokenizer,
        threads: Executor,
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
        self._seen: Counter[frozenset[str]] = Counter()
        self._disagreeing: set[frozenset[str]] = set()
        self._thread_jobs = 0
        self._background = asyncio.create_task(self._load(source, may_download)) if source else None

    @property
    def warning(self) -> str | None:
        if self._load_error:
            return (
                f"no local tokenizer ({self._load_error}), so each request asks a worker for its tokens; "
                "give --tokenizer"
            )
        if self._disagreeing:
            shapes = ", ".join(sorted("+".join(sorted(shape)) for shape in self._disagreeing))
            return (
                f"tokenizer '{self.source}' disagrees with the engine on {shapes} requests, so those ask "
                "a worker; give --tokenizer a folder with the engine's own tokenizer and chat template"
            )
        return None

    @property
    def traits(self) -> Traits:
        return self._local.traits if self._local else Traits()

    def close(self) -> None:
        if self._background:
            self._background.cancel()

    async def encode(self, request: Json, workers: list[Worker], is_large: bool) -> bytes:
        """Raises NoTokensError if neither way works."""
        shape = shape_of(request)
        if request.get("chat_template") is not None:
            reason = "request_template"  # A client's template is code, and we never run it.
        elif self._local is None or not self._local.can_encode(request):
            reason = "no_local_tokenizer"
        else:
            self._sample(request, shape, workers, is_large)
            reason = "disagreement"
            if shape not in self._disagreeing:
                try:
                    ids = await self._encode_here(self._local, request, is_large)
                except NoTokensError as error:
                    reason = error.args[0]
                else:
                    self._count("local", "")
                    return ids
        ids = await self._remote.encode(request, workers)
        self._count("worker", reason)
        return ids

    async def in_thread(self, job: Callable[[], Result]) -> Result:
        """Raises NoTokensError if the threads are too busy."""
        if self._thread_jobs >= _MAX_THREAD_JOBS:
            raise NoTokensError("local_busy")
        self._thread_jobs += 1
        try:
            async with asyncio.timeout(_THREAD_PATIENCE_S):
                return await asyncio.wrap_future(self._threads.submit(job))
        except TimeoutError:
            raise NoTokensError("local_busy") from None
        finally:
            self._thread_jobs -= 1

    async def _encode_here(self, local: LocalTokenizer, request: Json, is_large: bool) -> bytes:
        try:
            if is_large:
                return await self.in_thread(lambda: local.encode(request, self._kind))
            return local.encode(request, self._kind)
        except NoTokensError:
            raise
        except Exception:  # noqa: BLE001 - a template can raise anything, and its message may quote the prompt
            raise NoTokensError("local_error") from None

    def _sample(self, request: Json, shape: frozenset[str], workers: list[Worker], is_large: bool) -> None:
        """Check the first request of each shape against a worker, and a few of the later ones."""
        if self._seen[shape] % (_RECHECK_EVERY if shape in self._disagreeing else _CHECK_EVERY) == 0:
            if self._background is not None and not self._background.done():
                return
            self._background = asyncio.create_task(self._check(request, shape, workers, is_large))
        self._seen[shape] += 1

    async def _check(
        self, request: Json, shape: frozenset[str], workers: list[Worker], is_large: bool
    ) -> None:
        with suppress(NoTokensError, *MALFORMED):  # Without both answers there is nothing to compare.
            if workers and (agrees := await self.agrees(request, workers, is_large)) is not None:
                (self._disagreeing.discard if agrees else self._disagreeing.add)(shape)

    async def agrees(self, request: Json, workers: list[Worker], is_large: bool = False) -> bool | None:
        """None if we cannot encode it here. Raises NoTokensError if either side gives no tokens."""
        if self._local is None or not self._local.can_encode(request):
            return None
        # Where /tokenize differs from the engine's own routes, that is no fault of our tokenizer.
        request = CHAT_RULES[self._kind].as_tokenize_reads(request)
        theirs = await self._remote.encode(request, workers)
        for reading in dict.fromkeys([self._local, *self._readings]):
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
            await self._check(probe, shape_of(probe), self.workers, is_large=False)
        self.settled = True

    async def _try_to_load(self, source: str, may_download: bool) -> bool:
        loading = asyncio.wrap_future(in_daemon_thread(lambda: load_tokenizers(source, may_download)))
        try:
            if not (await asyncio.wait([loading], timeout=_LOAD_PATIENCE_S))[0]:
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
