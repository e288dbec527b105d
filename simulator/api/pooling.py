"""Rerank, score, classify and pooling. Each input is prefilled, and its figures follow from its tokens."""

import uuid
from random import Random
from typing import Any

import msgspec

from kvrouter.simulator.api.output import Step
from kvrouter.simulator.api.replies import Reply
from kvrouter.simulator.handoff.connector import checksum
from kvrouter.simulator.http.body import Body, Json, carry_over, convert
from kvrouter.simulator.http.errors import schema_error

_CARRIED = ("model", "cache_salt")
_PAIR_FIELDS = {
    "vllm": (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")),
    "sglang": (("query", "items"),),
}
_DIMENSIONS = 4


class _Pairs(msgspec.Struct):
    query: str
    documents: str | list[str]


def _body_of(document: Any, prompt: Any) -> Body:
    body = carry_over(document, _CARRIED)
    body.prompt, body.max_tokens = prompt, 1
    return body


def _missing(name: str) -> Exception:
    return schema_error({"type": "missing", "loc": f"body.{name}", "msg": "Field required"})


def parse_rerank(document: Any, kind: str) -> Body:
    pairs = convert(document, _Pairs)
    documents = [pairs.documents] if isinstance(pairs.documents, str) else pairs.documents
    return _body_of(document, [f"{pairs.query}\n{each}" for each in documents])


def parse_score(document: Any, kind: str) -> Body:
    for first, second in _PAIR_FIELDS[kind]:
        if {first, second} <= convert(document, dict).keys():
            return parse_rerank(document | {"query": document[first], "documents": document[second]}, kind)
    raise _missing(_PAIR_FIELDS[kind][0][0])


def parser_of(**fields: tuple[str, ...]) -> Any:
    """For a route whose inputs are in the first of a kind's fields that the request has."""

    def parse(document: Any, kind: str) -> Body:
        if (name := next((each for each in fields[kind] if each in convert(document, dict)), None)) is None:
            raise _missing(fields[kind][0])
        return _body_of(document, document[name])

    return parse


class _PoolingReply(Reply):
    def token_events(self, index: int, step: Step) -> list[Json]:
        return []

    def closing_events(self) -> list[Json]:
        return []

    def _make_id(self, request_id: str | None) -> str:
        return f"pool-{request_id or uuid.uuid4().hex[:16]}"

    def _vectors(self) -> list[list[float]]:
        randoms = [Random(checksum(each) + each.corrupt) for each in self._sequences]
        return [[random.random() for _ in range(_DIMENSIONS)] for random in randoms]

    def _ranking(self) -> list[tuple[float, int]]:
        return sorted(((vector[0], index) for index, vector in enumerate(self._vectors())), reverse=True)

    def _with_usage(self, **fields: Any) -> Json:
        tokens = self._counts()["prompt_tokens"]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.id, "model": self._body.model or self._config.model, **fields, "usage": usage}

    def _listing(self, entries: list[Json]) -> Json:
        data = [{"index": index, **each} for index, each in enumerate(entries)]
        return self._with_usage(object="list", created=self._created, data=data)

    def _meta_info(self, index: int) -> Json:
        sequence = self._sequences[index]
        counts = {"prompt_tokens": len(sequence.prompt.tokens), "cached_tokens": sequence.cached_tokens}
        return {"id": self.id, "finish_reason": {"type": "length", "length": 0}, **counts}


class RerankReply(_PoolingReply):
    def whole(self, handoff: Json | None) -> Any:
        if self._config.kind == "vllm":
            return self._with_usage(
                results=[{"index": index, "relevance_score": score} for score, index in self._ranking()]
            )
        return [
            {"score": score, "index": index, "meta_info": self._meta_info(index)}
            for score, index in self._ranking()
        ]


class ScoreReply(_PoolingReply):
    def whole(self, handoff: Json | None) -> Json:
        if self._config.kind == "vllm":
            return self._listing([{"object": "score", "score": each[0]} for each in self._vectors()])
        return self._with_usage(object="scoring", scores=self._vectors())


class ClassifyReply(_PoolingReply):
    def whole(self, handoff: Json | None) -> Json:
        return self._listing(
            [
                {"label": f"LABEL_{each.index(max(each))}", "probs": each, "num_classes": _DIMENSIONS}
                for each in self._vectors()
            ]
        )


class PooledReply(_PoolingReply):
    def whole(self, handoff: Json | None) -> Json:
        return self._listing([{"object": "pooling", "data": each} for each in self._vectors()])


class CohereEmbedReply(_PoolingReply):
    def whole(self, handoff: Json | None) -> Json:
        meta = {"billed_units": {"input_tokens": self._counts()["prompt_tokens"]}}
        return {"id": self.id, "embeddings": {"float": self._vectors()}, "meta": meta}


class EncodeReply(_PoolingReply):
    """SGLang's own `/encode` and `/classify`."""

    def whole(self, handoff: Json | None) -> Any:
        results = [
            {"embedding": each, "meta_info": self._meta_info(index)}
            for index, each in enumerate(self._vectors())
        ]
        return results if self._body.is_batch else results[0]
