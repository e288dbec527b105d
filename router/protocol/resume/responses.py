"""Streams of the Responses API, whose closing events repeat all that came before."""

import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.events import Event, Habits, Json, Kind, Piece
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome


class _Form(NamedTuple):
    """How one type of output item is streamed."""

    kind: Kind
    item_type: str
    id_prefix: str
    text_event: str
    """Its `.delta` and `.done` carry the text."""
    field: str
    """The item's field for the text, or for the list of parts that holds it."""
    part_event: str | None = None
    part_type: str | None = None


_MESSAGE = _Form(Kind.TEXT, "message", "msg", "output_text", "content", "content_part", "output_text")
_THOUGHT = _Form(
    Kind.REASONING, "reasoning", "rs", "reasoning_text", "content", "content_part", "reasoning_text"
)
_SUMMARY = _Form(
    Kind.REASONING,
    "reasoning",
    "rs",
    "reasoning_summary_text",
    "summary",
    "reasoning_summary_part",
    "summary_text",
)
_CALL = _Form(Kind.ARGUMENTS, "function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _Form(Kind.ARGUMENTS, "custom_tool_call", "ctc", "custom_tool_call_input", "input")
_FORMS = (_MESSAGE, _THOUGHT, _SUMMARY, _CALL, _CUSTOM_CALL)
_FORM_OF_DELTA = {f"response.{form.text_event}.delta": form for form in _FORMS}
_FORM_OF_CALL = {form.item_type: form for form in (_CALL, _CUSTOM_CALL)}
_FORM_OF_CHAT = {Kind.TEXT: _MESSAGE, Kind.REASONING: _THOUGHT, Kind.ARGUMENTS: _CALL}
_OPENING_TYPES = ("response.created", "response.queued", "response.in_progress")
_FINAL_TYPES = ("response.completed", "response.incomplete")
_FRAME_TYPES = frozenset(
    {"response.output_item.done", "response.failed", "error", "ping"}
    | {f"response.{form.text_event}.done" for form in _FORMS}
    | {f"response.{form.part_event}.{end}" for form in _FORMS for end in ("added", "done") if form.part_event}
)


class ResponsesStream(ClientStream):
    def __init__(self, habits: Habits) -> None:
        super().__init__(habits)
        self._next_number = 0
        self._done: list[Json] = []
        self._item: Json = {}
        """The open item, as it was announced."""
        self._form: _Form | None = None
        self._texts: list[str] = []

    @property
    def takes_any_chat_call(self) -> bool:
        """The engine makes functions of these tools for the chat, and would turn their calls back."""
        return not any(tool["type"] in ("custom", "namespace") for tool in self._tools)

    @property
    def _tools(self) -> list[Json]:
        return self._opening.get("response", {}).get("tools") or []

    @staticmethod
    def read(fields: Json) -> Event:
        event, name = Event(fields), fields["type"]
        event.is_frame = not (name in _FORM_OF_DELTA or name in _OPENING_TYPES)
        if fields.get("content_index") or fields.get("summary_index"):  # An item of several parts.
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        if form := _FORM_OF_DELTA.get(name):
            if fields["delta"]:
                event.pieces.append(Piece(form.kind, fields["delta"], form))
        elif name == "response.output_item.added":
            item = fields["item"]
            if item["type"] in _FORM_OF_CALL:
                event.pieces.append(Piece(Kind.CALL, item["name"], item))
            elif item["type"] not in (_MESSAGE.item_type, _THOUGHT.item_type):
                raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        elif name in _OPENING_TYPES:
            event.is_opening = True
        elif name in _FINAL_TYPES:
            event.finish_reason = fields["response"]["status"]
        elif name not in _FRAME_TYPES:
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        return event

    def follow(self, fields: Json) -> Event:
        self._next_number = fields["sequence_number"] + 1
        if fields["type"] == "response.output_item.added":
            self._item, self._form, self._texts = (
                fields["item"],
                _FORM_OF_CALL.get(fields["item"]["type"]),
                [],
            )
        elif fields["type"] == "response.output_item.done":
            self._done.append(fields["item"])
            self._item, self._form = {}, None
        elif form := _FORM_OF_DELTA.get(fields["type"]):
            self._form = form
            self._texts.append(fields["delta"])
        return super().follow(fields)

    def end(self, finish: Event, usage: Json | None) -> Iterator[bytes]:
        return self._encode(self._last_events(finish, usage))

    def _events_for(self, event: Event) -> Iterator[Json]:
        if event.is_opening and not self._opening:
            yield event.fields
        for piece in event.pieces:
            if piece.kind is Kind.CALL:
                yield from self._open(self._call_item(piece))
                continue
            if self._form and self._form.kind is piece.kind:
                form = self._form
            elif piece.kind is Kind.ARGUMENTS:  # Text came in the middle of the call, and closed it.
                raise NotResumableError(ResumeOutcome.PARSER_STATE)
            else:
                form = piece.detail if isinstance(piece.detail, _Form) else _FORM_OF_CHAT[piece.kind]
                own = {"role": "assistant", "content": []} if form is _MESSAGE else {"summary": []}
                yield from self._open(_new_item(form) | own)
                yield self._text_event(form, f"{form.part_event}.added", part=_part(form, ""))
            yield self._text_event(form, f"{form.text_event}.delta", delta=piece.text, **_logprobs(form))

    def _last_events(self, finish: Event, usage: Json | None) -> Iterator[Json]:
        first = self._opening["response"]
        if usage is None:
            ending = finish.fields["response"] | {name: first[name] for name in ("id", "created_at")}
        elif finish.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            ending = {"status": "incomplete", "incomplete_details": details, "usage": _usage(usage)}
        else:
            ending = {"status": "completed", "usage": _usage(usage)}
        name = "completed" if self._habits.always_says_completed else ending["status"]
        yield from self._close(name if self._form and self._form.kind is Kind.ARGUMENTS else "completed")
        yield self._event(name, response=first | ending | {"output": self._done})

    def _call_item(self, call: Piece) -> Json:
        if call.detail.get("type") in _FORM_OF_CALL:
            return dict(call.detail)
        functions = [tool["name"] for tool in self._tools if tool["type"] == "function"]
        if len(functions) < len(self._tools) and call.text not in functions:
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        return _new_item(_CALL) | {"call_id": call.detail["id"], "name": call.text, "arguments": ""}

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        yield self._event("output_item.added", output_index=len(self._done), item=item)

    def _close(self, status: str) -> Iterator[Json]:
        if (form := self._form) is None:
            return
        text = "".join(self._texts)
        if form.part_event:
            yield self._text_event(form, f"{form.text_event}.done", text=text, **_logprobs(form))
            yield self._text_event(form, f"{form.part_event}.done", part=_part(form, text))
            # The next request's prompt takes reasoning from `content`, even if it was streamed as a summary.
            content = {"content": [_part(_THOUGHT, text)]} if form is _SUMMARY else {}
            item = self._item | content | {form.field: [_part(form, text)]}
        else:
            yield self._text_event(
                form, f"{form.text_event}.done", name=self._item["name"], **{form.field: text}
            )
            item = self._item | {form.field: text}
        yield self._event("output_item.done", output_index=len(self._done), item=item | {"status": status})

    def _text_event(self, form: _Form, name: str, /, **fields: Any) -> Json:
        part = {f"{form.field}_index": 0} if form.part_event else {}
        return self._event(name, item_id=self._item["id"], output_index=len(self._done), **part, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": self._next_number, **fields}


def _new_item(form: _Form) -> Json:
    return {"id": f"{form.id_prefix}_{uuid.uuid4().hex}", "type": form.item_type, "status": "in_progress"}


def _part(form: _Form, text: str) -> Json:
    return {"type": form.part_type, "text": text} | ({"annotations": []} if form is _MESSAGE else {})


def _logprobs(form: _Form) -> Json:
    return {"logprobs": []} if form is _MESSAGE else {}


def _usage(chat: Json) -> Json:
    prompt, output = (chat.get(f"{side}_tokens_details") or {} for side in ("prompt", "completion"))
    return {
        "input_tokens": chat["prompt_tokens"],
        "input_tokens_details": {
            "cached_tokens": prompt.get("cached_tokens") or 0,
            "cache_write_tokens": prompt.get("created_cache_tokens") or 0,
        },
        "output_tokens": chat["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": output.get("reasoning_tokens") or 0},
        "total_tokens": chat["total_tokens"],
    }
