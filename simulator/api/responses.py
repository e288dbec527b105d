"""`/v1/responses` without a store: its request as a chat request, and its reply and events."""

import uuid
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec

from kvrouter.simulator.api.output import Part, Step, blocks_of
from kvrouter.simulator.api.replies import Reply, new_call_id
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import ApiError

_CARRIED = (
    *("model", "stream", "request_id", "cache_salt", "chat_template_kwargs"),
    *("stop", "frequency_penalty", "presence_penalty"),
)
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


class _ResponsesText(msgspec.Struct):
    type: Literal["input_text", "output_text", "text"]
    text: str


class _ResponsesTurn(msgspec.Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_ResponsesText]


class _Thought(msgspec.Struct):
    text: str


class _Reasoning(msgspec.Struct):
    summary: list[_Thought]
    content: list[_Thought] | None = None
    encrypted_content: str | None = None


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(msgspec.Struct):
    call_id: str
    output: str | list[_ResponsesText]


class _ResponsesRequest(msgspec.Struct):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None


def parse_responses(document: Any, kind: str) -> Body:
    request = convert(document, _ResponsesRequest)
    if request.previous_response_id is not None:
        message = f"Response with id '{request.previous_response_id}' not found."
        raise ApiError(message, 404, param="response_id", label="invalid_request_error")
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    body = carry_over(document, (*_CARRIED, "ignore_eos") if kind == "vllm" else _CARRIED)
    body.max_tokens, body.echoed_tools = request.max_output_tokens, request.tools
    body.tools = [_chat_tool(tool, kind) for tool in request.tools or () if tool.get("type") == "function"]
    body.messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        _add_message(body.messages, _as_message(item, kind))
    return body


def _chat_tool(tool: Json, kind: str) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "parameters")}
    strict = tool.get("strict", False if kind == "sglang" else None)
    return {"type": "function", "function": function | {"strict": strict}}


def _as_message(item: Json, kind: str) -> Json:
    if item.get("type") == "function_call":
        call = convert(item, _FunctionCall)
        function = {"name": call.name, "arguments": call.arguments}
        return {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]}
    if item.get("type") == "function_call_output":
        result = convert(item, _FunctionOutput)
        return {"role": "tool", "tool_call_id": result.call_id, "content": _content(result.output)}
    if item.get("type") == "reasoning":
        reasoning = convert(item, _Reasoning)
        if reasoning.encrypted_content and kind == "vllm":
            raise ApiError("Encrypted content is not supported.", param="input")
        thought = "".join(part.text for part in reasoning.content or reasoning.summary)
        return {"role": "assistant", "reasoning_content": thought}
    turn = convert(item, _ResponsesTurn)
    return {"role": turn.role, "content": _content(turn.content)}


def _add_message(messages: list[Json], message: Json) -> None:
    """The reasoning, text and calls of one reply are separate items, but one message."""
    last = messages[-1] if messages else {}
    if not last.get("role") == message["role"] == "assistant":
        messages.append(message)
    elif "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif last.keys() & message.keys() == {"role"}:
        last |= message
    else:
        messages.append(message)


def _content(content: str | list[_ResponsesText]) -> str | list[Json]:
    return content if isinstance(content, str) else [{"type": "text", "text": part.text} for part in content]


def _part(part: Part, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": None} if part == "text" else {}
    return {"type": _TEXT_EVENTS[part], "text": text, **extras}


def _new_item(part: Part, name: str) -> Json:
    item: Json
    if part == "name":
        prefix, item = (
            "fc",
            {"type": "function_call", "call_id": new_call_id(), "name": name, "arguments": ""},
        )
    elif part == "text":
        prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
    else:
        prefix, item = "rs", {"type": "reasoning", "summary": []}
    return {"id": f"{prefix}_{uuid.uuid4().hex[:16]}", **item, "status": "in_progress"}


def _completed(item: Json, part: Part, text: str) -> Json:
    filling = {"arguments": text} if part == "name" else {"content": [_part(part, text)]}
    return item | filling | {"status": "completed"}


class _ResponsesReply(Reply):
    names_events = True
    _open_part: Part | None = None

    @cached_property
    def _items(self) -> list[Json]:
        """Those that have been streamed. The last may still be open."""
        return []

    @cached_property
    def _numbers(self) -> "count[int]":
        return count()

    def whole(self, handoff: Json | None) -> Json:
        output = self.outputs[0]
        status = _STATUSES[output.finish_reason or "stop"]
        items = self._items or [
            _completed(_new_item(part, name), part, text) for part, name, text in blocks_of(output.pieces)
        ]
        return self._response(status) | {
            "output": items,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": self._usage(),
        }

    def opening_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def token_events(self, index: int, step: Step) -> list[Json]:
        events = []
        for part, text in step.pieces:
            if part == "name" or part not in (self._open_part, "arguments"):
                events += self._close_item()
                events += self._open_item(part, text)
            if part == "arguments":
                events.append(self._item_event("function_call_arguments.delta", delta=text))
            elif part != "name":
                events.append(self._text_event(part, "delta", delta=text))
        return events

    def _open_item(self, part: Part, name: str) -> list[Json]:
        self._open_part = part
        self._items.append(item := _new_item(part, name))
        added = self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if part == "name":
            return [added]
        return [added, self._item_event("content_part.added", content_index=0, part=_part(part, ""))]

    def _close_item(self, is_last: bool = False) -> list[Json]:
        if not self._items:
            return []
        position = len(self._items) - 1
        part, name, text = blocks_of(self.outputs[0].pieces)[position]
        item = self._items[position] = _completed(self._items[position], part, text)
        if part == "name":
            if is_last and self._config.kind == "sglang" and self.outputs[0].finish_reason == "length":
                item["status"] = "incomplete"
            events = [self._item_event("function_call_arguments.done", name=name, arguments=text)]
        else:
            events = [
                self._text_event(part, "done", text=text),
                self._item_event("content_part.done", content_index=0, part=item["content"][0]),
            ]
        return [*events, self._event("output_item.done", output_index=position, item=item)]

    def closing_events(self) -> list[Json]:
        events, response = self._close_item(is_last=True), self.whole(self._legs[-1].reply_params)
        # vLLM's last event has one name, whatever the status.
        name = "completed" if self._config.kind == "vllm" else response["status"]
        return [*events, self._event(name, response=response)]

    def _make_id(self, request_id: str | None) -> str:
        # Neither kind reads `X-Request-Id` on this route.
        return self._body.request_id or f"resp_{uuid.uuid4().hex}"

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
            "tools": self._body.echoed_tools or [],
            "truncation": "disabled",
            **dict.fromkeys(("incomplete_details", "previous_response_id", "usage")),
        }

    def _usage(self) -> Json:
        counts, (cached, created) = self._counts(), self._cache_counts()
        return {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": created},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.outputs[0].reasoning_tokens or 0},
            "total_tokens": counts["total_tokens"],
        }

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _text_event(self, part: Part, end: str, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if part == "text" else {}
        return self._item_event(f"{_TEXT_EVENTS[part]}.{end}", content_index=0, **fields, **logprobs)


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
