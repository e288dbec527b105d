"""Reads a reply's `usage` in any of our APIs, and corrects its cache hit."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from router.proxy.errors import UNREADABLE

_NULL = Raw(b"null")
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class Usage(Struct):
    prompt_tokens: int
    cached_tokens: int | None
    """None if the engine does not say. Some leave out a 0."""
    output_tokens: int | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class Figures(Struct):
    """The `usage` object, with the names of all the APIs."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def usage(self) -> Usage | None:
        prompt = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        if prompt is None:
            return None
        details = self.prompt_tokens_details or self.input_tokens_details
        # Anthropic's input_tokens leaves out what was read from the cache or written to it.
        prompt += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        cached = details.cached_tokens if details else self.cache_read_input_tokens
        return Usage(prompt, cached, self.completion_tokens or self.output_tokens)


class _Inner(Struct):
    usage: Figures | None = None


class _Payload(_Inner):
    response: _Inner | None = None
    message: _Inner | None = None


_decode_payload = msgspec.json.Decoder(_Payload).decode


def read_usage(payload: bytes) -> Usage | None:
    """`payload` is a whole reply, or the data of one event."""
    try:
        outer = _decode_payload(payload)
    except UNREADABLE:
        return None
    figures = (outer.response or outer.message or outer).usage
    return figures.usage() if figures else None


def with_hit(payload: bytes, cached_tokens: int) -> bytes:
    """A payload whose usage reports a hit, with that hit replaced. Other values stay byte for byte."""
    try:
        return _with_hit(payload, cached_tokens)
    except (*UNREADABLE, LookupError, TypeError):
        return payload  # No engine that we know writes usage like this.


def _with_hit(payload: bytes, cached_tokens: int) -> bytes:
    fields: dict[str, Any] = _decode_fields(payload)
    if inner := next((key for key in ("response", "message") if fields.get(key, _NULL) != _NULL), None):
        fields[inner] = Raw(_with_hit(bytes(fields[inner]), cached_tokens))
        return msgspec.json.encode(fields)
    usage = fields["usage"] = msgspec.json.decode(fields["usage"])
    if details := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
        details["cached_tokens"] = cached_tokens
        if details.get("cached_tokens_per_turn"):
            details["cached_tokens_per_turn"][0] = cached_tokens
    else:
        uncached = usage["input_tokens"] + usage["cache_read_input_tokens"] - cached_tokens
        if uncached < 0:
            usage["cache_creation_input_tokens"] += uncached
        usage |= {"input_tokens": max(0, uncached), "cache_read_input_tokens": cached_tokens}
    return msgspec.json.encode(fields)
