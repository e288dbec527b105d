"""Holds requests until the rank that suits them is about to be free. It does no I/O, and is handed its time.

Call `advance` at `wake_at`, and soon after `on_change`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from router.errors import ApiError
from router.scheduling.booking import Booking, Decision, Job
from router.scheduling.candidates import Candidate, Situation, Traffic
from router.scheduling.free_ranks import Openings, can_take, claim
from router.scheduling.load import utilisation
from router.scheduling.queue import Line, Ticket
from router.scheduling.scheduler import Scheduler
from router.scheduling.shedding import Refusal, against_holding, against_sending
from router.workers.catalog import Offer

MAX_HELD = 4096
LONGEST_HOLD_TARGETS = 8
WALK_DEPTH = 64
_PASSED_FOR_A_BATCH = 2
_SWEEP_TARGETS = 0.05
_FORCED_AT_ONCE = 4


@dataclass(slots=True)
class Forecast:
    decision: Decision
    action: Literal["send", "hold", "shed"]
    priority: int
    requests_ahead: int
    lead_s: float


class Dispatcher:
    def __init__(self, scheduler: Scheduler, shed: bool, on_change: Callable[[], None]) -> None:
        self.wake_at = math.inf
        self.held = 0
        self.held_s = 0.0
        self.holds: Counter[str] = Counter()
        """Holds that have ended, by how."""
        self.shed: Counter[str] = Counter()
        self._scheduler = scheduler
        self._sheds = shed
        self._on_change = on_change
        self._lines: dict[Traffic, Line] = {}
        self._sweep_at = 0.0

    def submit(self, job: Job, find_offer: Callable[[], Offer], now: float) -> Booking | Ticket:
        """A ticket's `on_result` is called later, unless it is withdrawn. Raises ApiError to refuse."""
        scheduler, offer = self._scheduler, find_offer()
        situation = scheduler.situation(job, offer, now)
        candidates = scheduler.candidates(job, offer, situation)
        line, may_hold = self._lines.get(situation.traffic), self._may_hold(job, offer, situation)
        if line is None or not may_hold:
            best = scheduler.choose(candidates, situation)
            if not may_hold or can_take(best, situation):
                return self._book(job, offer, best, situation)
        if scheduler.may_bypass:
            best = scheduler.choose(candidates, situation)
            if scheduler.pair(job, offer, best, situation).prefill is not best:
                return self._book(job, offer, best, situation)
        ticket = Ticket(job, find_offer, offer, candidates, now)
        ticket.take_order(situation)
        if refusal := self._against_holding(ticket, line, situation):
            raise self._refuse(refusal)
        if self.held >= MAX_HELD:
            longest = max(self._lines.values(), key=lambda each: len(each.tickets))
            self._force(longest.tickets[0], "queue_full", now)
        line = self._lines.setdefault(situation.traffic, line or Line(self._note_change))
        line.add(ticket)
        line.watch(job, offer)
        self.held += 1
        self._on_change()
        return ticket

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """Its client has left. Safe to repeat."""
        if ticket.line:
            self._end_hold(ticket, "client_left", now)
            self._note_change()

    def follow_fleet(self, now: float) -> None:
        """Workers have come or gone. A ticket's candidates are renewed only when its turn comes."""
        for line in list(self._lines.values()):
            line.forget_ranks()
            for ticket in list(line.tickets):
                try:
                    line.watch(ticket.job, ticket.find_offer())
                except ApiError as error:
                    self._settle(ticket, error, "no_worker", now)
        self._note_change()

    def advance(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_TARGETS * self._scheduler.ttft_target_s
            self._sweep(now)
        wake_at = min([self._sweep_at, *(self._walk(*each, now) for each in list(self._lines.items()))])
        self.wake_at = wake_at if self.held else math.inf

    def forecast(self, job: Job, offer: Offer, now: float) -> Forecast:
        """What `submit` would do. It books nothing."""
        scheduler = self._scheduler
        situation = scheduler.situation(job, offer, now)
        ticket = Ticket(job, lambda: offer, offer, scheduler.candidates(job, offer, situation), now)
        ticket.take_order(situation)
        may_hold = self._may_hold(job, offer, situation)
        line = self._lines.get(situation.traffic) if may_hold else None
        ahead = line.ahead_of(ticket) if line else []
        for earlier in ahead[:WALK_DEPTH]:
            earlier.refresh()
            claim(scheduler.choose(earlier.candidates, situation), situation)
        decision = scheduler.explain(job, offer, situation)
        action: Literal["send", "hold", "shed"]
        if may_hold and not can_take(decision.prefill, situation):
            action = "shed" if self._against_holding(ticket, line, situation) else "hold"
        else:
            action = "shed" if self._sheds and against_sending(decision, line is None, situation) else "send"
        return Forecast(decision, action, job.priority, len(ahead), situation.traffic.speed.lead_s)

    def _may_hold(self, job: Job, offer: Offer, situation: Situation) -> bool:
        if not self._scheduler.weighs_cache_and_wait:
            return False
        if offer.unsplit:
            # Only a stream shows when an unsplit worker's prefill ends.
            return job.is_streamed and (situation.traffic.speed.is_learnt or self._sheds)
        return job.can_split and bool(offer.prefill)

    def _against_holding(self, ticket: Ticket, line: Line | None, situation: Situation) -> Refusal | None:
        if not self._sheds:
            return None
        return against_holding(
            ticket, line.ahead_of(ticket) if line else [], self.held >= MAX_HELD, situation
        )

    def _book(self, job: Job, offer: Offer, prefill: Candidate, situation: Situation) -> Booking:
        decision = self._scheduler.pair(job, offer, prefill, situation)
        if self._sheds and (
            refusal := against_sending(decision, situation.traffic not in self._lines, situation)
        ):
            raise self._refuse(refusal)
        return self._scheduler.commit(job, offer, decision, situation)

    def _refuse(self, refusal: Refusal) -> ApiError:
        self.shed[refusal.reason] += 1
        return refusal.as_error()

    def _note_change(self) -> None:
        if self.held:
            self._on_change()

    def _walk(self, traffic: Traffic, line: Line, now: float) -> float:
        """Give each ticket its best rank, in order, while some rank is open. Returns when to repeat."""
        scheduler, ranks = self._scheduler, list(line.ranks)
        situation = Situation(
            now, scheduler.ttft_target_s, traffic, utilisation(ranks, now), scheduler.replicas
        )
        openings = Openings(ranks, situation)
        if openings.free:
            line.reorder_front(WALK_DEPTH, situation)
        passed: list[Ticket] = []
        for ticket in line.tickets[:WALK_DEPTH]:
            if not (openings.free or (openings.batching and len(passed) < _PASSED_FOR_A_BATCH)):
                return openings.next_at
            if not self._follows_offer(ticket, situation):
                continue
            situation.age_s = now - ticket.arrived_at
            best = scheduler.choose(line.candidates_of(ticket, openings.free), situation)
            if can_take(best, situation):
                self._send(ticket, best, "rank_free", situation)
                openings.note_sent(best.rank)
            else:
                claim(best, situation)
                openings.note_claimed(best.rank)
                passed.append(ticket)
        if not openings.free or len(line.tickets) == len(passed):
            return openings.next_at
        # Those further back may want the free ranks, so the front must not stand in their way.
        for ticket in passed[: max(0, len(passed) - WALK_DEPTH * 7 // 8)]:
            self._force(ticket, "in_the_way", now)
        return now

    def _follows_offer(self, ticket: Ticket, situation: Situation) -> bool:
        """False if a change in the fleet has ended its hold."""
        try:
            if (offer := ticket.find_offer()) is ticket.offer:
                return True
            ticket.offer, ticket.candidates = offer, self._scheduler.candidates(ticket.job, offer, situation)
        except ApiError as error:
            self._settle(ticket, error, "no_worker", situation.now)
            return False
        if not self._may_hold(ticket.job, offer, situation):
            self._force(ticket, "fleet_changed", situation.now)
        return ticket.line is not None

    def _sweep(self, now: float) -> None:
        """End the holds that have lasted too long."""
        target_s = self._scheduler.ttft_target_s
        for traffic, line in list(self._lines.items()):
            if self._sheds:
                for ticket in list(line.tickets):
                    age_s = now - ticket.arrived_at
                    if age_s + ticket.work_s * traffic.speed.is_learnt > target_s:
                        self._settle(ticket, self._refuse(Refusal("ttft_target", age_s)), "shed", now)
            else:
                since = now - LONGEST_HOLD_TARGETS * target_s
                overdue = [each for each in line.tickets if each.arrived_at <= since]
                for ticket in overdue[:_FORCED_AT_ONCE]:
                    self._force(ticket, "held_too_long", now)
                if len(overdue) > _FORCED_AT_ONCE:
                    self._sweep_at = now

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
            self._settle(ticket, error, "shed" if error.status == 429 else "no_worker", situation.now)
        else:
            self._settle(ticket, booking, why, situation.now)

    def _settle(self, ticket: Ticket, result: Booking | ApiError, why: str, now: float) -> None:
        self._end_hold(ticket, why, now)
        ticket.on_result(result)

    def _end_hold(self, ticket: Ticket, why: str, now: float) -> None:
        if line := ticket.line:
            line.remove(ticket)
            if not line.tickets:
                self._lines = {traffic: each for traffic, each in self._lines.items() if each is not line}
        self.held -= 1
        self.holds[why] += 1
        self.held_s += now - ticket.arrived_at
