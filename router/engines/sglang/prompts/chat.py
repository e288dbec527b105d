"""How SGLang turns a chat request into text."""

import json

from jinja2 import TemplateError

from kvrouter.router.engines.prompts.chat import (
    Json,
    RenderedChat,
    as_parts,
    is_reference,
    parts_with_references,
    texts_of,
    with_deferral,
)
from kvrouter.router.engines.prompts.template import ChatTemplate

_MESSAGE_VARIABLES = {"message", "msg", "m"}
_FUNCTION_KEYS = ("description", "name", "parameters", "strict", "defer_loading")
_KEYS_LEFT_OUT_IF_NULL = ("strict", "defer_loading")
_SCHEMA_KEYS = ("name", "description", "schema", "strict")
_THINKING_VARIABLES = ("thinking", "enable_thinking")
_YES = ("1", "true", "yes", "y", "on")


def render(request: Json, template: ChatTemplate) -> RenderedChat:
    wants_parts = template.mentions_media or bool(template.content_loops & _MESSAGE_VARIABLES)
    messages = [_message(message, wants_parts) for message in request["messages"]]
    continuation = ""
    last = messages[-1]
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if request.get("continue_final_message"):
            continuation = messages.pop()["content"]
        elif "reasoning_content" not in last:
            messages[-1] = {"role": "user", "content": last["content"]}

    tools = _tools(request)
    variables = {
        "documents": None,
        **_variables(request),
        "messages": messages,
        "add_generation_prompt": True,
    }
    try:
        text = template.render({**variables, "tools": tools})
    except (TemplateError, TypeError):
        # Some templates expect bare functions.
        text = template.render({**variables, "tools": tools and [tool["function"] for tool in tools]})
    return RenderedChat(text, continuation)


def tokenize_body(request: Json, has_template: bool) -> Json:
    """The body for /tokenize, which takes every chat field, and obeys two that the chat route ignores."""
    return {key: request[key] for key in request.keys() - {"add_generation_prompt", "add_special_tokens"}}


def as_tokenize_reads(request: Json) -> Json:
    """/tokenize drops a function's null fields, so the template sees them after the others."""
    tools = []
    for tool in request.get("tools", ()):
        function = {key: value for key, value in tool["function"].items() if value is not None}
        tools.append(with_deferral({**tool, "function": function}, tool))
    return {**request, "tools": tools} if tools else request


def _variables(request: Json) -> Json:
    """In order of precedence: `chat_template_kwargs`, `thinking`, `reasoning`, `reasoning_effort`."""
    reasoning, thinking = (
        each if isinstance(each := request.get(name), dict) else None for name in ("reasoning", "thinking")
    )
    efforts = [(thinking or {}).get("effort"), *map((reasoning or {}).get, ("effort", "reasoning_effort"))]
    effort = next((each for each in efforts if each is not None), request.get("reasoning_effort"))
    variables: Json = {}
    if effort is not None:
        variables["reasoning_effort"] = effort = _effort(effort)

    if thinking and thinking.get("type") is not None:
        variables |= dict.fromkeys(_THINKING_VARIABLES, thinking["type"] != "disabled")
    elif effort is not None:
        variables |= dict.fromkeys(_THINKING_VARIABLES, effort != "none")
    elif thinking is not None or _is_enabled(reasoning or {}):
        variables |= dict.fromkeys(_THINKING_VARIABLES, True)

    form = request.get("response_format") or {}
    if form.get("type") in ("json_object", "json_schema"):
        variables["response_format"] = _response_format(form)
    return variables | (request.get("chat_template_kwargs") or {})


def _effort(effort: str | float) -> str | float:
    """An effort is the name of a level or a number. A client may send the number as a string."""
    if isinstance(effort, str) and effort.isalpha():
        return "none" if effort == "off" else effort
    return float(effort)


def _is_enabled(reasoning: Json) -> bool:
    enabled = reasoning.get("enable") if reasoning.get("enabled") is None else reasoning["enabled"]
    return enabled.strip().lower() in _YES if isinstance(enabled, str) else bool(enabled)


def _response_format(sent: Json) -> Json:
    given = sent.get("json_schema") or {}
    schema = {key: given[key] for key in _SCHEMA_KEYS if given.get(key) is not None}
    return {"type": sent["type"], **({"json_schema": schema} if schema else {})}


def _message(sent: Json, wants_parts: bool) -> Json:
    role, content = sent["role"].lower(), sent.get("content") or ""
    if len(sent) == 2 and isinstance(sent.get("content"), str):  # The common case.
        return {"role": role, "content": content}
    message: Json = {"role": role}
    if isinstance(content, str):
        message["content"] = content
    elif not wants_parts:
        message["content"] = " ".join(texts_of([part for part in content if not is_reference(part)]))
    if role != "user":
        reasoning = sent.get("reasoning_content")
        optional = {
            "tool_call_id": sent.get("tool_call_id"),
            "name": sent.get("name"),
            "phase": sent.get("phase"),
            "reasoning_content": sent.get("reasoning")
            if reasoning is None and role == "assistant"
            else reasoning,
            "tool_calls": sent.get("tool_calls") and [_tool_call(call) for call in sent["tool_calls"]],
        }
        message |= {key: value for key, value in optional.items() if value is not None}
    if "content" not in message and any(map(is_reference, content)):
        message["content"] = parts_with_references(content)
    elif "content" not in message:
        message["content"] = " ".join(texts_of(content)) if role == "tool" else as_parts(texts_of(content))
    return message


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    function = {
        "name": call["function"]["name"],
        "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
    }
    return {"id": call.get("id"), "index": call.get("index"), "type": "function", "function": function}


def _tools(request: Json) -> list[Json] | None:
    choice = request.get("tool_choice")
    tools = [] if choice == "none" else request.get("tools") or []
    if isinstance(choice, dict):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [
        with_deferral({"type": tool.get("type", "function"), "function": _function(tool["function"])}, tool)
        for tool in tools
    ] or None


def _function(sent: Json) -> Json:
    """The client's own order of keys, then the missing ones as null."""
    keys = [key for key in (*sent, *_FUNCTION_KEYS) if key in _FUNCTION_KEYS]
    return {
        key: sent.get(key) for key in keys if key not in _KEYS_LEFT_OUT_IF_NULL or sent.get(key) is not None
    }
