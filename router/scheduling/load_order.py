"""Keeps a large fleet's ranks in order of load, as requests come and go and time passes."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from heapq import heappop, heappush

from kvrouter.router.scheduling.load import GAP_WEIGHT
from kvrouter.router.scheduling.load_changes import LoadChanges
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank

# So few ranks are quicker to sort than to find in the order.
_FEW = 12
# Caches count as alike within about a fifth.
_CAPACITY_CLASSES_PER_DOUBLING = 4

Place = tuple[float, int, int, Rank]
"""A rank's load in seconds, its last turn, its bit, and the rank. The lightest sorts first."""


class Leg(Enum):
    """What the ranks are wanted for, which decides what counts as their load."""

    PREFILL = auto()
    DECODE = auto()
    WHOLE = auto()


class Group:
    """Ranks whose loads can be compared: they have the same keys, and about the same speed or cache.

    The wait for a rank falls by a second each second, or stays, or rises as fast once the rank is overdue.
    Ranks with the same slope keep their order, so each slope has a list, sorted by the load at time 0.
    """

    def __init__(self) -> None:
        self.mask = 0
        self._by_slope: dict[int, list[Place]] = {-1: [], 0: [], 1: []}
        self._by_bit: dict[int, tuple[int, Place]] = {}

    def add(self, slope: int, place: Place) -> None:
        insort(self._by_slope[slope], place)
        self._by_bit[place[2].bit_length()] = slope, place
        self.mask |= place[2]

    def remove(self, bit: int) -> None:
        slope, place = self._by_bit.pop(bit.bit_length())
        places = self._by_slope[slope]
        del places[bisect_left(places, place)]
        self.mask ^= bit

    def lightest(self, among: int, count: int, now: float) -> list[Place]:
        """`among` must be a part of `mask`."""
        found = []
        if among.bit_count() <= _FEW:
            while among:
                slope, (load, turn, bit, rank) = self._by_bit[among.bit_length()]
                found.append((load + slope * now, turn, bit, rank))
                among ^= bit
        else:
            for slope, places in self._by_slope.items():
                enough = len(found) + count
                for load, turn, bit, rank in places:
                    if bit & among:
                        found.append((load + slope * now, turn, bit, rank))
                        if len(found) == enough:
                            break
        found.sort()
        return found[:count]


class LoadOrder:
    """A rank moves when a request begins or ends on it. What else changes slowly waits for `rebuild`."""

    def __init__(self, leg: Leg, speed: SpeedModel, changes: LoadChanges, now: float) -> None:
        self.bits: dict[Rank, int] = {}
        self._leg = leg
        self._speed = speed
        self._changes = changes
        self.rebuild(now)

    def rebuild(self, now: float) -> None:
        """Takes up the replies' growth, and what has been learnt of the speeds."""
        speed = self._speed
        steps = 2 * speed.reply_tokens.value  # As in `crowding_s`.
        weight = {Leg.PREFILL: 0.0, Leg.DECODE: steps, Leg.WHOLE: GAP_WEIGHT * steps}
        empty_step_s = speed.decode_step_s(0, 0)
        self._request_s = weight[self._leg] * (speed.decode_step_s(1, 0) - empty_step_s)
        self._context_token_s = weight[self._leg] * (speed.decode_step_s(0, 1) - empty_step_s)
        self.built_at = now
        self.groups: defaultdict[Hashable, Group] = defaultdict(Group)
        self._group_of: dict[Rank, Group] = {}
        self._bends: list[tuple[float, int, Rank]] = []
        """A heap of the times at which a rank's wait stops falling."""
        self._seen_changes = self._changes.count
        self._place(self.bits, now)

    def add(self, bits: dict[Rank, int], now: float) -> None:
        self._changes.follow(bits)
        self.bits |= bits
        self._place(bits, now)

    def update(self, now: float) -> None:
        changed, self._seen_changes = self._changes.since(self._seen_changes), self._changes.count
        while self._bends and self._bends[0][0] <= now:
            changed.append(heappop(self._bends)[2])
        self._place(self.bits.keys() & changed, now)

    def _place(self, ranks: Iterable[Rank], now: float) -> None:
        prefills, decodes = self._leg is not Leg.DECODE, self._leg is not Leg.PREFILL
        for rank in ranks:
            bit, load, index = self.bits[rank], rank.state.load, rank.state.index
            if group := self._group_of.get(rank):
                group.remove(bit)
            slope, load_s, until = load.backlog.wait_line(now)
            if slope < 0:
                heappush(self._bends, (until, bit, rank))
            if prefills:
                size_class = self._speed.speed_class(rank)
            else:
                size_class = round(_CAPACITY_CLASSES_PER_DOUBLING * math.log2(index.capacity_tokens or 1))
            if decodes:
                load_s += self._request_s * load.ledger.requests + self._context_token_s * load.context_tokens
            group = self._group_of[rank] = self.groups[rank.worker.facts.kind, index.block_size, size_class]
            group.add(slope, (load_s, rank.last_turn, bit, rank))
