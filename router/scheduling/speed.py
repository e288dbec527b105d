"""How long one model's prefills, decode steps and KV transfers take, as learnt from its requests."""

import math
from dataclasses import dataclass, field
from functools import partial
from operator import sub

from kvrouter.router.scheduling.decaying_ratio import DecayingRatio
from kvrouter.router.scheduling.decode_timer import DecodeTimer, DecodeTotals
from kvrouter.router.scheduling.prefill_timer import BusyPeriod, PrefillTimer
from kvrouter.router.scheduling.time_fit import TimeFit
from kvrouter.router.workers.worker import Rank
from kvrouter.state.load.backlog import BATCH_TOKENS, Prefill, PrefillEnd

PREFILL_DEADLINE_TARGETS = 0.9
"""Prefill must end by then, since the first token also needs the KV transfer and a decode step."""

# Round guesses in seconds, for the time before the first reply. They describe no particular engine or GPU.
# The trip is the network and the engine's front end, which only a prefill that finds its rank idle waits for.
_PREFILL_PRIOR = {"prefill_fixed": 0.015, "prefill_token": 40e-6, "prefill_pair": 2e-9, "prefill_trip": 0.01}
_DECODE_PRIOR = {"decode_fixed": 0.008, "decode_request": 40e-6, "decode_context_token": 40e-9}
_TRANSFER_PRIOR = {"transfer_fixed": 0.02, "transfer_token": 3e-6}
# With a much longer guess, the first burst on a new prefix would be spread over ranks for no reason.
_INITIAL_REPLY_TOKENS = 256
# Decode steps vary less than prefills do.
_DECODE_NOISE = 0.05
# A transfer that looks slow is avoided, and so never timed again. After so many prefills it is learnt afresh.
_TRANSFER_TTL_PREFILLS = 256

# A rank gets a scale of its own only on clear evidence, since noise would move requests off their caches.
_RANK_SCALE_MIN_SAMPLES = 3
_RANK_SCALE_MIN_RATIO = 1.25
_RANK_SCALE_MIN_DIFFERENCE_TARGETS = 0.4
# An unused rank loses its own scale, or one that once looked slow would never be tried again.
_RANK_SCALE_TTL_TARGETS = 12

# Too long a lead moves the queue back into the engine.
_MAX_LEAD_TARGETS = 0.2

_ONE_BATCH = 1, BATCH_TOKENS, BATCH_TOKENS**2 / 2, 0


@dataclass(slots=True)
class _RankSpeed:
    seen_at: float
    decode_timer: DecodeTimer
    scale: DecayingRatio = field(default_factory=lambda: DecayingRatio(1.0))


