"""Learns a duration that is a sum of terms, such as a fixed time and a time for each token.

This is an extended Kalman filter over the terms' logarithms. So no term can turn negative, errors count as
ratios, and a term of which the traffic says nothing keeps its value.
"""

from collections.abc import Sequence
from math import exp, inf, log, sqrt
from operator import mul, truediv
from statistics import fmean, median_low

from kvrouter.router.scheduling.decaying_ratio import DECAY, OUTLIER_RATIO

_NOISE = 0.15
"""The usual relative error of one sample."""
# How far each term may move between two samples. With that noise, this makes the fit span about the last 30.
_DRIFT = 0.005
# Beyond this many standard deviations, a larger error moves the fit no further.
_OUTLIER_DEVIATIONS = 2
# At first there is no fit to judge a sample by. So these are kept, and judged by their median.
_WARM_UP_SAMPLES = 8
# The variance of a term's logarithm at first: its proportion to the others is known to a factor of 3.
_PRIOR_VARIANCE = 1.2
# A term that fell to nothing could never rise again, so it stays within this ratio of the others.
_MAX_FALL = 50
# To save CPU on a busy router, samples of the usual length are taken at most this often.
_MIN_INTERVAL_S = 0.02

Amounts = Sequence[float]
"""How many of each term's unit a sample has, such as 1 step and 500 tokens."""


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    total: float = sum(map(mul, first, second))
    return total


class TimeFit:
    def __init__(self, prior: Sequence[float]) -> None:
        """Only the proportions of `prior` outlast the first sample."""
        self.terms = list(prior)
        self.samples = 0
        self._prior = prior
        self._mean_s = 0.0
        self._next_sample_at = -inf
        self._covariance: list[list[float]] = []
        self._warm_up: list[tuple[Amounts, float, float]] = []

    @property
    def is_warm(self) -> bool:
        return self.samples >= _WARM_UP_SAMPLES

    def predict(self, amounts: Amounts) -> float:
        return _dot(self.terms, amounts)

    def over_prior(self, amounts: Amounts, seconds: float) -> float:
        return seconds / _dot(self._prior, amounts)

    def assume_scale(self, scale: float) -> None:
        """Stands in for samples until there are some."""
        if not self.samples:
            self.terms = [scale * term for term in self._prior]

    def observe(self, amounts: Amounts, seconds: float, now: float, noise: float = _NOISE) -> None:
        if self.is_warm:
            predicted = self.predict(amounts)
            self._mean_s += (1 - DECAY) * (predicted - self._mean_s)
            if now >= self._next_sample_at or predicted > 2 * self._mean_s:
                self.samples += 1
                self._next_sample_at = now + _MIN_INTERVAL_S
                # No engine is quite a sum of terms. Where they misfit, the long samples matter most.
                self._update(amounts, seconds, noise, weight=predicted / self._mean_s)
            return
        self.samples += 1
        self._warm_up.append((amounts, seconds, noise))
        scales = [self.over_prior(amounts, seconds) for amounts, seconds, _ in self._warm_up]
        median, size = median_low(scales), range(len(self._prior))
        self.terms = [median * term for term in self._prior]
        self._covariance = [[_PRIOR_VARIANCE * (row == column) for column in size] for row in size]
        for sample, scale in zip(self._warm_up, scales, strict=True):
            if 1 / OUTLIER_RATIO < scale / median < OUTLIER_RATIO:
                self._update(*sample)
        self._mean_s = fmean(self.predict(amounts) for amounts, _, _ in self._warm_up)

    def _update(self, amounts: Amounts, seconds: float, noise: float, weight: float = 1.0) -> None:
        predicted, covariance = self.predict(amounts), self._covariance
        shares = [part / predicted for part in map(mul, self.terms, amounts)]
        gains = [_dot(row, shares) for row in covariance]
        error, uncertainty = log(seconds / predicted), _dot(gains, shares)
        excess = abs(error) / (_OUTLIER_DEVIATIONS * sqrt(uncertainty + noise**2))
        variance = (uncertainty + noise**2 / weight) * max(1.0, excess)
        # The first updates were made around a poor fit, so the certainty that they gave is taken back.
        drift = _DRIFT**2 + _PRIOR_VARIANCE / max(self.samples, _WARM_UP_SAMPLES) ** 2
        for place, (row, gain) in enumerate(zip(covariance, gains, strict=True)):
            gain /= variance
            self.terms[place] *= exp(gain * error)
            row[:] = [value - gain * other for value, other in zip(row, gains, strict=True)]
            if row[place] < _PRIOR_VARIANCE:
                row[place] += drift
        scales = sorted(map(truediv, self.terms, self._prior))
        if scales[0] < (floor := scales[len(scales) // 2] / _MAX_FALL):
            self.terms = [
                max(term, floor * prior) for term, prior in zip(self.terms, self._prior, strict=True)
            ]
