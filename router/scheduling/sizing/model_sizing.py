"""Works out one model's advice, and decides how far to trust it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.census import Census
from kvrouter.router.scheduling.conversations.working_set import capacity_of
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.advice import Advice, Basis, RoleAdvice, describe
from kvrouter.router.scheduling.sizing.costs import Costs
from kvrouter.router.scheduling.sizing.demand import Demand
from kvrouter.router.scheduling.sizing.hardware import has_unseen_traffic, present_in, ranks_of
from kvrouter.router.scheduling.sizing.lateness import SPAN_S, Corrections, Lateness, lateness_in
from kvrouter.router.scheduling.sizing.needs import Present, Sizer, Steps
from kvrouter.router.scheduling.sizing.queueing import QueueingModel, Targets
from kvrouter.router.scheduling.sizing.steady import SteadyCount
from kvrouter.router.scheduling.sizing.traffic import WINDOW_S, Traffic, Unserved
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Worker

INTERVAL_S = 15
_AVERAGED_READINGS = 300 // INTERVAL_S
_LEAST_PERIODS = 3
# For the error of the costs, and for minutes that are busier than the mean.
_HEADROOM = 1.04
# Shorter replies, as of embeddings, give no times of decode steps and need none.
_TIMED_REPLY_TOKENS = 8
# Waiting makes conversations live longer, so a working set far beyond the caches is partly their own fault.
_LARGEST_WORKING_SET = 1.5
# An overloaded engine looks slower than it is. With no other times to go by, the fleet at most doubles.
_UNTRUSTED_GROWTH = 2
_LEAST_CALM_READINGS = 4
# However wrong a prediction is, it cannot order more than this many times the workers that are up.
_LARGEST_GROWTH = 4
# A fleet that has just grown is still working off its queues and filling its new caches.
_SETTLING_S = 2 * SPAN_S


class ModelSizing:
    def __init__(
        self, name: str, workers: dict[Role, list[Worker]], scheduler: Scheduler, targets: Targets, now: float
    ) -> None:
        self.workers = workers
        self.traffic = Traffic(now)
        self.advice = _blank_advice(name, workers, {role: present_in(own) for role, own in workers.items()})
        """Replaced as a whole by each update."""
        self.advice.text = describe(self.advice)
        self._scheduler = scheduler
        self._targets = targets
        self._calm_terms: deque[dict[str, float]] = deque(maxlen=_AVERAGED_READINGS)
        """Readings of the cost model from times when requests were not late."""
        self._working_sets: deque[float] = deque(maxlen=_AVERAGED_READINGS)
        self._is_learnt = False
        self._corrections = Corrections(now)
        self._counts: defaultdict[Role, SteadyCount] = defaultdict(SteadyCount)
        self._settled_at = now
        """From when lateness is the fault of the fleet's present size."""

    def update(
        self, unserved: list[Unserved], census: Census | None, is_store_down: bool, now: float
    ) -> Iterator[None]:
        name, workers, traffic = self.advice.model, self.workers, self.traffic
        present = {role: present_in(own) for role, own in workers.items()}
        advice = _blank_advice(name, workers, present)
        ranks = [rank for own in workers.values() for rank in ranks_of(own)]
        traffic.follows_prefixes = self._scheduler.weighs_cache_and_wait and all(map(capacity_of, ranks))
        traffic.forget_old(now)
        self._corrections.fade(now)
        self._note_working_set(census)
        self._note_resizing(advice, now)
        if (stats := self._scheduler.stats.get(name)) and len(traffic.periods(now)) >= _LEAST_PERIODS:
            doubts = {
                Basis.WATCHING: now < traffic.since + WINDOW_S,
                Basis.ROLE_DOWN: not all(each.workers for each in advice.roles),
                Basis.STORE_DOWN: is_store_down,
                Basis.UNSEEN_TRAFFIC: has_unseen_traffic(ranks),
            }
            advice.basis = next(filter(doubts.__getitem__, doubts), Basis.TRAFFIC)
            late, needed = yield from self._estimate(advice, stats.speed, present, unserved, now)
            if not self._is_learnt:
                advice.basis = Basis.NOT_LEARNT
            elif late.is_high and advice.basis is Basis.TRAFFIC:
                advice.basis = Basis.LATE
            self._set_desired(advice, workers, needed, late, now)
        advice.text = describe(advice)
        self.advice = advice

    def _estimate(
        self,
        advice: Advice,
        speed: SpeedModel,
        present: dict[Role, Present],
        unserved: list[Unserved],
        now: float,
    ) -> Steps[tuple[Lateness, dict[Role, float]]]:
        """Fills in the advice's findings. Gives each role's need in workers, if only by a guess."""
        demand, periods = Demand(), self.traffic.periods(now)
        yield from demand.fill(periods, unserved)
        if (is_learnt := _is_learnt(speed, demand)) != self._is_learnt:
            self._is_learnt, self._corrections = is_learnt, Corrections(now)
        costs = Costs.mean_of(self._calm_terms or [speed.terms()])
        late = yield from lateness_in(periods, unserved, 0, costs, self._targets)
        before = yield from lateness_in(periods, unserved, SPAN_S, costs, self._targets)
        if is_learnt and not late.is_high:
            self._calm_terms.append(speed.terms())
        queueing = QueueingModel(demand, costs, self._targets)
        sizer = Sizer(queueing, present, fmean(self._working_sets), self._scheduler.may_bypass)
        needs = yield from sizer.needs()
        needed = {
            each.role: _HEADROOM * needs[each.role].ranks / each.ranks_per_worker for each in advice.roles
        }
        if now >= self._settled_at and late.lasts_since(before):
            self._correct(advice, needed, late)
            self._settled_at = now + _SETTLING_S
        needed = {role: round(need * self._corrections.of(role), 2) for role, need in needed.items()}
        advice.window_seconds, advice.late_share = demand.window_s, late.share
        advice.requests_per_second, advice.unserved_per_second = demand.rate, demand.unserved_rate
        advice.working_set_tokens = round(sizer.conversation_tokens)
        if is_learnt:
            advice.profile, advice.unreachable_share = costs.as_profile(), sizer.unreachable_share()
            for each in advice.roles:
                each.needed_workers = needed[each.role]
                each.correction = self._corrections.of(each.role)
                _, each.limit, each.expected_hit_rate = needs[each.role]
        return late, needed

    def _note_working_set(self, census: Census | None) -> None:
        wanted = census.working_set_tokens + census.waiting_tokens if census else 0
        self._working_sets.append(min(wanted, _LARGEST_WORKING_SET * census.capacity_tokens) if census else 0)

    def _note_resizing(self, advice: Advice, now: float) -> None:
        earlier = {each.role: each for each in self.advice.roles}
        for each in advice.roles:
            last = earlier.get(each.role)
            if not last or each.workers != last.workers or each.workers < (last.desired_workers or 0):
                self._settled_at = now + _SETTLING_S

    def _correct(self, advice: Advice, needed: dict[Role, float], late: Lateness) -> None:
        corrections = self._corrections
        if all(needed[each.role] * corrections.of(each.role) <= each.workers for each in advice.roles):
            for each in advice.roles:
                if late.blames(each.role) or len(advice.roles) == 1:
                    corrections.raise_above(each.role, each.workers, needed[each.role], late)

    def _set_desired(
        self,
        advice: Advice,
        workers: dict[Role, list[Worker]],
        needed: dict[Role, float],
        late: Lateness,
        now: float,
    ) -> None:
        """A replica's first needs are too high if its index was empty, or too low if traffic is to come."""
        must_grow = late.is_high and any(needed[each.role] > each.workers for each in advice.roles)
        growth = _UNTRUSTED_GROWTH if len(self._calm_terms) < _LEAST_CALM_READINGS else _LARGEST_GROWTH
        for each in advice.roles:
            count, need = self._counts[each.role], min(needed[each.role], growth * max(1, each.workers))
            # A worker that is down for the moment has not been scaled away.
            present = sum([not worker.draining for worker in workers[each.role]])
            if now >= self.traffic.since + WINDOW_S / 2:
                count.note(need, now)
            if late.is_high or advice.basis not in (Basis.TRAFFIC, Basis.WATCHING):
                count.hold(each.workers, present, now)
            if advice.basis not in (Basis.NOT_LEARNT, Basis.WATCHING):
                count.follow(need, present, now)
            elif must_grow:
                count.raise_to(max(need, present), now)
            else:
                count.withdraw_if_over(present, now)
            each.desired_workers = count.workers


def _is_learnt(speed: SpeedModel, demand: Demand) -> bool:
    return speed.knows_prefill and (speed.knows_decode or demand.reply_tokens < _TIMED_REPLY_TOKENS)


def _blank_advice(name: str, workers: dict[Role, list[Worker]], present: dict[Role, Present]) -> Advice:
    roles = []
    for role in filter(workers.__contains__, Role):
        own, (ranks, (device, _), _) = workers[role], present[role]
        cache_tokens = round(device) if device < math.inf else None
        roles.append(RoleAdvice(role, sum([each.is_up for each in own]), ranks / len(own), cache_tokens))
    return Advice(name, Basis.NOT_LEARNT, roles)
