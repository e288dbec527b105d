"""What both engines' chat rules have in common."""

import struct
from typing import Any, NamedTuple

Json = dict[str, Any]

CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "reasoning_effort",
)
"""The fields of a chat request that shape its prompt."""

MALFORMED = (TypeError, ValueError, AttributeError, LookupError, RecursionError, struct.error)
"""What reading a request raises if its fields are not of the expected types."""

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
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
    parts = [content] if isinstance(content, str) else content or []
    return [text for part in parts if (text := text_of(part)) is not None]


def as_parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def characters_in(request: Json) -> int:
    contents = [message.get("content") for message in request.get("messages", ())] or [request.get("prompt")]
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
    """Which of the rules a request exercises. Agreement with the engine is judged per shape."""
    if "messages" not in request:
        return frozenset({"text"})
    messages = request["messages"]
    features = {
        "chat": True,
        "tools": request.get("tools"),
        "variables": any(
            request.get(key) for key in ("chat_template_kwargs", "reasoning_effort", "documents")
        ),
        "parts": any(isinstance(message.get("content"), list) for message in messages),
        "rich_messages": any(len(message) > 2 or message["role"] == "developer" for message in messages),
        "assistant_last": messages[-1]["role"] == "assistant",
    }
    return frozenset(name for name, present in features.items() if present)
