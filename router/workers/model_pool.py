"""The ranks that can serve one model right now, by role."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.workers.rank_list import RankList
from kvrouter.router.workers.roles import prefill_serves_whole, serves_whole
from kvrouter.router.workers.worker import Rank, Worker

Protocol = tuple[str, str | None]
"""An engine kind and a connector."""
Avoided = Collection[Worker | Rank]
_MAX_VARIANTS = 64

Result = TypeVar("Result")


@dataclass
class ModelPool:
    """A snapshot of the ranks that should get requests for one model name."""

    model: str
    members: list[Worker]
    """Every worker that has the model, whatever its state."""
    adapter: dict[str, str | None] = field(default_factory=dict)
    """By engine kind, the LoRA adapter that the name selects."""
    unsplit: RankList = field(default_factory=RankList)
    """Ranks of workers that do both prefill and decode."""
    prefill: RankList = field(default_factory=RankList)
    """Prefill ranks that have a decode rank to pair with."""
    decode: dict[tuple[Protocol, str], RankList] = field(default_factory=dict)
    """Decode ranks, by `pairing` key."""
    standalone: RankList = field(default_factory=RankList)
    """Decode ranks that can serve a request without a hand-off. If none is up, prefill ranks that can."""
    workers: dict[str, list[Worker]] = field(default_factory=dict)
    """By engine kind, the workers that may be asked to tokenize a prompt."""
    kinds: frozenset[str] | None = None
    """The kinds of engine that the pool has been narrowed to."""
    _variants: dict[object, "ModelPool"] = field(default_factory=dict, repr=False)
    """Cached results of `without` and `fitting`."""
    _results: dict[Hashable, object] = field(default_factory=dict, repr=False)

    def cached(self, compute: Callable[..., Result], *args: Any) -> Result:
        """`compute(pool, *args)`, worked out once, so that no request has to go through all the workers."""
        if (key := (compute, *args)) not in self._results:
            self._results[key] = compute(self, *args)
        return cast(Result, self._results[key])

    def serves(self, can_split: bool = True) -> bool:
        return bool(self.unsplit or self.standalone or (can_split and self.prefill))

    @property
    def is_decode_alone(self) -> bool:
        return not (self.unsplit or self.prefill)

    @cached_property
    def must_split(self) -> bool:
        return not any(map(can_serve_whole, self.members))

    @cached_property
    def suspects(self) -> frozenset[Rank]:
        return _suspects_among(self.members)

    @cached_property
    def context_lengths(self) -> list[int]:
        return sorted({worker.facts.max_model_len for worker in self.members if worker.facts.max_model_len})

    def without(self, avoided: Avoided) -> "ModelPool":
        """The pool of all members that are up, even suspect or ejected ones, except those `avoided`."""
        key = frozenset(avoided)
        return self._variants.get(key) or self._cache_variant(key, _narrowed(self._of_all_up, key))

    @cached_property
    def _of_all_up(self) -> "ModelPool":
        return _build_pool(self.model, self.members, ())

    def fitting(self, tokens: int) -> "ModelPool":
        """The pool of members whose context length fits `tokens`.

        If none fits, those with the longest context, so that an engine gives the client its own error.
        """
        lengths = self.context_lengths
        if len(lengths) < 2 or tokens <= lengths[0]:
            return self
        least = lengths[bisect_left(lengths, min(tokens, lengths[-1]))]
        if least in self._variants:
            return self._variants[least]
        members = [worker for worker in self.members if (worker.facts.max_model_len or least) >= least]
        return self._cache_variant(least, preferred_pool(self.model, members))

    def of_kinds(self, kinds: frozenset[str]) -> "ModelPool":
        """The pool of the members that run one of these kinds of engine."""
        if (pool := self._variants.get(kinds)) is None:
            pool = preferred_pool(self.model, [each for each in self.members if each.facts.kind in kinds])
            self._cache_variant(kinds, pool).kinds = kinds
        return pool

    def _cache_variant(self, key: object, variant: "ModelPool") -> "ModelPool":
        if len(self._variants) < _MAX_VARIANTS:
            self._variants[key] = variant
        return variant

    def pairing(self, worker: Worker) -> tuple[Protocol, str]:
        """Workers are paired only if this key is equal.

        For an adapter it includes the base model, since two base models may have adapters of one name.
        """
        return protocol_of(worker), "" if self.model in worker.facts.models else worker.facts.base_model


def protocol_of(worker: Worker) -> Protocol:
    return worker.facts.kind, worker.connector


def can_serve_whole(worker: Worker) -> bool:
    return serves_whole(worker.spec, worker.facts)


def _suspects_among(workers: list[Worker]) -> frozenset[Rank]:
    return frozenset(rank for each in workers for rank in each.ranks if rank.is_suspect or each.is_suspect)


def preferred_pool(model: str, members: list[Worker]) -> ModelPool:
    """The pool without its suspect, ejected and paused ranks, as far as the rest can serve the model."""
    suspects = _suspects_among(members)
    unsound = suspects.union(*(worker.ranks for worker in members if worker.is_ejected))
    paused = [worker.ranks for worker in members if worker.outliers.paused_until]
    strictest_first = (
        unsound | _replaceable(unsound.union(*paused), members),
        unsound,
        suspects,
        _replaceable(unsound, members),
        _replaceable(suspects, members),
    )
    for avoided in strictest_first:
        if (pool := _build_pool(model, members, avoided)).serves():
            return pool
    return _build_pool(model, members, ())


def _replaceable(ranks: frozenset[Rank], members: list[Worker]) -> frozenset[Rank]:
    """Those of `ranks` whose role would still have a rank up without any of them."""
    covered = {each.spec.role for each in members if each.is_up and not ranks.issuperset(each.ranks)}
    return frozenset(rank for rank in ranks if rank.worker.spec.role in covered)


def _narrowed(whole: ModelPool, avoided: Avoided) -> ModelPool:
    """Filters the lists, which is far quicker than judging every worker again."""
    gone = {rank for each in avoided for rank in (each.ranks if isinstance(each, Worker) else [each])}
    pool = ModelPool(
        whole.model,
        whole.members,
        adapter=whole.adapter,
        unsplit=whole.unsplit.without(gone),
        prefill=whole.prefill.without(gone),
        decode={pairing: ranks.without(gone) for pairing, ranks in whole.decode.items()},
        standalone=whole.standalone.without(gone),
        workers=whole.workers,
    )
    # Once a role has no rank left, the other roles are used in other ways.
    is_alike = pool.serves() and all(pool.decode.values())
    return pool if is_alike else _build_pool(whole.model, whole.members, avoided)


def _build_pool(model: str, members: list[Worker], avoided: Avoided) -> ModelPool:
    pool = ModelPool(model, members)
    up = [worker for worker in members if worker.is_up and not worker.role_problem]
    for kind in dict.fromkeys(worker.facts.kind for worker in up):
        of_kind = [worker for worker in up if worker.facts.kind == kind]
        pool.workers[kind] = [worker for worker in of_kind if worker.is_trusted] or of_kind
        pool.adapter[kind] = of_kind[-1].model_names().get(model)
    usable = {
        worker: ranks
        for worker in up
        if worker not in avoided and (ranks := [rank for rank in worker.ranks if rank not in avoided])
    }
    for worker, ranks in usable.items():
        if can_serve_whole(worker):
            (pool.unsplit if worker.spec.role is Role.WORKER else pool.standalone).extend(ranks)
        if worker.spec.role is Role.DECODE and worker.can_pair:
            pool.decode.setdefault(pool.pairing(worker), RankList()).extend(ranks)
    for worker, ranks in usable.items():
        if worker.spec.role is Role.PREFILL and worker.can_pair and pool.pairing(worker) in pool.decode:
            pool.prefill += ranks
    # Prefill serves alone only when no other worker is sound, not when one is busy or failed this request.
    if not pool.serves() and not any(each.is_trusted and each.spec.role is not Role.PREFILL for each in up):
        for worker, ranks in usable.items():
            if prefill_serves_whole(worker.spec, worker.facts):
                pool.standalone += ranks
    return pool
