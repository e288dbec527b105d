"""How fast a model's workers are, learnt from the requests that they finish."""

_STEP_S = 0.010
TOKEN_S = 60e-6
_ATTENTION_PAIR_S = 2.1e-9
CONTEXT_TOKEN_S = 26e-9
_DECAY = 0.98
_FIRST_TOKEN_GAP_S = 0.025


def reference_prefill_s(cached: float, missing: float) -> float:
    """Prefill time of a 32B dense model on two H100s. Only its shape matters, since the scale is learnt."""
    return _STEP_S + missing * (TOKEN_S + _ATTENTION_PAIR_S * (cached + missing / 2))


class FadingRatio:
    """One sum over another, in which each new observation fades those before it."""

    def __init__(self, initial: float) -> None:
        self.value = initial
        self._above = self._below = 0.0

    def observe(self, above: float, below: float) -> None:
        self._above = self._above * _DECAY + above
        self._below = self._below * _DECAY + below
        if self._above > 0 and self._below > 0:
            self.value = self._above / self._below


class Speed:
    def __init__(self) -> None:
        self.prefill_scale = FadingRatio(1.0)
        self.token_gap_s = FadingRatio(_FIRST_TOKEN_GAP_S)
