"""The chat request that each engine makes of an Anthropic Messages request."""

import json
from itertools import groupby
from typing import Any

from kvrouter.router.tokenize.chat import (
    BILLING_HEADER,
    IMAGE,
    MAX_NAME_CHARACTERS,
    Json,
    as_parts,
    function_tool,
    named_choice,
    schema_format,
    tool_call,
)
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.template_features import TemplateFeatures

_SERVER_TOOLS = ("web_search_", "computer_", "bash_", "text_editor_")
_CHOICES = {"any": "required", "none": "none"}


def to_chat(request: Json, kind: str, features: TemplateFeatures) -> Json:
    return _for_vllm(request, features) if kind == "vllm" else _for_sglang(request, features)


def is_thinking_off(request: Json) -> bool:
    thinking = request.get("thinking")
    return isinstance(thinking, dict) and thinking.get("type") in ("disabled", "between_tools")


def _for_vllm(request: Json, features: TemplateFeatures) -> Json:
    system = request.get("system") or ""
    leading = [system if isinstance(system, str) else _vllm_system(system)]
    messages: list[Json] = []
    for sent in request["messages"]:
        if sent["role"] != "system":
            messages += _vllm_turn(sent, features)
        elif not features.accepts_late_system:
            leading.append(_vllm_system(sent["content"]))
        elif text := _vllm_system(sent["content"]):
            messages.append({"role": "system", "content": text})
    if any(leading):
        messages.insert(0, {"role": "system", "content": "".join(leading)})

    output, tools = request.get("output_config", {}), _vllm_tools(request)
    schema = (output.get("format") or {}).get("schema")
    choice = request.get("tool_choice", {}) if tools else {}
    return {
        "messages": messages,
        "tools": tools and [_tool(tool, tool.get("strict")) for tool in tools],
        "tool_choice": _choice(choice),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "response_format": schema_format("json_schema", schema) if schema else None,
        "reasoning_effort": features.least_effort if is_thinking_off(request) else output.get("effort"),
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }


def _vllm_system(content: Any) -> str:
    return "".join(text for text in _texts(content) if not text.startswith(BILLING_HEADER))


def _vllm_turn(sent: Json, features: TemplateFeatures) -> list[Json]:
    """Tool results come first, wherever they stood in the turn."""
    if isinstance(sent["content"], str):
        return [{"role": sent["role"], "content": sent["content"]}]
    results, parts = [], []
    for block in sent["content"]:
        if block["type"] == "image" or (block["type"] == "text" and block.get("text")):
            parts.append(_part(block))
        elif block["type"] == "tool_result" and sent["role"] == "user":
            results += _vllm_result(block, features)
        elif block["type"] == "tool_result":
            parts += as_parts([f"Tool result: {block.get('content') or ''}"])
    message = _message(sent["role"], parts, sent["content"])
    if thoughts := _thoughts(sent["content"]):
        message["reasoning"] = "".join(thoughts)
    return [*results, message] if parts or sent["role"] != "user" else results


def _vllm_result(block: Json, features: TemplateFeatures) -> list[Json]:
    content = block.get("content") or ""
    text = "\n".join(_texts(content))
    references = [_part(each) for each in _of_type(content, "tool_reference")]
    is_joined = references and features.joins_references
    messages = [_result(block, references + as_parts([text] if text else []) if is_joined else text)]
    if images := _of_type(content, "image"):
        messages.append({"role": "user", "content": [IMAGE] * len(images)})
    if references and not is_joined:
        messages.append(_result(block, references))
    return messages


def _vllm_tools(request: Json) -> list[Json] | None:
    """The tools in force after the conversation's additions and removals."""
    changes = [
        block
        for message in request["messages"]
        for block in _of_type(message["content"], "tool_addition", "tool_removal")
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


def _for_sglang(request: Json, features: TemplateFeatures) -> Json:
    variables = {}
    if "thinking" in request and features.thinking_switch:
        variables[features.thinking_switch] = request["thinking"]["type"] != "disabled"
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
        "messages": _sglang_messages(request, features),
        "tools": [_sglang_tool(tool) for tool in tools] or None,
        "tool_choice": _choice(choice) if tools else None,
        "response_format": form and schema_format("response", form["schema"], strict=True),
        "chat_template_kwargs": variables or None,
    }


