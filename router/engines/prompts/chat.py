"""Helpers that read and build the parts of an OpenAI chat request."""

from typing import Any, NamedTuple

Json = dict[str, Any]

FROM_RESPONSES = "converted_from_responses"
"""The router's own field, which marks a chat as converted from a Responses request. No worker is sent it."""
BILLING_HEADER = "x-anthropic-billing-header"
"""Starts a line of the system prompt that changes with each request, and that vLLM therefore removes."""
MAX_NAME_CHARACTERS = 256
"""The limit on a name that a conversion copies many times. Without it, a small request could become huge."""

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


class ConversionTooLargeError(ValueError):
    """Converting a request to a chat would take too much memory."""


class RenderedChat(NamedTuple):
    text: str
    continuation: str = ""
    """Text that is tokenized separately, and whose tokens are appended."""


def text_of(part: Any) -> str | None:
    """The text of a content part, or None for an image or other media."""
    if isinstance(part, str):
        return part
    key = _TEXT_KEYS.get(part.get("type", "text"))
    return part.get(key) if key else None


def texts_of(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text for part in content or () if (text := text_of(part)) is not None]


def as_parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def is_reference(part: Any) -> bool:
    """Whether a content part names a deferred tool, for the template to describe."""
    return isinstance(part, dict) and part.get("type") == "tool_reference"


def parts_with_references(content: Any) -> list[Json]:
    return [
        {"type": "tool_reference", "name": part["name"]}
        if is_reference(part)
        else {"type": "text", "text": text_of(part)}
        for part in content
    ]


def function_tool(sent: Json, parameters: Any, strict: bool | None) -> Json:
    """Converts a Messages or Responses tool to a chat tool."""
    function = {
        "name": sent["name"],
        "description": sent.get("description"),
        "parameters": parameters,
        "strict": strict,
        "defer_loading": sent.get("defer_loading"),
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def with_deferral(tool: Json, sent: Json) -> Json:
    """Copies `defer_loading` from the client's tool. A value on the tool also applies to its function."""
    outer, inner = sent.get("defer_loading"), sent["function"].get("defer_loading")
    if outer is not None:
        tool["defer_loading"] = tool["function"]["defer_loading"] = outer
    if inner is not None:
        tool["function"]["defer_loading"] = inner
    return tool


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
