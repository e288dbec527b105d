"""Time estimates: a fixed reference model, times a scale that is learnt from the requests that finish."""

import math
from dataclasses import dataclass, field
from functools import partial

from kvrouter.router.scheduling.decaying_ratio import DECAY, DecayingRatio, RatioSample
from kvrouter.router.scheduling.prefill_timer import PrefillTimer
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import Prefill, PrefillEnd

# The reference is a 32B dense model on two H100s. Only its proportions matter, since the scale is learnt.
STEP_S = 0.010  # Any engine step.
TOKEN_S = 60e-6  # Each token computed in the step.
_ATTENTION_PAIR_S = 2.1e-9  # In prefill, each pair of a token and an earlier one.
CONTEXT_TOKEN_S = 26e-9  # In decode, each token of context that the step reads.
_TRANSFER_S = 0.005
_TRANSFER_TOKEN_S = 5e-6

PREFILL_DEADLINE_TARGETS = 0.9
"""Prefill must end by then, since the first token also needs the KV transfer and a decode step."""

# Assumed until a reply has been measured.
_INITIAL_TOKEN_GAP_S = 0.025
_INITIAL_REPLY_TOKENS = 512

# A short prompt's time is mostly the network and the engine's front end, which say nothing of the GPU.
_SHORT_PREFILL_S = 5 * STEP_S
_MAX_OVERHEAD_S = 0.1

# A rank gets a scale of its own only on clear evidence, since noise would move requests off their caches.
_RANK_SCALE_MIN_SAMPLES = 3
_RANK_SCALE_MIN_RATIO = 1.25
_RANK_SCALE_MIN_DIFFERENCE_TARGETS = 0.4
# An unused rank loses its own scale, or one that once looked slow would never be tried again.
_RANK_SCALE_TTL_TARGETS = 12

# Too short a lead idles the GPU. Too long a lead moves the queue back into the engine.
_MIN_LEAD_STEPS = 3
_MIN_LEAD_S = 0.005
_MAX_LEAD_TARGETS = 0.2


def reference_prefill_s(cached: float, missing: float) -> float:
    return STEP_S + missing * (TOKEN_S + _ATTENTION_PAIR_S * (cached + missing / 2))


def _work_s(prefill: Prefill) -> float:
    """The reference time without the cost of a step, which the prefill may share with others."""
    return (prefill.reference_s or reference_prefill_s(prefill.cached_tokens, prefill.tokens)) - STEP_S


@dataclass(slots=True)
class _RankSpeed:
    seen_at: float
    scale: DecayingRatio = field(default_factory=lambda: DecayingRatio(1.0))


