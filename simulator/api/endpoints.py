"""How each inference route reads its request and shapes its reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrouter.simulator.api.embeddings import EmbeddingsReply, parse_embeddings
from kvrouter.simulator.api.messages import SglangMessagesReply, VllmMessagesReply, parse_messages
from kvrouter.simulator.api.replies import Reply, SglangReply, VllmReply
from kvrouter.simulator.api.responses import SglangResponsesReply, VllmResponsesReply, parse_responses
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.http.body import Body, parse_body


@dataclass(frozen=True, slots=True)
class Endpoint:
    # Converts a JSON body to the equivalent chat or completion request, by an engine kind's rules.
    parse: Callable[[Any, str], Body]
    replies: dict[str, type[Reply]]
    # The kinds that read `X-data-parallel-rank` here.
    pinned_on: tuple[str, ...] = ("vllm", "sglang")
    embeds: bool = False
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
    "/v1/embeddings": Endpoint(
        parse_embeddings,
        {"vllm": EmbeddingsReply, "sglang": EmbeddingsReply},
        pinned_on=(),
        embeds=True,
        salted_from={"vllm": ()},
    ),
}
