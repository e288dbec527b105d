"""The `usage` object of every API: what its figures mean, and how to rewrite those of the cache."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from kvrouter.router.http.errors import UNREADABLE

_NULL = Raw(b"null")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_ANTHROPIC_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Usage(Struct):
    prompt_tokens: int
    cached_tokens: int | None
    """None if the engine does not report it. Some engines leave it out when it is 0."""
    output_tokens: int | None = None
    written_tokens: int | None = None
    """Prompt tokens that the request added to the cache, if the engine reports it."""


class _Details(Struct):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None
    cache_write_tokens: int | None = None

    @property
    def written_tokens(self) -> int | None:
        return self.cache_write_tokens if self.created_cache_tokens is None else self.created_cache_tokens


class Figures(Struct):
    """The `usage` object as it is sent, with the field names of all the APIs."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def generated_tokens(self) -> int | None:
        return self.completion_tokens or self.output_tokens

    def usage(self) -> Usage | None:
        """None without the prompt's length."""
        prompt = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        if prompt is None:
            return None
        details = self.prompt_tokens_details or self.input_tokens_details
        # Anthropic's input_tokens leaves out what was read from the cache or written to it.
        prompt += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        written = details.written_tokens if details else self.cache_creation_input_tokens
        return Usage(prompt, cached, self.generated_tokens, written)


def with_hit(payload: bytes, cached_tokens: int | None, written_tokens: int | None = None) -> bytes:
    """Replaces the cache figures that a payload's usage has, and removes those given as None.

    Values outside `usage` stay byte for byte.
    """
    try:
        return _with_hit(payload, cached_tokens, written_tokens)
    except (*UNREADABLE, LookupError, TypeError):
        return payload  # No engine that we know writes usage like this.


def _with_hit(payload: bytes, cached: int | None, written: int | None) -> bytes:
    fields: dict[str, Any] = _decode_fields(payload)
    if inner := next((key for key in ("response", "message") if fields.get(key, _NULL) != _NULL), None):
        fields[inner] = Raw(_with_hit(bytes(fields[inner]), cached, written))
        return msgspec.json.encode(fields)
    usage = fields["usage"] = msgspec.json.decode(fields["usage"])
    if name := next((key for key in _DETAILS if usage.get(key)), None):
        _replace_details(usage[name], cached, written)
        if all(value is None for value in usage[name].values()):
            del usage[name]
    else:
        prompt = usage["input_tokens"] + sum(usage.get(key) or 0 for key in _ANTHROPIC_CACHE)
        _replace(usage, dict(zip(_ANTHROPIC_CACHE, (cached, written), strict=True)))
        usage["input_tokens"] = max(0, prompt - sum(usage.get(key) or 0 for key in _ANTHROPIC_CACHE))
    return msgspec.json.encode(fields)


def _replace_details(details: dict[str, Any], cached: int | None, written: int | None) -> None:
    # A response that runs built-in tools sums over its turns, and only the first was handed off.
    turns = details.get("cached_tokens_per_turn") or []
    if turns and cached is None:
        del details["cached_tokens_per_turn"]
    elif turns:
        turns[0] = cached
        cached = sum(turns)
    if len(turns) > 1 and written is not None:
        written += details.get("cache_write_tokens") or 0
    _replace(
        details, {"cached_tokens": cached, "created_cache_tokens": written, "cache_write_tokens": written}
    )


def _replace(figures: dict[str, Any], true_figures: dict[str, int | None]) -> None:
    for name, value in true_figures.items():
        if figures.get(name) is None:
            continue
        if value is None:
            del figures[name]
        else:
            figures[name] = value
