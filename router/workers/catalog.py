"""Which ranks can serve which model right now."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.workers.roles import prefill_serves_whole, serves_whole
from kvrouter.router.workers.worker import Rank, Worker

Protocol = tuple[str, str]
"""An engine kind and a connector."""
Avoided = Collection[Worker | Rank]
_MAX_VARIANTS = 64


@dataclass
class ModelPool:
    """The ranks that should get a request for one model name."""

    model: str
    members: list[Worker]
    """All that have the model, whatever their state."""
    adapter: dict[str, str | None] = field(default_factory=dict)
    """The adapter that this name selects, which depends on the kind of engine."""
    unsplit: list[Rank] = field(default_factory=list)
    prefill: list[Rank] = field(default_factory=list)
    """Only those that have a decode rank to pair with."""
    decode: dict[tuple[Protocol, str], list[Rank]] = field(default_factory=dict)
    standalone: list[Rank] = field(default_factory=list)
    """Decode ranks that can also serve a request whole. While no decode rank works, such prefill ranks."""
    workers: dict[str, list[Worker]] = field(default_factory=dict)
    """Those to ask for a prompt's tokens."""
    _variants: dict[object, "ModelPool"] = field(default_factory=dict, repr=False)

    def serves(self, can_split: bool = True) -> bool:
        return bool(self.unsplit or self.standalone or (can_split and self.prefill))

    @property
    def is_decode_alone(self) -> bool:
        return not (self.unsplit or self.prefill)

    @property
    def must_split(self) -> bool:
        return not any(map(can_serve_whole, self.members))

    @cached_property
    def suspects(self) -> frozenset[Rank]:
        return _suspects_among(self.members)

    @cached_property
    def context_lengths(self) -> list[int]:
        return sorted({worker.facts.max_model_len for worker in self.members if worker.facts.max_model_len})

    def without(self, avoided: Avoided) -> "ModelPool":
        """All the members that are up, apart from these."""
        key = frozenset(avoided)
        return self._variants.get(key) or self._keep(key, _pool_of(self.model, self.members, key))

    def fitting(self, tokens: int) -> "ModelPool":
        """The members whose context holds so many tokens. If none does, the longest words the refusal."""
        lengths = self.context_lengths
        if len(lengths) < 2 or tokens <= lengths[0]:
            return self
        least = lengths[bisect_left(lengths, min(tokens, lengths[-1]))]
        if least in self._variants:
            return self._variants[least]
        members = [worker for worker in self.members if (worker.facts.max_model_len or least) >= least]
        return self._keep(least, _preferred(self.model, members))

    def _keep(self, key: object, variant: "ModelPool") -> "ModelPool":
        if len(self._variants) < _MAX_VARIANTS:
            self._variants[key] = variant
        return variant

    def pairing(self, worker: Worker) -> tuple[Protocol, str]:
        """Only workers that agree on this are paired. Two models may each have an adapter of one name."""
        return protocol_of(worker), "" if self.model in worker.facts.models else worker.facts.base_model


def protocol_of(worker: Worker) -> Protocol:
    return worker.facts.kind, worker.connector


class Catalog:
    """A snapshot. The fleet builds a new one whenever a worker changes."""

    def __init__(self, workers: Iterable[Worker], awaited_models: Container[str] = ()) -> None:
        """`awaited_models` are those of workers that have lately been removed."""
        self._all = list(workers)
        self._awaited_models = awaited_models
        probed = [worker for worker in self._all if worker.ranks]
        unlisted = [worker for worker in probed if not worker.facts.models]
        serving: dict[str, list[Worker]] = {}
        self.cards: dict[str, dict[str, Any]] = {}
        for worker in probed:
            for name in names_of(worker):
                serving.setdefault(name, []).append(worker)
            for card in worker.facts.cards:
                self.cards.setdefault(card["id"], card)
        self._pools = {name: _preferred(name, own + unlisted) for name, own in serving.items()}
        self._for_any_name = _preferred("", unlisted) if unlisted else None
        self.base_models = {worker.facts.base_model for worker in probed}

    @property
    def can_serve(self) -> bool:
        return any(pool and pool.serves() for pool in (*self._pools.values(), self._for_any_name))

    def serves(self, model: str) -> bool:
        pool = self._pools.get(model, self._for_any_name)
        return pool is not None and pool.serves()

    def pool(self, model: str | None) -> ModelPool:
        """Raises ApiError if the model is unknown or cannot be served now."""
        if not self.base_models:
            raise ApiError(503, "no_worker", f"No worker is ready: {_states(self._all)}.")
        if not model:
            named = self.base_models - {""}
            if len(named) > 1:
                raise ApiError(400, "model_required", f"Name a model: {', '.join(self.cards)}.", "model")
            model = next(iter(named), "")
        pool = self._pools.get(model, self._for_any_name)
        if pool is None:
            raise self._missing(model)
        if not pool.serves():
            obstacle = f"it has no unsplit worker and no usable pair ({_states(pool.members)})"
            raise ApiError(503, "no_worker", f"The model cannot be served now: {obstacle}.")
        return pool

    def _missing(self, model: str) -> ApiError:
        """Clients retry a 503 and give up on a 404, so it is a 404 only if no worker is about to serve it."""
        if model in self._awaited_models:
            return ApiError(
                503, "no_worker", f"The last worker of the model '{model[:200]}' has been removed."
            )
        if any(worker.is_starting for worker in self._all):
            message = f"No worker serves the model '{model[:200]}' yet, but some have not come up."
            return ApiError(503, "no_worker", f"{message} Served now: {', '.join(self.cards)}.")
        return self.unknown_model(model)

    def unknown_model(self, model: str) -> ApiError:
        message = f"The model '{model[:200]}' does not exist. Served here: {', '.join(self.cards)}."
        return ApiError(404, "model_not_found", message, "model")


