"""From chat messages to tokens, by each kind's own rules."""

import hashlib
import json
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrouter.simulator.core.prompt import Image, Prompt
from kvrouter.simulator.http.body import Body, Json
from kvrouter.simulator.http.errors import ApiError
from kvrouter.simulator.tokenizer import (
    CHAT_TEMPLATE,
    IMAGE_PLACEHOLDER,
    SPECIAL_TOKENS,
    TEMPLATE_TOKENS,
    encode,
)

TOKENS_PER_IMAGE = 64
_IMAGE_TOKEN = SPECIAL_TOKENS.index(IMAGE_PLACEHOLDER)
_KEPT_KEYS = ("role", "name", "tool_call_id", "reasoning_content")
# What wrongly shaped messages, or a client's own template, can raise.
_BAD_INPUT = (
    TemplateError,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def chat_prompt(body: Body, kind: str, builtin_encoder: bool = False) -> Prompt:
    if not body.messages:
        raise ApiError("Messages cannot be empty.")
    try:
        messages = _encoder_messages(body, body.messages, kind) if builtin_encoder else body.messages
        return _vllm_prompt(body, messages) if kind == "vllm" else _sglang_prompt(body, messages)
    except _BAD_INPUT as error:
        raise ApiError(f"The messages cannot be rendered: {type(error).__name__}: {error}") from error


def _encoder_messages(body: Body, messages: list[Json], kind: str) -> list[Json]:
    """A built-in encoder starts the prompt with request fields that a chat template would not see."""
    choice = (body.chat_template_kwargs or {}).get("tool_choice") or body.tool_choice
    options = {
        "effort": body.reasoning_effort if kind == "vllm" else _sglang_effort(body),
        "format": body.response_format,
        "choice": choice if body.tools and choice != "auto" else None,
        "task": body.task if kind == "sglang" else None,
    }
    if kind == "vllm" and body.from_messages_api:  # vLLM moves every system message to the front.
        system = "".join(text for each in messages if each["role"] == "system" for text in _texts(each))
        messages = [each for each in messages if each["role"] != "system"]
        messages = [{"role": "system", "content": system}, *messages] if system else messages
    stated = {name: value for name, value in options.items() if value is not None}
    return [{"role": "options", "content": json.dumps(stated)}, *messages]


def _vllm_prompt(body: Body, originals: list[Json]) -> Prompt:
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    messages = [_message(original, _content(original, "\n"), "vllm") for original in originals]
    template = body.chat_template or CHAT_TEMPLATE
    if "developer" not in template:
        messages = _developer_as_system(messages)
    variables = _vllm_variables(body) | (body.chat_template_kwargs or {})
    variables["add_generation_prompt"] = (
        body.add_generation_prompt is not False and not body.continue_final_message
    )
    text = _render(template, messages, [_vllm_tool(tool) for tool in body.tools or []], variables)
    if body.continue_final_message:
        final = messages[-1]["content"]
        text = text[: text.rindex(final) + len(final)]
    return _expand_images(encode(text), originals)


def _sglang_prompt(body: Body, originals: list[Json]) -> Prompt:
    messages = [_message(original, _content(original, " "), "sglang") for original in originals]
    continued = ""
    if messages[-1]["role"] == "assistant":
        if body.continue_final_message:
            continued = messages.pop()["content"]
        elif not messages[-1].get("reasoning_content"):
            messages[-1] = {"role": "user", "content": messages[-1]["content"]}
    variables = _sglang_variables(body) | (body.chat_template_kwargs or {})
    variables["add_generation_prompt"] = True
    text = _render(CHAT_TEMPLATE, messages, _sglang_tools(body), variables)
    return _expand_images(encode(text) + encode(continued), originals)


def _parts(message: Json, part_type: str) -> list[Json]:
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else content
    typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [part for part in typed if part["type"] == part_type]


def _texts(message: Json) -> list[str]:
    return [part["text"] for part in _parts(message, "text")]


def _content(message: Json, separator: str) -> str:
    return separator.join([IMAGE_PLACEHOLDER] * len(_parts(message, "image_url")) + _texts(message))


def _message(original: Json, content: str, kind: str) -> Json:
    message = {key: original[key] for key in _KEPT_KEYS if original.get(key) is not None}
    message["content"] = content
    if calls := original.get("tool_calls"):
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _arguments(call["function"], kind)}}
            for call in calls
        ]
    return message


def _arguments(function: Json, kind: str) -> Any:
    arguments = function.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        if kind == "vllm":
            return {}
        raise


def _developer_as_system(messages: list[Json]) -> list[Json]:
    if all(message["role"] != "developer" for message in messages):
        return messages
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in instructions)}
    return [merged, *(message for message in messages if message not in instructions)]


def _vllm_tool(tool: Json) -> Json:
    given = tool["function"]
    function = {"name": given["name"], **{key: given.get(key) for key in ("description", "parameters")}}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def _sglang_tools(body: Body) -> list[Json]:
    functions = [] if body.tool_choice == "none" else [tool["function"] for tool in body.tools or []]
    if isinstance(body.tool_choice, dict):
        chosen = body.tool_choice["function"]["name"]
        functions = [function for function in functions if function["name"] == chosen]
    return [{"type": "function", "function": _sglang_function(function)} for function in functions]


def _sglang_function(given: Json) -> Json:
    """Known keys in the client's order, then the missing ones as null."""
    known = ["name", "description", "parameters"] + (["strict"] if given.get("strict") is not None else [])
    function = {key: value for key, value in given.items() if key in known}
    return function | {key: given.get(key) for key in ("description", "parameters")}


def _vllm_variables(body: Body) -> Json:
    effort = body.reasoning_effort
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _sglang_effort(body: Body) -> Any:
    nested = [each.get("effort") for each in (body.thinking, body.reasoning) if isinstance(each, dict)]
    return next(filter(None, nested), body.reasoning_effort)


def _sglang_variables(body: Body) -> Json:
    effort = _sglang_effort(body)
    mode = body.thinking.get("type") if isinstance(body.thinking, dict) else None
    if not (effort or mode):
        return {}
    thinks = mode != "disabled" if mode else effort != "none"
    return {"reasoning_effort": effort, "thinking": thinks, "enable_thinking": thinks}


def _expand_images(tokens: list[int], messages: list[Json]) -> Prompt:
    urls = [part["image_url"]["url"] for message in messages for part in _parts(message, "image_url")]
    if not urls:
        return Prompt(tokens)
    expanded: list[int] = []
    images: list[Image] = []
    for token in tokens:
        if token == _IMAGE_TOKEN and len(images) < len(urls):
            identifier = hashlib.sha256(urls[len(images)].encode()).hexdigest()
            images.append(Image(identifier, len(expanded), TOKENS_PER_IMAGE))
            expanded += [token] * TOKENS_PER_IMAGE
        else:
            expanded.append(token)
    return Prompt(expanded, images=tuple(images))


def _render(template: str, messages: list[Json], tools: list[Json], variables: Json) -> str:
    return _compile(template).render(
        {**TEMPLATE_TOKENS, "tools": tools or None, **variables, "messages": messages}
    )


@lru_cache(maxsize=16)
def _compile(template: str) -> Template:
    """Compile with the settings and helpers that Transformers gives chat templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, globals={"raise_exception": _raise})


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
