"""How vLLM turns a chat request into text."""

import json
from typing import Any

from kvrouter.router.engines.prompts.chat import (
    BILLING_HEADER,
    FROM_RESPONSES,
    Json,
    RenderedChat,
    as_parts,
    is_reference,
    parts_with_references,
    texts_of,
    with_deferral,
)
from kvrouter.router.engines.prompts.template import ChatTemplate

# Transformers marks a message to be continued with this text, and a template may print it twice.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "


def render(request: Json, template: ChatTemplate) -> RenderedChat:
    wants_parts = bool(template.content_loops) or template.loops_over_passed_content
    messages = [_message(message, wants_parts) for message in request["messages"]]
    if not template.knows_developer_role and "developer" in [message["role"] for message in messages]:
        messages = _developer_as_system(messages)
    if FROM_RESPONSES in request:  # On that route, a call's name comes before its arguments.
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"] = dict(reversed(call["function"].items()))

    continues = bool(request.get("continue_final_message"))
    if continues:
        _mark_end(messages[-1])
    tools = request.get("tools")
    variables = _variables(request)
    if variables and FROM_RESPONSES not in request:  # The chat route drops variables that are unset.
        variables = {name: value for name, value in variables.items() if value not in (None, "auto")}
    text = template.render(
        {
            "documents": None,
            **variables,
            "add_generation_prompt": request.get("add_generation_prompt", True),
            "messages": messages,
            "tools": None if tools is None else [_tool(tool) for tool in tools],
        }
    )
    if continues:
        text, _, after = text.rpartition(_END_MARK.strip())
        if not after.startswith(" "):  # The template trims the end of a message.
            text = text.rstrip()
    return RenderedChat(text)


def tokenize_body(request: Json, has_template: bool) -> Json:
    """The body for /tokenize, which ignores the chat fields that it does not know.

    Before 0.35, that route takes `reasoning_effort` and `documents` only as template variables. From 0.35, it
    renders gpt-oss by the top-level field alone. So they are sent in both places.
    """
    if "messages" not in request:
        return request
    body = dict(request)
    variables = _variables(request)
    # /tokenize has no `tool_choice`. No template needs it, but Kimi K3's encoder reads it as a variable.
    if not has_template and request.get("tools") and request.get("tool_choice", "auto") != "auto":
        variables["tool_choice"] = request["tool_choice"]
    if variables:
        body["chat_template_kwargs"] = variables
    body["messages"] = [_with_reasoning(message) for message in request["messages"]]
    return body


def as_tokenize_reads(request: Json) -> Json:
    """Drops what only a converted request can express: its order of keys, and an empty list of tools."""
    return {
        key: value
        for key, value in request.items()
        if key != FROM_RESPONSES and (key, value) != ("tools", [])
    }


def _with_reasoning(message: Json) -> Json:
    """Chat accepts `reasoning_content` as another name for `reasoning`. /tokenize does not."""
    if message.get("reasoning") is None and message.get("reasoning_content") is not None:
        return {**message, "reasoning": message["reasoning_content"]}
    return message


def _variables(request: Json) -> Json:
    variables = dict(request.get("chat_template_kwargs") or {})
    if (effort := request.get("reasoning_effort")) is not None:
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    if request.get("documents") is not None:
        variables["documents"] = request["documents"]
    return variables


def _message(sent: Json, wants_parts: bool) -> Json:
    role, content = sent["role"], sent.get("content")
    if len(sent) == 2 and isinstance(content, str) and role in ("user", "assistant"):  # The common case.
        return {"role": role, "content": as_parts([content]) if wants_parts else content}
    if role == "assistant" and not content and sent.get("refusal"):
        content = sent["refusal"]
    texts = texts_of(content)
    if role == "system":
        texts = [kept for text in texts if (kept := _without_billing_header(text)) is not None]
    message: Json = {"role": role}
    if not wants_parts:
        message["content"] = "\n".join(filter(None, texts))
    elif isinstance(content, list) and any(map(is_reference, content)):
        message["content"] = parts_with_references(content)
    else:
        message["content"] = "\n".join(texts) if role == "tool" else as_parts(texts)

    if role == "assistant":
        if sent.get("tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in sent["tool_calls"]]
        if (reasoning := _with_reasoning(sent).get("reasoning")) is not None:
            message["reasoning"] = message["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    message |= {key: sent[key] for key in ("name", "task") if isinstance(sent.get(key), str)}
    if role == "developer":
        message["tools"] = sent.get("tools")
    return message


def _without_billing_header(text: str) -> str | None:
    return (text.partition("\n")[2] or None) if text.startswith(BILLING_HEADER) else text


def _tool_call(call: Json) -> Json:
    arguments: Any = call["function"].get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"]["name"],
    }
    return {"id": call.get("id"), "function": function, "type": "function"}


def _tool(sent: Json) -> Json:
    function = {key: sent["function"].get(key) for key in ("name", "description", "parameters")}
    if sent["function"].get("strict") is not None:
        function["strict"] = sent["function"]["strict"]
    return with_deferral({"type": "function", "function": function}, sent)


def _developer_as_system(messages: list[Json]) -> list[Json]:
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = ["\n".join(texts_of(message["content"])) for message in messages if message["role"] == "system"]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _mark_end(message: Json) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END_MARK
    else:
        message["content"][-1]["text"] += _END_MARK
