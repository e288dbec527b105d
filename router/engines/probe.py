"""Discovery: learns from a worker's URL which engine it is, and then asks that engine's profile."""

from dataclasses import replace
from typing import Any

import msgspec
from msgspec import Struct

from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.engines.client import ProbeError, StatusError, WorkerClient
from kvrouter.router.engines.connector_traits import ConnectorTable, connectors_for
from kvrouter.router.engines.endpoints import configured_source
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.engines.registry import DEFAULT_KIND, profile_of, profiles
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS
from kvrouter.router.protocol.other_apis import POOLING, TRANSCRIPTIONS
from kvrouter.router.stats.warnings import WorkerWarning

_GATEWAY_ERRORS = (502, 503, 504)


class _ModelList(Struct):
    data: list[dict[str, Any]]


class _ModelCard(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


async def discover(
    client: WorkerClient, spec: WorkerSpec, connectors: ConnectorTable
) -> tuple[EngineFacts, list[ProbeError]]:
    """The worker's facts, and the failures that left some of them unknown."""
    listed = await _list_models(client, spec, connectors)
    problems: list[ProbeError] = []
    facts = await profile_of(listed.kind).describe(client, spec, listed, problems)
    ranks = {
        number: replace(rank, source=configured_source(spec, position, rank.source, rank.host))
        for position, (number, rank) in enumerate(facts.ranks.items())
    }
    return replace(facts, ranks=ranks), problems


async def _list_models(client: WorkerClient, spec: WorkerSpec, connectors: ConnectorTable) -> EngineFacts:
    listing = await client.read("/v1/models", _ModelList) or _ModelList([])
    try:
        cards = msgspec.convert(listing.data, list[_ModelCard])
    except msgspec.ValidationError as error:
        raise ProbeError(WorkerWarning.UNEXPECTED_REPLY, f"/v1/models: {error}") from None
    if not cards:
        await _require_inference_route(client)
    base = [card for card in cards if card.parent is None]
    owner = cards[0].owned_by if cards else None
    # A proxy may hide the owner. The connector in the SPEC then tells the kind.
    implied = connectors[spec.connector].engine if spec.connector else None
    kind = next((name for name in (owner, implied) if name and name in profiles()), DEFAULT_KIND)
    return EngineFacts(
        kind=kind,
        models=tuple(card.id for card in base),
        adapters=tuple(card.id for card in cards if card.parent is not None),
        tokenizer=base[0].root if base else None,
        max_model_len=base[0].max_model_len if base else None,
        supported_connectors=connectors_for(kind, connectors),
        cards=listing.data,
    )


async def _require_inference_route(client: WorkerClient) -> None:
    """Raises ProbeError unless a worker that lists no models shows that it can serve."""
    if await client.call("/health") is None:
        message = "it has neither /v1/models nor /health; is this an engine's URL?"
        raise ProbeError(WorkerWarning.UNEXPECTED_REPLY, message, certain=True)
    for api in (COMPLETIONS, CHAT, EMBEDDINGS, POOLING, TRANSCRIPTIONS):
        try:
            # A body that is not an object is refused before it reaches a scheduler.
            if await client.call(api.path, json=[]) is not None:
                return
        except StatusError as error:
            if error.status in _GATEWAY_ERRORS:
                raise
            return
    message = (
        "it answers /health but has no /v1/models and no inference route, like a follower node of a "
        "multi-node server; only a server's first node takes requests"
    )
    raise ProbeError(WorkerWarning.NO_ROUTES, message, certain=True)
