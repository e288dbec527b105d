"""`/v1/messages`: Anthropic's request as a chat request, and the reply in Anthropic's shape."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec

from kvrouter.simulator.api.output import Part, Step, blocks_of
from kvrouter.simulator.api.replies import Reply, new_call_id
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import ApiError

_BILLING_HEADER = "x-anthropic-billing-header"
# Neither kind has `ignore_eos` or a request id in this body.
_CARRIED = ("model", "stream", "cache_salt", "chat_template_kwargs")
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens"}


class _MessagesText(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Thought(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[_MessagesText] = ""


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None


class _MessagesTurn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class _MessagesRequest(msgspec.Struct):
    model: str
    messages: list[_MessagesTurn]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    system: str | list[_MessagesText] | None = None
    thinking: _Thinking | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None


def parse_messages(document: Any, kind: str) -> Body:
    request = convert(document, _MessagesRequest)
    system = _system_text(request.system or "", kind)
    body = carry_over(document, _CARRIED)
    body.max_tokens, body.stop = request.max_tokens, request.stop_sequences
    body.messages = [{"role": "system", "content": system}] if system else []
    body.messages += [message for turn in request.messages for message in _chat_messages(turn)]
    body.tools = [_chat_tool(tool) for tool in request.tools or ()]
    body.from_messages_api = True
    if request.thinking and kind == "sglang":
        body.thinking = {"type": request.thinking.type}
    elif request.thinking and request.thinking.type in ("disabled", "between_tools"):
        body.reasoning_effort = "none"
    return body


def _chat_messages(turn: _MessagesTurn) -> Iterator[Json]:
    """Each result of a tool becomes a message of its own, ahead of the rest of its turn."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Json = {}
    for block in turn.content:
        if block.get("type") == "tool_result":
            result = convert(block, _ToolResult)
            content = msgspec.to_builtins(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        elif block.get("type") == "tool_use":
            call = convert(block, _ToolUse)
            function = {"name": call.name, "arguments": call.input}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        elif block.get("type") == "thinking":
            message["reasoning_content"] = convert(block, _Thought).thinking
        else:
            message.setdefault("content", []).append(msgspec.to_builtins(convert(block, _MessagesText)))
    if message or not turn.content:
        yield {"role": turn.role, **message}


def _chat_tool(tool: _Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


def _system_text(system: str | list[_MessagesText], kind: str) -> str:
    if isinstance(system, str):
        return system
    if kind == "vllm":
        return "".join(block.text for block in system if not block.text.startswith(_BILLING_HEADER))
    return "\n".join(block.text for block in system if block.text)


def _block(part: Part, name: str, text: str) -> Json:
    if part != "name":
        field = _DELTAS[part][1]
        return {"type": field, field: text}
    block = {"type": "tool_use", "id": new_call_id(), "name": name, "input": {}}
    with suppress(msgspec.DecodeError):
        block["input"] = msgspec.json.decode(text)
    return block


class _MessagesReply(Reply):
    names_events = True
    _index = -1
    _open_part: Part | None = None

    def whole(self, handoff: Json | None) -> Json:
        output = self.outputs[0]
        content = [_block(*block) for block in blocks_of(output.pieces)] or [_block("text", "", "")]
        ending = {name: value for name, value in self._ending().items() if value}
        reply = self._message(content, self._usage(len(output.tokens))) | ending
        return reply | {"kv_transfer_params": handoff} if handoff else reply

    def token_events(self, index: int, step: Step) -> list[Json]:
        events = [self._start(self._usage(0))] if step.is_first else []
        for part, text in step.pieces:
            if part == "name" or part not in (self._open_part, "arguments"):
                events += self._stop_block()
                self._index, self._open_part = self._index + 1, part
                block = _block(part, text, "")
                events.append({"type": "content_block_start", "index": self._index, "content_block": block})
            if part != "name":
                kind, field = _DELTAS[part]
                events.append(self._delta({"type": kind, field: text}))
        return events

    def closing_events(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._final_usage()}
        return [*self._stop_block(), ending, {"type": "message_stop"}]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop_block(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self._index}] if self._open_part else []

    def _usage(self, generated: int) -> Json:
        """Here `input_tokens` leaves out what the cache fields count."""
        if not self._config.cache_report:
            return {"input_tokens": self._counts()["prompt_tokens"], "output_tokens": generated}
        cached, created = self._cache_counts()
        fresh = max(0, self._counts()["prompt_tokens"] - cached - created)
        return {"input_tokens": fresh, "output_tokens": generated, **self._cache_fields(cached, created)}

    def _cache_fields(self, cached: int, created: int) -> Json:
        return {"cache_creation_input_tokens": created, "cache_read_input_tokens": cached}

    def _final_usage(self) -> Json:
        return self._usage(len(self.outputs[0].tokens))

    def _start(self, usage: Json) -> Json:
        return {"type": "message_start", "message": self._message([], usage)}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        return head | {"content": content, "model": self._body.model, "usage": usage}

    def _ending(self) -> Json:
        output = self.outputs[0]
        is_call = output.finish_reason == "stop" and output.calls
        reason = "tool_use" if is_call else _STOP_REASONS.get(output.finish_reason or "")
        return {"stop_reason": reason, "stop_sequence": None}


class VllmMessagesReply(_MessagesReply):
    def _ending(self) -> Json:
        ending, stop = super()._ending(), self.outputs[0].stop_string
        calls = [_block(*block) for block in blocks_of(self.outputs[0].pieces) if block[0] == "name"]
        is_named = stop and not (calls and calls[-1]["input"])  # A call that was cut short must not run.
        return {"stop_reason": "stop_sequence", "stop_sequence": stop} if is_named else ending

    def _stop_block(self) -> list[Json]:
        signature = self._delta({"type": "signature_delta", "signature": uuid.uuid4().hex})
        return (
            [signature, *super()._stop_block()] if self._open_part == "reasoning" else super()._stop_block()
        )

    def error_events(self, error: ApiError) -> list[Json]:
        return [{"type": "error", "error": {"type": "internal_error", "message": str(error)}}]

    def _start(self, usage: Json) -> Json:
        if self._config.release < (0, 34):  # The cache details come with the chat stream's last chunk only.
            usage = {"input_tokens": self._counts()["prompt_tokens"], "output_tokens": 0}
        event = super()._start(usage)
        event["message"] |= {"stop_reason": None, "stop_sequence": None}
        return event

    def _make_id(self, request_id: str | None) -> str:
        return f"chatcmpl-{request_id or uuid.uuid4().hex[:16]}"


class SglangMessagesReply(_MessagesReply):
    def error_events(self, error: ApiError) -> list[Json]:
        start = self._start({"input_tokens": 0, "output_tokens": 0})
        return [start, error.body("sglang", "/v1/messages"), {"type": "message_stop"}]

    def _cache_fields(self, cached: int, created: int) -> Json:
        return {"cache_read_input_tokens": cached} if cached else {}

    def _final_usage(self) -> Json:
        return {"output_tokens": len(self.outputs[0].tokens)}

    def _make_id(self, request_id: str | None) -> str:
        return f"msg_{uuid.uuid4().hex}"
