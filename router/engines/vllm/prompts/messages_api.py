"""How vLLM converts an Anthropic Messages request to a chat."""

from typing import Any

from kvrouter.router.engines.prompts.chat import BILLING_HEADER, Json, as_parts
from kvrouter.router.engines.prompts.messages_api import (
    block_texts,
    blocks_of_type,
    chat_message,
    chat_part,
    chat_tool,
    is_thinking_off,
    schema_format,
    thinking_texts,
    tool_choice,
    tool_message,
)
from kvrouter.router.engines.vllm.prompts.options import VllmOptions


def to_chat(request: Json, options: VllmOptions) -> Json:
    system = request.get("system") or ""
    leading = [system if isinstance(system, str) else _system_text(system)]
    messages: list[Json] = []
    for sent in request["messages"]:
        if sent["role"] != "system":
            messages += _turn(sent, options)
        elif not options.accepts_late_system:
            leading.append(_system_text(sent["content"]))
        elif text := _system_text(sent["content"]):
            messages.append({"role": "system", "content": text})
    if any(leading):
        messages.insert(0, {"role": "system", "content": "".join(leading)})

    output, tools = request.get("output_config", {}), _tools(request)
    schema = (output.get("format") or {}).get("schema")
    choice = request.get("tool_choice", {}) if tools else {}
    return {
        "messages": messages,
        "tools": tools and [chat_tool(tool, tool.get("strict")) for tool in tools],
        "tool_choice": tool_choice(choice),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "response_format": schema_format("json_schema", schema) if schema else None,
        "reasoning_effort": options.lowest_effort if is_thinking_off(request) else output.get("effort"),
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }


def _system_text(content: Any) -> str:
    return "".join(text for text in block_texts(content) if not text.startswith(BILLING_HEADER))


def _turn(sent: Json, options: VllmOptions) -> list[Json]:
    """Tool results come first, wherever they are in the client's message."""
    if isinstance(sent["content"], str):
        return [{"role": sent["role"], "content": sent["content"]}]
    results, parts = [], []
    for block in sent["content"]:
        if block["type"] == "image" or (block["type"] == "text" and block.get("text")):
            parts.append(chat_part(block))
        elif block["type"] == "tool_result" and sent["role"] == "user":
            results += _tool_result(block, options)
        elif block["type"] == "tool_result":
            parts += as_parts([f"Tool result: {block.get('content') or ''}"])
    message = chat_message(sent["role"], parts, sent["content"])
    if thoughts := thinking_texts(sent["content"]):
        message["reasoning"] = "".join(thoughts)
    return [*results, message] if parts or sent["role"] != "user" else results


def _tool_result(block: Json, options: VllmOptions) -> list[Json]:
    content = block.get("content") or ""
    text = "\n".join(block_texts(content))
    references = [chat_part(each) for each in blocks_of_type(content, "tool_reference")]
    is_joined = references and options.joins_tool_references
    messages = [tool_message(block, references + as_parts([text] if text else []) if is_joined else text)]
    if images := blocks_of_type(content, "image"):
        messages.append({"role": "user", "content": list(map(chat_part, images))})
    if references and not is_joined:
        messages.append(tool_message(block, references))
    return messages


def _tools(request: Json) -> list[Json] | None:
    """The tools in force after the conversation's additions and removals."""
    changes = [
        block
        for message in request["messages"]
        for block in blocks_of_type(message["content"], "tool_addition", "tool_removal")
    ]
    if not changes:
        return request.get("tools")
    tools = {tool["name"]: tool for tool in request.get("tools", ())}
    is_removed = {}
    for change in changes:
        tool = change["tool"].get("definition") or {**tools[change["tool"]["name"]], "defer_loading": None}
        tools[tool["name"]] = tool
        is_removed[tool["name"]] = change["type"] == "tool_removal"
    return [tool for name, tool in tools.items() if not is_removed.get(name)]
