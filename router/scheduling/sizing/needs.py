"""The fewest ranks of each role with which the queueing model meets the targets, and what limits them."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, TypeVar

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.sizing.demand import Prompts
from kvrouter.router.scheduling.sizing.queueing import USABLE_CACHE, Cache, QueueingModel, hit_rate

LATE_SHARE = 0.1
"""The share of requests that may miss a target."""
MOST_RANKS = 16_384
_LEAST_RANKS = 0.25
# Some prompts are too long for the target on any fleet. This part of the allowed share is kept for others.
_AVOIDABLE_PART = 0.4
# The gap fails far more abruptly than the first token does, so a split fleet leaves it little of the share.
_DECODE_LATE_SHARE = 0.02
# The cache binds if twice as much on each rank would bring the need down to this share.
_NEED_WITH_TWICE_THE_CACHE = 0.85
# Routing keeps conversations on prefill ranks only if the decode ranks have clearly less cache.
_DECODE_SIDE_SHARE = 0.7
# If this share of turns needs no hand-off, a split fleet whose decode caches are full works as if unsplit.
_MOSTLY_ALONE = 0.7
# The division then matters little, so it is fixed. That keeps both figures steady.
_PREFILL_PART = 0.2
# Moving the conversations to the other side costs their caches, so it must save more than a little.
_WORTH_MOVING = 0.9

Result = TypeVar("Result")
Steps = Generator[None, None, Result]


class Limit(StrEnum):
    PREFILL = auto()
    DECODE = auto()
    CACHE = auto()


class Need(NamedTuple):
    ranks: float
    limit: Limit
    hit_rate: float | None = None
    """Expected of the prompts that the role prefills."""


Needs = dict[Role, Need]


class Present(NamedTuple):
    ranks: int
    cache: Cache
    serves_whole: bool
    """They can serve a request without a hand-off."""


@dataclass
class Sizer:
    model: QueueingModel
    present: Mapping[Role, Present]
    conversation_tokens: float
    """What the caches must hold for no conversation to wait for room."""
    may_bypass: bool

    def needs(self) -> Steps[Needs]:
        """If unsplit workers serve beside split ones, each kind keeps the share that it can carry now."""
        present = self.present
        if not self.model.demand.rate:
            return {
                role: Need(0.0, Limit.DECODE if role is Role.DECODE else Limit.PREFILL) for role in present
            }
        kinds: list[Needs] = []
        if Role.PREFILL in present and Role.DECODE in present:
            kinds.append((yield from self._split()))
        for role in present.keys() - (kinds[0] if kinds else ()):
            kinds.append({role: (yield from self._unsplit(present[role].cache))})
        carried = [min(present[role].ranks / need.ranks for role, need in kind.items()) for kind in kinds]
        return {
            role: need._replace(ranks=need.ranks * share / sum(carried))
            for kind, share in zip(kinds, carried, strict=True)
            for role, need in kind.items()
        }

    def unreachable_share(self) -> float:
        """The requests whose first token would be late even on an idle fleet with an endless cache."""
        model = self.model
        return model.first_tokens(MOST_RANKS, model.demand.prompts((1, math.inf)), is_split=False).late_share

    def _unsplit(self, cache: Cache) -> Steps[Need]:
        model = self.model

        def late_share(ranks: float, cache: Cache) -> float:
            prompts = model.prompts(ranks, cache)
            first_tokens = model.first_tokens(ranks, prompts, is_split=False)
            return first_tokens.late_share + model.gaps(ranks, cache, prompts).late_share

        ranks, lacks_cache = yield from _fewest(late_share, LATE_SHARE, cache)
        prompts = model.prompts(ranks, cache)
        prefilling = model.first_tokens(ranks, prompts, is_split=False).busy_share
        busiest = Limit.PREFILL if prefilling > model.gaps(ranks, cache, prompts).busy_share else Limit.DECODE
        return Need(ranks, Limit.CACHE if lacks_cache else busiest, hit_rate(prompts))

    def _split(self) -> Steps[Needs]:
        """Conversations live on one side, so that side's caches must hold them all."""
        first, second = self.present[Role.PREFILL], self.present[Role.DECODE]
        prefill, decode = (yield from self._prefill(1.0)), (yield from self._decode([]))
        plain, wanted = {Role.PREFILL: prefill, Role.DECODE: decode}, self.conversation_tokens / USABLE_CACHE
        if math.isinf(first.cache.all_tiers + second.cache.all_tiers):
            return plain
        if not (self.may_bypass and second.serves_whole):
            return plain | {Role.PREFILL: self._holding(prefill, wanted)}
        if decode.ranks * second.cache.all_tiers >= wanted:
            return plain
        beyond_decode = math.ceil(decode.ranks) * second.cache.all_tiers / _DECODE_SIDE_SHARE
        on_prefill = plain | {Role.PREFILL: self._holding(prefill, max(wanted, beyond_decode))}
        on_decode = yield from self._on_decode(max(decode.ranks, wanted / second.cache.all_tiers))
        is_on_prefill = (
            second.ranks * second.cache.all_tiers < _DECODE_SIDE_SHARE * first.ranks * first.cache.all_tiers
        )
        now, other = (on_prefill, on_decode) if is_on_prefill else (on_decode, on_prefill)
        return other if _total(other) < _WORTH_MOVING * _total(now) else now

    def _holding(self, prefill: Need, tokens: float) -> Need:
        cache = self.present[Role.PREFILL].cache
        if (ranks := tokens / cache.all_tiers) <= prefill.ranks:
            return prefill
        return Need(ranks, Limit.CACHE, hit_rate(self.model.prompts(ranks, cache)))

    def _on_decode(self, ranks: float) -> Steps[Needs]:
        """A decode rank serves a turn alone if the stall costs less than computing the whole prompt again."""
        model, cache = self.model, self.present[Role.DECODE].cache
        prefill_s, stall_factor = model.costs.prefill_s, model.gaps(ranks, cache, []).stall_factor
        alone = [
            each
            for each in model.prompts(ranks, cache)
            if stall_factor * prefill_s(each.cached, each.missing) < prefill_s(0, each.cached + each.missing)
        ]
        alone_share = min(1.0, sum([each.rate for each in alone]) / model.demand.rate)
        if self.present[Role.PREFILL].serves_whole and alone_share > _MOSTLY_ALONE:
            whole = yield from self._unsplit(cache)
            first = whole._replace(ranks=_PREFILL_PART * whole.ranks)
            # What rounding adds to the prefill side holds conversations too.
            rest = max(whole.ranks - math.ceil(first.ranks), whole.ranks / 2)
            return {Role.PREFILL: first, Role.DECODE: Need(rest, whole.limit)}
        prefill = yield from self._prefill(1 - alone_share)
        decode = yield from self._decode(alone)
        return {Role.PREFILL: prefill, Role.DECODE: max(decode, Need(ranks, Limit.CACHE))}

    def _prefill(self, share: float) -> Steps[Need]:
        model, cache = self.model, self.present[Role.PREFILL].cache

        def late_share(ranks: float, cache: Cache) -> float:
            prompts = [Prompts(share * rate, *sizes) for rate, *sizes in model.prompts(ranks, cache)]
            return model.first_tokens(ranks, prompts, is_split=True).late_share

        ranks, lacks_cache = yield from _fewest(late_share, LATE_SHARE - _DECODE_LATE_SHARE, cache)
        return Need(
            ranks, Limit.CACHE if lacks_cache else Limit.PREFILL, hit_rate(model.prompts(ranks, cache))
        )

    def _decode(self, alone: list[Prompts]) -> Steps[Need]:
        def late_share(ranks: float, cache: Cache) -> float:
            return self.model.gaps(ranks, cache, alone).late_share

        ranks, lacks_cache = yield from _fewest(
            late_share, _DECODE_LATE_SHARE, self.present[Role.DECODE].cache
        )
        return Need(ranks, Limit.CACHE if lacks_cache else Limit.DECODE)


def _total(needs: Needs) -> float:
    return sum([max(1.0, each.ranks) for each in needs.values()])


def _fewest(
    late_share: Callable[[float, Cache], float], allowed: float, cache: Cache
) -> Steps[tuple[float, bool]]:
    """The ranks, and whether the cache binds."""
    allowed = max(allowed, late_share(MOST_RANKS, cache) + _AVOIDABLE_PART * allowed)
    low, high = _LEAST_RANKS, float(MOST_RANKS)
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if late_share(middle, cache) <= allowed else (middle, high)
        yield
    doubled = Cache(2 * cache.device, 2 * cache.all_tiers)
    return high, high > 1 and late_share(_NEED_WITH_TWICE_THE_CACHE * high, doubled) <= allowed
