"""How SGLang converts an OpenAI Responses request to a chat."""

import json
import zlib
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from typing import Any

from kvrouter.router.engines.prompts.chat import (
    ConversionTooLargeError,
    Json,
    as_parts,
    text_of,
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
from kvrouter.router.engines.sglang.prompts.options import SglangOptions

_COMPRESSED_PREFIX = "sglang-reasoning-v1."
_MAX_DECOMPRESSED_BYTES = 1024 * 1024


def to_chat(request: Json, options: SglangOptions) -> Json:
    turns: list[list[Json]] = []
    phase = None
    for message in _messages(input_items(request)):
        if turns and _continues_turn(message, turns[-1], phase):
            turns[-1].append(message)
            phase = message.get("phase", phase)
        else:
            turns.append([message])
            phase = message.get("phase")
    messages = [turn[0] if len(turn) == 1 else _merged(turn) for turn in turns]
    if not options.prints_late_system:
        system = [text for each in messages if each["role"] == "system" for text in texts_of(each["content"])]
        messages = [each for each in messages if each["role"] != "system"]
        if system:
            messages.insert(0, {"role": "system", "content": "\n\n".join(system)})

    tools = [_tool(tool) for tool in request.get("tools", ()) if tool["type"] in ("function", "custom")]
    return {
        "messages": messages,
        **({"tools": tools, **tool_options(request)} if tools else {}),
        "response_format": _response_format(request.get("text", {}))
        if options.reads_response_format
        else None,
        "reasoning_effort": request["reasoning"].get("effort", "medium") if "reasoning" in request else None,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
    }


def _messages(items: list[Json]) -> Iterator[Json]:
    bytes_left = _MAX_DECOMPRESSED_BYTES
    for item in items:
        if item.get("type") in CALL_TYPES:
            call = tool_call(
                item.get("call_id") or item["id"], item["name"], _as_object(call_arguments(item))
            )
            yield {"role": "assistant", "tool_calls": [call]}
        elif item.get("type") in OUTPUT_TYPES:
            output = item.get("output", "")
            has_media = isinstance(output, list) and None in map(text_of, output)
            yield output_message(item, output if has_media else "".join(texts_of(output)))
        elif item.get("type") == "reasoning":
            thought = _lines(item.get("summary")) or _lines(item.get("content"))
            if not thought:
                decompressed = _decompress(item.get("encrypted_content") or "", bytes_left)
                thought, bytes_left = decompressed.decode(), bytes_left - len(decompressed)
            if thought:
                yield {"role": "assistant", "reasoning_content": thought}
        else:
            yield _message(item)


def _message(item: Json) -> Json:
    message = {
        key: value for key, value in item.items() if value is not None and key not in ("id", "status", "type")
    }
    message["content"] = content = with_chat_parts(item["content"])
    if item["role"] == "developer":
        label = "Developer instructions:\n"
        if isinstance(content, str):
            message["content"] = label + content
        elif content and "text" in content[0]:
            content[0]["text"] = label + content[0]["text"]
        message["role"] = "system"
    return message


def _continues_turn(message: Json, turn: list[Json], phase: str | None) -> bool:
    """Whether `message` belongs to the assistant's `turn`, whose latest phase is `phase`."""
    if message["role"] != "assistant" or turn[0]["role"] != "assistant":
        return False
    return (
        message.get("phase") == phase
        or (phase == "commentary" and "tool_calls" in message)
        or (phase is None and all(each.keys() == {"role", "reasoning_content"} for each in turn))
    )


def _merged(turn: list[Json]) -> Json:
    contents = [each["content"] for each in turn if each.get("content")]
    # Strings are concatenated up to the first list of parts. Later ones become parts of their own.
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


def _tool(sent: Json) -> Json:
    description, parameters = sent.get("description"), sent.get("parameters")
    if sent["type"] == "custom":
        description, parameters = (
            description_with_grammar(sent, "The payload must conform to"),
            custom_tool_schema("freeform text"),
        )
    function = {"name": sent["name"], "description": description, "parameters": parameters}
    return {"type": "function", "function": {**function, "strict": sent.get("strict", False)}}


def _response_format(text: Json) -> Json | None:
    form = text.get("format") or {}
    if form.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {key: form[key] for key in form if key != "type"}}
    return form or None


def _decompress(encrypted: str, bytes_left: int) -> bytes:
    """SGLang's own `encrypted_content` is only compressed. SGLang ignores that of any other server."""
    if not encrypted.startswith(_COMPRESSED_PREFIX):
        return b""
    try:
        decompressed = zlib.decompressobj().decompress(
            urlsafe_b64decode(encrypted[len(_COMPRESSED_PREFIX) :]), bytes_left + 1
        )
    except (ValueError, zlib.error):
        return b""
    if len(decompressed) > bytes_left:
        raise ConversionTooLargeError
    return decompressed


def _lines(parts: list[Json] | None) -> str:
    return "\n".join(filter(None, (part.get("text") for part in parts or ())))


def _as_object(arguments: Any) -> str:
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    return json.dumps(value) if isinstance(value, dict) else "{}"