class SpeedModel:
    """How fast one model's workers are. A scale is observed prefill time over the reference model's."""

    def __init__(self, ttft_target_s: float) -> None:
        self.prefill_scale = DecayingRatio(1.0)
        self.token_gap_s = DecayingRatio(_INITIAL_TOKEN_GAP_S)
        self.reply_tokens = DecayingRatio(_INITIAL_REPLY_TOKENS)
        self.rank_scales: dict[Rank, float] = {}
        """Only for the ranks that are clearly slower or faster than the fleet."""
        self._target_s = ttft_target_s
        self._ranks: dict[Rank, _RankSpeed] = {}
        self._idle_scale = DecayingRatio(1.0)
        self._idle_samples = 0.0
        self._back_to_back_scale = DecayingRatio(1.0)
        self.lead_s = self._estimate_lead_s()
        """How long before a rank is free its next request must be sent, for the GPU not to idle."""

    @property
    def is_learnt(self) -> bool:
        return self.prefill_scale.samples > 0

    def prefill_s(self, cached: float, missing: float) -> float:
        """The time to compute `missing` tokens that follow `cached` ones, on a typical rank."""
        return self.prefill_scale.value * reference_prefill_s(cached, missing)

    def decode_step_s(self, requests: float, context_tokens: float) -> float:
        """The time of one decode step over so many requests, whose contexts add up to `context_tokens`."""
        return self.prefill_scale.value * (STEP_S + TOKEN_S * requests + CONTEXT_TOKEN_S * context_tokens)

    def transfer_s(self, tokens: float) -> float:
        """What a split adds to the first token's time, if the decode rank lacks `tokens` of the prompt."""
        return self.prefill_scale.value * (_TRANSFER_S + _TRANSFER_TOKEN_S * tokens)

    def speed_class(self, rank: Rank) -> int | None:
        """Equal for ranks of about the same speed."""
        return round(math.log2(self.rank_scales[rank])) if rank in self.rank_scales else None

    def scale_of(self, rank: Rank) -> float:
        return self.rank_scales.get(rank, self.prefill_scale.value)

    def watch(self, rank: Rank, now: float) -> None:
        """Learns from the prefills that end on this rank, whichever replica sent them."""
        if rank not in self._ranks:
            self._ranks[rank] = _RankSpeed(now)
            rank.state.load.backlog.on_end = partial(self._note_end, rank, PrefillTimer(_work_s, STEP_S))

    def _note_end(
        self, rank: Rank, timer: PrefillTimer, prefill: Prefill, how: PrefillEnd, now: float
    ) -> None:
        if busy := timer.note_end(prefill, how, now, rank.state.load.backlog.prefills):
            spent_s, queued_s = busy.ended_at - busy.began_at, busy.began_at - busy.earliest_start
            self.observe_prefill(rank, spent_s, busy.reference_s, busy.was_idle, now, queued_s, busy.samples)

    def observe_prefill(
        self,
        rank: Rank,
        spent_s: float,
        reference_s: float,
        was_idle: bool,
        now: float,
        queued_s: float = 0.0,
        samples: dict[DecayingRatio, RatioSample] | None = None,
    ) -> None:
        """`samples` were taken when only part of the same engine step had replied. They are replaced."""
        taken = {} if samples is None else samples
        if was_idle and not taken:
            self._idle_samples = self._idle_samples * DECAY + 1
        fleet, scale = self.prefill_scale, self.scale_of(rank)

        # The lead is learnt from the overhead, so its samples keep that, and leave out the rank's own speed.
        ratio = self._idle_scale if was_idle else self._back_to_back_scale
        adjusted_s = reference_s * scale / fleet.value
        taken[ratio] = ratio.observe(spent_s, adjusted_s, spent_s + queued_s, taken.get(ratio))

        if reference_s < _SHORT_PREFILL_S:
            spent_s = max(spent_s - _MAX_OVERHEAD_S, min(spent_s, scale * reference_s))
        own = self._ranks.get(rank) or self._ranks.setdefault(rank, _RankSpeed(now))
        own.seen_at = now
        for ratio in (fleet, own.scale):
            taken[ratio] = ratio.observe(spent_s, reference_s, spent_s + queued_s, taken.get(ratio))

        self.lead_s = self._estimate_lead_s()
        if self._differs_from_fleet(own.scale):
            self.rank_scales[rank] = own.scale.value
        else:
            self.rank_scales.pop(rank, None)

    def forget_unused(self, now: float) -> None:
        cutoff = now - _RANK_SCALE_TTL_TARGETS * self._target_s
        for rank, own in list(self._ranks.items()):
            if own.seen_at < cutoff and not rank.state.load.backlog.prefills:
                del self._ranks[rank]
                self.rank_scales.pop(rank, None)

    def _differs_from_fleet(self, own: DecayingRatio) -> bool:
        fleet = self.prefill_scale.value
        return (
            own.samples >= _RANK_SCALE_MIN_SAMPLES
            and not 1 / _RANK_SCALE_MIN_RATIO < own.value / fleet < _RANK_SCALE_MIN_RATIO
            and abs(own.value - fleet) * own.denominator > _RANK_SCALE_MIN_DIFFERENCE_TARGETS * self._target_s
        )

    def _estimate_lead_s(self) -> float:
        """A prefill sent to an idle rank takes longer than one sent back to back, by the trip and tokenizing.

        That difference can be no larger than the current lead, so it is doubled to let the lead grow.
        """
        overhead_s = 0.0
        if self._idle_samples and self._back_to_back_scale.samples:
            idle = self._idle_scale
            extra_s = idle.numerator - self._back_to_back_scale.value * idle.denominator
            overhead_s = extra_s / self._idle_samples
        lead_s = max(_MIN_LEAD_S, _MIN_LEAD_STEPS * STEP_S * self.prefill_scale.value, 2 * overhead_s)
        return min(lead_s, _MAX_LEAD_TARGETS * self._target_s)
