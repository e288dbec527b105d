"""The one reader of an engine's stream: bytes in, whole events and their meaning out. It does no I/O."""

import re
from typing import Any

from msgspec import Struct

from kvrouter.router.protocol.outputs import BatchTotals, EngineError, Output, read_output
from kvrouter.router.protocol.sse import EventFramer, payloads
from kvrouter.router.protocol.usage import Usage

_FINAL_TYPES = frozenset({"response.completed", "response.incomplete", "message_stop"})
_ONE_EVENT = re.compile(rb"data:.*\n\n").fullmatch


class Chunk(Struct, gc=False):
    """The whole events that one read from the socket completed."""

    data: bytes = b""
    events: int = 0
    """Comments and pings do not count."""
    deltas: int = 0
    """Pieces of output, usually of one token each."""
    has_usage: bool = False
    finish_reasons: tuple[str, ...] = ()
    needs_holdback: bool = False
    """It has more than text and reasoning, so a stream that broke here might not be resumable."""

    def extend(self, later: "Chunk") -> None:
        self.data += later.data
        self.events += later.events
        self.deltas += later.deltas
        self.has_usage |= later.has_usage
        self.finish_reasons += later.finish_reasons
        self.needs_holdback |= later.needs_holdback


class StreamReader:
    """Decodes each event once. Its attributes describe the stream so far."""

    def __init__(self) -> None:
        self.has_output = False
        """An event other than the preamble has come, and no error came before it."""
        self.has_final_event = False
        """A client would now know that nothing follows. An error event is final too."""
        self.error: EngineError | None = None
        self.has_failed = False
        """The engine has sent an error, or has aborted the request."""
        self.usage: Usage | None = None
        self.output_tokens: int | None = None
        """As the engine last reported it. SGLang's /v1/messages sends it apart from the rest of usage."""
        self.deltas = 0
        self.finish_reasons: set[str] = set()
        # These three let the router end a stream of the Responses API in the engine's place.
        self.first_payload = b""
        self.next_sequence_number = 0
        self.has_response_failed = False
        self._has_choices = False
        """A chat or a completion has had its first token."""
        self._framer = EventFramer()
        self._batch: BatchTotals | None = None

    def feed(self, data: bytes) -> Chunk:
        """Raises UpstreamError if an event is too large. The chunk is empty until an event is whole."""
        return self._read(self._framer.feed(data))

    def read_token(self, data: bytes) -> bool:
        """Reads `data` if it is one whole event of a chat or completion that only adds a token of text.

        Nearly every read is. Any other is left unread, for `feed`.
        """
        if not (self._has_choices and _ONE_EVENT(data)) or self._framer.partial:
            return False
        event = read_output(data[5:])
        if (delta := self._only_delta(event)) is None or delta.get("tool_calls"):
            return False
        if event.own_usage:
            self.output_tokens = event.own_usage.completion_tokens
        self.deltas += 1
        return True

    def finish(self) -> Chunk:
        """Call it at the end of the body, to read a last event that no blank line follows."""
        return self._read(bytes(self._framer.partial))

    def _read(self, data: bytes) -> Chunk:
        chunk = Chunk(data)
        for payload in payloads(data):
            if len(payload) < 10 and payload.strip() == b"[DONE]":
                self._note_done(chunk)
                continue
            event = read_output(payload)
            if self._has_choices and (delta := self._only_delta(event)) is not None:
                chunk.events += 1
                chunk.deltas += 1
                if event.own_usage:
                    self.output_tokens = event.own_usage.completion_tokens
                if delta.get("tool_calls"):
                    chunk.needs_holdback = True
            elif event.type != "ping":
                if event.response and not self.first_payload:
                    self.first_payload = payload
                self._note(event, chunk)
        self.deltas += chunk.deltas
        return chunk

    def _only_delta(self, event: Output) -> dict[str, Any] | None:
        """The delta of an event that is just one more token, even if that has no text of its own."""
        choices, running = event.choices, event.own_usage
        if not choices or len(choices) > 1 or choices[0].finish_reason or event.own_error:
            return None
        if running and (running.prompt_tokens_details or not self.usage):
            return None
        return choices[0].delta or {}

    def _note_done(self, chunk: Chunk) -> None:
        chunk.events += 1
        self.has_final_event = chunk.needs_holdback = True
        if not (self.has_output or self.error):
            self.error = EngineError(502, "its stream ended before any output")

    def _note(self, event: Output, chunk: Chunk) -> None:
        chunk.events += 1
        if not event.is_prose:
            chunk.needs_holdback = True
        self.error = self.error or event.error
        if self.error or event.type in _FINAL_TYPES:
            self.has_final_event = True
            self.has_failed |= self.error is not None
            self.has_response_failed |= event.type == "response.failed"
        if not (self.has_output or self.error):
            self.has_output = not event.is_preamble
        if deltas := event.deltas:
            chunk.deltas += deltas
            self._has_choices = bool(event.choices)
        if reasons := event.finish_reasons:
            chunk.finish_reasons += tuple(reasons)
            self.finish_reasons.update(reasons)
            self.has_failed |= "abort" in reasons
        if event.meta_info and event.index is not None:
            self._batch = self._batch or BatchTotals()
            event = self._batch.update(event.index, event)
        if figures := event.figures:
            chunk.has_usage = True
            self.usage = figures.usage() or self.usage
            self.output_tokens = figures.generated_tokens
        if event.sequence_number is not None:
            self.next_sequence_number = event.sequence_number + 1
