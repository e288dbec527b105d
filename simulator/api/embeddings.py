"""`/v1/embeddings`: each input is prefilled, and its vector is a function of its tokens."""

import base64
import math
import uuid
from array import array
from random import Random
from typing import Annotated, Any, Literal

import msgspec

from kvrouter.simulator.api.output import Step
from kvrouter.simulator.api.replies import Reply
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.handoff.connector import checksum
from kvrouter.simulator.http.body import Body, Json, convert

DEFAULT_DIMENSIONS = 16


class _EmbeddingsRequest(msgspec.Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1, le=8192)] | None = None
    cache_salt: str | None = None


class _EmbeddingsBody(Body):
    encoding_format: str = "float"
    dimensions: int = DEFAULT_DIMENSIONS


def parse_embeddings(document: Any, kind: str) -> Body:
    request = convert(document, _EmbeddingsRequest)
    return _EmbeddingsBody(
        model=request.model,
        prompt=request.input,
        max_tokens=1,
        cache_salt=request.cache_salt,
        encoding_format=request.encoding_format,
        dimensions=request.dimensions or DEFAULT_DIMENSIONS,
    )


class EmbeddingsReply(Reply):
    _body: _EmbeddingsBody

    def whole(self, handoff: Json | None) -> Json:
        tokens = self._counts()["prompt_tokens"]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        reply = {
            "object": "list",
            "model": self._body.model or self._config.model,
            "data": [
                {"index": index, "object": "embedding", "embedding": self._embedding(sequence)}
                for index, sequence in enumerate(self._sequences)
            ],
            "usage": usage | {"prompt_tokens_details": None},
        }
        return {"id": self.id, "created": self._created, **reply} if self._config.kind == "vllm" else reply

    def token_events(self, index: int, step: Step) -> list[Json]:
        return []

    def closing_events(self) -> list[Json]:
        return []

    def _make_id(self, request_id: str | None) -> str:
        return f"embd-{request_id or uuid.uuid4().hex[:16]}"

    def _embedding(self, sequence: Sequence) -> list[float] | str:
        random = Random(checksum(sequence) + sequence.corrupt)
        values = [random.gauss() for _ in range(self._body.dimensions)]
        norm = math.hypot(*values)
        vector = array("f", [value / norm for value in values])
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()
