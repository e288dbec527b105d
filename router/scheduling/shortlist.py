"""Cuts a large fleet down to the ranks that could win, with one look at each cache."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt, stride_of

SMALL_FLEET = 16
_LIGHTEST = 4


def shortlist(
    ranks: Sequence[Rank],
    prompts: Mapping[str, Prompt],
    is_whole: bool,
    load: Callable[[Rank], float],
    kind: Callable[[Rank], Hashable],
) -> list[Candidate]:
    """The few lightest ranks, and each that holds more of the prompt than every lighter rank of its kind."""
    found: list[Candidate] = []
    # The most credit so far, and the keys that a rank must have to beat it, if it can be beaten.
    best: dict[Hashable, tuple[float, list[int]]] = {}
    for rank in sorted(ranks, key=load):
        state, engine = rank.state, rank.worker.facts.kind
        group = engine, state.index.geometry.block_size, kind(rank)
        credit, needed = best.get(group) or (-1.0, [])
        is_wanted = credit < 0 or len(found) < _LIGHTEST
        could_beat = needed and (
            needed[-1] in state.index.tree
            or state.index.provisional.depth(needed, len(needed)) == len(needed)
            or not state.index.has_live_events
        )
        if (is_wanted or could_beat) and (prompt := prompts.get(engine)):
            candidate, size = Candidate(rank, prompt, is_whole), state.index.block_size
            if candidate.credit > credit:
                depth = int(candidate.credit) // stride_of(size)
                can_be_beaten = depth < prompt.hit_limit(size)
                best[group] = candidate.credit, prompt.keys(size)[: depth + 1] if can_be_beaten else []
            if is_wanted or candidate.credit > credit:
                found.append(candidate)
    return found
