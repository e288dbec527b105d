"""Gives every request a `Prompt`. Where its tokens cannot be had, that holds only a guess at its length."""

from collections import Counter
from typing import NamedTuple

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import TOKEN_BYTES, pack_tokens
from kvrouter.router.config.settings import ANY_MODEL
from kvrouter.router.engines.facts import EngineFacts, release_of
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.protocol.body import Body
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.chat import Json, characters_in, cut_at_media, guess_tokens
from kvrouter.router.tokenize.conversion import Converter
from kvrouter.router.tokenize.embeddings_api import is_conversation
from kvrouter.router.tokenize.errors import MALFORMED, NoTokensError
from kvrouter.router.tokenize.fields import prompt_fields
from kvrouter.router.tokenize.model import ModelTokenizer
from kvrouter.router.tokenize.recurring import RecurringPrompt
from kvrouter.router.tokenize.remote import Original, RemoteTokenizer
from kvrouter.router.tokenize.threads import Threads
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Worker
from kvrouter.state.index.keys import Prompt

_UNPACED_BYTES = 16 * 1024
_INLINE_BYTES = 128 * 1024
_INLINE_MESSAGES = 128
_MAX_TOKENS = 2**20
# After the last text before an image, our rendering closes the message and the engine's does not.
_CLOSING_TOKENS = 16
_MOST_CHARACTERS_PER_TOKEN = 16

_ModelKey = tuple[str, str, str | None]


class _Tokens(NamedTuple):
    packed: bytes
    """Those that can match."""
    length: int
    is_exact: bool


