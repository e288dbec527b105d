"""Decodes what an engine sends: a whole reply, or the payload of one stream event, in any API."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct, field

from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.usage import Figures, Usage

# Each finish reason that we report, and the words that the APIs have for it.
_FINISH_REASONS = {
    "stop": ("stop", "end_turn", "stop_sequence", "completed"),
    "length": ("length", "max_tokens", "max_output_tokens", "incomplete"),
    "tool_calls": ("tool_calls", "tool_use", "function_call"),
    "content_filter": ("content_filter", "refusal"),
    "abort": ("abort", "cancelled"),
    "error": ("error", "failed"),
}
_REASON_OF_WORD = {word: reason for reason, words in _FINISH_REASONS.items() for word in words}
_TOOL_CALL_ITEMS = ("function_call", "custom_tool_call")
# Engines send these before they have run the request, or just before they report that it failed.
_PREAMBLE_TYPES = frozenset({"response.created", "response.queued", "response.in_progress", "message_start"})
_PROSE_TYPES = frozenset(
    {"text_delta", "thinking_delta"}
    | {f"response.{name}.delta" for name in ("output_text", "reasoning_text", "reasoning_summary_text")}
)
_STATUS_OF_ERROR_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}
NULL = Raw(b"null")
_WEB_PAGE = re.compile(rb"\s*<(!doctype )?html", re.I)
_ERROR_BODY = re.compile(rb'\s*\{\s*("error"|"(object|type)":\s*"error")')


class EngineError(NamedTuple):
    """An error that an engine reported in a body or an event."""

    status: int
    message: str


class _OutputChoice(Struct, gc=False):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def filled_fields(self) -> list[str]:
        return [name for name, value in self.delta.items() if value] if self.delta else []


class _OutputItem(Struct, gc=False):
    type: str | None = None


class _IncompleteDetails(Struct, gc=False):
    reason: str | None = None


class _NativeEnding(Struct, gc=False):
    type: str | None = None
    message: str | None = None
    status_code: int | None = None


class _MetaInfo(Struct, gc=False):
    finish_reason: _NativeEnding | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class Output(Struct, gc=False):
    """The fields that the router reads. The decoder skips all others."""

    own_usage: Figures | None = field(default=None, name="usage")
    own_error: Any = field(default=None, name="error")
    type: str | None = None
    object: str | None = None
    code: Any = None
    kv_transfer_params: Raw = NULL
    # Chat and completions
    choices: list[_OutputChoice] | None = None
    # Responses
    response: "Output | None" = None
    status: str | None = None
    incomplete_details: _IncompleteDetails | None = None
    output: list[_OutputItem] | None = None
    sequence_number: int | None = None
    # Messages. A Responses event has a string in `delta`, and an error has one in `message`.
    delta: str | dict[str, Any] | None = None
    message: "Output | str | None" = None
    stop_reason: str | None = None
    # SGLang's own routes. In the stream of a batch, `index` tells the sequences apart.
    meta_info: _MetaInfo | None = None
    index: int | None = None

    @property
    def figures(self) -> Figures | None:
        if counts := self.meta_info:
            uncached = counts.prompt_tokens and counts.prompt_tokens - (counts.cached_tokens or 0)
            return Figures(
                input_tokens=uncached,
                output_tokens=counts.completion_tokens,
                cache_read_input_tokens=counts.cached_tokens,
            )
        inner = self.response or self.message
        return inner.own_usage if isinstance(inner, Output) else self.own_usage

    @property
    def usage(self) -> Usage | None:
        figures = self.figures
        return figures.usage() if figures else None

    @property
    def deltas(self) -> int:
        """The pieces of output in an event. Each is one token, unless the engine lags or speculates."""
        if self.choices:
            return sum(bool(each.text) or each.filled_fields not in ([], ["role"]) for each in self.choices)
        return int(self.meta_info is not None or (self.delta is not None and self.type != "message_delta"))

    @property
    def is_prose(self) -> bool:
        """Whether the event only adds text or reasoning."""
        if self.choices:
            first = self.choices[0]
            return not (
                first.finish_reason or self.own_error or (first.delta and first.delta.get("tool_calls"))
            )
        return (str(self.delta.get("type")) if isinstance(self.delta, dict) else self.type) in _PROSE_TYPES

    @property
    def is_preamble(self) -> bool:
        """Whether the event only opens a stream, and so does not show that the request is running."""
        if self.choices:
            return self.choices[0].filled_fields == ["role"] and self.choices[0].finish_reason is None
        return self.type in _PREAMBLE_TYPES

    @property
    def finish_reasons(self) -> list[str]:
        """One for each choice that ends here, in the words of the chat API."""
        if self.choices:
            words = [choice.finish_reason for choice in self.choices]
        elif self.meta_info:
            words = [ending.type if (ending := self.meta_info.finish_reason) else None]
        elif isinstance(self.delta, dict):
            # vLLM's Messages route has no word for an abort, and sends null.
            words = [self.delta["stop_reason"] or "abort"] if "stop_reason" in self.delta else []
        else:
            words = [self.stop_reason or (self.response or self)._final_status()]
        return [_REASON_OF_WORD.get(str(word), "other") for word in words if word]

    def _final_status(self) -> str | None:
        if self.status in (None, "queued", "in_progress"):
            return None
        if self.status == "completed" and any(item.type in _TOOL_CALL_ITEMS for item in self.output or ()):
            return "tool_calls"
        return (self.incomplete_details and self.incomplete_details.reason) or self.status

    @property
    def error(self) -> EngineError | None:
        error = self.own_error
        if self.type == "response.failed":
            error = (self.response and self.response.own_error) or "the response failed"
        elif not error and "error" in (self.type, self.object):  # The error's fields are at the top level.
            message = self.message if isinstance(self.message, str) else None
            error = {"type": self.type, "code": self.code, "message": message}
        elif self.meta_info and (ending := self.meta_info.finish_reason) and ending.status_code:
            error = {"code": ending.status_code, "message": ending.message}
        if not error:
            return None
        if not isinstance(error, dict):
            return EngineError(500, str(error))
        status = error.get("code")
        if not (isinstance(status, int) and 400 <= status <= 599):
            status = _STATUS_OF_ERROR_TYPE.get(str(error.get("type")), 500)
        return EngineError(status, str(error.get("message") or "it reported an error"))


class BatchTotals:
    """Adds up the counts that SGLang's own routes report for each sequence of a batch."""

    def __init__(self) -> None:
        self._latest: dict[int, _MetaInfo] = {}
        self._total = _MetaInfo()

    def update(self, index: int, result: Output) -> Output:
        """Takes a sequence's counts so far, and returns those of the batch."""
        if counts := result.meta_info:
            before, self._latest[index] = self._latest.get(index, _MetaInfo()), counts
            for name in ("prompt_tokens", "completion_tokens", "cached_tokens"):
                if (count := getattr(counts, name)) is not None:
                    added = count - (getattr(before, name) or 0)
                    setattr(self._total, name, (getattr(self._total, name) or 0) + added)
            self._total.finish_reason = counts.finish_reason
        return Output(meta_info=self._total)


_decode = msgspec.json.Decoder(Output).decode
_decode_results = msgspec.json.Decoder(list[Output]).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_FIELDS = {each.encode_name: each for each in msgspec.structs.fields(Output)}


def read_output(payload: bytes) -> Output:
    """Never raises. A field of an unexpected type is left out, so that it cannot hide an error or usage."""
    try:
        return _decode(payload)
    except UNREADABLE:
        output = Output()
    with suppress(*UNREADABLE):
        totals = BatchTotals()
        for index, result in enumerate(_decode_results(payload)):
            output = totals.update(index, result)
    with suppress(*UNREADABLE):
        for name, value in _decode_fields(payload).items():
            if known := _FIELDS.get(name):
                with suppress(*UNREADABLE):
                    setattr(output, known.name, msgspec.json.decode(value, type=known.type))
    return output


def error_despite_200(body: bytes) -> EngineError | None:
    """Checks an unstreamed reply by its first bytes, since the reply may be large."""
    if _WEB_PAGE.match(body):
        return EngineError(502, "its reply is a web page")
    return read_output(body).error if _ERROR_BODY.match(body) else None
