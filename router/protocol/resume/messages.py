"""Streams of the Messages API."""

import uuid
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.events import Event, Habits, Json, Kind, Piece
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.protocol.usage import Figures

# The type of a kind's block, the type of its deltas, and the field that holds their text.
_FORMS = {
    Kind.REASONING: ("thinking", "thinking_delta", "thinking"),
    Kind.TEXT: ("text", "text_delta", "text"),
    Kind.ARGUMENTS: ("tool_use", "input_json_delta", "partial_json"),
}
_KIND_OF_DELTA = {delta_type: kind for kind, (_, delta_type, _) in _FORMS.items()}
_BLOCK_TYPES = frozenset(block_type for block_type, _, _ in _FORMS.values())
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessagesStream(ClientStream):
    def __init__(self, habits: Habits) -> None:
        super().__init__(habits)
        self._index = -1
        self._open_type: str | None = None
        self._arguments: list[str] = []
        """Those of the last call."""

    @staticmethod
    def read(fields: Json) -> Event:
        event = Event(fields, is_frame=fields["type"] not in ("message_start", "ping"))
        match fields:
            case {"type": "message_start", "message": message}:
                usage = msgspec.convert(message.get("usage") or {}, Figures).usage()
                event.is_opening, event.prompt_tokens = True, (usage.prompt_tokens or None) if usage else None
            case {"type": "content_block_start", "content_block": block}:
                if block["type"] not in _BLOCK_TYPES or any(map(block.get, ("text", "thinking", "input"))):
                    raise NotResumableError(ResumeOutcome.UNSUPPORTED)
                if block["type"] == "tool_use":
                    event.pieces.append(Piece(Kind.CALL, block["name"], block))
            case {"type": "content_block_delta", "delta": delta} if delta["type"] != "signature_delta":
                kind, event.is_frame = _KIND_OF_DELTA[delta["type"]], False
                if text := delta[_FORMS[kind][2]]:
                    event.pieces.append(Piece(kind, text))
            case {"type": "message_delta", "delta": delta}:
                event.finish_reason = delta.get("stop_reason")
        return event

    def follow(self, fields: Json) -> Event:
        if fields["type"] == "content_block_start":
            self._index, self._open_type = fields["index"], fields["content_block"]["type"]
        elif fields["type"] == "content_block_stop":
            self._open_type = None
        event = super().follow(fields)
        for piece in event.pieces:
            if piece.kind is Kind.CALL:
                self._arguments = []
            elif piece.kind is Kind.ARGUMENTS:
                self._arguments.append(piece.text)
        return event

    def end(self, finish: Event, usage: Json | None) -> Iterator[bytes]:
        return self._encode(self._last_events(finish, usage))

    def _events_for(self, event: Event) -> Iterator[Json]:
        if event.is_opening and not self._opening:
            yield event.fields
        for piece in event.pieces:
            if piece.kind is Kind.CALL:
                call = {"id": piece.detail["id"], "name": piece.text, "input": {}}
                yield from self._start({"type": "tool_use", **call})
                continue
            block_type, delta_type, name = _FORMS[piece.kind]
            if block_type != self._open_type:
                if piece.kind is Kind.ARGUMENTS:  # Text came in the middle of the call, and closed it.
                    raise NotResumableError(ResumeOutcome.PARSER_STATE)
                yield from self._start({"type": block_type, name: ""})
            yield self._delta({"type": delta_type, name: piece.text})

    def _last_events(self, finish: Event, usage: Json | None) -> Iterator[Json]:
        yield from self._stop()
        if usage is None:
            yield finish.fields
        else:
            delta = self._ending_of(finish)
            yield {
                "type": "message_delta",
                "delta": delta,
                "usage": {"output_tokens": usage["completion_tokens"]},
            }
        yield {"type": "message_stop"}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        yield {"type": "content_block_start", "index": self._index + 1, "content_block": block}

    def _stop(self) -> Iterator[Json]:
        if self._open_type == "thinking" and self._habits.signs_thinking:
            yield self._delta({"type": "signature_delta", "signature": uuid.uuid4().hex})
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _ending_of(self, chat: Event) -> Json:
        # An engine whose chats have this field names the stop string on its Messages route too.
        stop = chat.fields["choices"][0].get("stop_reason")
        if isinstance(stop, str) and not self._has_whole_call():  # A call that was cut short must not run.
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": _STOP_REASONS.get(chat.finish_reason or "", "end_turn"), "stop_sequence": None}

    def _has_whole_call(self) -> bool:
        with suppress(*UNREADABLE):
            msgspec.json.decode("".join(self._arguments))
            return True
        return False
