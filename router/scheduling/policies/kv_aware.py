"""The default policy: follow the cache, as far as load allows. The candidate with the lowest cost wins."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import decode_drain_s, decode_slowdown_s, has_kv_room
from kvrouter.router.scheduling.popularity import MIN_PREFIX_TOKENS
from kvrouter.router.scheduling.speed import PREFILL_DEADLINE_TARGETS, SpeedModel

WEIGHS_CACHE_AND_WAIT = True

# On a busy fleet a cache miss also delays other requests and evicts their blocks. So a second of prefill
# costs more than a second of waiting: by this much at full load, falling with the square of utilisation.
_WORK_PRICE_AT_FULL_LOAD = 20
# This must outweigh the work price, or requests would miss the target for the sake of a cache hit.
_MISSED_TARGET_PENALTY_TARGETS = 2
# On an unsplit rank, a prefill stalls each running stream. This share of its time is charged for each.
_STALL_PER_REQUEST = 0.25
# On an idle fleet, costs within this share are a tie. The margin shrinks as the work price rises.
_NEAR_TIE = 0.1

# The first rank to cache a system prompt would get all its traffic. So under light load a prefix with this
# many sharers is copied to a rank that has had less than this share of the holder's recent work.
_HOT_PREFIX_SHARERS = 8
_COPY_BELOW_WORK_SHARE = 0.5
# A larger copy evicts so much that only a prefix shared by most prompts is worth it.
_SMALL_COPY_TOKENS = 10_000
# Copying fades out between these: on a busy fleet queues spread the load, and copies only use up cache.
_LIGHT_UTILISATION = 0.5
_HEAVY_UTILISATION = 0.8

_cost = attrgetter("cost")
_cost_then_turn = attrgetter("cost", "rank.last_turn")
_cached_tokens = attrgetter("cached_tokens")
_stored_tokens = attrgetter("stored_tokens")
_ALWAYS_SHOWN = ("wait", "prefill", "work_price")


def choose_prefill(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    """Costs are in seconds. Among near ties, the rank with the least recent work wins."""
    now = context.now
    work_price = 1 + _WORK_PRICE_AT_FULL_LOAD * context.utilisation**2
    copy = _PrefixCopy.among(candidates, context)
    for candidate in candidates:
        _set_prefill_cost(candidate, context, work_price, copy)

    best = min(candidates, key=_cost)
    limit = best.cost + _NEAR_TIE * abs(best.cost) / work_price**2
    # A rank that caches less is never tied, so a conversation stays with its history.
    tied = [each for each in candidates if each.cost <= limit and each.credit >= best.credit]
    if copy and copy.is_hot(best):
        little_work = _COPY_BELOW_WORK_SHARE * min(_recent_work(each, now) for each in tied)
        tied += [
            each
            for each in candidates
            if _recent_work(each, now) < little_work
            and each.cost - work_price * copy.split_s(each)[0] <= limit
        ]
    if len(tied) == 1:
        return best
    return min(tied, key=lambda each: (_recent_work(each, now), each.cost, each.rank.last_turn))


def _recent_work(candidate: Candidate, now: float) -> float:
    return candidate.rank.state.load.backlog.recent_work(now)


def _set_prefill_cost(
    candidate: Candidate, context: SchedulingContext, work_price: float, copy: "_PrefixCopy | None"
) -> None:
    rank, target_s = candidate.rank, context.ttft_target_s
    load, speed = rank.state.load, context.stats.speed
    prefill = candidate.prefill_s(speed)
    wait = load.backlog.wait(context.now)
    held_ahead = context.held_ahead_s.get(rank, 0.0)
    drain = missed = stalled = in_flight = shared = decoding = 0.0
    if candidate.is_whole and (requests := load.ledger.requests):
        # On one rank, prefill and decode slow each other.
        drain = decode_drain_s(candidate, context)
        decoding = _STALL_PER_REQUEST * prefill * requests + decode_slowdown_s(rank, context)
    if context.waited_s + wait + held_ahead + drain + prefill > PREFILL_DEADLINE_TARGETS * target_s:
        missed = _MISSED_TARGET_PENALTY_TARGETS * target_s
    if wait and load.backlog.is_stalled(context.now):
        # Traffic leaves a hung rank long before the stall detector is sure of it.
        stalled = (work_price - 1) * wait
    if wait and candidate.cached_tokens > candidate.stored_tokens:
        # Waiting while the rank computes this very prefix is no loss: another would have to compute it too.
        in_flight = -min(wait, _compute_s(candidate, speed, candidate.stored_tokens, candidate.cached_tokens))
    if copy:
        shared = -work_price * copy.weight * copy.split_s(candidate)[1]
    candidate.terms = terms = {
        "wait": wait,
        "held_ahead": held_ahead,
        "replies_ahead": drain,
        "prefill": prefill,
        "work_price": (work_price - 1) * prefill,
        "missed_target": missed,
        "stalled": stalled,
        "prefix_in_flight": in_flight,
        "shared_prefix": shared,
        "decoding": decoding,
        "evicts": work_price * context.evicts_s.get(rank, 0.0),
    }
    candidate.cost = sum(terms.values())
    if context.explains:
        candidate.terms = {name: value for name, value in terms.items() if value or name in _ALWAYS_SHOWN}


def _compute_s(candidate: Candidate, speed: SpeedModel, start: float, end: float) -> float:
    """The rank's time for a prompt's tokens from `start` to `end`."""
    return speed.scale_of(candidate.rank) * (speed.prefill_s(start, end - start) - speed.prefill_s(0, 0))


class _PrefixCopy:
    """The cost of copying a prefix that one rank has cached to another, by prefilling it there again.

    The copy pays off for every prompt that shares the prefix, so this request is charged only its share.
    """

    def __init__(self, holder: Candidate, context: SchedulingContext) -> None:
        headroom = (_HEAVY_UTILISATION - context.utilisation) / (_HEAVY_UTILISATION - _LIGHT_UTILISATION)
        self.weight = min(1.0, headroom)
        self._holder = holder
        self._stats = context.stats
        self._own_shares: dict[int, float] = {}

    @classmethod
    def among(cls, candidates: Sequence[Candidate], context: SchedulingContext) -> "_PrefixCopy | None":
        """None if there is nothing to copy or the fleet is busy, as it is if the request was held."""
        if context.waited_s or context.utilisation >= _HEAVY_UTILISATION:
            return None
        holder = max(candidates, key=_stored_tokens)
        if not holder.stored_tokens:
            return None
        fewest = min(map(_cached_tokens, candidates))
        return cls(holder, context) if fewest + MIN_PREFIX_TOKENS <= holder.stored_tokens else None

    def is_hot(self, candidate: Candidate) -> bool:
        """Whether load is light, and all that the candidate has cached of the prompt is widely shared."""
        cached = candidate.cached_tokens
        if not (self.weight == 1 and MIN_PREFIX_TOKENS <= cached <= self._holder.stored_tokens):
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
        # The request slows the rank's replies by about as much as they slow it.
        decoding = (
            2 * speed.reply_tokens.value * (speed.step_on_s(candidate.rank) - speed.decode_step_s(0, 0))
        )
        evicts = context.evicts_s.get(candidate.rank, 0.0)
        candidate.cost = transfer + decoding + evicts
        candidate.terms = {"transfer": transfer, "decoding": decoding, "evicts": evicts}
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