class SpeedModel:
    """Times are in seconds on the model's typical rank. `scale_of` says how another one's prefills differ."""

    def __init__(self, ttft_target_s: float) -> None:
        self.reply_tokens = DecayingRatio(_INITIAL_REPLY_TOKENS)
        self.is_learnt = False
        """Some prefill has been timed."""
        self._target_s = ttft_target_s
        self._prefill = TimeFit([*_PREFILL_PRIOR.values()])
        self._decode = TimeFit([*_DECODE_PRIOR.values()])
        self._transfer = TimeFit([*_TRANSFER_PRIOR.values()])
        self._prefills_since_transfer = 0
        self._ranks: dict[Rank, _RankSpeed] = {}
        self._rank_scales: dict[Rank, float] = {}
        """Only for the ranks that are clearly slower or faster than the fleet."""
        self.lead_s = self._estimate_lead_s()
        """How long before a rank is free its next request must be sent, for the GPU not to idle."""

    @property
    def knows_prefill(self) -> bool:
        """Enough prefills have been timed to size a fleet by."""
        return self._prefill.is_warm

    @property
    def knows_decode(self) -> bool:
        return self._decode.is_warm

    @property
    def prefill_time_scale(self) -> float:
        """The learnt time of a full batch, over the prior's."""
        return self._prefill.over_prior(_ONE_BATCH, self._prefill.predict(_ONE_BATCH))

    def prefill_s(self, cached: float, missing: float) -> float:
        """The time to compute `missing` tokens that follow `cached` ones."""
        fixed_s, token_s, pair_s, _ = self._prefill.terms
        return fixed_s + missing * (token_s + pair_s * (cached + missing / 2))

    def span_s(self, start: float, end: float) -> float:
        """The time for a prompt's tokens from `start` to `end`, without a prefill's fixed time."""
        return self.prefill_s(start, end - start) - self.prefill_s(0, 0)

    def decode_step_s(self, requests: float, context_tokens: float) -> float:
        """The time of one decode step over so many requests, whose contexts add up to `context_tokens`."""
        fixed_s, request_s, context_token_s = self._decode.terms
        return fixed_s + request_s * requests + context_token_s * context_tokens

    def step_on_s(self, rank: Rank) -> float:
        """The time of one decode step over the rank's requests, including any that bypass the router."""
        load = rank.state.load
        return self.decode_step_s(load.ledger.requests, load.context_tokens)

    def transfer_s(self, tokens: float) -> float:
        """What a split adds to the first token's time, if the decode rank lacks `tokens` of the prompt."""
        fixed_s, token_s = self._transfer.terms
        return fixed_s + token_s * tokens

    def scale_of(self, rank: Rank) -> float:
        return self._rank_scales.get(rank, 1.0)

    def speed_class(self, rank: Rank) -> int | None:
        """Equal for ranks of about the same speed."""
        return round(math.log2(self._rank_scales[rank])) if rank in self._rank_scales else None

    def terms(self) -> dict[str, float]:
        """Each term's seconds, by name."""
        values = self._prefill.terms + self._decode.terms + self._transfer.terms
        return dict(zip(_PREFILL_PRIOR | _DECODE_PRIOR | _TRANSFER_PRIOR, values, strict=True))

    def watch(self, rank: Rank, now: float) -> DecodeTimer:
        """Learns from the prefills that end on this rank, whichever replica sent them."""
        if (own := self._ranks.get(rank)) is None:
            own = self._ranks[rank] = _RankSpeed(now, DecodeTimer(rank.state.load, now))
            backlog = rank.state.load.backlog
            backlog.on_end = partial(self._note_end, rank, PrefillTimer(backlog, self._prefill.predict))
        return own.decode_timer

    def observe_decode(self, steps: float, before: DecodeTotals, after: DecodeTotals, now: float) -> None:
        """A reply grew by `steps` tokens between two readings of its rank's timer."""
        decoding_s, prefilling_s, request_s, context_token_s = map(sub, after, before)
        if decoding_s > 0:
            # An unknown number of the steps were taken along with prefills.
            noise = _DECODE_NOISE + prefilling_s / decoding_s
            amounts = 1, request_s / decoding_s, context_token_s / decoding_s
            self._decode.observe(amounts, decoding_s / steps, now, noise)

    def observe_transfer(self, tokens: float, spent_s: float, now: float) -> None:
        if spent_s > 0:
            self._prefills_since_transfer = 0
            self._transfer.observe((1, tokens), spent_s, now)

    def forget_unused(self, now: float) -> None:
        cutoff = now - _RANK_SCALE_TTL_TARGETS * self._target_s
        for rank, own in list(self._ranks.items()):
            if own.seen_at < cutoff and not rank.state.load.backlog.prefills:
                self._rank_scales.pop(rank, None)
                own.scale = DecayingRatio(1.0)
                if not rank.state.load.ledger.requests:
                    del self._ranks[rank]

    def _note_end(
        self, rank: Rank, timer: PrefillTimer, prefill: Prefill, how: PrefillEnd, now: float
    ) -> None:
        if (period := timer.note_end(prefill, how, now)) is None:
            return
        fit, self.is_learnt = self._prefill, True
        samples = fit.samples
        if period.is_complete:
            fit.observe(period.amounts, period.spent_s, now)
            if fit.is_warm and rank in self._ranks:
                self._observe_rank(rank, period, now)
        else:
            fit.assume_scale(fit.over_prior(period.amounts, period.spent_s))

        self._prefills_since_transfer += 1
        if self._prefills_since_transfer == _TRANSFER_TTL_PREFILLS:
            self._transfer = TimeFit([*_TRANSFER_PRIOR.values()])
        elif samples and fit.samples == samples:  # The fit has not changed, as is usual on a busy router.
            return
        self.lead_s = self._estimate_lead_s()
        # Until they have been timed, decode steps and transfers are taken to be as fast as prefills are.
        scale = self.prefill_time_scale
        self._decode.assume_scale(scale)
        self._transfer.assume_scale(scale)

    def _observe_rank(self, rank: Rank, period: BusyPeriod, now: float) -> None:
        own = self._ranks[rank]
        own.seen_at, scale = now, own.scale
        scale.observe(period.spent_s, self._prefill.predict(period.amounts))
        if (
            scale.samples >= _RANK_SCALE_MIN_SAMPLES
            and not 1 / _RANK_SCALE_MIN_RATIO < scale.value < _RANK_SCALE_MIN_RATIO
            and abs(scale.numerator - scale.denominator) > _RANK_SCALE_MIN_DIFFERENCE_TARGETS * self._target_s
        ):
            self._rank_scales[rank] = scale.value
        else:
            self._rank_scales.pop(rank, None)

    def _estimate_lead_s(self) -> float:
        """Twice what an empty prompt takes on an idle rank.

        The fit cannot always tell the trip from the fixed time, but it knows their sum.
        """
        return min(2 * self._prefill.predict((1, 0, 0, 1)), _MAX_LEAD_TARGETS * self._target_s)
