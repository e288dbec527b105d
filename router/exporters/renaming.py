"""Renames the metric families of each worker's scrape, so that the whole fleet fits one exposition."""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from math import isfinite
from typing import NamedTuple

from prometheus_client.utils import floatToGoString

from kvrouter.router.engines.metric_source import MetricSource
from kvrouter.router.engines.registry import profiles
from kvrouter.router.engines.scrapes import ScrapeProblem
from kvrouter.router.exporters.scrape_parser import SUFFIXES, Family, Labels, Row
from kvrouter.router.exporters.vocabulary import vocabulary


class Heading(NamedTuple):
    """The name, TYPE and HELP of a family that the router serves."""

    name: str
    type: str
    help: str


class RenamedFamily(NamedTuple):
    """A scraped family, and the heading that it is served under."""

    heading: Heading
    family: Family
    source: MetricSource | None = None

    def relabelled(self, start: int, count: int) -> list[Row]:
        """Some of its rows, whose values are still to be `scaled`."""
        rows, source = self.family.rows[start : start + count], self.source
        if source is None or not source.changes_samples:
            return rows
        return [converted for row in rows if (converted := _converted(row, source))]

    def scale_of(self, suffix: str) -> Fraction | None:
        is_scaled = self.source and self.source.scale != 1 and suffix not in ("_bucket", "_count")
        return self.source.scale if self.source and is_scaled else None


def scaled(value: float, scale: Fraction | None) -> float:
    return value * scale.numerator / scale.denominator if scale else value


class Renamer:
    """Hands out the names of one exposition, in which each name must have a single type.

    A unified series has the vocabulary's type. Any other name has the type of the first worker to use it.
    """

    def __init__(self) -> None:
        self._headings: dict[str, Heading] = {}
        """By every sample name that a heading covers, such as a histogram's `_sum`."""
        self._unified = [
            (self._reserve(Heading(each.name, each.type, each.help)), each.sources) for each in vocabulary()
        ]
        self._engine_prefixes = profiles().keys()
        self.source_types = {
            source.name: heading.type for heading, sources in self._unified for source in sources
        }

    def rename(
        self, families: dict[str, Family], kind: str, problems: Counter[str]
    ) -> Iterator[RenamedFamily]:
        """One worker's families: first the unified ones, then the rest without the engine's prefix."""
        taken: set[tuple[str, tuple[str, str] | None]] = set()
        moved: set[str] = set()
        for heading, sources in self._unified:
            for source in sources:
                family = families.get(source.name)
                if family and family.type == heading.type and (heading.name, source.adds) not in taken:
                    taken.add((heading.name, source.adds))
                    moved.update(() if source.stays else [source.name])
                    yield RenamedFamily(heading, family, source)
        used = {name for name, _ in taken}
        for family in families.values():
            if family.name in moved or _is_creation_time(family, families):
                continue
            name = self._unprefixed(family.name)
            found = self._claim(name, family, used)
            if found is None:
                found = self._claim(f"{kind}_{name}", family, used)
                problem = ScrapeProblem.RENAMED_FOR_CLASH if found else ScrapeProblem.DROPPED_FOR_CLASH
                problems[problem] += family.size
            if found:
                used.add(found.name)
                yield RenamedFamily(found, family)

    def _claim(self, name: str, family: Family, used: set[str]) -> Heading | None:
        """None if this worker has already `used` the name, or another worker gave it another type."""
        if name in used:
            return None
        if heading := self._headings.get(name):
            return heading if (heading.name, heading.type) == (name, family.type) else None
        if any(name + suffix in self._headings for suffix in SUFFIXES[family.type]):
            return None
        return self._reserve(Heading(name, family.type, family.help or "As the engine reports it."))

    def _reserve(self, heading: Heading) -> Heading:
        for suffix in ("", *SUFFIXES[heading.type]):
            self._headings[heading.name + suffix] = heading
        return heading

    def _unprefixed(self, name: str) -> str:
        """Drops an engine's prefix, but keeps a library's, such as `lmcache:`."""
        prefix, _, rest = name.partition(":")
        has_engine_prefix = prefix in self._engine_prefixes and rest[:1].isalpha()
        return (rest if has_engine_prefix else name).replace(":", "_")  # Colons are for recording rules.


def _is_creation_time(family: Family, families: dict[str, Family]) -> bool:
    stem = family.name.removesuffix("_created")
    owners = (families.get(stem), families.get(f"{stem}_total"))
    return stem != family.name and any(owner and owner.type != "gauge" for owner in owners)


def _converted(row: Row, source: MetricSource) -> Row | None:
    suffix, labels, value, line = row
    values = dict(labels.values)
    if source.where and values.pop(source.where[0], None) != source.where[1]:
        return None
    if source.adds:
        values.setdefault(*source.adds)
    if source.relabels and source.relabels[0] in values:
        values[source.relabels[1]] = values.pop(source.relabels[0])
    if source.scale != 1 and suffix == "_bucket" and isfinite(float(values["le"])):
        # Exact arithmetic, so that 0.7 ms gives 0.0007 and not the nearest float product.
        values["le"] = floatToGoString(Fraction(values["le"]) * source.scale)  # type: ignore[no-untyped-call]
    return suffix, Labels.of(values), value, line
