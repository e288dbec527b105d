"""How fast a model's workers are, learnt from the requests that they finish."""

from dataclasses import dataclass, field
from functools import partial

from kvrouter.router.scheduling.fading import DECAY, FadingRatio, Sample
from kvrouter.router.scheduling.timing import PrefillTimer
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import Prefill, PrefillEnd

STEP_S = 0.010
TOKEN_S = 60e-6
_ATTENTION_PAIR_S = 2.1e-9
CONTEXT_TOKEN_S = 26e-9
_FIRST_TOKEN_GAP_S = 0.025
_FIRST_REPLY_TOKENS = 512

# A short prompt's time is mostly the trip and the engine's front end, which say nothing of its speed.
_SHORT_PREFILL_S = 5 * STEP_S
_OVERHEAD_S = 0.1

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


def _work_s(prefill: Prefill) -> float:
    """Its reference time without the step, which it may share with others."""
    return (prefill.reference_s or reference_prefill_s(prefill.cached_tokens, prefill.tokens)) - STEP_S


@dataclass(slots=True)
class _RankSpeed:
    seen_at: float
    scale: FadingRatio = field(default_factory=lambda: FadingRatio(1.0))


class SpeedModel:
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

    def watch(self, rank: Rank, now: float) -> None:
        """Learn from the prefills that end on this rank, whichever replica sent them."""
        if rank not in self._ranks:
            self._ranks[rank] = _RankSpeed(now)
            rank.state.load.backlog.on_end = partial(self._note_end, rank, PrefillTimer(_work_s, STEP_S))

    def _note_end(
        self, rank: Rank, timer: PrefillTimer, prefill: Prefill, how: PrefillEnd, now: float
    ) -> None:
        if span := timer.note_end(prefill, how, now, rank.state.load.backlog.prefills):
            spent_s, waited_s = span.ended_at - span.began_at, span.began_at - span.waiting_since
            self.observe_prefill(rank, spent_s, span.reference_s, span.was_idle, now, waited_s, span.samples)

    def observe_prefill(
        self,
        rank: Rank,
        spent_s: float,
        reference_s: float,
        was_idle: bool,
        now: float,
        waited_s: float = 0.0,
        samples: dict[FadingRatio, Sample] | None = None,
    ) -> None:
        """`samples` are those taken when less of the same step had ended. They are replaced."""
        taken = {} if samples is None else samples
        if was_idle and not taken:
            self._idle_weight = self._idle_weight * DECAY + 1

        def observe(ratio: FadingRatio, above: float, below: float) -> None:
            taken[ratio] = ratio.observe(above, below, above + waited_s, taken.get(ratio))

        as_on_mean_rank = reference_s * self.scale_of(rank) / self.prefill_scale.value
        observe(self._from_idle if was_idle else self._back_to_back, spent_s, as_on_mean_rank)
        if reference_s < _SHORT_PREFILL_S:
            spent_s = max(spent_s - _OVERHEAD_S, min(spent_s, self.scale_of(rank) * reference_s))
        observe(self.prefill_scale, spent_s, reference_s)
        self.lead_s = self._lead_s()

        own = self._ranks.get(rank) or self._ranks.setdefault(rank, _RankSpeed(now))
        observe(own.scale, spent_s, reference_s)
        own.seen_at = now
        if self._stands_out(own.scale):
            self.own_scales[rank] = own.scale.value
        else:
            self.own_scales.pop(rank, None)

    def forget_unused(self, now: float) -> None:
        """A rank that once looked slow would otherwise never be tried again."""
        since = now - _OWN_SCALE_LIFE_TARGETS * self._target_s
        for rank, own in list(self._ranks.items()):
            if own.seen_at < since and not rank.state.load.backlog.prefills:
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
