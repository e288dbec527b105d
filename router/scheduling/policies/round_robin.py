"""A baseline: each rank in turn."""

from collections.abc import Sequence

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext


def choose_prefill(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    in_turn = sorted(candidates, key=lambda candidate: candidate.rank.last_turn)
    for place, candidate in enumerate(in_turn):
        candidate.cost = place
        candidate.terms = {"turns_ahead": place}
    return in_turn[0]


choose_decode = choose_prefill
