"""Gives every request a `Prompt`. Where its tokens cannot be had, that holds only a guess at its length."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec

from events.types import TOKEN_BYTES, EngineKind, pack_tokens
from router.config.settings import ANY_MODEL
from router.prompts import embeddings_api, messages_api, responses_api
from router.prompts.chat import CHAT_FIELDS, MALFORMED, Json, characters_in, cut_at_media, guess_tokens
from router.prompts.model import ModelTokenizer
from router.prompts.recurring import RecurringPrompt
from router.prompts.remote import NoTokensError, RemoteTokenizer
from router.prompts.traits import Traits
from router.proxy.body import Body
from router.workers.catalog import Catalog, Offer
from router.workers.facts import EngineFacts, release_of
from router.workers.fleet import Fleet
from router.workers.worker import Worker
from state.keys import Prompt

_CONVERTERS = {"responses": responses_api, "messages": messages_api, "embeddings": embeddings_api}
_FIELDS = {
    "completions": ("prompt",),
    "chat": CHAT_FIELDS,
    **{api: converter.FIELDS for api, converter in _CONVERTERS.items()},
}
_INLINE_BYTES = 128 * 1024
_INLINE_MESSAGES = 128
_MAX_TOKENS = 2**20
# After the last text before an image, our rendering closes the message and the engine's does not.
_CLOSING_TOKENS = 16
_MOST_CHARACTERS_PER_TOKEN = 16
_FLAGS = ("add_generation_prompt", "continue_final_message", "add_special_tokens")

_TokenizerKey = tuple[EngineKind, str, str | None]


class PromptReader:
    def __init__(self, fleet: Fleet, configured: dict[str, str]) -> None:
        self.sources: Counter[str] = Counter()
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self._fleet = fleet
        self._configured = configured
        self._remote = RemoteTokenizer(fleet)
        self._threads = ThreadPoolExecutor(2, "tokenize")
        self._tokenizers: dict[_TokenizerKey, ModelTokenizer] = {}
        self._followed: Catalog | None = None
        self._warnings: dict[_TokenizerKey, str | None] = {}

    @property
    def settled(self) -> bool:
        return all(tokenizer.settled for tokenizer in self._tokenizers.values())

    def follow_fleet(self) -> None:
        """Load a tokenizer for each model that has appeared, drop the unused, and pass on their warnings."""
        warnings = {key: tokenizer.warning for key, tokenizer in self._tokenizers.items()}
        if self._fleet.catalog is self._followed and warnings == self._warnings:
            return
        self._followed, self._warnings = self._fleet.catalog, warnings
        for tokenizer in self._tokenizers.values():
            tokenizer.workers = []
        for worker in self._fleet.workers:
            if worker.ranks:
                tokenizer = self.tokenizer_for(worker.facts)
                tokenizer.workers.append(worker)
                worker.warn("tokenizer", tokenizer.warning)
        for key in [key for key, tokenizer in self._tokenizers.items() if not tokenizer.workers]:
            self._tokenizers.pop(key).close()

    def close(self) -> None:
        for tokenizer in self._tokenizers.values():
            tokenizer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, body: Body, api: str, offer: Offer) -> dict[EngineKind, Prompt]:
        """One prompt for each kind of engine on offer, since their chat rules differ. Never raises."""
        prompts: dict[EngineKind, Prompt] = {}
        for kind, workers in offer.workers.items():
            limit = _token_limit(workers[0].facts)
            try:
                tokens, length = await self._read(body, api, workers)
                _check_not_truncated(body, length)
            except (NoTokensError, *MALFORMED) as error:
                self._count(
                    "none", error.args[0] if isinstance(error, NoTokensError) else "unreadable_request"
                )
                tokens, length = b"", min(guess_tokens(len(body.raw)), limit)
            adapter, salt = offer.adapter[kind], body.text("cache_salt")
            if kind is EngineKind.SGLANG:  # It does not take each field on each route.
                adapter = adapter or (None if api in ("responses", "messages") else body.text("lora_path"))
                salt = None if api == "embeddings" else salt
            prompts[kind] = RecurringPrompt(tokens[: limit * TOKEN_BYTES], adapter, salt, length)
        return prompts

    async def _read(self, body: Body, api: str, workers: list[Worker]) -> tuple[bytes, int]:
        """The packed tokens that can match, and the length of the whole prompt."""
        facts = workers[0].facts
        is_large = len(body.raw) > _INLINE_BYTES
        if is_large and any(map(body.is_too_complex, _FIELDS[api])):
            raise NoTokensError("too_large")
        if api == "completions":
            return await self._read_text(body.get("prompt"), body, workers)
        if api == "embeddings" and not (
            body.get("messages") or embeddings_api.is_conversation(body.get("input"))
        ):
            return await self._read_text(body.get("input"), body, workers)
        if api == "chat" and facts.kind is EngineKind.SGLANG and body.get("input_ids"):
            return await self._read_text(body.get("input_ids"), body, workers)

        request = _fields(body, *_FIELDS[api])
        if api != "chat":
            tokenizer = self.tokenizer_for(facts)
            convert = partial(as_chat, request, api, facts.kind, tokenizer.traits)
            request = await tokenizer.in_thread(convert) if is_large else convert()
            # A conversion can unpack or repeat text.
            is_large = (
                is_large
                or len(request.get("tools", ())) > _INLINE_MESSAGES
                or characters_in(request) > _INLINE_BYTES
            )
        return await self._read_chat(request, workers, is_large)

    async def _read_text(self, prompt: Any, body: Body, workers: list[Worker]) -> tuple[bytes, int]:
        others = []
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt, *others = prompt  # A batch goes where its first prompt is cached.
        if isinstance(prompt, str):
            tokens = await self._encode(
                {**_fields(body, "add_special_tokens"), "prompt": prompt},
                workers,
                len(body.raw) > _INLINE_BYTES,
            )
        elif isinstance(prompt, list):
            tokens = pack_tokens(prompt)
            self._count("client", "")
        else:
            raise TypeError("prompt")
        rest = sum(guess_tokens(len(each)) if isinstance(each, str) else len(each) for each in others)
        return tokens, len(tokens) // TOKEN_BYTES + rest

    async def _read_chat(self, request: Json, workers: list[Worker], is_large: bool) -> tuple[bytes, int]:
        request["messages"], cut_tokens = cut_at_media(request["messages"])
        if cut_tokens:
            request.pop("continue_final_message", None)
        tokens = await self._encode(request, workers, is_large)
        length = len(tokens) // TOKEN_BYTES + cut_tokens
        if not cut_tokens:
            return tokens, length
        facts = workers[0].facts
        # From 1.0, SGLang salts a whole request with its images.
        salted = facts.kind is EngineKind.SGLANG and (release_of(facts.version) or (1,)) >= (1,)
        return b"" if salted else tokens[: -_CLOSING_TOKENS * TOKEN_BYTES], length

    async def _encode(self, request: Json, workers: list[Worker], is_large: bool) -> bytes:
        facts = workers[0].facts
        if is_large and characters_in(request) > _MOST_CHARACTERS_PER_TOKEN * _token_limit(facts):
            raise NoTokensError("too_large")  # The engine is about to refuse it.
        is_large = is_large or len(request.get("messages", ())) > _INLINE_MESSAGES
        return await self.tokenizer_for(facts).encode(request, workers, is_large)

    def _count(self, source: str, reason: str) -> None:
        self.sources[source] += 1
        if reason:
            self.fallbacks["load_only" if source == "none" else source, reason] += 1

    def tokenizer_for(self, facts: EngineFacts) -> ModelTokenizer:
        given = next(
            (self._configured[name] for name in (*facts.models, ANY_MODEL) if name in self._configured), None
        )
        source = given or facts.tokenizer
        key = (facts.kind, facts.base_model, source)
        if key not in self._tokenizers:
            # A worker's word is looked up on the hub only if it has the form of a hub name.
            may_download = given is not None or (source or "").count("/") == 1
            self._tokenizers[key] = ModelTokenizer(
                facts.kind, source, may_download, self._remote, self._threads, self._count
            )
        return self._tokenizers[key]


def as_chat(request: Json, api: str, kind: EngineKind, traits: Traits) -> Json:
    converted = _CONVERTERS[api].to_chat(request, kind, traits)
    return {key: value for key, value in converted.items() if value is not None}


def _fields(body: Body, *keys: str) -> Json:
    fields = body.only(keys)
    for flag in fields.keys() & _FLAGS:  # The engines read "false" and 0 as false.
        fields[flag] = msgspec.convert(fields[flag], bool, strict=False)
    return fields


def _token_limit(facts: EngineFacts) -> int:
    return min(facts.max_model_len or _MAX_TOKENS, _MAX_TOKENS)


def _check_not_truncated(body: Body, length: int) -> None:
    if length > (body.count("truncate_prompt_tokens") or length):
        raise NoTokensError("truncated_prompt")
