"""The steps that both engines share in converting an OpenAI Responses request to a chat."""

import json
from typing import Any

from kvrouter.router.engines.prompts.chat import Json, named_choice, text_of

CALL_TYPES = ("function_call", "custom_tool_call")
OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")


def input_items(request: Json) -> list[Json]:
    """The conversation, with `instructions` as its first message."""
    sent = request["input"]
    items: list[Json] = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
    if request.get("instructions"):
        return [{"role": "system", "content": request["instructions"]}, *items]
    return items


def custom_tool_schema(payload: str) -> Json:
    """Both engines show a custom tool to the model as a function of one string."""
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": f"The {payload} payload for this tool."}},
        "required": ["input"],
        "additionalProperties": False,
    }


def description_with_grammar(tool: Json, lead_in: str) -> str | None:
    """A custom tool's description, followed by its grammar."""
    form, rule = tool.get("format") or {}, None
    if form.get("type") == "grammar":
        rule = f"{lead_in} this {form.get('syntax') or 'lark'} grammar:\n{form.get('definition') or ''}"
    return "\n\n".join(filter(None, (tool.get("description"), rule))) or None


def tool_options(request: Json) -> Json:
    choice = request.get("tool_choice")
    if isinstance(choice, dict):
        name = choice.get("name") or choice.get("function", {}).get("name")
        choice = named_choice(name) if name else None
    return {"tool_choice": choice, "parallel_tool_calls": request.get("parallel_tool_calls")}


def with_chat_parts(content: Any) -> Any:
    """Gives text parts the type `text`, since /tokenize accepts only the part types of chat."""
    if not isinstance(content, list):
        return content
    return [part if (text := text_of(part)) is None else {"type": "text", "text": text} for part in content]


def call_arguments(call: Json) -> Any:
    if call["type"] == "custom_tool_call":
        return json.dumps({"input": call.get("input") or ""}, ensure_ascii=False)
    return call.get("arguments")


def output_message(item: Json, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
