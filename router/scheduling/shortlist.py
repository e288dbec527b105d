"""Cuts a large fleet down to the ranks that could win, in a time that does not depend on its size.

A rank that is busier than a similar one can win only by caching more of the prompt. So the search takes the
lightest ranks, then the lightest of those that hold more than they do, and so on.
"""

from collections.abc import Collection, Iterator, Mapping

from kvrouter.events.types import DEVICE, Tier
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.load_changes import LoadChanges
from kvrouter.router.scheduling.load_order import Group, Leg, LoadOrder
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.holders import Holders
from kvrouter.state.index.keys import Prompt

# These are always kept, so that the policy has ties to choose from and ranks to copy a prefix to.
_LIGHTEST = 4
_MAX_HOLDERS_TRIED = 24
_REBUILD_EVERY_S = 0.5
_SWEEP_STEPS_PER_TICK = 8
_MAX_LISTS = 256


class Shortlists:
    def __init__(self, changes: LoadChanges) -> None:
        self._changes = changes
        self._holders = Holders()
        self._listed: set[Rank] = set()
        self._orders: dict[tuple[SpeedModel, Role, Leg], LoadOrder] = {}
        self._lists: dict[tuple[int, SpeedModel, Leg], tuple[list[Rank], LoadOrder, int]] = {}
        """By the id of a pool's list, which is kept so that its id is not reused. The last is its mask."""

    def candidates(
        self, ranks: list[Rank], leg: Leg, prompts: Mapping[str, Prompt], speed: SpeedModel, now: float
    ) -> list[Candidate]:
        """`ranks` is one of a pool's lists, all of which have one role."""
        _, order, usable = self._lists.get((id(ranks), speed, leg)) or self._add(ranks, leg, speed, now)
        self._holders.catch_up(1)
        order.update(now)
        groups = [
            (group, among, group.lightest(among, _LIGHTEST, now))
            for group in order.groups.values()
            if (among := group.mask & usable)
        ]
        heaviest = sorted([place for _, _, places in groups for place in places])[:_LIGHTEST][-1]
        found: list[Candidate] = []
        for group, among, places in groups:
            if prompt := prompts.get(places[0][3].worker.facts.kind):
                kept: list[Candidate] = []
                for place in places:
                    if place <= heaviest or not kept:
                        kept.append(Candidate(place[3], prompt, leg is Leg.WHOLE))
                        among ^= place[2]
                found += kept
                found += _holding_more(kept, among, group, self._holders, now)
        return found

    def tick(self, now: float) -> None:
        self._holders.catch_up(_SWEEP_STEPS_PER_TICK)
        if due := [each for each in self._orders.values() if now >= each.built_at + _REBUILD_EVERY_S]:
            min(due, key=lambda each: each.built_at).rebuild(now)

    def keep_only(self, ranks: Collection[Rank]) -> None:
        """The fleet has changed, and these are all of its ranks."""
        self._orders.clear()
        self._lists.clear()
        for rank in self._listed.difference(ranks):
            self._listed.remove(rank)
            self._holders.remove(rank.state.index)

    def _add(
        self, ranks: list[Rank], leg: Leg, speed: SpeedModel, now: float
    ) -> tuple[list[Rank], LoadOrder, int]:
        role = ranks[0].worker.spec.role
        if (order := self._orders.get((speed, role, leg))) is None:
            order = self._orders[speed, role, leg] = LoadOrder(leg, speed, self._changes, now)
        new = {rank: self._holders.add(rank.state.index) for rank in ranks if rank not in order.bits}
        self._listed.update(new)
        order.add(new, now)
        if len(self._lists) >= _MAX_LISTS:
            self._lists.clear()
        known = self._lists[id(ranks), speed, leg] = (
            ranks,
            order,
            sum(map(order.bits.__getitem__, ranks)),
        )
        return known


def _holding_more(
    lightest: list[Candidate], among: int, group: Group, holders: Holders, now: float
) -> Iterator[Candidate]:
    """Each rank of `among` that caches more than every lighter one."""
    first = lightest[0]
    search = first.prompt.search(first.rank.state.index.block_size)
    stride, latest = search.stride, lightest
    credit, on_device, above_storage, cached = 0.0, 0, 0, 0
    for _ in range(_MAX_HOLDERS_TRIED):
        for each in latest:
            # A prompt that was just sent counts as being on the device.
            fast = each.cached_tokens if each.credit == each.cached_tokens else each.match.device
            on_device, above_storage = max(on_device, fast), max(above_storage, fast + each.match.host)
            credit, cached = max(credit, each.credit), max(cached, each.cached_tokens)
        better = holders.of(search, cached // stride)
        if on_device < cached:  # A rank can also win by having fewer blocks in a faster tier.
            faster = holders.of(search, on_device // stride, DEVICE)
            faster |= holders.of(search, above_storage // stride, Tier.HOST)
            better |= faster & holders.of(search, int(credit) // stride)
        if not (better := better & among):
            return
        [(_, _, bit, rank)] = group.lightest(better, 1, now)
        among ^= bit
        latest = [Candidate(rank, first.prompt, first.is_whole)]
        if latest[0].credit > credit:
            yield latest[0]
