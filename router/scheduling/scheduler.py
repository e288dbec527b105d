"""Finds the candidates for a request, lets the policy choose, and books the choice.

A decision is `context`, `candidates`, `choose`, `pair` and `commit`, in that order. Only `commit` changes any
load, so the dispatcher can stop after `choose` and hold the request.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import cast

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling import load, policies
from kvrouter.router.scheduling.booking import Booking, Decision, RequestShape
from kvrouter.router.scheduling.bypass import cheaper_alone
from kvrouter.router.scheduling.candidates import Candidate, ModelStats, Policy, SchedulingContext
from kvrouter.router.scheduling.conversations.residency import Residency
from kvrouter.router.scheduling.load_changes import SMALL_FLEET, LoadChanges
from kvrouter.router.scheduling.load_order import Leg
from kvrouter.router.scheduling.shortlist import Shortlists
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.rank_list import RankList
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.load.waiting_list import WaitingList

# Utilisation and recent work are averaged over this long, so that one long prompt does not look like load.
_WORK_HORIZON_TARGETS = 6


class Scheduler:
    def __init__(
        self,
        policy: str | Policy,
        ttft_target_s: float,
        bypass: bool = False,
        working_set: bool = True,
        waiting_list: WaitingList | None = None,
    ) -> None:
        self.residencies: dict[ModelStats, Residency] = {}
        self.waiting_list = waiting_list or WaitingList()
        self.stats: dict[str, ModelStats] = {}
        """By base model."""
        self.bypasses: Counter[HandoffFallback] = Counter()
        """Requests that a prefill or decode worker served whole, by reason."""
        if isinstance(policy, str):
            policy = cast(Policy, import_module(f"{policies.__name__}.{policy}"))
        self.policy = policy
        self.weighs_cache_and_wait: bool = getattr(policy, "WEIGHS_CACHE_AND_WAIT", False)
        self.ttft_target_s = ttft_target_s
        self.replicas = 1
        self.may_bypass = bypass
        self._follows_conversations = working_set and self.weighs_cache_and_wait
        self.load_changes = LoadChanges()
        self._shortlists = Shortlists(self.load_changes)
        self._turn = 0
        self._unstreamed: set[Booking] = set()

    def explain(self, shape: RequestShape, pool: ModelPool, context: SchedulingContext) -> Decision:
        """The decision, with every rank and its costs. Books nothing. Raises ApiError if no rank fits."""
        prefill = self.choose(self.candidates(shape, pool, context), context)
        decision = self.pair(shape, pool, prefill, context)
        # The real decision may have used a shortlist, so price all the ranks again.
        context.explains = True
        first = self.candidates(shape, pool, context)
        self.policy.choose_prefill(first, context)
        second = []
        if decision.decode.rank not in first_leg_ranks(shape, pool):
            second = _candidates(shape, pool.decode[pool.pairing(decision.decode.rank.worker)])
            self.policy.choose_decode(second, context)
        priced = {each.rank: each for each in first + second}
        return Decision(priced[decision.prefill.rank], priced[decision.decode.rank], first + second)

    def book(self, shape: RequestShape, pool: ModelPool, now: float) -> Booking:
        """Books at once, however busy the ranks are. A retry comes here, so it is never held or shed."""
        context = self.context(shape, pool, now)
        prefill = self.choose(self.candidates(shape, pool, context), context)
        return self.commit(shape, pool, self.pair(shape, pool, prefill, context), context)

    def context(self, shape: RequestShape, pool: ModelPool, now: float) -> SchedulingContext:
        if not (ranks := first_leg_ranks(shape, pool)):
            raise _no_worker()
        stats = self._stats_of(ranks[0].worker.facts.base_model)
        return SchedulingContext(now, self.ttft_target_s, stats, load.utilisation(ranks, now), self.replicas)

    def candidates(self, shape: RequestShape, pool: ModelPool, context: SchedulingContext) -> list[Candidate]:
        """For the first leg. A prefill or decode rank serves whole only as its home, or as a last resort."""
        if (
            shape.home
            and not context.explains
            and (found := self._candidates_for_home(shape, shape.home, pool, context))
        ):
            return found
        found = self._candidates_among(shape, pool.unsplit, context, is_whole=True) if pool.unsplit else []
        if shape.can_split and pool.prefill:
            found += self._candidates_among(shape, pool.prefill, context, is_whole=False)
        if not (found := found or self._candidates_among(shape, pool.standalone, context, is_whole=True)):
            raise _no_worker()
        return found

    def likely_holders(
        self, shape: RequestShape, pool: ModelPool, speed: SpeedModel, now: float
    ) -> Iterator[Rank]:
        """Of each role, a few ranks among which are one that holds most of the prompt and the lightest."""
        prefill = pool.prefill if shape.can_split else []
        for ranks, leg in ((pool.unsplit, Leg.WHOLE), (pool.standalone, Leg.DECODE), (prefill, Leg.PREFILL)):
            if len(ranks) <= SMALL_FLEET:
                yield from ranks
            else:
                yield from (
                    each.rank for each in self._shortlists.candidates(ranks, leg, shape.prompts, speed, now)
                )

    def choose(self, candidates: list[Candidate], context: SchedulingContext) -> Candidate:
        context.compared = candidates
        if len(candidates) == 1:
            return candidates[0]
        return self.policy.choose_prefill(candidates, context)

    def pair(
        self, shape: RequestShape, pool: ModelPool, prefill: Candidate, context: SchedulingContext
    ) -> Decision:
        """Chooses the decode rank."""
        if prefill.is_whole:
            return Decision(prefill, prefill, (), context.compared)
        ranks: list[Rank] = pool.decode[pool.pairing(prefill.rank.worker)]
        if shape.home in ranks:
            ranks = [shape.home]
        if self._needs_shortlist(ranks, context):
            second = self._shortlists.candidates(
                ranks, Leg.DECODE, shape.prompts, context.stats.speed, context.now
            )
        else:
            second = _candidates(shape, ranks)
        if not second:
            raise _no_worker()
        decode = second[0] if len(second) == 1 else self.policy.choose_decode(second, context)
        if self.may_bypass and shape.home is not prefill.rank:
            # A policy that ignores caches must not be given an affinity that it did not ask for.
            others = second if self.weighs_cache_and_wait else [decode]
            if alone := cheaper_alone(prefill, decode, others, pool.standalone, context):
                alone.is_whole = True
                return Decision(alone, alone, (), context.compared, second)
        return Decision(prefill, decode, (), context.compared, second)

    def commit(
        self, shape: RequestShape, pool: ModelPool, decision: Decision, context: SchedulingContext
    ) -> Booking:
        prefill, stats = decision.prefill, context.stats
        self._turn += 1
        for rank in {prefill.rank, decision.decode.rank}:
            rank.routed_requests += 1
            rank.last_turn = self._turn
        whole_on = prefill.rank.worker.spec.role if prefill.is_whole else None
        if whole_on is Role.DECODE:
            reason = HandoffFallback.CACHED_ON_DECODE if pool.prefill else HandoffFallback.NO_PREFILL_WORKER
            self.bypasses[reason if shape.can_split else HandoffFallback.CANNOT_SPLIT] += 1
        else:
            prefill.rank.state.ages.share_evictions(stats.evictors)
        if whole_on is Role.PREFILL:
            reason = HandoffFallback.DECODE_CACHES_FULL if shape.home else HandoffFallback.DECODE_BUSY
            self.bypasses[reason if pool.prefill else HandoffFallback.NO_DECODE_WORKER] += 1
        prefill.rank.state.load.backlog.horizon_s = _WORK_HORIZON_TARGETS * self.ttft_target_s
        stats.popularity.add(prefill.prompt)
        booking = Booking(shape, decision, stats.speed, context.now, self._unstreamed.discard)
        if not shape.is_streamed:
            self._unstreamed.add(booking)
        return booking

    def tick(self, now: float, models: Collection[str]) -> None:
        """Call periodically, with the base models that are still served."""
        for booking in self._unstreamed:
            booking.estimate_progress(now)
        for model in self.stats.keys() - models:
            if residency := self.residencies.pop(self.stats.pop(model), None):
                residency.ranks = []
        for stats in self.stats.values():
            stats.speed.forget_unused(now)
        self._shortlists.tick(now)

    def follow_fleet(self, workers: Collection[Worker]) -> None:
        """Call when workers have come or gone. Conversations are followed on those that are up."""
        ranks = {rank for worker in workers for rank in worker.ranks}
        self._shortlists.keep_only(ranks)
        self.load_changes.keep_only(ranks)
        if not self._follows_conversations:
            return
        for residency in self.residencies.values():
            residency.ranks = []
        for worker in workers:
            if worker.is_up:
                stats = self._stats_of(model := worker.facts.base_model)
                if stats not in self.residencies:
                    self.residencies[stats] = Residency(
                        model, stats.speed, self.ttft_target_s, self.may_bypass
                    )
                self.residencies[stats].ranks += worker.ranks

    def _stats_of(self, model: str) -> ModelStats:
        if (stats := self.stats.get(model)) is None:
            stats = self.stats[model] = ModelStats(SpeedModel(self.ttft_target_s))
        return stats

    def _candidates_for_home(
        self, shape: RequestShape, home: Rank, pool: ModelPool, context: SchedulingContext
    ) -> list[Candidate]:
        """The first legs that take the request to that rank. None if it has left the pool."""
        residency = self.residencies.get(context.stats)
        is_spread = residency and residency.homes.spare
        if home in pool.unsplit or (is_spread and (home in pool.standalone or home in pool.prefill)):
            return _candidates(shape, [home], is_whole=True)
        if not (shape.can_split and pool.prefill):
            return _candidates(shape, [home], is_whole=True) if home in pool.standalone else []
        if home in pool.prefill:
            return _candidates(shape, [home])
        partners = pool.cached(_prefill_with, pool.pairing(home.worker))
        return self._candidates_among(shape, partners, context, is_whole=False)

    def _needs_shortlist(self, ranks: list[Rank], context: SchedulingContext) -> bool:
        return len(ranks) > SMALL_FLEET and self.weighs_cache_and_wait and not context.explains

    def _candidates_among(
        self, shape: RequestShape, ranks: list[Rank], context: SchedulingContext, is_whole: bool
    ) -> list[Candidate]:
        if not self._needs_shortlist(ranks, context):
            return _candidates(shape, ranks, is_whole)
        leg = Leg.WHOLE if is_whole else Leg.PREFILL
        return self._shortlists.candidates(ranks, leg, shape.prompts, context.stats.speed, context.now)


def first_leg_ranks(shape: RequestShape, pool: ModelPool) -> list[Rank]:
    """The ranks that could prefill the request."""
    if not (shape.can_split and pool.prefill):
        return pool.unsplit or pool.standalone
    return pool.cached(_unsplit_and_prefill) if pool.unsplit else pool.prefill


def _unsplit_and_prefill(pool: ModelPool) -> RankList:
    return RankList(pool.unsplit + pool.prefill)


def _prefill_with(pool: ModelPool, pairing: object) -> list[Rank]:
    return [rank for rank in pool.prefill if pool.pairing(rank.worker) == pairing]


def _no_worker() -> ApiError:
    return ApiError(503, "no_worker", "No ready worker can serve this request.")


def _candidates(shape: RequestShape, ranks: list[Rank], is_whole: bool = False) -> list[Candidate]:
    # If the first engine of a kind came up after the request was tokenized, there is no prompt for it.
    return [
        Candidate(rank, prompt, is_whole)
        for rank in ranks
        if (prompt := shape.prompts.get(rank.worker.facts.kind))
    ]
