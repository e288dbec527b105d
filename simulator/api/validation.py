"""Turns a request body into sequences, or refuses it as the real engine would."""

import re
from dataclasses import replace
from typing import Any

from kvrouter.simulator.api.chat import chat_prompt
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.prompt import Prompt
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.http.body import Body
from kvrouter.simulator.http.errors import ApiError, bad_parameter
from kvrouter.simulator.tokenizer import VOCABULARY_LIMIT, encode

DEFAULT_COMPLETION_TOKENS = 16
DEFAULT_CHAT_TOKENS = 32
MAX_SEQUENCES = 1024
# SGLang's longest prompt falls this far short of its context length.
_SGLANG_RESERVED_TOKENS = 6
_SGLANG_SEED_STRIDE = 0x9E3779B97F4A7C15
_VLLM_SALT = re.compile(r"[^@/\\\0]{1,128}")


def sequences_for(body: Body, config: EngineConfig, *, chat: bool) -> list[Sequence]:
    """One sequence per choice of the reply, in the order of their indices."""
    is_vllm = config.kind == "vllm"
    if is_vllm:
        _check_vllm_fields(body)
    adapter = adapter_for(body, config)
    if chat and not is_vllm and body.stream and body.return_token_ids:
        raise ApiError("return_token_ids is not supported with streaming on /v1/chat/completions.")
    prompts = [_chat_prompt(body, config)] if chat else _completion_prompts(body)
    if len(prompts) * (body.n or 1) > MAX_SEQUENCES:
        raise ApiError(f"A request may ask for at most {MAX_SEQUENCES} choices.")
    max_tokens = _max_tokens(body, config, prompts, chat=chat)
    return [
        Sequence(
            replace(prompt, adapter=adapter, salt=_salt(body, prompt, config)),
            min(max_tokens, config.longest_sequence - len(prompt.tokens)),
            sample,
            seed=None if is_vllm else _sglang_seed(body, sample),
            reads_cache=not is_vllm or body.prompt_logprobs is None,
            announces_hits=is_vllm and (body.vllm_xargs or {}).get("kv_cache_report_mode") == "full",
        )
        for prompt in prompts
        for sample in range(body.n or 1)
    ]


