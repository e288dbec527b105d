"""Completion and chat replies, whole or as stream events, in each kind's shape."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from kvrouter.simulator.api.output import Output, Step, blocks_of
from kvrouter.simulator.api.routed_experts import sglang_rows, vllm_rows
from kvrouter.simulator.config import DEFAULT_RELEASES, EngineConfig
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.handoff.connector import Leg
from kvrouter.simulator.http.body import Body, Json
from kvrouter.simulator.http.errors import ApiError

_FINGERPRINT = {"system_fingerprint": f"vllm-{DEFAULT_RELEASES['vllm']}-simulated"}


def _nulls(*names: str) -> Json:
    return dict.fromkeys(names)


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class Reply(ABC):
    # Whether each event has an `event:` line. Such streams do not end in `[DONE]`.
    names_events = False

    def __init__(self, config: EngineConfig, body: Body, request_id: str | None) -> None:
        self._config = config
        self._body = body
        self._chat = body.messages is not None
        self._legs: list[Leg] = []
        self._sequences: list[Sequence] = []
        self.outputs: list[Output] = []
        self._created = int(time.time())
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._streams_running_usage = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self.id = self._make_id(request_id)

    def attach(self, legs: list[Leg]) -> None:
        self._legs = legs
        self._sequences = [leg.request.sequence for leg in legs]
        self.outputs = [Output(sequence, self._body, self._config.kind) for sequence in self._sequences]

    def opening_events(self) -> list[Json] | None:
        """What goes out with the headers, before any token. None holds the headers back too."""
        return []

    def error_events(self, error: ApiError) -> list[Json] | None:
        """The events that end a failed stream. None breaks the connection instead."""
        body = error.body(self._config.kind)
        return [body if self._config.kind == "vllm" else {"error": body}]

    @abstractmethod
    def whole(self, handoff: Json | None) -> Any:
        """The reply to a request that is not streamed."""

    @abstractmethod
    def token_events(self, index: int, step: Step) -> list[Json]:
        """The events that go out with one choice's latest token."""

    @abstractmethod
    def closing_events(self) -> list[Json]:
        """The events between the last token and `[DONE]`."""

    @abstractmethod
    def _make_id(self, request_id: str | None) -> str: ...

    def _envelope(self, choices: list[Json]) -> Json:
        chat_object = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {
            "id": self.id,
            "object": chat_object if self._chat else "text_completion",
            "created": self._created,
            "model": self._body.model or self._config.model,
            "choices": choices,
        }

    def _counts(self) -> Json:
        prompt = sum(len(sequence.prompt.tokens) for sequence in self._sequences if sequence.sample == 0)
        generated = sum(len(output.tokens) for output in self.outputs)
        return {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated}

    def _cache_counts(self) -> tuple[int, int]:
        """Prompt tokens that usage reports as read from the cache, and as written to it."""
        if self._config.kind == "sglang":
            return sum(hit_of(leg) for leg in self._legs if leg.request.sequence.sample == 0), 0
        # With several choices, vLLM reports the hit of the last one alone.
        leg, size = self._legs[-1], self._config.block_size
        cacheable = len(leg.request.sequence.prompt.tokens) // size * size
        return hit_of(leg), cacheable - hit_of(leg) if leg.cached_tokens is None else 0

    def _choice(self, index: int, content: Json, *, last: bool) -> Json:
        output = self.outputs[index]
        reason = output.finish_reason if last else None
        reason = "tool_calls" if reason == "stop" and output.calls else reason
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _delta_of(self, index: int, step: Step, reasoning_field: str) -> Json:
        delta: Json = {}
        calls = (
            self.outputs[index].calls if any(part in ("name", "arguments") for part, _ in step.pieces) else 0
        )
        calls -= sum(part == "name" for part, _ in step.pieces)
        for part, text in step.pieces:
            if part in ("reasoning", "text"):
                name = "content" if part == "text" else reasoning_field
                delta[name] = delta.get(name, "") + text
                continue
            calls += part == "name"
            opening = {"id": new_call_id(), "type": "function"} if part == "name" else {}
            delta.setdefault("tool_calls", []).append(
                {**opening, "index": calls - 1, "function": {part: text}}
            )
        return delta

    def _message_of(self, index: int, reasoning_field: str) -> Json:
        output = self.outputs[index]
        calls = [
            {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": text}}
            for part, name, text in blocks_of(output.pieces)
            if part == "name"
        ]
        message = {"role": "assistant", "content": output.text_of("text")}
        return (
            message
            | {reasoning_field: output.text_of("reasoning") or None}
            | ({"tool_calls": calls} if calls else {})
        )


def hit_of(leg: Leg) -> int:
    return (leg.request.sequence.cached_tokens or 0) if leg.cached_tokens is None else leg.cached_tokens


def _text_in(step: Step) -> str:
    return "".join(text for _, text in step.pieces)


class VllmReply(Reply):
    def whole(self, handoff: Json | None) -> Json:
        choices = [self._whole_choice(index, sequence) for index, sequence in enumerate(self._sequences)]
        usage = self._usage()
        if details := usage.get("prompt_tokens_details"):
            details |= {
                "created_cache_tokens": details.get("created_cache_tokens"),
                "multimodal_tokens": None,
            }
        reply = self._envelope(choices) | {"service_tier": None, **_FINGERPRINT}
        reply["usage"] = usage | {"completion_tokens_details": usage.get("completion_tokens_details")}
        if self._chat:
            reply |= {"prompt_logprobs": None, **self._prompt_ids(0), "prompt_text": None}
        return reply | {"kv_transfer_params": handoff, **_nulls("ec_transfer_params", "metrics")}

    def token_events(self, index: int, step: Step) -> list[Json]:
        output, events = self.outputs[index], []
        last, ending = bool(output.finish_reason), {"stop_reason": output.stop_string}
        if self._chat:
            if step.is_first:
                role = self._choice(index, {"delta": {"role": "assistant", "content": ""}}, last=False)
                events.append(self._envelope([role]) | self._prompt_ids(index) | {"prompt_text": None})
            if not (step.pieces or last or self._body.return_token_ids):
                return events
            delta = self._delta_of(index, step, "reasoning") or ({"content": ""} if last else {})
            choice = self._choice(index, {"delta": delta}, last=last) | (ending if last else {})
        else:
            choice = self._choice(index, {"text": _text_in(step)}, last=last) | ending
            choice |= self._prompt_ids(index) if step.is_first else _nulls("prompt_token_ids")
        event = self._envelope([choice | self._token_ids([step.token])])
        if self._streams_usage and self._streams_running_usage:
            event["usage"] = self._counts()
        if self._config.release >= (0, 33):
            event["kv_transfer_params"] = self._legs[index].reply_params if last else None
        return [*events, event | _FINGERPRINT if last and not self._streams_usage else event]

    def closing_events(self) -> list[Json]:
        return [self._envelope([]) | {"usage": self._usage(), **_FINGERPRINT}] if self._streams_usage else []

    def _make_id(self, request_id: str | None) -> str:
        name = request_id or self._body.request_id or uuid.uuid4().hex[:16]
        return f"chatcmpl-{name}" if self._chat else f"cmpl-{name}"

    def _whole_choice(self, index: int, sequence: Sequence) -> Json:
        output = self.outputs[index]
        ending = {"stop_reason": output.stop_string, **self._token_ids(output.tokens)}
        if self._chat:
            unused = _nulls("refusal", "annotations", "audio", "function_call")
            message = self._message_of(index, "reasoning")
            reasoning = message.pop("reasoning")
            content: Json = {"message": message | unused | {"reasoning": reasoning}}
        else:
            content = {"text": output.text_of("text")}
            ending |= {"prompt_logprobs": None, **self._prompt_ids(index)}
        rows = vllm_rows(sequence, self._body) if self._config.routed_experts else None
        return self._choice(index, content, last=True) | ending | {"routed_experts": rows}

    def _usage(self) -> Json:
        cached, created = self._cache_counts()
        details = {"cached_tokens": cached, **({"created_cache_tokens": created} if self._chat else {})}
        usage = self._counts() | ({"prompt_tokens_details": details} if self._config.cache_report else {})
        if (reasoning := self.outputs[0].reasoning_tokens) is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def _token_ids(self, tokens: list[int]) -> Json:
        return {"token_ids": tokens if self._body.return_token_ids else None}

    def _prompt_ids(self, index: int) -> Json:
        tokens = self._sequences[index].prompt.tokens
        return {"prompt_token_ids": tokens if self._body.return_token_ids else None}


class SglangReply(Reply):
    def opening_events(self) -> None:
        return None

    def whole(self, handoff: Json | None) -> Json:
        choices = []
        for index, output in enumerate(self.outputs):
            message = self._message_of(index, "reasoning_content")
            content: Json = {"message": message} if self._chat else {"text": output.text_of("text")}
            choices.append(self._choice(index, content, last=True) | {"matched_stop": output.stop_string})
        span = {"version": "default", "start": 0, "end": len(self.outputs[0].tokens)}
        metadata = {"weight_version": "default", "weight_versions": [span]}
        return self._envelope(choices) | {"usage": self._usage(), "metadata": metadata} | self._extension()

    def token_events(self, index: int, step: Step) -> list[Json]:
        last = bool(self.outputs[index].finish_reason)
        if not self._chat:
            content: Json = {"text": _text_in(step)}
            if self._body.return_token_ids:
                content["token_ids"] = [step.token]
                content |= {"prompt_token_ids": self._sequences[index].prompt.tokens} if step.is_first else {}
            return [self._event(index, content, last=last) | self._running_usage()]
        events = [self._delta(index, {"role": "assistant", "content": ""})] if step.is_first else []
        if delta := self._delta_of(index, step, "reasoning_content"):
            events.append(self._delta(index, delta) | self._running_usage())
        return [*events, self._delta(index, {}, last=True)] if last else events

    def _running_usage(self) -> Json:
        return {"usage": self._counts()} if self._streams_running_usage else {}

    def closing_events(self) -> list[Json]:
        usage = {"usage": self._usage()} if self._streams_usage else {}
        return [self._envelope([]) | fields for fields in (self._extension(), usage) if fields]

    def _extension(self) -> Json:
        fields = self._hit_by_tier()
        if self._config.routed_experts and self._body.return_routed_experts:
            rows = sglang_rows(self._sequences[0], self._body, self._config)
            fields |= {"routed_experts": rows} if rows or self._body.stream else {}
        return {"sglext": fields} if fields else {}

    def _hit_by_tier(self) -> Json:
        """The first choice's hit by tier, if it was asked for and there is one."""
        leg = self._legs[0]
        hits = leg.cached_by_tier or leg.request.sequence.cached_by_tier
        if not (self._body.return_cached_tokens_details and any(hits.values())):
            return {}
        details: Json = dict(hits)
        if self._config.storage_blocks and self._config.caches_prefixes:
            details["storage_backend"] = "HiCacheFile"
        elif not hits["storage"]:
            del details["storage"]
        return {"cached_tokens_details": details}

    def _make_id(self, request_id: str | None) -> str:
        return self._body.rid if isinstance(self._body.rid, str) else uuid.uuid4().hex

    def _delta(self, index: int, delta: Json, *, last: bool = False) -> Json:
        return self._event(index, {"delta": {"reasoning_content": None, **delta}}, last=last)

    def _event(self, index: int, content: Json, *, last: bool) -> Json:
        matched = {"matched_stop": self.outputs[index].stop_string if last else None}
        return self._envelope([self._choice(index, content, last=last) | matched])

    def _usage(self) -> Json:
        cached, _ = self._cache_counts()
        reasoning = {"reasoning_tokens": self.outputs[0].reasoning_tokens or 0}
        return self._counts() | {
            "prompt_tokens_details": {"cached_tokens": cached} if self._config.cache_report else None,
            **reasoning,
            "completion_tokens_details": reasoning,
        }
