"""How one of an engine's Prometheus series maps to a unified series of /metrics/engines."""

from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class MetricSource:
    """If a worker has several sources of one unified series, the first is used, unless `adds` differs."""

    unified: str
    """A name in `exporters.vocabulary`."""
    name: str
    """The name in the engine's /metrics."""
    scale: Fraction = Fraction(1)
    adds: tuple[str, str] | None = None
    """A label and value to add, so that one worker can have several sources of the same unified series."""
    where: tuple[str, str] | None = None
    """Take only the samples with this label and value, and drop the label."""
    relabels: tuple[str, str] | None = None
    """A label's old and new names."""
    stays: bool = False
    """The series is also served under its own name."""

    @property
    def changes_samples(self) -> bool:
        return bool(self.scale != 1 or self.adds or self.where or self.relabels)
