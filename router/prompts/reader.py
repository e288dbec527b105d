"""Gives every request a `Prompt`. Where its tokens cannot be had, that holds only a guess at its length."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from events.types import EngineKind
from events.wire import pack_tokens
from router.config.settings import ANY_MODEL
from router.prompts.chat import CHAT_FIELDS, MALFORMED, Json, characters_in, cut_at_media, guess_tokens
from router.prompts.model import ModelTokenizer
from router.prompts.remote import NoTokensError, RemoteTokenizer
from router.proxy.body import Body
from router.workers.catalog import Offer
from router.workers.facts import EngineFacts, release_of
from router.workers.fleet import Fleet
from state.keys import Prompt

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

    @property
    def settled(self) -> bool:
        return all(tokenizer.settled for tokenizer in self._tokenizers.values())

    def follow_fleet(self) -> None:
        """Load a tokenizer for each model that has appeared, drop the unused, and pass on their warnings."""
        for tokenizer in self._tokenizers.values():
            tokenizer.workers = []
        for worker in self._fleet.workers:
            if worker.ranks:
                tokenizer = self._tokenizer(worker.facts)
                tokenizer.workers.append(worker)
                worker.warn("tokenizer", tokenizer.warning)
        for key in [key for key, tokenizer in self._tokenizers.items() if not tokenizer.workers]:
            self._tokenizers.pop(key).close()

    def close(self) -> None:
        for tokenizer in self._tokenizers.values():
            tokenizer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def read(self, body: Body, is_chat: bool, offer: Offer) -> dict[EngineKind, Prompt]:
        """One prompt for each kind of engine on offer, since their chat rules differ. Never raises."""
        prompts = {}
        for kind, workers in offer.workers.items():
            limit = _token_limit(workers[0].facts)
            try:
                if len(body.raw) > _INLINE_BYTES and any(map(body.is_too_complex, ("prompt", *CHAT_FIELDS))):
                    raise NoTokensError("too_large")
                ids, length = await (self._read_chat if is_chat else self._read_text)(body, kind, offer)
                _check_not_truncated(body, length)
                tokens = pack_tokens(ids[:limit])
            except (NoTokensError, *MALFORMED) as error:
                self._count(
                    "none", error.args[0] if isinstance(error, NoTokensError) else "unreadable_request"
                )
                tokens, length = b"", min(guess_tokens(len(body.raw)), limit)
            adapter = offer.adapter[kind] or (body.text("lora_path") if kind is EngineKind.SGLANG else None)
            prompts[kind] = Prompt(tokens, adapter, body.text("cache_salt"), length)
        return prompts

    async def _read_text(self, body: Body, kind: EngineKind, offer: Offer) -> tuple[list[int], int]:
        prompt, others = body.get("prompt"), []
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt, *others = prompt  # A batch goes where its first prompt is cached.
        if isinstance(prompt, str):
            ids = await self._encode(
                {**_fields(body, "add_special_tokens"), "prompt": prompt}, body, kind, offer
            )
        else:
            ids = self._given(prompt)
        rest = sum(guess_tokens(len(each)) if isinstance(each, str) else len(each) for each in others)
        return ids, len(ids) + rest

    async def _read_chat(self, body: Body, kind: EngineKind, offer: Offer) -> tuple[list[int], int]:
        if kind is EngineKind.SGLANG and body.get("input_ids"):
            ids = self._given(body.get("input_ids"))
            return ids, len(ids)
        request = _fields(body, *CHAT_FIELDS)
        request["messages"], cut_tokens = cut_at_media(request["messages"])
        if not cut_tokens:
            ids = await self._encode(request, body, kind, offer)
            return ids, len(ids)
        request.pop("continue_final_message", None)
        ids = await self._encode(request, body, kind, offer)
        release = release_of(offer.workers[kind][0].facts.version) or (1,)
        # From 1.0, SGLang salts a whole request with its images.
        salted = kind is EngineKind.SGLANG and release >= (1,)
        return [] if salted else ids[:-_CLOSING_TOKENS], len(ids) + cut_tokens

    def _given(self, ids: Any) -> list[int]:
        if not isinstance(ids, list):
            raise TypeError("prompt")
        self._count("client", "")
        return ids

    async def _encode(self, request: Json, body: Body, kind: EngineKind, offer: Offer) -> list[int]:
        workers = offer.workers[kind]
        if len(body.raw) > _INLINE_BYTES and characters_in(
            request
        ) > _MOST_CHARACTERS_PER_TOKEN * _token_limit(workers[0].facts):
            raise NoTokensError("too_large")  # The engine is about to refuse it.
        is_large = len(body.raw) > _INLINE_BYTES or len(request.get("messages", ())) > _INLINE_MESSAGES
        return await self._tokenizer(workers[0].facts).encode(request, workers, is_large)

    def _count(self, source: str, reason: str) -> None:
        self.sources[source] += 1
        if reason:
            self.fallbacks["load_only" if source == "none" else source, reason] += 1

    def _tokenizer(self, facts: EngineFacts) -> ModelTokenizer:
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


def _fields(body: Body, *keys: str) -> Json:
    fields = {key: value for key in keys if (value := body.get(key)) is not None}
    for flag in fields.keys() & _FLAGS:  # The engines read "false" and 0 as false.
        fields[flag] = msgspec.convert(fields[flag], bool, strict=False)
    return fields


def _token_limit(facts: EngineFacts) -> int:
    return min(facts.max_model_len or _MAX_TOKENS, _MAX_TOKENS)


def _check_not_truncated(body: Body, length: int) -> None:
    if length > (body.count("truncate_prompt_tokens") or length):
        raise NoTokensError("truncated_prompt")
