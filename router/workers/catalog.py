"""Which ranks can serve which model right now."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from events.types import EngineKind
from router.config.worker_spec import Role
from router.errors import ApiError
from router.workers.roles import serves_whole
from router.workers.worker import Rank, Worker

Protocol = tuple[EngineKind, str]
"""An engine kind and a connector."""


@dataclass
class Offer:
    """The ready ranks of one model name."""

    model: str
    members: list[Worker]
    """All that have the model, whatever their state."""
    adapter: dict[EngineKind, str | None] = field(default_factory=dict)
    """The adapter that this name selects, which depends on the kind of engine."""
    unsplit: list[Rank] = field(default_factory=list)
    prefill: list[Rank] = field(default_factory=list)
    """Only those that have a decode rank to pair with."""
    decode: dict[tuple[Protocol, str], list[Rank]] = field(default_factory=dict)
    standalone: list[Rank] = field(default_factory=list)
    """Decode ranks that can also serve a request whole."""
    workers: dict[EngineKind, list[Worker]] = field(default_factory=dict)

    def serves(self, can_split: bool = True) -> bool:
        return bool(self.unsplit or self.standalone or (can_split and self.prefill))

    @property
    def is_decode_alone(self) -> bool:
        return not (self.unsplit or self.prefill)

    @property
    def must_split(self) -> bool:
        return not any(map(can_serve_whole, self.members))

    def without(self, avoided: Collection[Worker]) -> "Offer":
        return _offer(self.model, self.members, avoided)

    def pairing(self, worker: Worker) -> tuple[Protocol, str]:
        """Only workers that agree on this are paired. Two models may each have an adapter of one name."""
        return protocol_of(worker), "" if self.model in worker.facts.models else worker.facts.base_model


def protocol_of(worker: Worker) -> Protocol:
    return worker.facts.kind, worker.connector


class Catalog:
    """A snapshot. The fleet builds a new one whenever a worker changes."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self._all = list(workers)
        probed = [worker for worker in self._all if worker.ranks]
        unlisted = [worker for worker in probed if not worker.facts.models]
        serving: dict[str, list[Worker]] = {}
        self.cards: dict[str, dict[str, Any]] = {}
        for worker in probed:
            for name in _names_of(worker):
                serving.setdefault(name, []).append(worker)
            for card in worker.facts.cards:
                self.cards.setdefault(card["id"], card)
        self._offers = {name: _preferred(name, own + unlisted) for name, own in serving.items()}
        self._for_any_name = _preferred("", unlisted) if unlisted else None
        self.base_models = {worker.facts.base_model for worker in probed}

    @property
    def can_serve(self) -> bool:
        return any(offer and offer.serves() for offer in (*self._offers.values(), self._for_any_name))

    def offer(self, model: str | None) -> Offer:
        """Raises ApiError if the model is unknown or cannot be served now."""
        if not self.base_models:
            raise ApiError(503, "no_worker", f"No worker is ready: {_states(self._all)}.")
        if not model:
            named = self.base_models - {""}
            if len(named) > 1:
                raise ApiError(400, "model_required", f"Name a model: {', '.join(self.cards)}.", "model")
            model = next(iter(named), "")
        offer = self._offers.get(model, self._for_any_name)
        if offer is None:
            raise self.unknown_model(model)
        if not offer.serves():
            obstacle = f"it has no unsplit worker and no usable pair ({_states(offer.members)})"
            raise ApiError(503, "no_worker", f"The model cannot be served now: {obstacle}.")
        return offer

    def unknown_model(self, model: str) -> ApiError:
        message = f"The model '{model[:200]}' does not exist. Served here: {', '.join(self.cards)}."
        return ApiError(404, "model_not_found", message, "model")


def _names_of(worker: Worker) -> dict[str, str | None]:
    """Each name that a request may give, with the adapter that it selects."""
    facts = worker.facts
    names: dict[str, str | None] = dict.fromkeys(facts.models)
    for adapter in facts.adapters:
        if facts.kind is EngineKind.SGLANG:
            names |= {f"{model}:{adapter}": adapter for model in facts.models}
        # SGLang lists an adapter by its bare name, but serves that name with the base model.
        names[adapter] = adapter if facts.kind is EngineKind.VLLM else None
    return names


def can_serve_whole(worker: Worker) -> bool:
    return serves_whole(worker.spec, worker.facts)


def _preferred(model: str, members: list[Worker]) -> Offer:
    offer = _offer(model, members, {worker for worker in members if worker.is_shunned})
    return offer if offer.serves() else _offer(model, members, ())


def _offer(model: str, members: list[Worker], avoided: Collection[Worker]) -> Offer:
    offer = Offer(model, members)
    ready = [worker for worker in members if worker.state == "ready"]
    for worker in ready:
        offer.workers.setdefault(worker.facts.kind, []).append(worker)
        offer.adapter[worker.facts.kind] = _names_of(worker).get(model)
    ready = [worker for worker in ready if worker not in avoided]
    for worker in ready:
        if can_serve_whole(worker):
            (offer.unsplit if worker.spec.role is Role.WORKER else offer.standalone).extend(worker.ranks)
        if worker.spec.role is Role.DECODE and worker.can_pair:
            offer.decode.setdefault(offer.pairing(worker), []).extend(worker.ranks)
    for worker in ready:
        if worker.spec.role is Role.PREFILL and worker.can_pair and offer.pairing(worker) in offer.decode:
            offer.prefill += worker.ranks
    return offer


def _states(workers: list[Worker]) -> str:
    """A summary for clients, who should not learn the workers' addresses from an error."""
    counts = Counter(f"{worker.spec.role} {worker.state}{_protocol_note(worker)}" for worker in workers)
    return ", ".join(f"{count} {state}" for state, count in counts.items()) or "none is configured"


def _protocol_note(worker: Worker) -> str:
    if worker.spec.role is Role.WORKER or worker.state != "ready":
        return ""
    return (
        f" on {worker.connector}"
        if worker.can_pair
        else " but in another role or on an unsupported connector"
    )
