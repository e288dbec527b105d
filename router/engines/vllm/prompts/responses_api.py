"""How vLLM converts an OpenAI Responses request to a chat."""

from collections.abc import Iterator
from typing import Any

from kvrouter.router.engines.prompts.chat import (
    FROM_RESPONSES,
    MAX_NAME_CHARACTERS,
    ConversionTooLargeError,
    Json,
    function_tool,
    texts_of,
    tool_call,
)
from kvrouter.router.engines.prompts.responses_api import (
    CALL_TYPES,
    OUTPUT_TYPES,
    call_arguments,
    custom_tool_schema,
    description_with_grammar,
    input_items,
    output_message,
    tool_options,
    with_chat_parts,
)
from kvrouter.router.engines.vllm.prompts.options import VllmOptions


def to_chat(request: Json, options: VllmOptions) -> Json:
    items = input_items(request)
    messages: list[Json] = []
    for item in items:
        if item.get("type") in OUTPUT_TYPES:
            messages.append(output_message(item, with_chat_parts(item["output"])))
        elif (added := _assistant_field(item, options)) is None:
            messages.append({**item, "content": with_chat_parts(item["content"])})
        else:
            key, value = added
            if (
                not messages
                or messages[-1]["role"] != "assistant"
                or (key != "tool_calls" and key in messages[-1])
            ):
                messages.append({"role": "assistant"})
            if key == "tool_calls":
                messages[-1].setdefault(key, []).append(value)
            else:
                messages[-1][key] = value

    last = items[-1]
    is_text = last.get("type", "message") in ("message", "reasoning")
    continues = is_text and last.get("status") in ("in_progress", "incomplete")
    tools = list(_tools(request["tools"], options)) if request.get("tools") else None
    return {
        "messages": messages,
        "tools": tools,
        **(tool_options(request) if tools else {}),
        "reasoning_effort": request.get("reasoning", {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
        FROM_RESPONSES: True,
    }


def _assistant_field(item: Json, options: VllmOptions) -> tuple[str, Any] | None:
    """The field and value that an item adds to the assistant's message. vLLM reads only its first part."""
    if item.get("type") in CALL_TYPES:
        is_nested = item.get("namespace") and (
            item["type"] == "function_call" or options.describes_custom_tools
        )
        name = f"{item['namespace']}__{item['name']}" if is_nested else item["name"]
        return "tool_calls", tool_call(item["call_id"], name, call_arguments(item))
    if item.get("type") == "reasoning":
        parts = item.get("content") or item["summary"]
        return "reasoning", parts[0]["text"] if parts else ""
    if item["role"] == "assistant":
        return "content", next(iter(texts_of(item["content"])), "")
    return None


def _tools(tools: list[Json], options: VllmOptions) -> Iterator[Json]:
    for tool in tools:
        if tool["type"] == "function":
            yield function_tool(tool, tool.get("parameters"), tool.get("strict"))
        elif tool["type"] == "custom" and options.describes_custom_tools:
            described = {
                **tool,
                "description": description_with_grammar(tool, "The `input` argument must match"),
            }
            yield function_tool(described, custom_tool_schema("text"), None)
        elif tool["type"] == "custom":
            yield function_tool({**tool, "defer_loading": None}, custom_tool_schema("freeform text"), None)
        elif tool["type"] == "namespace":
            if len(tool["name"]) > MAX_NAME_CHARACTERS:
                raise ConversionTooLargeError
            types = ("function", "custom") if options.describes_custom_tools else ("function",)
            members = [each for each in tool["tools"] if each["type"] in types]
            yield from _tools(
                [{**each, "name": f"{tool['name']}__{each['name']}"} for each in members], options
            )
