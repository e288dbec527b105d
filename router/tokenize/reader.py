"""Gives every request a `Prompt`. If the request cannot be tokenized, that holds only an estimated length."""

from functools import partial

from msgspec import Struct

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import TOKEN_BYTES, pack_tokens
from kvrouter.router.config.settings import ANY_MODEL
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.engines.prompts.chat import FROM_RESPONSES, Json
from kvrouter.router.engines.prompts.embeddings_api import is_conversation
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.protocol.apis import CHAT, Api, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.salts import SALT_FIELD
from kvrouter.router.protocol.sequences import TOKEN_IDS_FIELD
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.conversion import ChatConverter
from kvrouter.router.tokenize.counters import TokenizeCounters, TokenizeFallback, TokenizeReason, TokenSource
from kvrouter.router.tokenize.errors import MALFORMED, NoTokensError, reason_for
from kvrouter.router.tokenize.estimates import (
    characters_in,
    estimate_audio_tokens,
    estimate_tokens,
)
from kvrouter.router.tokenize.fields import prompt_fields
from kvrouter.router.tokenize.media import (
    STAND_IN_TOKENS,
    MediaSpan,
    RenderedPrompt,
    has_media,
    stand_in_tokens,
    with_stand_ins,
)
from kvrouter.router.tokenize.media_renderer import MediaRenderer
from kvrouter.router.tokenize.memoized_keys import MemoizedPrompt
from kvrouter.router.tokenize.model import ModelTokenizer
from kvrouter.router.tokenize.remote import RemoteTokenizer, Unconverted
from kvrouter.router.tokenize.threads import TokenizeThreads
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Worker
from kvrouter.state.index.keys import Prompt

# A body of this size takes milliseconds to read, so a burst of them must yield to other requests.
_YIELD_ABOVE_BYTES = 16 * 1024
# A request beyond either of these is large, and is tokenized in a thread.
_INLINE_BYTES = 128 * 1024
_INLINE_MESSAGES = 128
_MAX_TOKENS = 2**20
_NATIVE_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
_MAX_CHARACTERS_PER_TOKEN = 16

_ModelKey = tuple[str, str, str | None]
"""The engine's kind, the base model, and the tokenizer's source."""


class _Tokens(Struct):
    packed: bytes
    """The tokens that can match cached blocks. The prompt may go on after them."""
    length: int
    is_exact: bool
    has_stand_ins: bool = False
    spans: tuple[MediaSpan, ...] = ()