def names_of(worker: Worker) -> dict[str, str | None]:
    """Each name that a request may give, with the adapter that it selects."""
    facts = worker.facts
    names: dict[str, str | None] = dict.fromkeys(facts.models)
    for adapter in facts.adapters:
        names |= worker.engine.adapter_names(adapter, facts.models)
    return names


def can_serve_whole(worker: Worker) -> bool:
    return serves_whole(worker.spec, worker.facts)


def _suspects_among(workers: list[Worker]) -> frozenset[Rank]:
    return frozenset(rank for each in workers for rank in each.ranks if rank.is_suspect or each.is_suspect)


def _preferred(model: str, members: list[Worker]) -> ModelPool:
    """Leaves out the failing and the suspect, as far as the others can serve without them."""
    suspects = _suspects_among(members)
    doubtful = suspects.union(*(worker.ranks for worker in members if worker.is_ejected))
    passed_over = [worker.ranks for worker in members if worker.outliers.passed_over_until]
    unwanted = doubtful | _sparing_last(doubtful.union(*passed_over), members)
    spared = _sparing_last(doubtful, members), _sparing_last(suspects, members)
    for avoided in (unwanted, doubtful, suspects, *spared):
        if (pool := _pool_of(model, members, avoided)).serves():
            return pool
    return _pool_of(model, members, ())


def _sparing_last(avoided: frozenset[Rank], members: list[Worker]) -> frozenset[Rank]:
    """Only those of the ranks whose role has another rank up."""
    covered = {each.spec.role for each in members if each.is_up and not avoided.issuperset(each.ranks)}
    return frozenset(rank for rank in avoided if rank.worker.spec.role in covered)


def _pool_of(model: str, members: list[Worker], avoided: Avoided) -> ModelPool:
    pool = ModelPool(model, members)
    up = [worker for worker in members if worker.is_up and not worker.role_problem]
    for kind in dict.fromkeys(worker.facts.kind for worker in up):
        of_kind = [worker for worker in up if worker.facts.kind == kind]
        pool.workers[kind] = [worker for worker in of_kind if worker.is_trusted] or of_kind
        pool.adapter[kind] = names_of(of_kind[-1]).get(model)
    usable = {
        worker: ranks
        for worker in up
        if worker not in avoided and (ranks := [rank for rank in worker.ranks if rank not in avoided])
    }
    for worker, ranks in usable.items():
        if can_serve_whole(worker):
            (pool.unsplit if worker.spec.role is Role.WORKER else pool.standalone).extend(ranks)
        if worker.spec.role is Role.DECODE and worker.can_pair:
            pool.decode.setdefault(pool.pairing(worker), []).extend(ranks)
    for worker, ranks in usable.items():
        if worker.spec.role is Role.PREFILL and worker.can_pair and pool.pairing(worker) in pool.decode:
            pool.prefill += ranks
    # A decode worker that is only busy, or has failed this one request, must not put its load on prefill.
    if not pool.serves() and not any(each.is_trusted and each.spec.role is not Role.PREFILL for each in up):
        for worker, ranks in usable.items():
            if prefill_serves_whole(worker.spec, worker.facts):
                pool.standalone += ranks
    return pool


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
