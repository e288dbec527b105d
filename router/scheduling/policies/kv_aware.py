"""The default policy: follow the cache, as far as load allows. The candidate with the lowest cost wins."""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import crowding_s, decode_drain_s, has_kv_room, interference_s
from kvrouter.router.scheduling.popularity import MIN_PREFIX_TOKENS
from kvrouter.router.scheduling.speed import PREFILL_DEADLINE_TARGETS, SpeedModel

WEIGHS_CACHE_AND_WAIT = True

# On a busy fleet a cache miss also delays other requests and evicts their blocks. So a second of prefill
# costs more than a second of waiting: by this much at full load, falling with the square of utilisation.
_WORK_PRICE_AT_FULL_LOAD = 20
# This must outweigh the work price, or requests would miss the target for the sake of a cache hit.
_MISSED_TARGET_PENALTY_TARGETS = 2

# The first rank to cache a system prompt would get all its traffic. So under light load a prefix with this
# many sharers is copied to a rank that has had less than this share of the holder's recent work.
_HOT_PREFIX_SHARERS = 8
_COPY_BELOW_WORK_SHARE = 0.5
# A larger copy evicts so much that only a prefix shared by most prompts is worth it.
_SMALL_COPY_TOKENS = 10_000
# On a busier fleet queues spread the load, and copies only use up cache.
_MAX_UTILISATION_TO_COPY = 0.65

_cost = attrgetter("cost")
_cost_then_turn = attrgetter("cost", "rank.last_turn")
_cached_tokens = attrgetter("cached_tokens")
_stored_tokens = attrgetter("stored_tokens")
_ALWAYS_SHOWN = ("wait", "prefill", "work_price")


