"""The request fields that the simulator acts on. Any others are accepted and ignored."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

from kvrouter.simulator.http.errors import schema_error

Json = dict[str, Any]

_Shape = TypeVar("_Shape")
# Every generating route takes these. vLLM ignores SGLang's fields, and SGLang vLLM's.
_HANDOFF_FIELDS = (
    "kv_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "routed_dp_rank",
    "disagg_prefill_dp_rank",
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    response_format: dict[str, Any] | None = None
    reasoning: Any = None
    thinking: Any = None
    task: str | None = None
    # Not a wire field: it marks a chat that was converted from a Messages request.
    from_messages_api: bool = False
    # Nor is this: the tools of a Responses request, which its reply repeats.
    echoed_tools: list[Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    seed: int | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = False
    request_id: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    rid: str | list[str] | None = None
    lora_path: str | None = None
    return_cached_tokens_details: bool = False
    routed_dp_rank: int | None = None
    mm_payload: str = "tensors"
    ignore_eos: bool | None = False
    routed_experts_prompt_start: Annotated[int, msgspec.Meta(ge=0)] = 0
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, msgspec.Meta(ge=0)] = 0
    bootstrap_host: str | list[str] | None = None
    bootstrap_port: int | list[int | None] | None = None
    bootstrap_room: int | list[int] | None = None
    disagg_prefill_dp_rank: int | None = None

    @property
    def is_batch(self) -> bool:
        return isinstance(self.prompt, list) and bool(self.prompt) and not isinstance(self.prompt[0], int)


def parse_json(raw: bytes) -> Any:
    """A lone surrogate is refused: by SGLang's parser, and on vLLM by the tokenizer."""
    try:
        return msgspec.json.decode(raw)
    except (ValueError, msgspec.DecodeError, RecursionError):
        position, reason = _locate_fault(raw)
    raise schema_error(
        {
            "type": "json_invalid",
            "loc": f"body.{position}",
            "msg": "JSON decode error",
            "input": "<dict of 0 items>",
            "ctx": {"error": reason},
        }
    )


def convert(document: Any, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(document, shape, strict=False)
    except msgspec.ValidationError as error:
        raise schema_error({"type": "value_error", "loc": "body", "msg": str(error)}) from error


def carry_over(document: dict[str, Any], names: tuple[str, ...]) -> Body:
    """A body with the hand-off fields and the named ones of another API's request, and no others."""
    return convert({name: document[name] for name in (*names, *_HANDOFF_FIELDS) if name in document}, Body)


def parse_body(document: Any, *, needs_messages: bool = False) -> Body:
    body = convert(document, Body)
    if needs_messages and body.messages is None:
        shown = f"<dict of {len(document)} items>"
        raise schema_error(
            {"type": "missing", "loc": "body.messages", "msg": "Field required", "input": shown}
        )
    return body


def _locate_fault(raw: bytes) -> tuple[int, str]:
    """The standard parser's position and wording, which is what vLLM reports."""
    try:
        json.loads(raw)
    except json.JSONDecodeError as error:
        return error.pos, error.msg
    except (ValueError, RecursionError):
        pass
    return 0, "Invalid JSON"
