"""Request bodies, joined from each segment's JSON so that a recurring document is encoded once."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

import msgspec

from kvrouter.simulator.words import COMMON_WORDS
from kvrouter.simulator.workloads.request import FIRST_TOKEN, TOKEN_KINDS, Request, Segment

PATHS = {"tokens": "/v1/completions", "text": "/v1/completions", "chat": "/v1/chat/completions"}
# With its leading space, a common word is one token in most vocabularies.
_WORDS = [f" {COMMON_WORDS[token % len(COMMON_WORDS)]}" for token in range(FIRST_TOKEN + TOKEN_KINDS)]


def body(request: Request, model: str, prompt_format: str, extra: Mapping[str, Any]) -> bytes:
    """`extra` adds fields, and drops those that it sets to None."""
    segments = [segment for segment in request.segments if segment.length]
    fields: dict[str, Any] = {
        "model": model,
        "max_tokens": request.output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if prompt_format == "tokens":
        fields["prompt"] = msgspec.Raw(b"[%b]" % b",".join(map(_ids, segments)))
    elif prompt_format == "text":
        fields["prompt"] = "".join(map(_text, segments))
    else:
        turns = groupby(segments, lambda segment: segment.role)
        fields["messages"] = [{"role": role, "content": "".join(map(_text, parts))} for role, parts in turns]
    return msgspec.json.encode(
        {key: value for key, value in {**fields, **extra}.items() if value is not None}
    )


@lru_cache(maxsize=512)
def _ids(segment: Segment) -> bytes:
    return msgspec.json.encode(segment.tokens().tolist())[1:-1]


@lru_cache(maxsize=512)
def _text(segment: Segment) -> str:
    return "".join(map(_WORDS.__getitem__, segment.tokens()))
