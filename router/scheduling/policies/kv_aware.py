"""The default policy: follow the cache, as far as load allows. docs/routing.md gives the reasons."""

from collections.abc import Sequence
from itertools import accumulate

from router.scheduling.candidates import Candidate, Situation
from router.scheduling.popularity import STRIDE
from router.scheduling.speed import CONTEXT_TOKEN_S, TOKEN_S, reference_prefill_s
from state.backlog import WORK_HORIZON_S

_WORK_PRICE_AT_FULL_LOAD = 7
_TARGET_MARGIN = 0.9
_STALL_PER_REQUEST = 0.25
_DECODE_STEPS_PRICED = 100

_NEAR_TIE = 1.1
_COMMON_PREFIX_SHARERS = 8
_COPY_BELOW_WORK_SHARE = 0.5
_LIGHT_UTILISATION = 0.5
_HEAVY_UTILISATION = 0.8

_MISSING_WEIGHT = 0.5
_REQUEST_TOKENS = 2300
_FULL_KV_SHARE = 0.95


def choose_prefill(candidates: Sequence[Candidate], situation: Situation) -> Candidate:
    """Costs are in seconds."""
    work = {each: each.rank.state.backlog.recent_work(situation.now) for each in candidates}
    utilisation = min(1.0, sum(work.values()) / (WORK_HORIZON_S * len(candidates)))
    price = 1 + _WORK_PRICE_AT_FULL_LOAD * utilisation**2
    sharing = _Sharing(candidates, situation, utilisation)
    for candidate in candidates:
        _price_prefill(candidate, situation, price, sharing)

    best = min(candidates, key=lambda each: each.cost)
    limit = best.cost * _NEAR_TIE
    # A near-tie never gives up a conversation's own history.
    rivals = [each for each in candidates if each.cost <= limit and each.credit >= best.credit]
    if sharing.is_common(best):
        little_work = _COPY_BELOW_WORK_SHARE * min(work[each] for each in rivals)
        rivals += [
            each
            for each in candidates
            if work[each] < little_work and each.cost - price * sharing.own_share(each) <= limit
        ]
    return min(rivals, key=lambda each: (work[each], each.cost, each.rank.last_turn))


def _price_prefill(candidate: Candidate, situation: Situation, price: float, sharing: "_Sharing") -> None:
    scale = situation.traffic.speed.prefill_scale.value
    estimate = scale * candidate.reference_s
    wait = candidate.rank.state.backlog.wait(situation.now)
    terms = {"wait": wait, "prefill": estimate, "work_price": (price - 1) * estimate}
    if wait + estimate > _TARGET_MARGIN * situation.ttft_target_s:
        terms["missed_target"] = situation.ttft_target_s / 2
    if wait and candidate.cached_tokens > candidate.held_tokens:
        # Time spent computing this very prefix is no loss: another rank would have to spend it too.
        coming = scale * _stretch_s(candidate.held_tokens, candidate.cached_tokens)
        terms["prefix_in_flight"] = -min(wait, coming)
    if saving := sharing.others_share(candidate):
        terms["shared_prefix"] = -price * saving
    if candidate.is_whole:
        ledger = candidate.rank.state.ledger
        step_s = CONTEXT_TOKEN_S * ledger.prompt_tokens + TOKEN_S * ledger.requests
        terms["decoding"] = (
            _STALL_PER_REQUEST * estimate * ledger.requests + _DECODE_STEPS_PRICED * scale * step_s
        )
    candidate.terms, candidate.cost = terms, sum(terms.values())


def _stretch_s(start: float, end: float) -> float:
    return reference_prefill_s(start, end - start) - reference_prefill_s(start, 0)


class _Sharing:
    """Copying a held prefix to another rank pays off for every prompt that shares it, so they split its cost.

    This fades out as the fleet gets busy: queues then spread the load, and copies only use up cache.
    """

    def __init__(self, candidates: Sequence[Candidate], situation: Situation, utilisation: float) -> None:
        self._scale = situation.traffic.speed.prefill_scale.value
        self._lightness = min(
            1.0, (_HEAVY_UTILISATION - utilisation) / (_HEAVY_UTILISATION - _LIGHT_UTILISATION)
        )
        holder = max(candidates, key=lambda each: each.held_tokens)
        anyone_lacks = any(each.cached_tokens < holder.held_tokens for each in candidates)
        held = holder.held_tokens if anyone_lacks and self._lightness > 0 else 0
        self._sharers = situation.traffic.popularity.sharers(holder.prompt, held)
        self._own_strides = [0.0, *accumulate(1 / count for count in self._sharers)]

    def is_common(self, candidate: Candidate) -> bool:
        """Whether all that the candidate holds of the prompt is shared widely."""
        strides = candidate.cached_tokens // STRIDE
        if not (self._lightness == 1 and 0 < strides <= len(self._sharers)):
            return False
        return self._sharers[strides - 1] >= _COMMON_PREFIX_SHARERS

    def own_share(self, candidate: Candidate) -> float:
        return self._split(candidate)[0]

    def others_share(self, candidate: Candidate) -> float:
        return self._lightness * self._split(candidate)[1]

    def _split(self, candidate: Candidate) -> tuple[float, float]:
        """The seconds that a copy would take: this prompt's part, and the other prompts'."""
        start, end = -(-candidate.cached_tokens // STRIDE), len(self._sharers)
        if start >= end:
            return 0.0, 0.0
        own = (self._own_strides[end] - self._own_strides[start]) / (end - start)
        copy_s = self._scale * _stretch_s(start * STRIDE, end * STRIDE)
        return own * copy_s, (1 - own) * copy_s


def choose_decode(candidates: Sequence[Candidate], situation: Situation) -> Candidate:
    """Costs are in blocks, of the smallest size among the candidates."""
    unit = min(each.rank.state.block_size for each in candidates)
    with_room = []
    for candidate in candidates:
        state = candidate.rank.state
        query = -(-candidate.prompt.length // state.block_size) * state.block_size
        active = state.active_blocks * state.block_size
        candidate.terms = {
            "missing_blocks": _MISSING_WEIGHT * (query - candidate.credit) / unit,
            "active_blocks": active / unit,
            "requests": _REQUEST_TOKENS * state.ledger.requests / unit,
        }
        candidate.cost = sum(candidate.terms.values())
        room = _FULL_KV_SHARE * state.capacity_tokens - active if state.capacity_tokens else query
        if query <= room or query - state.tokens_in_use(candidate.prompt) <= room:
            with_room.append(candidate)
    if with_room and len(with_room) < len(candidates):
        # More than any rank with room costs, so that the lowest cost is still the one chosen.
        penalty = max(each.cost for each in with_room) + 1
        for candidate in set(candidates).difference(with_room):
            candidate.terms["kv_full"] = penalty
            candidate.cost += penalty
    return min(candidates, key=lambda each: (each.cost, each.rank.last_turn))
