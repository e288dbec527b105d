"""Tokenizes for one model on one kind of engine: locally if that agrees with the engine, else on a worker."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.tokenize.counters import TokenizeCounters, TokenizeReason, TokenSource
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.features import features_of
from kvrouter.router.tokenize.learned_formats import LearnedFormats, is_plain
from kvrouter.router.tokenize.local import THINK_END, THINK_START, LocalTokenizer, load_tokenizers
from kvrouter.router.tokenize.remote import RemoteTokenizer, Unconverted
from kvrouter.router.tokenize.spot_checks import SpotChecks
from kvrouter.router.tokenize.threads import TokenizeThreads, in_daemon_thread
from kvrouter.router.workers.worker import Worker

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 20.0
_RELOAD_AFTER_S = 300.0
_INLINE_CHARACTERS = 64 * 1024
_THINKING_OR_SPACE = re.compile(rf"{THINK_START}|{THINK_END}|\s")
_PROBE_TEXT = "Grüße, 世界!  A tokenizer check:\n\t12345 + x_y = 🙂."
PROBES: list[Json] = [{"prompt": _PROBE_TEXT}, {"messages": [{"role": "user", "content": _PROBE_TEXT}]}]


class ModelTokenizer:
    def __init__(
        self,
        rules: PromptRules,
        source: str | None,
        may_download: bool,
        remote: RemoteTokenizer,
        threads: TokenizeThreads,
        counters: TokenizeCounters,
    ) -> None:
        source = source if rules.tokenizes_locally else None
        self.settled = source is None
        """The local tokenizer has been loaded and checked, has failed to load, or is taking too long."""
        self.workers: list[Worker] = []
        self.rules = rules
        self.source = source
        self._remote = remote
        self._threads = threads
        self._counters = counters
        self._local: LocalTokenizer | None = None
        self._variants: list[LocalTokenizer] = []
        """The tokenizers that an engine may build from the files. `_local` is the one that last agreed."""
        self._load_error = "the worker names none" if source is None else None
        self._checks = SpotChecks()
        self._formats = LearnedFormats()
        self._wraps_answers: bool | None = None
        self._engine_has_chat = False
        """A worker has tokenized a chat. Until then a missing template is no problem: embedders have none."""
        self._loading = asyncio.create_task(self._load(source, may_download)) if source else None

    @property
    def warning(self) -> str | None:
        if not self.rules.tokenizes_locally:
            return (
                "the router has no prompt rules for this engine, so each request asks a worker for its tokens"
            )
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
    def templates(self) -> dict[str, ChatTemplate]:
        return self._local.templates if self._local else {}

    @property
    def trusted_local(self) -> LocalTokenizer | None:
        """The local tokenizer, unless it splits plain text otherwise than the engine."""
        return None if features_of(PROBES[0]) in self._checks.disagreeing else self._local

    async def encode_output(self, local: LocalTokenizer, text: str) -> bytes:
        return await self._threads.run(partial(local.encode_rendered, text), len(text) > _INLINE_CHARACTERS)

    async def wraps_answers(self, local: LocalTokenizer) -> bool:
        """Whether the model writes markup of its own before an answer, as gpt-oss does, reasoning aside."""
        if self._wraps_answers is None:
            question, answer = (
                {"role": "user", "content": "Why?"},
                {"role": "assistant", "content": "Because."},
            )
            asked, answered = [
                _THINKING_OR_SPACE.sub(
                    "", local.decode(await self.encode({"messages": turns}, self.workers, False))
                )
                for turns in ([question], [question, answer, question])
            ]
            self._wraps_answers = not asked.startswith(answered.partition(answer["content"])[0])
        return self._wraps_answers

    @property
    def _has_template(self) -> bool:
        return self._local is not None and self._local.has_template

    def close(self) -> None:
        self._checks.close()
        if self._loading:
            self._loading.cancel()

    async def encode(
        self, request: Json, workers: list[Worker], is_large: bool, original: Unconverted | None = None
    ) -> bytes:
        """Tokenizes a completion or chat. Raises NoTokensError if neither the router nor a worker can."""
        if request.get("chat_template") is not None:
            reason = TokenizeReason.REQUEST_TEMPLATE  # A client's template is code, and we never run it.
        elif self._local is None:
            reason = TokenizeReason.NO_LOCAL_TOKENIZER
        else:
            features, can_encode = features_of(request), self._can_encode(self._local, request)
            # Without a template, the check of a plain chat also learns its format.
            if (can_encode or is_plain(request)) and self._checks.is_due(features, not can_encode):
                self._checks.start(features, partial(self._compare, request, workers, is_large))
            if not can_encode:
                reason = TokenizeReason.NO_CHAT_TEMPLATE
            elif features in self._checks.disagreeing:
                reason = TokenizeReason.DISAGREEMENT
            else:
                try:
                    ids = await self._encode_locally(self._local, request, is_large)
                except NoTokensError as error:
                    reason = error.reason
                else:
                    self._counters.sources[TokenSource.LOCAL] += 1
                    return ids
        rendered = await self._remote.render(original, workers) if original else None
        ids = rendered or await self._encode_on_worker(request, workers)
        self._counters.asked_worker(reason)
        return ids

    async def agrees(self, request: Json, workers: list[Worker]) -> bool | None:
        """None if the router cannot tokenize it. Raises NoTokensError if either side fails to."""
        if "messages" in request and not self._has_template:
            return None
        return await self._compare(request, workers, is_large=False)

    async def tokens_pass(
        self, chat: Json, is_right: Callable[[bytes], bool], workers: list[Worker], is_large: bool
    ) -> bool:
        """Whether our tokens for a chat, or a worker's, pass a test. Raises NoTokensError if unknown."""
        if self._local and self._can_encode(self._local, chat):
            with suppress(NoTokensError):
                if is_right(await self._encode_locally(self._local, chat, is_large)):
                    return True
        try:
            return is_right(await self._encode_on_worker(chat, workers))
        except NoTokensError as error:
            if error.reason is not TokenizeReason.WORKER_REFUSED:
                raise
            return False

    def _can_encode(self, local: LocalTokenizer, request: Json) -> bool:
        return local.has_template or "messages" not in request or self._formats.knows(request)

    async def _encode_locally(self, local: LocalTokenizer, request: Json, is_large: bool) -> bytes:
        if is_large:
            ids = await self._threads.run(partial(self._try_to_encode, local, request), is_large)
        else:
            ids = self._try_to_encode(local, request)
        if ids is None:
            raise NoTokensError(TokenizeReason.LOCAL_ERROR)
        return ids

    def _try_to_encode(self, local: LocalTokenizer, request: Json) -> bytes | None:
        try:
            if local.has_template or "messages" not in request:
                return local.encode(request, self.rules)
            return local.encode_rendered(self._formats.render(request))
        except Exception:  # noqa: BLE001 - a template can raise anything, and its message may quote the prompt
            return None

    async def _encode_on_worker(self, request: Json, workers: list[Worker]) -> bytes:
        ids = await self._remote.encode(request, workers, self._has_template)
        self._engine_has_chat |= "messages" in request
        return ids

    async def _compare(self, request: Json, workers: list[Worker], is_large: bool) -> bool | None:
        local = self._local
        if local is None or not workers:
            return None
        if "messages" in request and not local.has_template:

            async def prompt_of(chat: Json) -> str:
                return local.decode(await self._encode_on_worker(chat, workers))

            await self._formats.learn(request, prompt_of)
            if not self._formats.knows(request):
                return None
        else:
            # /tokenize and inference read some fields differently. That is no fault of the local tokenizer.
            request = self.rules.as_tokenize_reads(request)
        theirs = await self._encode_on_worker(request, workers)
        for variant in dict.fromkeys([local, *self._variants]):
            if await self._encode_locally(variant, request, is_large) == theirs:
                self._local = variant
                return True
        return False

    async def _load(self, source: str, may_download: bool) -> None:
        while not await self._try_to_load(source, may_download):
            self.settled = True
            await asyncio.sleep(_RELOAD_AFTER_S)
        log.info("loaded a tokenizer", extra={"source": source})
        for probe in PROBES:
            await self._checks.check(features_of(probe), partial(self._compare, probe, self.workers, False))
        self.settled = True

    async def _try_to_load(self, source: str, may_download: bool) -> bool:
        loading = asyncio.wrap_future(in_daemon_thread(lambda: load_tokenizers(source, may_download)))
        try:
            if not (await asyncio.wait([loading], timeout=_LOAD_TIMEOUT_S))[0]:
                self.settled, self._load_error = True, f"'{source}' is still loading"
            self._variants = await loading
        except Exception as error:  # noqa: BLE001 - the hub and the tokenizers library raise many kinds
            first_line = str(error).partition("\n")[0]
            self._load_error = f"'{source}': {first_line or type(error).__name__}"
            return False
        finally:
            loading.cancel()
        self._local, self._load_error = self._variants[0], None
        return True
