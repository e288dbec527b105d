"""Learns what a worker is from its URL alone."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.events.types import EngineKind
from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.engines.client import ProbeError, StatusError, WorkerClient
from kvrouter.router.engines.endpoints import configured_source
from kvrouter.router.engines.facts import EngineFacts, Reading
from kvrouter.router.engines.scrapes import Scrapes
from kvrouter.router.engines.sglang import probing as sglang
from kvrouter.router.engines.vllm import probing as vllm
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS
from kvrouter.router.stats.warnings import WorkerWarning

_FROM_A_GATEWAY = (502, 503, 504)


class _ModelList(Struct):
    data: list[dict[str, Any]]


class _Card(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


async def discover(client: WorkerClient, spec: WorkerSpec) -> tuple[EngineFacts, list[ProbeError]]:
    """The worker's facts, and the failures that left some of them unknown."""
    listed = await _list_models(client, spec)
    problems: list[ProbeError] = []
    describe = sglang.describe if listed.kind is EngineKind.SGLANG else vllm.describe
    facts = await describe(client, spec, listed, problems)
    ranks = {
        number: replace(rank, source=configured_source(spec, position, rank.source, rank.host))
        for position, (number, rank) in enumerate(facts.ranks.items())
    }
    return replace(facts, ranks=ranks), problems


async def check(client: WorkerClient, kind: EngineKind, scrapes: Scrapes | None = None) -> Reading:
    """Raises ProbeError if the worker is not healthy. `scrapes` keeps the metrics that vLLM's check reads."""
    if kind is EngineKind.SGLANG:
        return await sglang.check(client)
    return await vllm.check(client, scrapes or Scrapes())


async def _list_models(client: WorkerClient, spec: WorkerSpec) -> EngineFacts:
    listing = await client.read("/v1/models", _ModelList) or _ModelList([])
    try:
        cards = msgspec.convert(listing.data, list[_Card])
    except msgspec.ValidationError as error:
        raise ProbeError(WorkerWarning.UNEXPECTED_REPLY, f"/v1/models: {error}") from None
    if not cards:
        await _require_inference_route(client)
    base = [card for card in cards if card.parent is None]
    owner = cards[0].owned_by if cards else None
    is_sglang = owner == "sglang" or (owner != "vllm" and spec.connector == "sglang")
    return EngineFacts(
        kind=EngineKind.SGLANG if is_sglang else EngineKind.VLLM,
        models=tuple(card.id for card in base),
        adapters=tuple(card.id for card in cards if card.parent is not None),
        tokenizer=base[0].root if base else None,
        max_model_len=base[0].max_model_len if base else None,
        cards=listing.data,
    )


async def _require_inference_route(client: WorkerClient) -> None:
    """Raises ProbeError unless a worker that lists no models shows that it can serve."""
    if await client.call("/health") is None:
        message = "it has neither /v1/models nor /health; is this an engine's URL?"
        raise ProbeError(WorkerWarning.UNEXPECTED_REPLY, message, certain=True)
    for api in (COMPLETIONS, CHAT, EMBEDDINGS):
        try:
            # A body that is not an object is refused before it reaches a scheduler.
            if await client.call(api.path, json=[]) is not None:
                return
        except StatusError as error:
            if error.status in _FROM_A_GATEWAY:
                raise
            return
    message = (
        "it answers /health but has no /v1/models and no inference route, like a follower node of a "
        "multi-node server; only a server's first node takes requests"
    )
    raise ProbeError(WorkerWarning.NO_ROUTES, message, certain=True)