def _sglang_messages(request: Json, features: TemplateFeatures) -> list[Json]:
    def is_displaced(message: Json) -> bool:
        return message["role"] == "system" and not features.prints_late_system

    system = request.get("system") or ""
    leading = [] if isinstance(system, str) and system.isspace() else _texts(system)
    turns = request["messages"]
    last_user = max((at for at, sent in enumerate(turns) if sent["role"] == "user"), default=0)
    turns = [
        sent
        for at, sent in enumerate(turns)
        if at >= last_user or sent.get("clear_at") != "next_user_message"
    ]

    converted = [
        message
        for sent in turns
        for message in ([sent] if is_displaced(sent) else _sglang_turn(sent, features))
    ]
    messages: list[Json] = []
    for are_displaced, run in groupby(converted, is_displaced):
        if not are_displaced:
            messages += run
            continue
        notes = ["\n".join(filter(None, map(str.strip, _texts(sent["content"])))) for sent in run]
        if not messages:
            leading += notes
        elif any(notes):
            _attach([f"<system>{note}</system>" for note in notes if note], messages)
    if any(leading):
        messages.insert(0, {"role": "system", "content": "\n".join(filter(None, leading))})
    return messages


def _attach(notes: list[str], messages: list[Json]) -> None:
    """Where the template has no place for a late system message, it is passed off as the user's."""
    if messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": ""})
    content = messages[-1]["content"]
    is_text = isinstance(content, str)
    messages[-1]["content"] = (
        "\n\n".join(filter(None, [content, *notes])) if is_text else content + as_parts(notes)
    )


def _sglang_turn(sent: Json, features: TemplateFeatures) -> list[Json]:
    role, blocks = sent["role"], sent["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    thought = "\n".join(filter(None, _thoughts(blocks))) if role == "assistant" else ""
    # Without a reasoning parser SGLang drops thoughts, but then it has produced none to be sent back.
    parts = as_parts(
        [f"<think>{thought}\n</think>"] if thought and not features.reads_reasoning_content else []
    )
    messages = []
    for block in blocks:
        if block["type"] in ("text", "image", "search_result"):
            parts.append(_part(block))
        elif block["type"] == "tool_result" and role == "user":
            messages += [_message(role, parts, [])] if parts else []
            messages += [_result(block, content) for content in _sglang_results(block.get("content") or "")]
            parts = []
        elif block["type"] == "tool_result":
            parts += as_parts(["Tool result: " + "\n".join(filter(None, _texts(block.get("content") or "")))])
    message = _message(role, parts, blocks)
    if thought and features.reads_reasoning_content:
        message["reasoning_content"] = thought
    return [*messages, message] if parts or role != "user" else messages


def _sglang_results(content: Any) -> list[Any]:
    """References to tools get tool messages of their own."""
    if isinstance(content, str):
        return [content]
    parts = map(_part, _of_type(content, "text", "image", "search_result", "tool_reference"))
    runs = groupby((part for part in parts if part.get("text") != ""), lambda part: "name" in part)
    return [_content(list(run)) for _, run in runs] or [""]


def _sglang_tool(sent: Json) -> Json:
    tool = _tool(sent, sent.get("strict", False))
    return {**tool, "defer_loading": tool["function"].pop("defer_loading", None)}


def _choice(choice: Json) -> Any:
    return (
        named_choice(choice["name"]) if choice.get("type") == "tool" else _CHOICES.get(choice.get("type", ""))
    )


def _tool(sent: Json, strict: bool | None) -> Json:
    schema = sent["input_schema"]
    return function_tool(sent, {**schema, "type": schema.get("type", "object")}, strict)


def _message(role: str, parts: list[Json], blocks: list[Json]) -> Json:
    message = {"role": role, "content": _content(parts)}
    if uses := _of_type(blocks, "tool_use"):
        message["tool_calls"] = [
            tool_call(use["id"], use["name"], json.dumps(use.get("input") or {})) for use in uses
        ]
    return message


def _result(block: Json, content: Any) -> Json:
    call_id = block.get("tool_use_id") or ""
    if len(call_id) > MAX_NAME_CHARACTERS and not isinstance(content, str):
        raise NoTokensError("too_large")
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _content(parts: list[Json]) -> Any:
    return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or None


def _part(block: Json) -> Json:
    match block["type"]:
        case "image":
            return IMAGE
        case "tool_reference":
            return {"type": "tool_reference", "name": block.get("tool_name") or block["name"]}
        case "search_result":
            found = "\n".join(filter(None, _texts(block.get("content") or "")))
            lines = {"Title": block.get("title"), "Source": block.get("source"), "Content": found}
            return {
                "type": "text",
                "text": "\n".join(f"{label}: {text}" for label, text in lines.items() if text),
            }
    return {"type": "text", "text": block["text"]}


def _of_type(content: Any, *types: str) -> list[Json]:
    return [] if isinstance(content, str) else [block for block in content if block.get("type") in types]


def _texts(content: Any) -> list[str]:
    return (
        [content]
        if isinstance(content, str)
        else [each.get("text") or "" for each in _of_type(content, "text")]
    )


def _thoughts(blocks: list[Json]) -> list[str]:
    return [block["thinking"] for block in _of_type(blocks, "thinking")]
