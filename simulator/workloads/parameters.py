"""Parameters are declared once, as dataclass fields. Checks, flags and file keys all come from there."""

import math
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

NO_LIMIT = -1


class WorkloadError(ValueError):
    """A mistake in a workload. The message names the parameter or the line."""


@dataclass(frozen=True, slots=True)
class Rule:
    kind: type
    help: str
    least: float = 0
    most: float = 1e9
    is_limit: bool = False
    """A limit may also be -1, for none."""
    choices: tuple[str, ...] = ()

    @property
    def expected(self) -> str:
        if self.choices:
            return " or ".join(self.choices)
        if self.kind not in (int, float):
            return "true or false" if self.kind is bool else "text"
        number = "a whole number" if self.kind is int else "a number"
        span = f"{number} from {Decimal(str(self.least)):f} to {self.most:,.10g}"
        return f"{span}, or -1 for no limit" if self.is_limit else span

    def allows(self, value: Any) -> bool:
        if self.kind not in (int, float):
            return isinstance(value, self.kind) and (not self.choices or value in self.choices)
        if isinstance(value, bool) or not isinstance(value, int | self.kind):
            return False
        return bool(self.least <= value <= self.most or (self.is_limit and value == NO_LIMIT))

    def checked(self, name: str, value: Any) -> Any:
        if not self.allows(value):
            raise WorkloadError(f"{name} must be {self.expected}, not {value!r:.60}")
        return value


def parameter(default: Any, kind: type, help: str, **bounds: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(kind, help, **bounds)})


def rules(declared: Any) -> dict[str, Rule]:
    return {each.name: each.metadata["rule"] for each in fields(declared) if "rule" in each.metadata}


def unlimited_as_infinity(limit: float) -> float:
    return math.inf if limit == NO_LIMIT else limit


@dataclass(frozen=True, kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        for each in fields(self):
            rule, value = each.metadata.get("rule"), getattr(self, each.name)
            if rule and not (value is None and each.default is None):
                rule.checked(each.name, value)

    def require_at_most(self, lower: str, upper: str) -> None:
        low, high = getattr(self, lower), getattr(self, upper)
        if low > high:
            raise WorkloadError(f"{lower} ({low}) may not exceed {upper} ({high})")
