"""How each inference route reads its request and shapes its reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrouter.simulator.api import pooling
from kvrouter.simulator.api.audio import AudioReply, parse_audio
from kvrouter.simulator.api.embeddings import EmbeddingsReply, parse_embeddings
from kvrouter.simulator.api.generate import GenerateReply, parse_generate
from kvrouter.simulator.api.messages import SglangMessagesReply, VllmMessagesReply, parse_messages
from kvrouter.simulator.api.replies import Reply, SglangReply, VllmReply
from kvrouter.simulator.api.responses import SglangResponsesReply, VllmResponsesReply, parse_responses
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.http.body import Body, parse_body


@dataclass(frozen=True, slots=True)
class Endpoint:
    # Converts a JSON body to the equivalent chat or completion request, by an engine kind's rules.
    parse: Callable[[Any, str], Body]
    # A kind without a reply lacks the route.
    replies: dict[str, type[Reply]]
    # The kinds that read `X-data-parallel-rank` here.
    pinned_on: tuple[str, ...] = ("vllm", "sglang")
    embeds: bool = False
    takes_form: bool = False
    # If vLLM is not among them: the release from which it does read the header.
    vllm_pins_from: tuple[int, ...] | None = None
    # The kinds that keep a request's salt here, each with the release from which it does.
    salted_from: dict[str, tuple[int, ...]] = field(
        default_factory=lambda: {"vllm": (), "sglang": (0, 5, 18)}
    )

    def keeps_salt(self, config: EngineConfig) -> bool:
        return config.kind in self.salted_from and config.release >= self.salted_from[config.kind]

    def is_pinned(self, config: EngineConfig) -> bool:
        since = self.vllm_pins_from
        return config.kind in self.pinned_on or (since is not None and config.release >= since)


def _parse_completion(document: Any, kind: str) -> Body:
    body = parse_body(document)
    body.messages = None
    return body


def _parse_chat(document: Any, kind: str) -> Body:
    return parse_body(document, needs_messages=True)


def _pooling(parse: Callable[[Any, str], Body], salted: bool = True, **replies: type[Reply]) -> Endpoint:
    return Endpoint(parse, replies, pinned_on=(), embeds=True, salted_from={"vllm": ()} if salted else {})


def _audio(*kinds: str) -> Endpoint:
    return Endpoint(parse_audio, dict.fromkeys(kinds, AudioReply), (), takes_form=True, salted_from={})


_parse_input = pooling.parser_of(vllm=("input",), sglang=("input",))
_parse_native = pooling.parser_of(vllm=("input",), sglang=("text", "input_ids"))

ENDPOINTS = {
    "/v1/completions": Endpoint(_parse_completion, {"vllm": VllmReply, "sglang": SglangReply}),
    "/v1/chat/completions": Endpoint(_parse_chat, {"vllm": VllmReply, "sglang": SglangReply}),
    "/v1/responses": Endpoint(
        parse_responses,
        {"vllm": VllmResponsesReply, "sglang": SglangResponsesReply},
        pinned_on=("sglang",),
        vllm_pins_from=(0, 33),
    ),
    "/v1/messages": Endpoint(
        parse_messages,
        {"vllm": VllmMessagesReply, "sglang": SglangMessagesReply},
        salted_from={"vllm": (0, 28), "sglang": (1,)},
    ),
    "/v1/embeddings": _pooling(parse_embeddings, vllm=EmbeddingsReply, sglang=EmbeddingsReply),
    "/rerank": _pooling(pooling.parse_rerank, vllm=pooling.RerankReply),
    "/v1/rerank": _pooling(pooling.parse_rerank, vllm=pooling.RerankReply, sglang=pooling.RerankReply),
    "/v2/rerank": _pooling(pooling.parse_rerank, vllm=pooling.RerankReply),
    "/score": _pooling(pooling.parse_score, vllm=pooling.ScoreReply),
    "/v1/score": _pooling(pooling.parse_score, vllm=pooling.ScoreReply, sglang=pooling.ScoreReply),
    "/classify": _pooling(_parse_native, vllm=pooling.ClassifyReply, sglang=pooling.EncodeReply),
    "/v1/classify": _pooling(_parse_input, sglang=pooling.ClassifyReply),
    "/pooling": _pooling(_parse_input, vllm=pooling.PooledReply),
    "/encode": _pooling(_parse_native, sglang=pooling.EncodeReply),
    "/v2/embed": _pooling(pooling.parser_of(vllm=("texts",)), salted=False, vllm=pooling.CohereEmbedReply),
    "/v1/audio/transcriptions": _audio("vllm", "sglang"),
    "/v1/audio/translations": _audio("vllm"),
    "/generate": Endpoint(parse_generate, {"sglang": GenerateReply}, pinned_on=()),
}