class PromptReader:
    def __init__(self, fleet: Fleet, configured: dict[str, str]) -> None:
        self.sources: Counter[str] = Counter()
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self._fleet = fleet
        self._configured = configured
        self._slicer = TimeSlicer()
        self._remote = RemoteTokenizer(fleet, self._slicer)
        self._threads = Threads()
        self._converters: dict[_ModelKey, Converter] = {}
        self._followed: Catalog | None = None
        self._warnings: dict[_ModelKey, tuple[str | None, str | None]] = {}

    @property
    def settled(self) -> bool:
        return all(each.tokenizer.settled for each in self._converters.values())

    def follow_fleet(self) -> None:
        """Load a tokenizer for each model that has appeared, drop the unused, and pass on their warnings."""
        warnings = {key: (each.tokenizer.warning, each.warning) for key, each in self._converters.items()}
        if self._fleet.catalog is self._followed and warnings == self._warnings:
            return
        self._followed, self._warnings = self._fleet.catalog, warnings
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

    async def read(self, body: Body, api: str, pool: ModelPool) -> dict[str, Prompt]:
        """One prompt for each kind of engine on offer, since their chat rules differ. Never raises."""
        prompts: dict[str, Prompt] = {}
        for kind, workers in pool.workers.items():
            if len(body.raw) > _UNPACED_BYTES:
                await (
                    self._slicer.pause()
                )  # Each takes milliseconds, and a burst would take them all at once.
            limit = _token_limit(workers)
            try:
                tokens = await self._read(body, api, workers)
                _check_not_truncated(body, tokens.length)
            except (NoTokensError, *MALFORMED) as error:
                self._count(
                    "none", error.args[0] if isinstance(error, NoTokensError) else "unreadable_request"
                )
                tokens = _Tokens(b"", min(guess_tokens(len(body.raw)), limit), is_exact=False)
            adapter, salt = pool.adapter[kind], body.text("cache_salt")
            if kind == "sglang":  # It does not take each field on each route.
                adapter = adapter or (None if api in ("responses", "messages") else body.text("lora_path"))
                salt = None if api == "embeddings" else salt
            prompts[kind] = RecurringPrompt(
                tokens.packed[: limit * TOKEN_BYTES], adapter, salt, tokens.length
            )
            prompts[kind].is_exact = tokens.is_exact
        return prompts

    async def _read(self, body: Body, api: str, workers: list[Worker]) -> _Tokens:
        facts, request = workers[0].facts, prompt_fields(body, api)
        is_large = len(body.raw) > _INLINE_BYTES
        if api == "completions":
            return await self._read_text(request, workers, is_large)
        if api == "embeddings" and not (request.get("messages") or is_conversation(request.get("input"))):
            request.pop("messages", None)
            request["prompt"] = request.pop("input")
            return await self._read_text(request, workers, is_large)
        if api == "chat" and facts.kind == "sglang" and request.get("input_ids"):
            return await self._read_text({"prompt": request["input_ids"]}, workers, is_large)
        if api == "chat":
            return await self._read_chat(request, None, workers, is_large)

        chat = await self._converter_for(facts).to_chat(request, api, workers, is_large)
        # A conversion can unpack or repeat text.
        is_large = (
            is_large or len(chat.get("tools", ())) > _INLINE_MESSAGES or characters_in(chat) > _INLINE_BYTES
        )
        if api == "messages":  # Its render route insists on this field.
            request["max_tokens"] = body.count("max_tokens") or 1
        original = None if api == "embeddings" else Original(api, request)
        return await self._read_chat(chat, original, workers, is_large)

    async def _read_text(self, request: Json, workers: list[Worker], is_large: bool) -> _Tokens:
        prompt, others = request["prompt"], []
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt, *others = prompt  # A batch goes where its first prompt is cached.
        if isinstance(prompt, str):
            request = {**request, "prompt": prompt}
            _check_fits(request, workers, is_large)
            packed = await self.tokenizer_for(workers[0].facts).encode(request, workers, is_large)
        elif isinstance(prompt, list):
            packed = pack_tokens(prompt)
            self._count("client", "")
        else:
            raise TypeError("prompt")
        rest = sum(guess_tokens(len(each)) if isinstance(each, str) else len(each) for each in others)
        return _Tokens(packed, len(packed) // TOKEN_BYTES + rest, is_exact=not others)

    async def _read_chat(
        self, chat: Json, original: Original | None, workers: list[Worker], is_large: bool
    ) -> _Tokens:
        facts = workers[0].facts
        converter = self._converter_for(facts)
        chat["messages"], cut_tokens = cut_at_media(chat["messages"])
        if cut_tokens:
            chat.pop("continue_final_message", None)
            original = None  # A worker would fetch and process its images.
        _check_fits(chat, workers, is_large)
        is_large = is_large or len(chat["messages"]) > _INLINE_MESSAGES

        is_trusted = True
        if original and not converter.is_trusted(original, workers, is_large):
            if packed := await self._remote.render(original, workers):
                self._count("worker", "conversion")
                return _Tokens(packed, len(packed) // TOKEN_BYTES, is_exact=True)
            # Our tokens still match as far as they are right.
            self.fallbacks["approximate", "conversion"] += 1
            is_trusted = False
        packed = await converter.tokenizer.encode(chat, workers, is_large, original)
        length = len(packed) // TOKEN_BYTES + cut_tokens
        if not cut_tokens:
            return _Tokens(packed, length, is_exact=is_trusted)
        # From 1.0, SGLang salts a whole request with its images.
        salted = facts.kind == "sglang" and (release_of(facts.version) or (1,)) >= (1,)
        return _Tokens(b"" if salted else packed[: -_CLOSING_TOKENS * TOKEN_BYTES], length, is_exact=False)

    def _count(self, source: str, reason: str) -> None:
        self.sources[source] += 1
        if reason:
            self.fallbacks["load_only" if source == "none" else source, reason] += 1

    def tokenizer_for(self, facts: EngineFacts) -> ModelTokenizer:
        return self._converter_for(facts).tokenizer

    def _converter_for(self, facts: EngineFacts) -> Converter:
        given = next(
            (self._configured[name] for name in (*facts.models, ANY_MODEL) if name in self._configured), None
        )
        source = given or facts.tokenizer
        key = (facts.kind, facts.base_model, source)
        if key not in self._converters:
            # A worker's word is looked up on the hub only if it has the form of a hub name.
            may_download = given is not None or (source or "").count("/") == 1
            tokenizer = ModelTokenizer(
                facts.kind, source, may_download, self._remote, self._threads, self._count
            )
            self._converters[key] = Converter(tokenizer, self._remote, self._threads)
        return self._converters[key]


def _token_limit(workers: list[Worker]) -> int:
    return min(max(worker.facts.max_model_len or _MAX_TOKENS for worker in workers), _MAX_TOKENS)


def _check_fits(request: Json, workers: list[Worker], is_large: bool) -> None:
    if is_large and characters_in(request) > _MOST_CHARACTERS_PER_TOKEN * _token_limit(workers):
        raise NoTokensError("too_large")  # The engine is about to refuse it.


def _check_not_truncated(body: Body, length: int) -> None:
    if length > (body.count("truncate_prompt_tokens") or length):
        raise NoTokensError("truncated_prompt")
