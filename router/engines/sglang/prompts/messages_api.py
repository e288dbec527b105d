"""How SGLang converts an Anthropic Messages request to a chat."""

from itertools import groupby
from typing import Any

from kvrouter.router.engines.prompts.chat import Json, as_parts
from kvrouter.router.engines.prompts.messages_api import (
    block_texts,
    blocks_of_type,
    chat_content,
    chat_message,
    chat_part,
    chat_tool,
    schema_format,
    thinking_texts,
    tool_choice,
    tool_message,
)
from kvrouter.router.engines.sglang.prompts.options import SglangOptions

_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")


def to_chat(request: Json, options: SglangOptions) -> Json:
    variables = {}
    if "thinking" in request and options.thinking_variable:
        variables[options.thinking_variable] = request["thinking"]["type"] != "disabled"
    output = request.get("output_config", {})
    if effort := output.get("effort"):
        variables["reasoning_effort"] = "max" if effort == "xhigh" else effort
    choice = request.get("tool_choice", {})
    tools = [
        each for each in request.get("tools", ()) if not (each.get("type") or "").startswith(_SERVER_TOOLS)
    ]
    tools = [] if choice.get("type") == "none" else tools
    form = output.get("format")
    return {
        "messages": _messages(request, options),
        "tools": [_tool(tool) for tool in tools] or None,
        "tool_choice": tool_choice(choice) if tools else None,
        "response_format": form and schema_format("response", form["schema"], strict=True),
        "chat_template_kwargs": variables or None,
    }


def _messages(request: Json, options: SglangOptions) -> list[Json]:
    def must_move(message: Json) -> bool:
        return message["role"] == "system" and not options.prints_late_system

    system = request.get("system") or ""
    leading = [] if isinstance(system, str) and system.isspace() else block_texts(system)
    turns = request["messages"]
    last_user = max((at for at, sent in enumerate(turns) if sent["role"] == "user"), default=0)
    turns = [
        sent
        for at, sent in enumerate(turns)
        if at >= last_user or sent.get("clear_at") != "next_user_message"
    ]

    converted = [
        message for sent in turns for message in ([sent] if must_move(sent) else _turn(sent, options))
    ]
    messages: list[Json] = []
    for are_moved, run in groupby(converted, must_move):
        if not are_moved:
            messages += run
            continue
        notes = ["\n".join(filter(None, map(str.strip, block_texts(sent["content"])))) for sent in run]
        if not messages:
            leading += notes
        elif any(notes):
            _append_to_user_turn([f"<system>{note}</system>" for note in notes if note], messages)
    if any(leading):
        messages.insert(0, {"role": "system", "content": "\n".join(filter(None, leading))})
    return messages


def _append_to_user_turn(notes: list[str], messages: list[Json]) -> None:
    """Appends late system messages to the user's turn, for a template that would not print them."""
    if messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": ""})
    content = messages[-1]["content"]
    is_text = isinstance(content, str)
    messages[-1]["content"] = (
        "\n\n".join(filter(None, [content, *notes])) if is_text else content + as_parts(notes)
    )


def _turn(sent: Json, options: SglangOptions) -> list[Json]:
    role, blocks = sent["role"], sent["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    thought = "\n".join(filter(None, thinking_texts(blocks))) if role == "assistant" else ""
    # Without a reasoning parser SGLang drops thinking blocks, but then it never gave the client any.
    parts = as_parts(
        [f"<think>{thought}\n</think>"] if thought and not options.reads_reasoning_content else []
    )
    messages = []
    for block in blocks:
        if block["type"] in ("text", "image", "search_result"):
            parts.append(chat_part(block))
        elif block["type"] == "tool_result" and role == "user":
            messages += [chat_message(role, parts, [])] if parts else []
            messages += [
                tool_message(block, content) for content in _tool_results(block.get("content") or "")
            ]
            parts = []
        elif block["type"] == "tool_result":
            parts += as_parts(
                ["Tool result: " + "\n".join(filter(None, block_texts(block.get("content") or "")))]
            )
    message = chat_message(role, parts, blocks)
    if thought and options.reads_reasoning_content:
        message["reasoning_content"] = thought
    return [*messages, message] if parts or role != "user" else messages


def _tool_results(content: Any) -> list[Any]:
    """References to tools get tool messages of their own."""
    if isinstance(content, str):
        return [content]
    parts = map(chat_part, blocks_of_type(content, "text", "image", "search_result", "tool_reference"))
    runs = groupby((part for part in parts if part.get("text") != ""), lambda part: "name" in part)
    return [chat_content(list(run)) for _, run in runs] or [""]


def _tool(sent: Json) -> Json:
    tool = chat_tool(sent, sent.get("strict", False))
    return {**tool, "defer_loading": tool["function"].pop("defer_loading", None)}