def choose_prefill(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    """Costs are in seconds. Ties go to the least recently used."""
    work_price = 1 + _WORK_PRICE_AT_FULL_LOAD * context.utilisation**2
    copy = _PrefixCopy.among(candidates, context)
    for candidate in candidates:
        _set_prefill_cost(candidate, context, work_price, copy)

    best = min(candidates, key=_cost_then_turn)
    if copy and copy.is_hot(best):
        work = {each: each.rank.state.load.backlog.recent_work(context.now) for each in candidates}
        idlest = min(work, key=work.__getitem__)
        cost = idlest.cost - work_price * copy.split_s(idlest)[0]
        is_as_good = cost < best.cost or math.isclose(cost, best.cost)
        if is_as_good and work[idlest] < _COPY_BELOW_WORK_SHARE * work[best]:
            return idlest
    return best


def _set_prefill_cost(
    candidate: Candidate, context: SchedulingContext, work_price: float, copy: "_PrefixCopy | None"
) -> None:
    rank, target_s = candidate.rank, context.ttft_target_s
    load, speed = rank.state.load, context.stats.speed
    prefill = candidate.prefill_s(speed)
    wait = load.backlog.wait(context.now)
    held_ahead = context.held_ahead_s.get(rank, 0.0)
    drain = missed = in_flight = shared = decoding = 0.0
    if candidate.is_whole and load.ledger.requests:
        drain = decode_drain_s(candidate, context)
        decoding = interference_s(rank, prefill, speed)
    if context.waited_s + wait + held_ahead + drain + prefill > PREFILL_DEADLINE_TARGETS * target_s:
        missed = _MISSED_TARGET_PENALTY_TARGETS * target_s
    if wait and candidate.cached_tokens > candidate.stored_tokens:
        # Waiting while the rank computes this very prefix is no loss: another would have to compute it too.
        in_flight = -min(wait, _compute_s(candidate, speed, candidate.stored_tokens, candidate.cached_tokens))
    if copy:
        shared = -work_price * copy.split_s(candidate)[1]
    candidate.terms = terms = {
        "wait": wait,
        "held_ahead": held_ahead,
        "replies_ahead": drain,
        "prefill": prefill,
        "work_price": (work_price - 1) * prefill,
        "missed_target": missed,
        "prefix_in_flight": in_flight,
        "shared_prefix": shared,
        "decoding": decoding,
    }
    candidate.cost = sum(terms.values())
    if context.explains:
        candidate.terms = {name: value for name, value in terms.items() if value or name in _ALWAYS_SHOWN}


def _compute_s(candidate: Candidate, speed: SpeedModel, start: float, end: float) -> float:
    """The rank's time for a prompt's tokens from `start` to `end`."""
    return speed.scale_of(candidate.rank) * speed.span_s(start, end)


class _PrefixCopy:
    """The cost of copying a prefix that one rank has cached to another, by prefilling it there again.

    The copy pays off for every prompt that shares the prefix, so this request is charged only its share.
    """

    def __init__(self, holder: Candidate, context: SchedulingContext) -> None:
        self._holder = holder
        self._stats = context.stats
        self._own_shares: dict[int, float] = {}

    @classmethod
    def among(cls, candidates: Sequence[Candidate], context: SchedulingContext) -> "_PrefixCopy | None":
        """None if there is nothing to copy or the fleet is busy, as it is if the request was held."""
        if context.waited_s or context.utilisation >= _MAX_UTILISATION_TO_COPY:
            return None
        holder = max(candidates, key=_stored_tokens)
        if not holder.stored_tokens:
            return None
        fewest = min(map(_cached_tokens, candidates))
        return cls(holder, context) if fewest + MIN_PREFIX_TOKENS <= holder.stored_tokens else None

    def is_hot(self, candidate: Candidate) -> bool:
        """Whether all that the candidate has cached of the prompt is widely shared."""
        cached = candidate.cached_tokens
        if not MIN_PREFIX_TOKENS <= cached <= self._holder.stored_tokens:
            return False
        return self._stats.popularity.sharers(self._holder.prompt, cached) >= _HOT_PREFIX_SHARERS

    def split_s(self, candidate: Candidate) -> tuple[float, float]:
        """The time of a copy to this candidate, as this prompt's share and the other prompts'."""
        start, end = candidate.cached_tokens, self._holder.stored_tokens
        if start >= end:
            return 0.0, 0.0
        if (own := self._own_shares.get(start)) is None:
            own = self._own_shares[start] = self._own_share(start, end)
        copy_s = _compute_s(candidate, self._stats.speed, start, end)
        return own * copy_s, (1 - own) * copy_s

    def _own_share(self, start: int, end: int) -> float:
        if end - start > _SMALL_COPY_TOKENS and not self._is_shared_by_most:
            return 1.0
        return self._stats.popularity.own_share(self._holder.prompt, start, end)

    @cached_property
    def _is_shared_by_most(self) -> bool:
        return self._stats.popularity.is_shared_by_most(self._holder.prompt, self._holder.stored_tokens)


def choose_decode(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    """Costs are in seconds. Ties go to the least recently used."""
    speed = context.stats.speed
    for candidate in candidates:
        transfer = speed.transfer_s(candidate.prompt.length - candidate.credit)
        decoding = crowding_s(candidate.rank, speed)
        # Its first token cannot come before the prefills that the rank serves alone have ended.
        wait = candidate.rank.state.load.backlog.wait(context.now)
        candidate.cost = transfer + decoding + wait
        candidate.terms = {"transfer": transfer, "decoding": decoding, "wait": wait}
    best = min(candidates, key=_cost_then_turn)
    if has_kv_room(best) and not context.explains:
        return best
    if with_room := list(filter(has_kv_room, candidates)):
        # A full rank is not filtered out but given a losing cost, so that /admin/explain shows why it lost.
        penalty = max(map(_cost, with_room)) + 1
        for candidate in set(candidates).difference(with_room):
            candidate.terms = candidate.terms | {"kv_full": penalty}
            candidate.cost += penalty
    return min(candidates, key=_cost_then_turn)
