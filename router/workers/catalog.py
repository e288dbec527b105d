"""Which ranks can serve which model right now."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from events.types import EngineKind
from router.config.worker_spec import Role
from router.errors import ApiError
from router.handoff import HANDOFFS
from router.workers.worker import Rank, Worker

Protocol = tuple[EngineKind, str]
"""An engine kind and a connector."""


@dataclass
class Offer:
    """The ready ranks of one model name."""

    model: str
    adapter: dict[EngineKind, str | None] = field(default_factory=dict)
    """The adapter that this name selects, which depends on the kind of engine."""
    unsplit: list[Rank] = field(default_factory=list)
    prefill: list[Rank] = field(default_factory=list)
    """Only those that have a decode rank to pair with."""
    decode: dict[tuple[Protocol, str], list[Rank]] = field(default_factory=dict)
    standalone: list[Rank] = field(default_factory=list)
    """Decode ranks that can also serve a request whole."""
    workers: dict[EngineKind, list[Worker]] = field(default_factory=dict)
    obstacle: str | None = None
    """Why nothing can be served."""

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
        self._offers = {name: _offer(name, own + unlisted) for name, own in serving.items()}
        self._for_any_name = _offer("", unlisted) if unlisted else None
        self.base_models = {worker.facts.base_model for worker in probed}

    @property
    def can_serve(self) -> bool:
        return any(offer and not offer.obstacle for offer in (*self._offers.values(), self._for_any_name))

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
        if offer.obstacle:
            raise ApiError(503, "no_worker", f"The model cannot be served now: {offer.obstacle}.")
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


def _offer(model: str, workers: list[Worker]) -> Offer:
    offer = Offer(model)
    ready = [worker for worker in workers if worker.state == "ready"]
    for worker in ready:
        offer.workers.setdefault(worker.facts.kind, []).append(worker)
        offer.adapter[worker.facts.kind] = _names_of(worker).get(model)
        if worker.spec.role is Role.WORKER:
            offer.unsplit += worker.ranks
        elif worker.spec.role is Role.DECODE:
            if protocol_of(worker) in HANDOFFS:
                offer.decode.setdefault(offer.pairing(worker), []).extend(worker.ranks)
            if worker.facts.kind is EngineKind.VLLM:  # SGLang refuses a request without its prefill.
                offer.standalone += worker.ranks
    for worker in ready:
        if worker.spec.role is Role.PREFILL and offer.pairing(worker) in offer.decode:
            offer.prefill += worker.ranks
    if not (offer.unsplit or offer.prefill or offer.standalone):
        offer.obstacle = f"it has no unsplit worker and no usable pair ({_states(workers)})"
    return offer


def _states(workers: list[Worker]) -> str:
    """A summary for clients, who should not learn the workers' addresses from an error."""
    counts = Counter(
        f"{worker.spec.role} "
        + ("on an unsupported connector" if "connector" in worker.warnings else worker.state)
        for worker in workers
    )
    return ", ".join(f"{count} {state}" for state, count in counts.items()) or "none is configured"
