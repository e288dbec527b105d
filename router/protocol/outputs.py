"""Reads how much output a reply or an event carries, and why it ended, in any of our APIs."""

from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.router.http.errors import UNREADABLE

_REASONS = {
    "stop": ("stop", "end_turn", "stop_sequence", "completed"),
    "length": ("length", "max_tokens", "max_output_tokens", "incomplete"),
    "tool_calls": ("tool_calls", "tool_use", "function_call"),
    "content_filter": ("content_filter", "refusal"),
    "abort": ("abort", "cancelled"),
    "error": ("error", "failed"),
}
_REASON_OF_WORD = {word: reason for reason, words in _REASONS.items() for word in words}
_CALLS = ("function_call", "custom_tool_call")


class _Choice(Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Item(Struct):
    type: str | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Usage(Struct):
    output_tokens: int | None = None


class _Counted(Struct):
    usage: _Usage


class Output(Struct):
    type: str | None = None
    choices: list[_Choice] | None = None
    delta: str | dict[str, Any] | None = None
    stop_reason: str | None = None
    status: str | None = None
    incomplete_details: _Incomplete | None = None
    output: list[_Item] | None = None
    response: "Output | None" = None

    @property
    def pieces(self) -> int:
        """Of an event. An engine sends one for each token, unless it falls behind or speculates."""
        if self.choices:
            return sum(1 for choice in self.choices if choice.text or _says_something(choice.delta))
        return int(bool(self.delta) and self.type != "message_delta")

    @property
    def finish_reasons(self) -> list[str]:
        """One for each choice that ends here, in the words of the chat API."""
        if self.choices:
            words = [choice.finish_reason for choice in self.choices]
        elif isinstance(self.delta, dict):
            words = [self.delta.get("stop_reason")]
        else:
            words = [self.stop_reason or (self.response or self)._ending()]
        return [_REASON_OF_WORD.get(str(word), "other") for word in words if word]

    def _ending(self) -> str | None:
        if self.status in ("queued", "in_progress"):
            return None
        if self.status == "completed" and any(item.type in _CALLS for item in self.output or ()):
            return "tool_calls"
        return (self.incomplete_details and self.incomplete_details.reason) or self.status


_decode = msgspec.json.Decoder(Output).decode
_decode_counted = msgspec.json.Decoder(_Counted).decode


def read_output(payload: bytes) -> Output:
    try:
        return _decode(payload)
    except UNREADABLE:
        return Output()


def output_tokens_in(payload: bytes) -> int | None:
    """SGLang ends a stream of /v1/messages with a usage that has no other figure."""
    try:
        return _decode_counted(payload).usage.output_tokens
    except UNREADABLE:
        return None


def _says_something(delta: dict[str, Any] | None) -> bool:
    return delta is not None and any(value for key, value in delta.items() if key != "role")