class PromptReader:
    def __init__(self, fleet: Fleet, tokenizers: dict[str, str]) -> None:
        """`tokenizers` holds the --tokenizer setting: a folder or hub name for each model."""
        self._counters = TokenizeCounters()
        self.sources, self.fallbacks = self._counters.sources, self._counters.fallbacks
        self._fleet = fleet
        self._configured = tokenizers
        self._slicer = TimeSlicer()
        self._remote = RemoteTokenizer(fleet, self._slicer)
        self._threads = TokenizeThreads()
        self._media = MediaRenderer(self._remote, self._counters)
        self._converters: dict[_ModelKey, ChatConverter] = {}
        self._last_catalog: Catalog | None = None
        self._last_warnings: dict[_ModelKey, tuple[str | None, str | None]] = {}

    @property
    def settled(self) -> bool:
        """No tokenizer is still worth waiting for."""
        return all(each.tokenizer.settled for each in self._converters.values())

    def follow_fleet(self) -> None:
        """Load a tokenizer for each new model, drop unused ones, and put their warnings on the workers."""
        warnings = {key: (each.tokenizer.warning, each.warning) for key, each in self._converters.items()}
        if self._fleet.catalog is self._last_catalog and warnings == self._last_warnings:
            return
        self._last_catalog, self._last_warnings = self._fleet.catalog, warnings
        for converter in self._converters.values():
            converter.tokenizer.workers = []
        for worker in self._fleet.workers:
            if worker.ranks:
                converter = self._converter_for(worker.facts)
                converter.tokenizer.workers.append(worker)
                worker.warn(WorkerWarning.TOKENIZER, converter.tokenizer.warning)
                worker.warn(WorkerWarning.CONVERSION, converter.warning)
        for key in [key for key, each in self._converters.items() if not each.tokenizer.workers]:
            self._converters.pop(key).close()

    def close(self) -> None:
        for converter in self._converters.values():
            converter.close()
        self._threads.close()

    async def read(self, body: Body, api: Api, pool: ModelPool) -> dict[str, Prompt]:
        """One prompt for each kind of engine in the pool, since their rules differ. Never raises."""
        prompts: dict[str, Prompt] = {}
        for kind, workers in pool.workers.items():
            if len(body.raw) > _YIELD_ABOVE_BYTES:
                await self._slicer.pause()
            converter = self._converter_for(workers[0].facts)
            try:
                tokens = await self._tokenize(body, api, converter, workers)
                if tokens.length > (body.count("truncate_prompt_tokens") or tokens.length):
                    raise NoTokensError(TokenizeReason.TRUNCATED_PROMPT)
            except (NoTokensError, *MALFORMED) as error:
                self._counters.got_no_tokens(reason_for(error))
                tokens = _Tokens(b"", _capped(estimate_tokens(len(body.raw)), workers), False)
            rules = converter.tokenizer.rules
            adapter = rules.adapter_of(api, body, pool.adapter[kind])
            is_salted = SALT_FIELD in body and rules.takes_salt(api, workers[0].facts.version)
            salt = _first_salt(body) if is_salted else None
            prompt = (RenderedPrompt if tokens.spans else MemoizedPrompt)(
                _within_limit(tokens.packed, workers), adapter, salt, tokens.length
            )
            if isinstance(prompt, RenderedPrompt):
                prompt.spans = tokens.spans
            prompt.is_exact, prompt.has_stand_ins = tokens.is_exact, tokens.has_stand_ins
            prompts[kind] = prompt
        return prompts

    async def _tokenize(
        self, body: Body, api: Api, converter: ChatConverter, workers: list[Worker]
    ) -> _Tokens:
        form, tokenizer, is_large = api.prompt_form, converter.tokenizer, len(body.raw) > _INLINE_BYTES
        if form is PromptForm.UNREAD:
            estimate = estimate_audio_tokens if api.takes_form else estimate_tokens
            return _Tokens(b"", _capped(estimate(len(body.raw)), workers), is_exact=False)
        if form is PromptForm.TEXT_OR_IDS or (form is PromptForm.TEXT_OR_CHAT and _is_native(body, api)):
            return await self._tokenize_native(body, tokenizer, workers, is_large)
        request = prompt_fields(body, api)
        if form is PromptForm.CHAT:
            if (field := tokenizer.rules.token_ids_field) and request.get(field):
                return await self._tokenize_text({"prompt": request[field]}, tokenizer, workers, is_large)
            return await self._tokenize_chat(body, request, None, converter, workers, is_large)
        if form is PromptForm.TEXT or (form is PromptForm.TEXT_OR_CHAT and not _holds_chat(request, api)):
            request.pop("messages", None)
            request["prompt"] = request.pop(api.prompt_field)
            return await self._tokenize_text(request, tokenizer, workers, is_large)

        chat = await converter.to_chat(request, api, workers, is_large)
        # A conversion can decompress or repeat text.
        is_large = (
            is_large or len(chat.get("tools", ())) > _INLINE_MESSAGES or characters_in(chat) > _INLINE_BYTES
        )
        original = None
        if form is PromptForm.CONVERTED:
            original = Unconverted(api, request | tokenizer.rules.required_fields(api, body))
        return await self._tokenize_chat(body, chat, original, converter, workers, is_large)

    async def _tokenize_native(
        self, body: Body, tokenizer: ModelTokenizer, workers: list[Worker], is_large: bool
    ) -> _Tokens:
        prompt = body.get("text") or body.get(TOKEN_IDS_FIELD)
        tokens = await self._tokenize_text({"prompt": prompt}, tokenizer, workers, is_large)
        if media := next(filter(None, map(body.get, _NATIVE_MEDIA_FIELDS)), None):
            self.fallbacks[TokenizeFallback.APPROXIMATE, TokenizeReason.MEDIA] += 1
            packed = await self._threads.run(partial(stand_in_tokens, media), is_large) + tokens.packed
            return _Tokens(packed, tokens.length + STAND_IN_TOKENS, is_exact=False, has_stand_ins=True)
        return tokens

    async def _tokenize_text(
        self, request: Json, tokenizer: ModelTokenizer, workers: list[Worker], is_large: bool
    ) -> _Tokens:
        prompt, others = request["prompt"], []
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt, *others = prompt  # A batch goes where its first prompt is cached.
        if isinstance(prompt, str):
            request["prompt"] = prompt
            if is_large:
                _check_fits(request, workers)
            packed = await tokenizer.encode(request, workers, is_large)
        elif isinstance(prompt, list):
            packed = pack_tokens(prompt)
            self.sources[TokenSource.CLIENT] += 1
        else:
            raise TypeError("prompt")
        rest = sum(estimate_tokens(len(each)) if isinstance(each, str) else len(each) for each in others)
        return _Tokens(packed, len(packed) // TOKEN_BYTES + rest, is_exact=not others)

    async def _tokenize_chat(
        self,
        body: Body,
        chat: Json,
        original: Unconverted | None,
        converter: ChatConverter,
        workers: list[Worker],
        is_large: bool,
    ) -> _Tokens:
        if has_media(chat["messages"]):
            return await self._tokenize_media(body, chat, original, converter.tokenizer, workers, is_large)
        if is_large:
            _check_fits(chat, workers)
        is_large = is_large or len(chat["messages"]) > _INLINE_MESSAGES

        is_trusted = True
        if original and not converter.is_trusted(original, workers, is_large):
            if packed := await self._remote.render(original, workers):
                self._counters.asked_worker(TokenizeReason.CONVERSION)
                return _Tokens(packed, len(packed) // TOKEN_BYTES, is_exact=True)
            # Our tokens still match the cache up to the first difference.
            self.fallbacks[TokenizeFallback.APPROXIMATE, TokenizeReason.CONVERSION] += 1
            is_trusted = False
        packed = await converter.tokenizer.encode(chat, workers, is_large, original)
        return _Tokens(packed, len(packed) // TOKEN_BYTES, is_trusted)

    async def _tokenize_media(
        self,
        body: Body,
        chat: Json,
        original: Unconverted | None,
        tokenizer: ModelTokenizer,
        workers: list[Worker],
        is_large: bool,
    ) -> _Tokens:
        stand_ins = await self._threads.run(partial(with_stand_ins, chat["messages"]), is_large)
        as_text, facts = chat | {"messages": stand_ins.messages}, workers[0].facts
        _check_fits(as_text, workers)
        is_large = (
            is_large or len(stand_ins.messages) > _INLINE_MESSAGES or characters_in(as_text) > _INLINE_BYTES
        )
        ours = await tokenizer.encode(as_text, workers, is_large)
        if theirs := await self._media.render(
            body, original or Unconverted(CHAT, chat), stand_ins, ours, workers
        ):
            return _Tokens(theirs.packed, len(theirs.packed) // TOKEN_BYTES, True, spans=theirs.spans)
        self.fallbacks[TokenizeFallback.APPROXIMATE, TokenizeReason.MEDIA] += 1
        # A start of its own keeps the prompt from matching plain text, or prompts with other images.
        start = b"" if tokenizer.rules.shares_text_before_media(facts.version) else stand_ins.digests[0]
        return _Tokens(start + ours, len(ours) // TOKEN_BYTES, is_exact=False, has_stand_ins=True)

    async def as_chat(self, body: Body, api: Api, worker: Worker) -> Json:
        """The fields of the chat that the worker makes of a request to another API. Raises NoTokensError."""
        is_large = len(body.raw) > _INLINE_BYTES
        chat = await self._converter_for(worker.facts).to_chat(
            prompt_fields(body, api), api, [worker], is_large
        )
        chat.pop(FROM_RESPONSES, None)
        return chat

    def tokenizer_for(self, facts: EngineFacts) -> ModelTokenizer:
        return self._converter_for(facts).tokenizer

    def _converter_for(self, facts: EngineFacts) -> ChatConverter:
        configured = self._configured_source(facts)
        source = configured or facts.tokenizer
        key = (facts.kind, facts.base_model, source)
        if key not in self._converters:
            # A source that a worker reports is downloaded only if it has the form of a hub name.
            may_download = configured is not None or (source or "").count("/") == 1
            rules = profile_of(facts.kind).prompt_rules
            tokenizer = ModelTokenizer(
                rules, source, may_download, self._remote, self._threads, self._counters
            )
            self._converters[key] = ChatConverter(tokenizer, self._remote, self._threads)
        return self._converters[key]

    def _configured_source(self, facts: EngineFacts) -> str | None:
        for name in facts.models:
            if name in self._configured:
                return self._configured[name]
        return self._configured.get(ANY_MODEL)


def _first_salt(body: Body) -> str | None:
    """A batch goes where its first prompt is cached, and may have a salt for each."""
    salt = body.get(SALT_FIELD)
    salt = salt[0] if isinstance(salt, list) and salt else salt
    return salt if isinstance(salt, str) else None


def _is_native(body: Body, api: Api) -> bool:
    """SGLang has a form of its own on a path that vLLM has too."""
    return not body.has_any((api.prompt_field, "messages"))


def _holds_chat(request: Json, api: Api) -> bool:
    return bool(request.get("messages")) or is_conversation(request.get(api.prompt_field))


def _capped(tokens: int, workers: list[Worker]) -> int:
    """No more than the longest context among the workers."""
    if tokens <= (workers[0].facts.max_model_len or tokens) <= _MAX_TOKENS:
        return tokens  # Most prompts fit the first worker, which spares a pass over all of them.
    return min(tokens, max(worker.facts.max_model_len or _MAX_TOKENS for worker in workers), _MAX_TOKENS)


def _within_limit(packed: bytes, workers: list[Worker]) -> bytes:
    return packed[: _capped(len(packed) // TOKEN_BYTES, workers) * TOKEN_BYTES]


def _check_fits(request: Json, workers: list[Worker]) -> None:
    fewest_tokens = -(-characters_in(request) // _MAX_CHARACTERS_PER_TOKEN)
    if fewest_tokens > _capped(fewest_tokens, workers):
        raise NoTokensError(TokenizeReason.TOO_LARGE)  # The engine will refuse it anyway.
