"""Which features a request uses, for the counters of request types."""

from collections.abc import Iterator
from typing import Any

from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.nesting import SLICE_BYTES

REQUEST_TYPES = {
    "image": "Requests with an image.",
    "video": "Requests with a video.",
    "tool_call": "Requests that let the model call tools.",
    "structured_output": "Requests that constrain the output's form.",
}

_TYPE_OF_PART = {"image_url": "image", "input_image": "image", "image": "image", "video_url": "video"}
_CONSTRAINTS = ("structured_outputs", "regex", "ebnf")
_FEATURE_FIELDS = ("tools", "response_format", "text", "output_config", *_CONSTRAINTS)
# A message holds parts, and a tool's result among them holds parts of its own.
_PART_DEPTH = 3


def types_of(body: Body) -> set[str]:
    found = set()
    # A search of a small body rules out media quickly. In a large body, walking the messages is quicker.
    if "prompt" not in body and (
        len(body.raw) > SLICE_BYTES or body.raw.find(b"image") >= 0 or body.raw.find(b"video_url") >= 0
    ):
        kinds = _part_types(body.get("messages") or body.get("input"), _PART_DEPTH)
        found = {_TYPE_OF_PART[kind] for kind in kinds if kind in _TYPE_OF_PART}
    if body.has_any(_FEATURE_FIELDS):
        choice = body.get("tool_choice")
        if body.get("tools") and "none" not in (choice, _field(choice, "type")):
            found.add("tool_call")
        if any(map(body.get, _CONSTRAINTS)) or _asks_for_a_format(body):
            found.add("structured_output")
    return found


def _part_types(parts: Any, depth: int) -> Iterator[str]:
    for part in parts if isinstance(parts, list) else ():
        if isinstance(part, dict):
            # vLLM also takes a part that has an image_url or a video_url and no type.
            yield from [kind] if isinstance(kind := part.get("type"), str) else part
            if depth > 1:
                yield from _part_types(part.get("content") or part.get("output"), depth - 1)


def _asks_for_a_format(body: Body) -> bool:
    nested = (_field(body.get(name), "format") for name in ("text", "output_config"))
    return any(_field(each, "type") not in (None, "text") for each in (body.get("response_format"), *nested))


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
