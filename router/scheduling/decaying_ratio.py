"""An exponentially weighted average that resists outliers, such as an engine's warm-up or a frozen worker."""

from dataclasses import dataclass
from statistics import median_low

DECAY = 0.98
"""The weight that older samples keep at each new one, so the average spans about the last 50."""
# At first there is no average to judge a sample by, so these are kept and judged by their median.
_WARM_UP_SAMPLES = 8
_OUTLIER_RATIO = 8
# An outlier is clipped, but may still add this share to the sum, so that a real slowdown is soon learnt.
_OUTLIER_SHARE = 0.25


@dataclass(eq=False, slots=True)
class RatioSample:
    numerator: float
    denominator: float
    upper_bound: float
    """The most that the numerator could be: for a duration, with the queueing before it counted too."""
    number: int


class DecayingRatio:
    """One decaying sum over another, so a sample counts in proportion to its denominator."""

    def __init__(self, initial: float) -> None:
        self.value = initial
        self.samples = 0
        self.numerator = self.denominator = 0.0
        self._warm_up: list[RatioSample] = []
        self._discarded: list[RatioSample] = []

    def observe(
        self,
        numerator: float,
        denominator: float,
        upper_bound: float = 0.0,
        replaces: RatioSample | None = None,
    ) -> RatioSample:
        """`replaces` is an earlier sample of which this is a fuller measurement."""
        if replaces is None:
            self.samples += 1
            self.numerator *= DECAY
            self.denominator *= DECAY
        sample = RatioSample(numerator, denominator, max(numerator, upper_bound), self.samples)
        if self.samples <= _WARM_UP_SAMPLES:
            self._warm_up = [*(each for each in self._warm_up if each is not replaces), sample]
            self._sum_warm_up()
        else:
            if replaces is not None and replaces not in self._discarded:
                self.numerator -= self._weight(replaces) * replaces.numerator
                self.denominator -= self._weight(replaces) * replaces.denominator
            if self.numerator > 0 and self.denominator > 0:
                limit = _OUTLIER_RATIO * self.numerator / self.denominator * denominator
                sample.numerator = min(numerator, limit + _OUTLIER_SHARE * self.numerator)
            self.numerator += sample.numerator
            self.denominator += denominator
        if self.numerator > 0 and self.denominator > 0:
            self.value = self.numerator / self.denominator
        return sample

    def _sum_warm_up(self) -> None:
        """Sums the first samples afresh, without those from an engine that was still warming up."""
        median = median_low(each.upper_bound / each.denominator for each in self._warm_up)
        kept = [
            each for each in self._warm_up if each.numerator <= _OUTLIER_RATIO * median * each.denominator
        ]
        self._discarded = [each for each in self._warm_up if each not in kept]
        # Some of the kept samples' work may have been done in the discarded time, so assume their worst.
        self.numerator = sum(
            self._weight(each) * (each.upper_bound if self._discarded else each.numerator) for each in kept
        )
        self.denominator = sum(self._weight(each) * each.denominator for each in kept)

    def _weight(self, sample: RatioSample) -> float:
        return DECAY ** (self.samples - sample.number)
