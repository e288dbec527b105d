"""The default policy: follow the cache, as far as load allows. docs/design.md gives the reasons."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from kvrouter.router.scheduling.candidates import Candidate, SchedulingContext
from kvrouter.router.scheduling.load import REQUEST_TOKENS, decoding_s, has_room, replies_to_await_s
from kvrouter.router.scheduling.popularity import STRIDE
from kvrouter.router.scheduling.speed import STEP_S, reference_prefill_s

WEIGHS_CACHE_AND_WAIT = True

_WORK_PRICE_AT_FULL_LOAD = 20
_TARGET_MARGIN = 0.9
_MISSED_TARGET_PRICE = 2
_STALL_PER_REQUEST = 0.25

_NEAR_TIE = 0.1
_COMMON_PREFIX_SHARERS = 8
_COPY_BELOW_WORK_SHARE = 0.5
_SMALL_COPY_TOKENS = 10_000
_LIGHT_UTILISATION = 0.5
_HEAVY_UTILISATION = 0.8

_MISSING_WEIGHT = 0.5

_cost = attrgetter("cost")
_cost_then_turn = attrgetter("cost", "rank.last_turn")
_ALWAYS_SHOWN = ("wait", "prefill", "work_price")


def choose_prefill(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    """Costs are in seconds."""
    now = context.now
    price = 1 + _WORK_PRICE_AT_FULL_LOAD * context.utilisation**2
    sharing = _Sharing.among(candidates, context)
    for candidate in candidates:
        _price_prefill(candidate, context, price, sharing)

    best = min(candidates, key=_cost)
    limit = best.cost + _NEAR_TIE * abs(best.cost) / price**2
    # A near-tie never gives up a conversation's own history.
    rivals = [each for each in candidates if each.cost <= limit and each.credit >= best.credit]
    if sharing and sharing.is_common(best):
        little_work = _COPY_BELOW_WORK_SHARE * min(_recent_work(each, now) for each in rivals)
        rivals += [
            each
            for each in candidates
            if _recent_work(each, now) < little_work and each.cost - price * sharing.split(each)[0] <= limit
        ]
    if len(rivals) == 1:
        return best
    return min(rivals, key=lambda each: (_recent_work(each, now), each.cost, each.rank.last_turn))


def _recent_work(candidate: Candidate, now: float) -> float:
    return candidate.rank.state.load.backlog.recent_work(now)


def _price_prefill(
    candidate: Candidate, context: SchedulingContext, price: float, sharing: "_Sharing | None"
) -> None:
    rank, target_s = candidate.rank, context.ttft_target_s
    scale = context.stats.speed.scale_of(rank)
    estimate = scale * candidate.reference_s
    wait = rank.state.load.backlog.wait(context.now)
    held_ahead = context.held_ahead_s.get(rank, 0.0)
    replies = replies_to_await_s(candidate, context) if candidate.is_whole else 0.0
    missed = stalled = in_flight = shared = decoding = 0.0
    if context.age_s + wait + held_ahead + replies + estimate > _TARGET_MARGIN * target_s:
        missed = _MISSED_TARGET_PRICE * target_s
    if wait and rank.state.load.backlog.is_stalled(context.now):
        stalled = (price - 1) * wait
    if wait and candidate.cached_tokens > candidate.held_tokens:
        # Time spent computing this very prefix is no loss: another rank would have to spend it too.
        in_flight = -min(wait, scale * _stretch_s(candidate.held_tokens, candidate.cached_tokens))
    if sharing:
        shared = -price * sharing.lightness * sharing.split(candidate)[1]
    if candidate.is_whole:
        stalls = _STALL_PER_REQUEST * estimate * rank.state.load.ledger.requests
        decoding = stalls + scale * decoding_s(rank.state)
    candidate.cost = (
        wait + held_ahead + replies + price * estimate + missed + stalled + in_flight + shared + decoding
    )
    candidate.terms = terms = {
        "wait": wait,
        "held_ahead": held_ahead,
        "replies_ahead": replies,
        "prefill": estimate,
        "work_price": (price - 1) * estimate,
        "missed_target": missed,
        "stalled": stalled,
        "prefix_in_flight": in_flight,
        "shared_prefix": shared,
        "decoding": decoding,
    }
    if context.explains:
        candidate.terms = {name: value for name, value in terms.items() if value or name in _ALWAYS_SHOWN}


def _stretch_s(start: float, end: float) -> float:
    return reference_prefill_s(start, end - start) - STEP_S


class _Sharing:
    """Copying a held prefix to another rank pays off for every prompt that shares it, so they split its cost.

    This fades out as the fleet gets busy: queues then spread the load, and copies only use up cache.
    """

    def __init__(self, holder: Candidate, context: SchedulingContext) -> None:
        fading = (_HEAVY_UTILISATION - context.utilisation) / (_HEAVY_UTILISATION - _LIGHT_UTILISATION)
        self.lightness = min(1.0, fading)
        self._holder = holder
        self._traffic = context.stats
        self._own_shares: dict[int, float] = {}

    @classmethod
    def among(cls, candidates: Sequence[Candidate], context: SchedulingContext) -> "_Sharing | None":
        if context.age_s or context.utilisation >= _HEAVY_UTILISATION:
            return None
        holder = max(candidates, key=attrgetter("held_tokens"))
        fewest = min(map(attrgetter("cached_tokens"), candidates))
        return cls(holder, context) if fewest + STRIDE <= holder.held_tokens else None

    def is_common(self, candidate: Candidate) -> bool:
        """Whether all that the candidate holds of the prompt is shared widely."""
        cached = candidate.cached_tokens
        if not (self.lightness == 1 and STRIDE <= cached <= self._holder.held_tokens):
            return False
        return self._traffic.popularity.sharers(self._holder.prompt, cached) >= _COMMON_PREFIX_SHARERS

    def split(self, candidate: Candidate) -> tuple[float, float]:
        """The seconds that a copy would take: this prompt's part, and the other prompts'."""
        start, end = candidate.cached_tokens, self._holder.held_tokens
        if start >= end:
            return 0.0, 0.0
        if (own := self._own_shares.get(start)) is None:
            own = self._own_shares[start] = self._own_share(start, end)
        copy_s = self._traffic.speed.scale_of(candidate.rank) * _stretch_s(start, end)
        return own * copy_s, (1 - own) * copy_s

    def _own_share(self, start: int, end: int) -> float:
        popularity, prompt = self._traffic.popularity, self._holder.prompt
        # A large copy evicts much, which only the fleet's main prefix is worth.
        if end - start > _SMALL_COPY_TOKENS and not self._is_main_prefix:
            return 1.0
        return popularity.own_share(prompt, start, end)

    @cached_property
    def _is_main_prefix(self) -> bool:
        return self._traffic.popularity.is_shared_by_most(self._holder.prompt, self._holder.held_tokens)


def choose_decode(candidates: Sequence[Candidate], context: SchedulingContext) -> Candidate:
    """Costs are in blocks, of the smallest size among the candidates."""
    unit = min([each.rank.state.index.block_size for each in candidates])
    for candidate in candidates:
        state = candidate.rank.state
        size = state.index.block_size
        missing = _MISSING_WEIGHT * (-(-candidate.prompt.length // size) * size - candidate.credit) / unit
        active = state.load.active_blocks * size / unit
        requests = REQUEST_TOKENS * state.load.ledger.requests / unit
        candidate.cost = missing + active + requests
        candidate.terms = {"missing_blocks": missing, "active_blocks": active, "requests": requests}
    best = min(candidates, key=_cost_then_turn)
    if has_room(best) and not context.explains:
        return best
    if with_room := list(filter(has_room, candidates)):
        # More than any rank with room costs, so that the lowest cost is still the one chosen.
        penalty = max(map(_cost, with_room)) + 1
        for candidate in set(candidates).difference(with_room):
            candidate.terms = candidate.terms | {"kv_full": penalty}
            candidate.cost += penalty
    return min(candidates, key=_cost_then_turn)
