"""`/v1/responses` without a store: its request as a chat request, and its reply and events."""

import uuid
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec

from kvrouter.simulator.api.replies import Reply, output_of, text_of
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import ApiError

_CARRIED = ("model", "stream", "request_id", "cache_salt", "chat_template_kwargs")


class _ResponsesText(msgspec.Struct):
    type: Literal["input_text", "output_text", "text"]
    text: str


class _ResponsesTurn(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_ResponsesText]


class _ResponsesRequest(msgspec.Struct):
    input: str | list[_ResponsesTurn]
    instructions: str | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None


def parse_responses(document: Any, kind: str) -> Body:
    request = convert(document, _ResponsesRequest)
    if request.previous_response_id is not None:
        message = f"Response with id '{request.previous_response_id}' not found."
        raise ApiError(message, 404, param="response_id", label="invalid_request_error")
    turns = [_ResponsesTurn("user", request.input)] if isinstance(request.input, str) else request.input
    if request.instructions:
        turns.insert(0, _ResponsesTurn("system", request.instructions))
    body = carry_over(document, (*_CARRIED, "ignore_eos") if kind == "vllm" else _CARRIED)
    body.max_tokens = request.max_output_tokens
    body.messages = [{"role": turn.role, "content": _content(turn)} for turn in turns]
    return body


def _content(turn: _ResponsesTurn) -> str | list[Json]:
    if isinstance(turn.content, str):
        return turn.content
    return [{"type": "text", "text": part.text} for part in turn.content]


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}


class _ResponsesReply(Reply):
    names_events = True

    @cached_property
    def _item_id(self) -> str:
        return f"msg_{uuid.uuid4().hex[:16]}"

    @cached_property
    def _numbers(self) -> "count[int]":
        return count()

    def whole(self, handoff: Json | None) -> Json:
        stopped = self._sequences[0].stops_at_once
        return self._response("completed" if stopped else "incomplete") | {
            "output": [] if stopped else [self._item("completed", [_part(self._text())])],
            "incomplete_details": None if stopped else {"reason": "max_output_tokens"},
            "usage": self._usage(),
        }

    def opening_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def token_events(self, index: int, position: int) -> list[Json]:
        if self._sequences[0].stops_at_once:
            return []
        events = []
        if position == 0:
            events.append(
                self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
            )
            events.append(self._part_event("content_part.added", part=_part("")))
        text = text_of([self._token(index, position)[0]])
        return [*events, self._part_event("output_text.delta", delta=text, logprobs=[])]

    def closing_events(self) -> list[Json]:
        response, events = self.whole(self._legs[-1].reply_params), []
        for item in response["output"]:
            events.append(self._part_event("output_text.done", text=self._text(), logprobs=[]))
            events.append(self._part_event("content_part.done", part=item["content"][0]))
            events.append(self._event("output_item.done", output_index=0, item=item))
        # vLLM's last event has one name, whatever the status.
        name = "completed" if self._config.kind == "vllm" else response["status"]
        return [*events, self._event(name, response=response)]

    def _make_id(self, request_id: str | None) -> str:
        # Neither kind reads `X-Request-Id` on this route.
        return self._body.request_id or f"resp_{uuid.uuid4().hex}"

    def _text(self) -> str:
        return text_of(output_of(self._sequences[0]))

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "created_at": self._created,
            "object": "response",
            "model": self._body.model or self._config.model,
            "status": status,
            "output": [],
            "max_output_tokens": self._sequences[0].max_tokens,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "truncation": "disabled",
            **dict.fromkeys(("incomplete_details", "previous_response_id", "usage")),
        }

    def _item(self, status: str, content: list[Json]) -> Json:
        return {
            "id": self._item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _usage(self) -> Json:
        counts, (cached, created) = self._counts(), self._cache_counts()
        return {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": created},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts["total_tokens"],
        }

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part_event(self, name: str, **fields: Any) -> Json:
        return self._event(name, item_id=self._item_id, output_index=0, content_index=0, **fields)


class VllmResponsesReply(_ResponsesReply):
    def whole(self, handoff: Json | None) -> Json:
        return super().whole(handoff) | {"kv_transfer_params": handoff, "ec_transfer_params": None}

    def error_events(self, error: ApiError) -> None:
        # vLLM validates its error body as one of this API's events, which it is not, and so raises.
        return None


class SglangResponsesReply(_ResponsesReply):
    def error_events(self, error: ApiError) -> list[Json]:
        failure = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=self._response("failed") | {"error": failure})]
