"""The requests that a part of a large fleet would get, if each request went to its prefix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from kvrouter.simulator.workloads.request import Request
from kvrouter.simulator.workloads.workload import Workload

# A prefix with more than this share of the part's requests would be copied all over the fleet.
_LARGEST_GROUP = 0.02


@dataclass(frozen=True, kw_only=True)
class Listed(Workload):
    kept: tuple[Request, ...]

    @property
    def mean_rate(self) -> float:
        return len(self.kept) / max(self.kept[-1].arrival_s, 1e-9)

    @property
    def length(self) -> int:
        return len(self.kept)

    def requests(self, seed: int, stage: int = 0) -> Iterator[Request]:
        return iter(self.kept)


def thinned(requests: Sequence[Request], share: float, seed: int) -> Listed:
    """Requests with a common prefix are kept or left together, so that the part has the whole's hit rate."""
    wanted = max(1, round(share * len(requests)))
    groups = list(_groups(requests, max(_LARGEST_GROUP * wanted, 16)))
    Random(seed).shuffle(groups)
    kept = [place for group in groups for place in group][:wanted]
    return Listed(kept=tuple(requests[place] for place in sorted(kept)))


def _groups(requests: Sequence[Request], largest: float) -> Iterator[list[int]]:
    pending = [(list(range(len(requests))), 0)]
    while pending:
        places, depth = pending.pop()
        if len(places) <= largest:
            yield places
            continue
        by_segment = defaultdict(list)
        for place in places:
            if depth < len(segments := requests[place].segments):
                by_segment[segments[depth].key].append(place)
            else:
                yield [place]
        pending += [(group, depth + 1) for group in by_segment.values()]
