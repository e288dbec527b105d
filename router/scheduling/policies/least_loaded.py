"""A baseline: the rank with the fewest requests in flight, and among equals each in turn."""

from collections.abc import Sequence

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext


def choose_prefill(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    for candidate in candidates:
        candidate.cost = candidate.rank.state.load.ledger.requests
        candidate.terms = {"requests": candidate.cost}
    return min(candidates, key=lambda candidate: (candidate.cost, candidate.rank.last_turn))


choose_decode = choose_prefill
