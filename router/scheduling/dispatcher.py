"""Holds requests until the rank that suits them is about to be free. It does no I/O, and is handed its time.

Call `advance` at `wake_at`, and soon after `on_change`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from router.config.worker_spec import Role
from router.errors import ApiError
from router.scheduling.booking import Booking, Decision, Job
from router.scheduling.candidates import Candidate, Situation, Traffic
from router.scheduling.load import utilisation
from router.scheduling.queue import Line, Ticket
from router.scheduling.scheduler import Scheduler, first_ranks
from router.scheduling.shedding import Shedder
from router.scheduling.shortlist import SMALL_FLEET
from router.workers.catalog import Offer
from router.workers.worker import Rank
from state.backlog import BATCH_TOKENS

MAX_HELD = 4096
LONGEST_HOLD_TARGETS = 8
_WALK_DEPTH = 64
_SWEEP_TARGETS = 0.05
_REORDER_TARGETS = 0.1
_TURN_S = 0.010
_SHORT_TOKENS = 512
_SMALL_BATCH_TOKENS = 2048
_FREE_RANKS_TRIED = 4


@dataclass(slots=True)
class Forecast:
    decision: Decision
    action: str
    """`send`, `hold` or `shed`."""
    requests_ahead: int
    lead_s: float


class Dispatcher:
    def __init__(self, scheduler: Scheduler, shed: bool, on_change: Callable[[], None]) -> None:
        self.replicas = 1
        self.wake_at = math.inf
        self.held = 0
        self.holds: Counter[str] = Counter()
        """Holds that have ended, by how."""
        self.held_s = 0.0
        self.shedder = Shedder()
        self._scheduler = scheduler
        self._sheds = shed
        self._on_change = on_change
        self._lines: dict[Traffic, Line] = {}
        self._sweep_at = 0.0

    def submit(
        self,
        job: Job,
        find_offer: Callable[[], Offer],
        on_result: Callable[[Booking | ApiError], None],
        now: float,
    ) -> Booking | Ticket:
        """A ticket's result comes later, unless it is withdrawn. Raises ApiError if the request is refused."""
        scheduler, offer = self._scheduler, find_offer()
        situation = scheduler.situation(job, offer, now)
        candidates = scheduler.candidates(job, offer, situation)
        line, may_hold = self._lines.get(situation.traffic), self._may_hold(job, offer, situation)
        if line is None or not may_hold:
            best = scheduler.choose(candidates, situation)
            if not may_hold or self._takes(best, situation):
                return self._book(job, offer, best, situation)
        ticket = Ticket(job, find_offer, on_result, offer, now, candidates)
        ticket.take_order(situation)
        if self._sheds and (refusal := self._reason_not_to_hold(ticket, line, situation)):
            raise self.shedder.refusal(*refusal)
        if self.held >= MAX_HELD:
            self._make_room(now)
        self._hold(ticket, situation.traffic)
        self._on_change()
        return ticket

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """Its client has left. Safe to repeat."""
        if ticket.line:
            self._end_hold(ticket, "client_left", now)
            self._on_change()

    def follow_fleet(self, now: float) -> None:
        """Workers have come or gone."""
        for line in list(self._lines.values()):
            line.forget_ranks()
            for ticket in list(line.tickets):
                try:
                    offer = ticket.find_offer()
                except ApiError as error:
                    self._settle(ticket, error, "no_worker", now)
                    continue
                # Its candidates are renewed when its turn comes, so that this stays cheap.
                line.watch(ticket.job, offer, self._note_prefill_end)
        self._note_prefill_end()

    def advance(self, now: float) -> None:
        sweep_s = _SWEEP_TARGETS * self._scheduler.ttft_target_s
        if now >= self._sweep_at:
            self._sweep_at = now + sweep_s
            self._sweep(now)
        wake_at = min([self._sweep_at, *(self._walk(*each, now) for each in list(self._lines.items()))])
        self.wake_at = wake_at if self.held else math.inf

    def forecast(self, job: Job, offer: Offer, now: float) -> Forecast:
        """What `submit` would do. It changes nothing."""
        scheduler = self._scheduler
        situation = scheduler.situation(job, offer, now)
        ticket = Ticket(job, lambda: offer, _ignore, offer, now, scheduler.candidates(job, offer, situation))
        ticket.take_order(situation)
        may_hold = self._may_hold(job, offer, situation)
        line = self._lines.get(situation.traffic) if may_hold else None
        ahead = line.tickets[: line.place_of(ticket)] if line else []
        for earlier in ahead[:_WALK_DEPTH]:
            earlier.refresh()
            _claim(scheduler.choose(earlier.candidates, situation), situation)
        decision = scheduler.explain(job, offer, situation)
        if may_hold and not self._takes(decision.prefill, situation):
            action = "shed" if self._sheds and self._reason_not_to_hold(ticket, line, situation) else "hold"
        else:
            is_shed = self._sheds and self.shedder.reason_against(decision, situation, not self.held)
            action = "shed" if is_shed else "send"
        return Forecast(decision, action, len(ahead), situation.traffic.speed.lead_s)

    # Whether a request may go now

    def _may_hold(self, job: Job, offer: Offer, situation: Situation) -> bool:
        if not self._scheduler.weighs_cache_and_wait:
            return False
        if offer.unsplit:
            # Only a stream shows when an unsplit worker's prefill ends.
            return _HOLD_UNSPLIT and situation.traffic.speed.is_learnt or (self._sheds and job.is_streamed)
        return job.can_split and bool(offer.prefill)

    def _opens_at(self, rank: Rank, situation: Situation) -> float:
        backlog = rank.state.backlog
        if not backlog.prefills:
            return -math.inf
        if backlog.is_stalled(situation.now):
            return math.inf
        # The replica that has gone longest without sending here goes first.
        turn_s = _TURN_S * min(backlog.sent_by_others, self.replicas - 1)
        return backlog.free_at - situation.traffic.speed.lead_s - turn_s

    def _takes(self, candidate: Candidate, situation: Situation) -> bool:
        rank = candidate.rank
        if rank in situation.held_ahead_s:
            return False
        missing = candidate.prompt.length - candidate.cached_tokens
        batch = BATCH_TOKENS if missing <= _SHORT_TOKENS else _SMALL_BATCH_TOKENS
        fits = rank.state.backlog.pending_tokens + missing <= batch
        return fits or self._opens_at(rank, situation) <= situation.now

    def _book(self, job: Job, offer: Offer, prefill: Candidate, situation: Situation) -> Booking:
        decision = self._scheduler.pair(job, offer, prefill, situation)
        if self._sheds and (reason := self.shedder.reason_against(decision, situation, not self.held)):
            raise self.shedder.refusal(reason, prefill.rank.state.backlog.wait(situation.now))
        return self._scheduler.commit(job, offer, decision, situation)

    def _reason_not_to_hold(
        self, ticket: Ticket, line: Line | None, situation: Situation
    ) -> tuple[str, float] | None:
        """With the wait that it would have had."""
        ahead = line.tickets[: line.place_of(ticket)] if line else []
        wait_s = sum([each.work_s for each in ahead]) / len(first_ranks(ticket.job, ticket.offer))
        wait_s += min([each.rank.state.backlog.wait(situation.now) for each in ticket.candidates])
        if self.held >= MAX_HELD:
            return "queue_full", wait_s
        is_late = situation.traffic.speed.is_learnt and self.shedder.would_miss(
            wait_s + ticket.work_s, situation
        )
        return ("ttft_target", wait_s) if is_late else None

    # The queue

    def _hold(self, ticket: Ticket, traffic: Traffic) -> None:
        line = self._lines.get(traffic) or self._lines.setdefault(traffic, Line())
        line.add(ticket)
        line.watch(ticket.job, ticket.offer, self._note_prefill_end)
        self.held += 1

    def _note_prefill_end(self) -> None:
        if self.held:
            self._on_change()

    def _walk(self, traffic: Traffic, line: Line, now: float) -> float:
        """Give each ticket its best rank, in order, while some rank could take one. Returns when to return."""
        situation = Situation(now, self._scheduler.ttft_target_s, traffic, 0.0)
        opening = {rank: self._opens_at(rank, situation) for rank in line.ranks}
        free = {rank: None for rank, opens_at in opening.items() if opens_at <= now}
        batching = {rank for rank in opening if rank.state.backlog.pending_tokens < BATCH_TOKENS}
        if free or batching:
            situation.utilisation = utilisation(list(opening), now)
            for ticket in line.tickets[:_WALK_DEPTH]:
                if now - ticket.ordered_at >= _REORDER_TARGETS * situation.ttft_target_s:
                    line.reorder(ticket, situation)
        passed: deque[Ticket] = deque()
        for ticket in line.tickets[: 2 * _WALK_DEPTH]:
            if not (free or (batching and len(passed) < _WALK_DEPTH)):
                break
            if (best := self._best_for(ticket, free, situation)) is None:
                continue
            rank = best.rank
            if self._takes(best, situation):
                self._send(ticket, best, "rank_free", situation)
                opening[rank] = self._opens_at(rank, situation)
                if opening[rank] > now:
                    free.pop(rank, None)
                continue
            _claim(best, situation)
            free.pop(rank, None)
            batching.discard(rank)
            passed.append(ticket)
        else:
            if free and len(line.tickets) > len(passed):
                # Those further back may want the free ranks, so the front must not stand in their way.
                for ticket in islice(passed, max(0, len(passed) - _WALK_DEPTH)):
                    self._force(ticket, "passed_over", now)
                return now
        return min([opens_at for opens_at in opening.values() if opens_at > now], default=math.inf)

    def _best_for(self, ticket: Ticket, free: dict[Rank, None], situation: Situation) -> Candidate | None:
        """None if it can no longer be served."""
        job = ticket.job
        try:
            if (offer := ticket.find_offer()) is not ticket.offer:
                ticket.offer, ticket.candidates = offer, self._scheduler.candidates(job, offer, situation)
        except ApiError as error:
            self._settle(ticket, error, "no_worker", situation.now)
            return None
        situation.age_s = situation.now - ticket.arrived_at
        if not self._may_hold(job, offer, situation):
            self._force(ticket, "fleet_changed", situation.now)
            return None
        ticket.refresh()
        candidates = ticket.candidates
        if len(ranks := first_ranks(job, offer)) > SMALL_FLEET:
            # Its shortlist dates from its arrival, when other ranks were the lightest.
            known = {each.rank for each in candidates}
            candidates = candidates + [
                Candidate(rank, prompt, rank.worker.spec.role is not Role.PREFILL)
                for rank in islice(free, _FREE_RANKS_TRIED)
                if rank not in known and rank in ranks and (prompt := job.prompts.get(rank.state.engine))
            ]
        return self._scheduler.choose(candidates, situation)

    def _sweep(self, now: float) -> None:
        target_s = self._scheduler.ttft_target_s
        for traffic, line in list(self._lines.items()):
            if self._sheds:
                counts_work = traffic.speed.is_learnt
                for ticket in [
                    t for t in line.tickets if now - t.arrived_at + counts_work * t.work_s > target_s
                ]:
                    self._settle(
                        ticket, self.shedder.refusal("ttft_target", now - ticket.arrived_at), "shed", now
                    )
            else:
                since = now - LONGEST_HOLD_TARGETS * target_s
                for ticket in [each for each in line.tickets if each.arrived_at <= since][:_WALK_DEPTH]:
                    self._force(ticket, "held_too_long", now)
                    self._sweep_at = now

    def _make_room(self, now: float) -> None:
        longest = max(self._lines.values(), key=lambda line: len(line.tickets))
        self._force(longest.tickets[0], "queue_full", now)

    def _force(self, ticket: Ticket, why: str, now: float) -> None:
        """Let it wait in an engine instead."""
        scheduler = self._scheduler
        try:
            ticket.offer = offer = ticket.find_offer()
            situation = scheduler.situation(ticket.job, offer, now)
            situation.age_s = now - ticket.arrived_at
            best = scheduler.choose(scheduler.candidates(ticket.job, offer, situation), situation)
        except ApiError as error:
            self._settle(ticket, error, "no_worker", now)
        else:
            self._send(ticket, best, why, situation)

    def _send(self, ticket: Ticket, prefill: Candidate, why: str, situation: Situation) -> None:
        try:
            booking = self._book(ticket.job, ticket.offer, prefill, situation)
        except ApiError as error:
            self._settle(ticket, error, "shed", situation.now)
        else:
            self._settle(ticket, booking, why, situation.now)

    def _settle(self, ticket: Ticket, result: Booking | ApiError, why: str, now: float) -> None:
        self._end_hold(ticket, why, now)
        ticket.on_result(result)

    def _end_hold(self, ticket: Ticket, why: str, now: float) -> None:
        assert ticket.line
        ticket.line.remove(ticket)
        self._lines = {traffic: line for traffic, line in self._lines.items() if line.tickets}
        self.held -= 1
        self.holds[why] += 1
        self.held_s += now - ticket.arrived_at


_HOLD_UNSPLIT = True


def _claim(candidate: Candidate, situation: Situation) -> None:
    ahead_s, rank = situation.held_ahead_s, candidate.rank
    ahead_s[rank] = ahead_s.get(rank, 0.0) + situation.traffic.speed.scale_of(rank) * candidate.reference_s


def _ignore(result: Booking | ApiError) -> None:
    pass
