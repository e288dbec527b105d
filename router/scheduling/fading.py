"""A running average that neither a slow start nor one frozen worker can spoil."""

from dataclasses import dataclass
from statistics import median_low

DECAY = 0.98
_SETTLED_SAMPLES = 8
_OUTLIER_RATIO = 8
_OUTLIER_SHARE = 0.25


@dataclass(eq=False, slots=True)
class Sample:
    above: float
    below: float
    at_most: float
    """What `above` would be if all the waiting around it were counted too."""
    number: int


class FadingRatio:
    """One sum over another, in which each new sample fades those before it."""

    def __init__(self, initial: float) -> None:
        self.value = initial
        self.samples = 0
        self.above = self.below = 0.0
        self._first: list[Sample] = []
        self._left_out: list[Sample] = []

    def observe(
        self, above: float, below: float, at_most: float = 0.0, replaces: Sample | None = None
    ) -> Sample:
        """`replaces` is an earlier sample of which this is a fuller measurement."""
        if replaces is None:
            self.samples += 1
            self.above, self.below = self.above * DECAY, self.below * DECAY
        sample = Sample(above, below, max(above, at_most), self.samples)
        if self.samples <= _SETTLED_SAMPLES:
            self._first = [*(each for each in self._first if each is not replaces), sample]
            self._sum_first()
        else:
            if replaces is not None and replaces not in self._left_out:
                self.above -= self._weight(replaces) * replaces.above
                self.below -= self._weight(replaces) * replaces.below
            if self.above > 0 and self.below > 0:
                # One worker that froze for a minute must not undo all that we know.
                most = _OUTLIER_RATIO * self.above / self.below * below + _OUTLIER_SHARE * self.above
                sample.above = min(above, most)
            self.above, self.below = self.above + sample.above, self.below + below
        if self.above > 0 and self.below > 0:
            self.value = self.above / self.below
        return sample

    def _sum_first(self) -> None:
        """Leave out the samples that met an engine which was still warming up."""
        typical = median_low(each.at_most / each.below for each in self._first)
        warm = [each for each in self._first if each.above <= _OUTLIER_RATIO * typical * each.below]
        # The time that is left out may have covered some of the others' work.
        is_whole = len(warm) == len(self._first)
        self.above = sum(self._weight(each) * (each.above if is_whole else each.at_most) for each in warm)
        self.below = sum(self._weight(each) * each.below for each in warm)
        self._left_out = [each for each in self._first if each not in warm]

    def _weight(self, sample: Sample) -> float:
        return DECAY ** (self.samples - sample.number)