def adapter_for(body: Body, config: EngineConfig) -> str | None:
    if config.kind == "sglang":
        # SGLang serves any model name, and takes only what follows a colon for an adapter.
        adapter = (body.model or "").partition(":")[2] or body.lora_path
        if adapter and adapter not in config.adapters:
            raise ApiError(f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter or None
    if body.model in config.adapters:
        return body.model
    if body.model and body.model != config.model:
        message = f"The model `{body.model}` does not exist. Valid aliases: {config.model}."
        raise ApiError(message, 404, param="model")
    return None


def pinned_rank(header: str | None, body: Body, config: EngineConfig) -> int | None:
    is_vllm = config.kind == "vllm"
    rank = None if is_vllm else body.routed_dp_rank
    try:
        rank = rank if header is None else int(header)
    except ValueError:
        if not is_vllm:
            raise ApiError(f"Invalid X-Data-Parallel-Rank header: {header!r} is not an integer") from None
    if rank is None or 0 <= rank < config.ranks:
        return rank
    if is_vllm:
        raise ApiError(f"data_parallel_rank {rank} is out of range [0, {config.ranks}).")
    raise ApiError(f"routed_dp_rank={rank} out of range [0, {config.ranks})")


def _check_vllm_fields(body: Body) -> None:
    if body.stream_options is not None and not body.stream:
        raise bad_parameter("Stream options can only be defined when `stream=True`.", "stream_options")
    if body.cache_salt == "":
        raise bad_parameter("Parameter 'cache_salt' must be a non-empty string if provided.", "cache_salt")
    if body.cache_salt and not _VLLM_SALT.fullmatch(body.cache_salt):
        message = (
            "Parameter 'cache_salt' must be at most 128 characters and must not contain '@', '/' or NUL."
        )
        raise bad_parameter(message, "cache_salt")


def _chat_prompt(body: Body, config: EngineConfig) -> Prompt:
    """vLLM takes token ids in the place of messages. It silently ignores them if it is old, or sees media."""
    rendered = chat_prompt(body, config.kind, config.builtin_encoder)
    given = (body.kv_transfer_params or {}).pop("prompt_token_ids", None)
    is_used = (
        given is not None and config.kind == "vllm" and config.release >= (0, 32) and not rendered.images
    )
    return Prompt(_tokens(given)) if is_used else rendered


def _completion_prompts(body: Body) -> list[Prompt]:
    prompts: Any = body.prompt if body.is_batch else [body.prompt]
    return [Prompt(_tokens(prompt)) for prompt in prompts]


def _salt(body: Body, prompt: Prompt, config: EngineConfig) -> str | None:
    """From 1.0, SGLang keeps the blocks of prompts with images apart from those of all others."""
    if prompt.images and config.kind == "sglang" and config.release >= (1,):
        return f"sglang-mm:{body.cache_salt or ''}"
    return body.cache_salt or None


def _sglang_seed(body: Body, sample: int) -> int | None:
    return None if body.seed is None else (body.seed + sample * _SGLANG_SEED_STRIDE) % 2**64


def _tokens(prompt: Any) -> list[int]:
    if not prompt:
        raise bad_parameter("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
    if isinstance(prompt, str):
        return encode(prompt)
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise bad_parameter("A prompt must be a string or a list of token ids.", "prompt")
    for token in (max(prompt), min(prompt)):
        if not 0 <= token < VOCABULARY_LIMIT:
            raise ApiError(f"Token id {token} is out of vocabulary")
    return prompt


def _max_tokens(body: Body, config: EngineConfig, prompts: list[Prompt], *, chat: bool) -> int:
    asked = body.max_completion_tokens if chat and body.max_completion_tokens is not None else body.max_tokens
    lengths = [len(prompt.tokens) for prompt in prompts]
    if min(lengths) == 0:
        raise ApiError("The decoder prompt cannot be empty")
    if config.kind == "vllm":
        _check_vllm_lengths(max(lengths), asked, config, chat=chat)
    else:
        _check_sglang_lengths(max(lengths), asked, config)
    least = body.min_tokens or 0
    if asked is None:
        # A real chat has no limit of its own, so `min_tokens` cannot be above it.
        asked = max(DEFAULT_CHAT_TOKENS, least) if chat else DEFAULT_COMPLETION_TOKENS
    if asked < 1:
        raise bad_parameter(f"max_tokens must be at least 1, got {asked}.", "max_tokens", asked)
    if least > asked:
        raise ApiError(f"min_tokens must be less than or equal to max_tokens={asked}, got {least}.")
    return asked


def _check_vllm_lengths(length: int, asked: int | None, config: EngineConfig, *, chat: bool) -> None:
    if asked is not None and asked > config.max_model_len:
        message = (
            f"max_tokens={asked} cannot be greater than max_model_len={config.max_model_len}. "
            "Please request fewer output tokens."
        )
        raise bad_parameter(message, "max_tokens", asked)
    limit = config.longest_sequence
    if length >= limit:
        # vLLM stops tokenizing text one token past the limit.
        qualifier, count = ("at least ", limit + 1) if chat and length > limit else ("", length)
        message = (
            f"This model's maximum context length is {limit} tokens. However, your prompt contains "
            f"{qualifier}{count} input tokens, which exceeds this limit even without any output tokens. "
            "Please reduce the length of the input prompt."
        )
        raise bad_parameter(message, "input_tokens", count)


def _check_sglang_lengths(length: int, asked: int | None, config: EngineConfig) -> None:
    limit = config.longest_sequence - _SGLANG_RESERVED_TOKENS
    if length > limit:
        raise ApiError(
            f"Input length ({length} tokens) exceeds the maximum allowed length ({limit} tokens). "
            f"This model's maximum context length is {limit} tokens on this server. "
            "Use a shorter input or enable --allow-auto-truncate."
        )
    if asked is not None and length + asked > config.max_model_len:
        raise ApiError(
            "Requested token count exceeds the model's maximum context length of "
            f"{config.max_model_len} tokens. You requested a total of {length + asked} tokens."
        )
