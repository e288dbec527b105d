"""The chat request that each engine makes of an OpenAI Responses request."""

import json
import zlib
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from typing import Any

from kvrouter.router.tokenize.chat import (
    MAX_NAME_CHARACTERS,
    NAME_FIRST,
    Json,
    as_parts,
    function_tool,
    named_choice,
    text_of,
    texts_of,
    tool_call,
)
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.template_features import TemplateFeatures

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_PACKED_THOUGHT = "sglang-reasoning-v1."
_MAX_UNPACKED_BYTES = 1024 * 1024


def to_chat(request: Json, kind: str, features: TemplateFeatures) -> Json:
    items = request["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if request.get("instructions"):
        items = [{"role": "system", "content": request["instructions"]}, *items]
    chat = _for_vllm(request, items, features) if kind == "vllm" else _for_sglang(request, items, features)
    return {**chat, "chat_template_kwargs": request.get("chat_template_kwargs")}


def _for_vllm(request: Json, items: list[Json], features: TemplateFeatures) -> Json:
    messages: list[Json] = []
    for item in items:
        if item.get("type") in _OUTPUTS:
            messages.append(_output(item, _chat_content(item["output"])))
        elif (said := _vllm_assistant_field(item, features)) is None:
            messages.append({**item, "content": _chat_content(item["content"])})
        else:
            key, value = said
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
    tools = list(_vllm_tools(request["tools"], features)) if request.get("tools") else None
    return {
        "messages": messages,
        "tools": tools,
        **(_tool_options(request) if tools else {}),
        "reasoning_effort": request.get("reasoning", {}).get("effort"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        NAME_FIRST: True,
    }


def _vllm_assistant_field(item: Json, features: TemplateFeatures) -> tuple[str, Any] | None:
    """What an item adds to the assistant's turn. vLLM reads only the first of several parts."""
    if item.get("type") in _CALLS:
        is_nested = item.get("namespace") and (
            item["type"] == "function_call" or features.describes_free_form
        )
        name = f"{item['namespace']}__{item['name']}" if is_nested else item["name"]
        return "tool_calls", tool_call(item["call_id"], name, _arguments(item))
    if item.get("type") == "reasoning":
        parts = item.get("content") or item["summary"]
        return "reasoning", parts[0]["text"] if parts else ""
    if item["role"] == "assistant":
        return "content", next(iter(texts_of(item["content"])), "")
    return None


def _vllm_tools(tools: list[Json], features: TemplateFeatures) -> Iterator[Json]:
    for tool in tools:
        if tool["type"] == "function":
            yield function_tool(tool, tool.get("parameters"), tool.get("strict"))
        elif tool["type"] == "custom" and features.describes_free_form:
            described = {**tool, "description": _with_grammar(tool, "The `input` argument must match")}
            yield function_tool(described, _free_form("text"), None)
        elif tool["type"] == "custom":
            yield function_tool({**tool, "defer_loading": None}, _free_form("freeform text"), None)
        elif tool["type"] == "namespace":
            if len(tool["name"]) > MAX_NAME_CHARACTERS:
                raise NoTokensError("too_large")
            types = ("function", "custom") if features.describes_free_form else ("function",)
            members = [each for each in tool["tools"] if each["type"] in types]
            yield from _vllm_tools(
                [{**each, "name": f"{tool['name']}__{each['name']}"} for each in members], features
            )


def _free_form(payload: str) -> Json:
    """Both engines show a free-form tool to the model as a function of one string."""
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": f"The {payload} payload for this tool."}},
        "required": ["input"],
        "additionalProperties": False,
    }


def _with_grammar(tool: Json, demand: str) -> str | None:
    """A free-form tool's description, followed by its grammar."""
    form, rule = tool.get("format") or {}, None
    if form.get("type") == "grammar":
        rule = f"{demand} this {form.get('syntax') or 'lark'} grammar:\n{form.get('definition') or ''}"
    return "\n\n".join(filter(None, (tool.get("description"), rule))) or None


def _for_sglang(request: Json, items: list[Json], features: TemplateFeatures) -> Json:
    turns: list[list[Json]] = []
    phase = None
    for message in _sglang_messages(items):
        if turns and _joins(message, turns[-1], phase):
            turns[-1].append(message)
            phase = message.get("phase", phase)
        else:
            turns.append([message])
            phase = message.get("phase")
    messages = [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]
    if not features.prints_late_system:
        system = [text for each in messages if each["role"] == "system" for text in texts_of(each["content"])]
        messages = [each for each in messages if each["role"] != "system"]
        if system:
            messages.insert(0, {"role": "system", "content": "\n\n".join(system)})

    tools = [
        _sglang_tool(tool) for tool in request.get("tools", ()) if tool["type"] in ("function", "custom")
    ]
    return {
        "messages": messages,
        **({"tools": tools, **_tool_options(request)} if tools else {}),
        "response_format": _format(request.get("text", {})) if features.reads_response_format else None,
        "reasoning_effort": request["reasoning"].get("effort", "medium") if "reasoning" in request else None,
    }


def _sglang_messages(items: list[Json]) -> Iterator[Json]:
    room = _MAX_UNPACKED_BYTES
    for item in items:
        if item.get("type") in _CALLS:
            call = tool_call(item.get("call_id") or item["id"], item["name"], _as_object(_arguments(item)))
            yield {"role": "assistant", "tool_calls": [call]}
        elif item.get("type") in _OUTPUTS:
            output = item.get("output", "")
            has_media = isinstance(output, list) and None in map(text_of, output)
            yield _output(item, output if has_media else "".join(texts_of(output)))
        elif item.get("type") == "reasoning":
            thought = _lines(item.get("summary")) or _lines(item.get("content"))
            if not thought:
                unpacked = _unpacked(item.get("encrypted_content") or "", room)
                thought, room = unpacked.decode(), room - len(unpacked)
            if thought:
                yield {"role": "assistant", "reasoning_content": thought}
        else:
            yield _sglang_message(item)


def _sglang_message(item: Json) -> Json:
    message = {
        key: value for key, value in item.items() if value is not None and key not in ("id", "status", "type")
    }
    message["content"] = content = _chat_content(item["content"])
    if item["role"] == "developer":
        label = "Developer instructions:\n"
        if isinstance(content, str):
            message["content"] = label + content
        elif content and "text" in content[0]:
            content[0]["text"] = label + content[0]["text"]
        message["role"] = "system"
    return message


def _joins(message: Json, turn: list[Json], phase: str | None) -> bool:
    """Whether it continues the assistant's turn, which has reached `phase`."""
    if message["role"] != "assistant" or turn[0]["role"] != "assistant":
        return False
    return (
        message.get("phase") == phase
        or (phase == "commentary" and "tool_calls" in message)
        or (phase is None and all(each.keys() == {"role", "reasoning_content"} for each in turn))
    )


def _joined(turn: list[Json]) -> Json:
    contents = [each["content"] for each in turn if each.get("content")]
    # Texts run together until the first list of parts.
    texts = next((at for at, each in enumerate(contents) if not isinstance(each, str)), len(contents))
    content: Any = "\n\n".join(contents[:texts])
    if texts < len(contents):
        pieces = filter(None, [content, *contents[texts:]])
        content = [part for each in pieces for part in (as_parts([each]) if isinstance(each, str) else each)]
    return {
        "role": "assistant",
        "content": content,
        "phase": next((each["phase"] for each in reversed(turn) if "phase" in each), None),
        "reasoning_content": "\n".join(filter(None, (each.get("reasoning_content") for each in turn)))
        or None,
        "tool_calls": [call for each in turn for call in each.get("tool_calls", ())] or None,
    }


def _sglang_tool(sent: Json) -> Json:
    description, parameters = sent.get("description"), sent.get("parameters")
    if sent["type"] == "custom":
        description, parameters = (
            _with_grammar(sent, "The payload must conform to"),
            _free_form("freeform text"),
        )
    function = {"name": sent["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": sent.get("strict", False)}}


def _tool_options(request: Json) -> Json:
    choice = request.get("tool_choice")
    if isinstance(choice, dict):
        name = choice.get("name") or choice.get("function", {}).get("name")
        choice = named_choice(name) if name else None
    return {"tool_choice": choice, "parallel_tool_calls": request.get("parallel_tool_calls")}


def _format(text: Json) -> Json | None:
    form = text.get("format") or {}
    if form.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
    return form or None


def _unpacked(encrypted: str, room: int) -> bytes:
    """SGLang's `encrypted_content` is only compressed. It ignores any other."""
    if not encrypted.startswith(_PACKED_THOUGHT):
        return b""
    try:
        unpacked = zlib.decompressobj().decompress(
            urlsafe_b64decode(encrypted[len(_PACKED_THOUGHT) :]), room + 1
        )
    except (ValueError, zlib.error):
        return b""
    if len(unpacked) > room:
        raise NoTokensError("too_large")
    return unpacked


def _chat_content(content: Any) -> Any:
    """With the part types of chat, which are all that /tokenize takes."""
    if not isinstance(content, list):
        return content
    return [part if (text := text_of(part)) is None else {"type": "text", "text": text} for part in content]


def _lines(parts: list[Json] | None) -> str:
    return "\n".join(filter(None, (part.get("text") for part in parts or ())))


def _arguments(call: Json) -> Any:
    if call["type"] == "custom_tool_call":
        return json.dumps({"input": call.get("input") or ""}, ensure_ascii=False)
    return call.get("arguments")


def _as_object(arguments: Any) -> str:
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    return json.dumps(value) if isinstance(value, dict) else "{}"


def _output(item: Json, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
