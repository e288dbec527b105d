"""The steps that both engines share in converting an Anthropic Messages request to a chat."""

import json
from typing import Any

from kvrouter.router.engines.prompts.chat import (
    MAX_NAME_CHARACTERS,
    ConversionTooLargeError,
    Json,
    function_tool,
    named_choice,
    tool_call,
)

_CHOICES = {"any": "required", "none": "none"}


def is_thinking_off(request: Json) -> bool:
    thinking = request.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") in ("disabled", "between_tools")


def tool_choice(choice: Json) -> Any:
    return (
        named_choice(choice["name"]) if choice.get("type") == "tool" else _CHOICES.get(choice.get("type", ""))
    )


def chat_tool(sent: Json, strict: bool | None) -> Json:
    schema = sent["input_schema"]
    return function_tool(sent, {**schema, "type": schema.get("type", "object")}, strict)


def chat_message(role: str, parts: list[Json], blocks: list[Json]) -> Json:
    message = {"role": role, "content": chat_content(parts)}
    if uses := blocks_of_type(blocks, "tool_use"):
        message["tool_calls"] = [
            tool_call(use["id"], use["name"], json.dumps(use.get("input") or {})) for use in uses
        ]
    return message


def tool_message(block: Json, content: Any) -> Json:
    call_id = block.get("tool_use_id") or ""
    if len(call_id) > MAX_NAME_CHARACTERS and not isinstance(content, str):
        raise ConversionTooLargeError
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def chat_content(parts: list[Json]) -> Any:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or None


def chat_part(block: Json) -> Json:
    match block["type"]:
        case "image":
            return {"type": "image_url", "source": block.get("source")}  # Only its digest is used.
        case "tool_reference":
            return {"type": "tool_reference", "name": block.get("tool_name") or block["name"]}
        case "search_result":
            found = "\n".join(filter(None, block_texts(block.get("content") or "")))
            lines = {"Title": block.get("title"), "Source": block.get("source"), "Content": found}
            return {
                "type": "text",
                "text": "\n".join(f"{label}: {text}" for label, text in lines.items() if text),
            }
    return {"type": "text", "text": block["text"]}


def blocks_of_type(content: Any, *types: str) -> list[Json]:
    return [] if isinstance(content, str) else [block for block in content if block.get("type") in types]


def block_texts(content: Any) -> list[str]:
    return (
        [content]
        if isinstance(content, str)
        else [each.get("text") or "" for each in blocks_of_type(content, "text")]
    )


def thinking_texts(blocks: list[Json]) -> list[str]:
    return [block["thinking"] for block in blocks_of_type(blocks, "thinking")]


def schema_format(name: str, schema: Any, **more: Any) -> Json:
    """A chat's `response_format`."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, **more}}
