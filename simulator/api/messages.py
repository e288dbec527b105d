"""`/v1/messages`: Anthropic's request as a chat request, and the reply in Anthropic's shape."""

import uuid
from typing import Annotated, Any, Literal

import msgspec

from kvrouter.simulator.api.replies import Reply, output_of, text_of
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import ApiError

_BILLING_HEADER = "x-anthropic-billing-header"
# Neither kind has `ignore_eos` or a request id in this body.
_CARRIED = ("model", "stream", "cache_salt", "chat_template_kwargs")


class _MessagesText(msgspec.Struct):
    type: Literal["text"]
    text: str


class _MessagesTurn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_MessagesText]


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class _MessagesRequest(msgspec.Struct):
    model: str
    messages: list[_MessagesTurn]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    system: str | list[_MessagesText] | None = None
    thinking: _Thinking | None = None


def parse_messages(document: Any, kind: str) -> Body:
    request = convert(document, _MessagesRequest)
    system = _system_text(request.system or "", kind)
    body = carry_over(document, _CARRIED)
    body.max_tokens = request.max_tokens
    body.messages = [{"role": "system", "content": system}] if system else []
    body.messages += msgspec.to_builtins(request.messages)
    body.from_messages_api = True
    if request.thinking and kind == "sglang":
        body.thinking = {"type": request.thinking.type}
    elif request.thinking and request.thinking.type in ("disabled", "between_tools"):
        body.reasoning_effort = "none"
    return body


def _system_text(system: str | list[_MessagesText], kind: str) -> str:
    if isinstance(system, str):
        return system
    if kind == "vllm":
        return "".join(block.text for block in system if not block.text.startswith(_BILLING_HEADER))
    return "\n".join(block.text for block in system if block.text)


class _MessagesReply(Reply):
    names_events = True

    def whole(self, handoff: Json | None) -> Json:
        sequence = self._sequences[0]
        content = [{"type": "text", "text": text_of(output_of(sequence))}]
        reply = self._message(content, self._usage(sequence.generated)) | {"stop_reason": self._stop_reason()}
        return reply | {"kv_transfer_params": handoff} if handoff else reply

    def token_events(self, index: int, position: int) -> list[Json]:
        text = text_of([self._token(index, position)[0]])
        events = [self._start(self._usage(0))] if position == 0 else []
        if text and position == 0:
            block = {"type": "text", "text": ""}
            events.append({"type": "content_block_start", "index": 0, "content_block": block})
        if text:
            delta = {"type": "text_delta", "text": text}
            events.append({"type": "content_block_delta", "index": 0, "delta": delta})
        return events

    def closing_events(self) -> list[Json]:
        events: list[Json] = []
        if not self._sequences[0].stops_at_once:
            events.append({"type": "content_block_stop", "index": 0})
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        events.append({"type": "message_delta", "delta": delta, "usage": self._final_usage()})
        return [*events, {"type": "message_stop"}]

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
        return self._usage(self._sequences[0].generated)

    def _start(self, usage: Json) -> Json:
        return {"type": "message_start", "message": self._message([], usage)}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        return head | {"content": content, "model": self._body.model, "usage": usage}

    def _stop_reason(self) -> str:
        return "end_turn" if self._sequences[0].stops_at_once else "max_tokens"


class VllmMessagesReply(_MessagesReply):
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
        return {"output_tokens": self._sequences[0].generated}

    def _make_id(self, request_id: str | None) -> str:
        return f"msg_{uuid.uuid4().hex}"
