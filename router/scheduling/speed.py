"""How fast a model's workers are, learnt from the requests that they finish."""

from dataclasses import dataclass

from router.workers.worker import Rank

STEP_S = 0.010
TOKEN_S = 60e-6
_ATTENTION_PAIR_S = 2.1e-9
CONTEXT_TOKEN_S = 26e-9
_DECAY = 0.98
_FIRST_TOKEN_GAP_S = 0.025
_FIRST_REPLY_TOKENS = 512

# A short prompt's time is mostly the trip and the engine's front end, which say nothing of its speed.
_SHORT_PREFILL_S = 5 * STEP_S
_OVERHEAD_S = 0.1

_SETTLED_SAMPLES = 8
_OUTLIER_RATIO = 8
_OUTLIER_SHARE = 0.25

_OWN_SCALE_SAMPLES = 3
_OWN_SCALE_RATIO = 1.25
_OWN_SCALE_EVIDENCE_TARGETS = 0.4
_OWN_SCALE_LIFE_TARGETS = 12

_LEAD_STEPS = 3
_SHORTEST_LEAD_S = 0.005
_LONGEST_LEAD_TARGETS = 0.2


def reference_prefill_s(cached: float, missing: float) -> float:
    """Prefill time of a 32B dense model on two H100s. Only its shape matters, since the scale is learnt."""
    return STEP_S + missing * (TOKEN_S + _ATTENTION_PAIR_S * (cached + missing / 2))


class FadingRatio:
    """One sum over another, in which each new observation fades those before it."""

    def __init__(self, initial: float) -> None:
        self.value = initial
        self.samples = 0
        self.above = self.below = 0.0

    def observe(self, above: float, below: float) -> None:
        self.samples += 1
        if self.samples > _SETTLED_SAMPLES and self.above:
            # One worker that froze for a minute must not undo all that we know.
            above = min(above, _OUTLIER_RATIO * self.value * below + _OUTLIER_SHARE * self.above)
        elif 0 < _OUTLIER_RATIO * above < self.value * below and self.samples > 1:
            self.above = self.below = 0.0  # The first ones met an engine that was still warming up.
        self.above = self.above * _DECAY + above
        self.below = self.below * _DECAY + below
        if self.above > 0 and self.below > 0:
            self.value = self.above / self.below


@dataclass(slots=True)
class _RankSpeed:
    scale: FadingRatio
    seen_at: float = 0.0


class Speed:
    def __init__(self, ttft_target_s: float) -> None:
        self.prefill_scale = FadingRatio(1.0)
        self.token_gap_s = FadingRatio(_FIRST_TOKEN_GAP_S)
        self.reply_tokens = FadingRatio(_FIRST_REPLY_TOKENS)
        self.own_scales: dict[Rank, float] = {}
        """Of the ranks that are clearly slower or faster than the fleet."""
        self._target_s = ttft_target_s
        self._ranks: dict[Rank, _RankSpeed] = {}
        self._from_idle = FadingRatio(1.0)
        self._idle_weight = 0.0
        self._back_to_back = FadingRatio(1.0)
        self.lead_s = self._lead_s()
        """How long before a rank is free its next request must leave, for the GPU not to idle."""

    @property
    def is_learnt(self) -> bool:
        return self.prefill_scale.samples > 0

    def scale_of(self, rank: Rank) -> float:
        return self.own_scales.get(rank, self.prefill_scale.value)

    def observe_prefill(
        self, rank: Rank, spent_s: float, reference_s: float, was_idle: bool, now: float
    ) -> None:
        as_on_mean_rank = reference_s * self.scale_of(rank) / self.prefill_scale.value
        (self._from_idle if was_idle else self._back_to_back).observe(spent_s, as_on_mean_rank)
        if was_idle:
            self._idle_weight = self._idle_weight * _DECAY + 1
        if reference_s < _SHORT_PREFILL_S:
            spent_s = max(spent_s - _OVERHEAD_S, min(spent_s, self.scale_of(rank) * reference_s))
        self.prefill_scale.observe(spent_s, reference_s)
        self.lead_s = self._lead_s()

        own = self._ranks.get(rank) or self._ranks.setdefault(rank, _RankSpeed(FadingRatio(1.0)))
        own.scale.observe(spent_s, reference_s)
        own.seen_at = now
        if self._stands_out(own.scale):
            self.own_scales[rank] = own.scale.value
        else:
            self.own_scales.pop(rank, None)

    def forget_unused(self, now: float) -> None:
        """A rank that once looked slow would otherwise never be tried again."""
        since = now - _OWN_SCALE_LIFE_TARGETS * self._target_s
        for rank, own in list(self._ranks.items()):
            if own.seen_at < since and not rank.state.backlog.prefills:
                del self._ranks[rank]
                self.own_scales.pop(rank, None)

    def _stands_out(self, own: FadingRatio) -> bool:
        fleet = self.prefill_scale.value
        return (
            own.samples >= _OWN_SCALE_SAMPLES
            and not 1 / _OWN_SCALE_RATIO < own.value / fleet < _OWN_SCALE_RATIO
            and abs(own.value - fleet) * own.below > _OWN_SCALE_EVIDENCE_TARGETS * self._target_s
        )

    def _lead_s(self) -> float:
        """A prefill sent to an idle rank also pays for the trip and the tokenizing, which a lead hides.

        The difference shows only as much of that as the lead hides already, so it is doubled.
        """
        hidden_s = 0.0
        if self._idle_weight and self._back_to_back.samples:
            idle = self._from_idle
            hidden_s = max(0.0, idle.above - self._back_to_back.value * idle.below) / self._idle_weight
        lead_s = max(_SHORTEST_LEAD_S, _LEAD_STEPS * STEP_S * self.prefill_scale.value, 2 * hidden_s)
        return min(lead_s, _LONGEST_LEAD_TARGETS * self._target_s)
