"""Reads a streamed completion or chat reply into its request's outcome."""

from typing import Any

import msgspec

from kvrouter.simulator.loadgen.outcome import TIERS, Outcome

_MAX_LINE_BYTES = 16 * 2**20
_MAX_MESSAGE = 300


class ReplyError(Exception):
    """The server's answer is a refusal, or makes no sense."""


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _SglangExtension(msgspec.Struct):
    cached_tokens_details: dict[str, int | str | None] | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _SglangExtension | None = None
    error: Any = None
    object: str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class StreamReader:
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._partial = b""
        self._finished = False
        self._usage = _Usage()

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _MAX_LINE_BYTES:
            raise ReplyError("an event of the stream is too large")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                self._read_event(payload, now)

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        outcome, usage = self._outcome, self._usage
        if outcome.first_token_s is None:
            raise ReplyError("the reply streamed no tokens")
        if not self._finished:
            raise ReplyError("the stream ended early")
        outcome.prompt_tokens = usage.prompt_tokens or outcome.prompt_tokens
        outcome.output_tokens = usage.completion_tokens or outcome.output_tokens
        if usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens is not None:
            outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens
            outcome.cached_is_predicted = False

    def _read_event(self, payload: bytes, now: float) -> None:
        if payload == b"[DONE]":
            self._finished = True
            return
        try:
            event = _decode_event(payload)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise ReplyError("an event of the stream is not in OpenAI's format") from None
        if event.error or event.object == "error":
            raise ReplyError(f"error in the stream: {error_message(payload)}")
        if event.choices:
            self._read_choice(event.choices[0], now)
        self._usage = event.usage or self._usage
        if event.sglext and (tiers := event.sglext.cached_tokens_details):
            counts = ((tier, tiers.get(tier)) for tier in TIERS)
            self._outcome.cached_by_tier = {tier: count for tier, count in counts if isinstance(count, int)}

    def _read_choice(self, choice: _Choice, now: float) -> None:
        outcome, delta = self._outcome, choice.delta
        self._finished = self._finished or choice.finish_reason is not None
        # A chat's opening event names the role, and some servers send it before the prefill.
        is_token = (
            not delta or delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
        )
        if is_token or (self._finished and outcome.first_token_s is None):
            if outcome.first_token_s is None:
                outcome.first_token_s = now
            outcome.end_s = now
            outcome.output_tokens += 1


def error_message(body: bytes) -> str:
    """The message of an error reply, on one short line."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key) or found
    return "".join(filter(str.isprintable, " ".join(str(found).split())[:_MAX_MESSAGE]))
