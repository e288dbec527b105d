"""What both engines' chat rules have in common."""

from typing import Any, NamedTuple

Json = dict[str, Any]

OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "documents",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "reasoning_effort",
    "reasoning",
    "thinking",
    "task",
)
"""The fields beside `messages` that are known to shape a chat's prompt, for some model on some engine."""

NAME_FIRST = "name_first"
"""Our own field: tool calls give their name before their arguments, as no chat request to vLLM can."""
BILLING_HEADER = "x-anthropic-billing-header"
MAX_NAME_CHARACTERS = 256
"""The bound on a name that a conversion repeats, and could so blow up."""
IMAGE = {"type": "image_url"}
"""Stands for any image, since nothing from there on is tokenized."""

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
# A field with its default value changes nothing.
_USUAL = {"add_generation_prompt": True, "parallel_tool_calls": True, "tool_choice": "auto"}
_KNOWN_FIELDS = frozenset({"messages", "prompt", "suffix", NAME_FIRST, *OPTIONS})
_CHARS_PER_TOKEN = 4
_TOKENS_PER_MEDIA_ITEM = 512


class Rendered(NamedTuple):
    text: str
    continuation: str = ""
    """Text that is encoded by itself and appended."""


def text_of(part: Any) -> str | None:
    """The text of a content part, or None for an image or other medium."""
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
    """A chat tool with the name, description and deferral of another API's."""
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
    """Adds `defer_loading` where the client put it. A tool's own also reaches its function."""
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


def schema_format(name: str, schema: Any, **more: Any) -> Json:
    """A chat's `response_format`."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, **more}}


def characters_in(request: Json) -> int:
    contents = [message.get("content") for message in request.get("messages", ())] or [request.get("prompt")]
    contents += [message.get("reasoning_content") for message in request.get("messages", ())]
    return sum(len(text) for content in contents for text in texts_of(content))


def guess_tokens(characters: int) -> int:
    return max(1, characters // _CHARS_PER_TOKEN)


def cut_at_media(messages: list[Json]) -> tuple[list[Json], int]:
    """The conversation up to its first image, and a guess at the tokens cut off (0 if there is none).

    We cannot compute the identity that an engine gives an image, so nothing from there on can match.
    """
    for position, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        first = next((index for index, part in enumerate(content) if text_of(part) is None), None)
        if first is not None:
            rest = [content[first:], *(later.get("content") or "" for later in messages[position + 1 :])]
            texts = [text_of(part) for each in rest for part in ([each] if isinstance(each, str) else each)]
            cut = sum(_TOKENS_PER_MEDIA_ITEM if text is None else guess_tokens(len(text)) for text in texts)
            return [*messages[:position], {**message, "content": content[:first] or ""}], cut
    return messages, 0


def shape_of(request: Json) -> frozenset[str]:
    """Which of the rules a request exercises. The names come from a fixed set, never from the client."""
    features = {"chat" if "messages" in request else "text"}
    for name, value in request.items():
        if name not in _KNOWN_FIELDS:
            features.add("other_fields")
        elif name not in ("messages", "prompt", NAME_FIRST) and value != _USUAL.get(name):
            features.add("tool_choice_none" if (name, value) == ("tool_choice", "none") else name)
    if "messages" not in request:
        return frozenset(features)
    for message in request["messages"]:
        if isinstance(message.get("content"), list):
            features.add("parts")
        if len(message) > 2 or message["role"] == "developer":
            features.add("rich_messages")
    if request["messages"][-1]["role"] == "assistant":
        features.add("assistant_last")
    return frozenset(features)
