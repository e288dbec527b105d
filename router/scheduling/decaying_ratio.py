"""An exponentially weighted average that resists outliers."""

DECAY = 0.98
"""The weight that older samples keep at each new one, so the average spans about the last 50."""
OUTLIER_RATIO = 8
"""A sample that is this many times the usual one is an outlier. Here, it counts as no more than that."""


class DecayingRatio:
    """One decaying sum over another, so a sample counts in proportion to its denominator."""

    def __init__(self, initial: float) -> None:
        self.value = initial
        self.samples = 0
        self.numerator = self.denominator = 0.0

    def observe(self, numerator: float, denominator: float) -> None:
        self.samples += 1
        self.numerator = DECAY * self.numerator + min(numerator, OUTLIER_RATIO * self.value * denominator)
        self.denominator = DECAY * self.denominator + denominator
        if self.numerator > 0 and self.denominator > 0:
            self.value = self.numerator / self.denominator
