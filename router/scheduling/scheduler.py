"""Finds the candidates for a request, lets the policy choose, and books the choice. It does no I/O."""

from collections import Counter
from collections.abc import Collection
from importlib import import_module
from typing import cast

from router.errors import ApiError
from router.scheduling import policies
from router.scheduling.booking import Booking, Decision, Job
from router.scheduling.candidates import Candidate, Policy, Situation, Traffic
from router.workers.catalog import Offer
from router.workers.worker import Rank


class Scheduler:
    def __init__(self, policy: str | Policy, ttft_target_s: float) -> None:
        self.traffic: dict[str, Traffic] = {}
        self.bypasses: Counter[str] = Counter()
        """Requests that a decode worker served alone, by reason."""
        if isinstance(policy, str):
            policy = cast(Policy, import_module(f"{policies.__name__}.{policy}"))
        self._policy = policy
        self._ttft_target_s = ttft_target_s
        self._turn = 0
        self._unstreamed: set[Booking] = set()

    def decide(self, job: Job, offer: Offer, now: float) -> Decision:
        """Books nothing. Raises ApiError if no rank can take the request."""
        first = _candidates(job, offer.unsplit, is_whole=True)
        if job.can_split:
            first += _candidates(job, offer.prefill)
        first = first or _candidates(job, offer.standalone, is_whole=True)
        if not first:
            raise ApiError(503, "no_worker", "No ready worker can serve this request.")
        situation = Situation(now, self._ttft_target_s, self._traffic_of(first[0].rank))
        prefill = self._policy.choose_prefill(first, situation)
        if prefill.is_whole:
            return Decision(prefill, prefill, first)
        second = _candidates(job, offer.decode[offer.pairing(prefill.rank.worker)])
        return Decision(prefill, self._policy.choose_decode(second, situation), first + second)

    def book(self, job: Job, offer: Offer, now: float) -> Booking:
        decision = self.decide(job, offer, now)
        self._turn += 1
        for rank in {decision.prefill.rank, decision.decode.rank}:
            rank.routed_requests += 1
            rank.last_turn = self._turn
        if decision.prefill.is_whole and not offer.unsplit:
            self.bypasses["no_prefill_worker" if job.can_split else "cannot_split"] += 1
        traffic = self._traffic_of(decision.prefill.rank)
        traffic.popularity.add(decision.prefill.prompt)
        booking = Booking(job, decision, traffic.speed, now, self._unstreamed.discard)
        if not job.is_streamed:
            self._unstreamed.add(booking)
        return booking

    def tick(self, now: float, models: Collection[str]) -> None:
        for booking in self._unstreamed:
            booking.estimate_progress(now)
        for model in self.traffic.keys() - models:
            del self.traffic[model]

    def _traffic_of(self, rank: Rank) -> Traffic:
        model = rank.worker.facts.base_model
        if model not in self.traffic:
            self.traffic[model] = Traffic()
        return self.traffic[model]


def _candidates(job: Job, ranks: list[Rank], is_whole: bool = False) -> list[Candidate]:
    # A kind of engine that came up while the request was being tokenized has no prompt.
    return [
        Candidate(rank, prompt, is_whole) for rank in ranks if (prompt := job.prompts.get(rank.state.engine))
    ]
