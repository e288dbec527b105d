"""Cuts a large fleet down to the ranks that could win, with one lookup in each rank's index.

A rank that is busier than a similar one can win only by caching more of the prompt.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt, stride_of

SMALL_FLEET = 16
"""Up to this many ranks, every one is a candidate."""
# These are always kept, so that the policy has ties to choose from and ranks to copy a prefix to.
_LEAST_LOADED = 4


def shortlist(
    ranks: Sequence[Rank],
    prompts: Mapping[str, Prompt],
    is_whole: bool,
    load: Callable[[Rank], float | tuple[float, float]],
    group_of: Callable[[Rank], Hashable],
) -> list[Candidate]:
    """The least loaded ranks, and each that caches more than every less loaded rank of its group.

    `group_of` separates ranks whose loads cannot be compared, such as those of different speed.
    """
    found: list[Candidate] = []
    # By group: the most credit so far, and the block keys that would beat it. None can beat a full hit.
    best: dict[Hashable, tuple[float, list[int]]] = {}
    for rank in sorted(ranks, key=load):
        state, engine = rank.state, rank.worker.facts.kind
        group = engine, state.index.geometry.block_size, group_of(rank)
        credit, needed = best.get(group) or (-1.0, [])
        is_always_kept = credit < 0 or len(found) < _LEAST_LOADED
        could_beat = needed and (
            needed[-1] in state.index.tree
            or state.index.provisional.depth(needed, len(needed)) == len(needed)
            or not state.index.has_live_events
        )
        if (is_always_kept or could_beat) and (prompt := prompts.get(engine)):
            candidate, size = Candidate(rank, prompt, is_whole), state.index.block_size
            if candidate.credit > credit:
                depth = int(candidate.credit) // stride_of(size)
                can_be_beaten = depth < prompt.hit_limit(size)
                best[group] = candidate.credit, prompt.keys(size)[: depth + 1] if can_be_beaten else []
            if is_always_kept or candidate.credit > credit:
                found.append(candidate)
    return found
