"""Gives the families of one scrape their places among those of the whole fleet."""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from math import isfinite
from typing import NamedTuple

from prometheus_client.utils import floatToGoString

from kvrouter.router.exporters.scrape_parser import SUFFIXES, Family, Labels, Row
from kvrouter.router.exporters.vocabulary import VOCABULARY, Source

LISTED_TYPES = {source.name: term.type for term in VOCABULARY for source in term.sources}


class Heading(NamedTuple):
    name: str
    type: str
    help: str


class Placed(NamedTuple):
    heading: Heading
    family: Family
    source: Source | None = None

    def rows(self, start: int, count: int) -> list[Row]:
        rows, source = self.family.rows[start : start + count], self.source
        if source is None or not source.changes_samples:
            return rows
        return [converted for row in rows if (converted := _converted(row, source))]


class Names:
    """One exposition's names. Each has one type: the table's, or else that of the first worker to have it."""

    def __init__(self) -> None:
        self._owners: dict[str, Heading] = {}
        self._listed = [(self._own(Heading(each.name, each.type, each.about)), each) for each in VOCABULARY]

    def place(self, families: dict[str, Family], kind: str, problems: Counter[str]) -> Iterator[Placed]:
        taken: set[tuple[str, tuple[str, str] | None]] = set()
        moved: set[str] = set()
        for heading, term in self._listed:
            for source in term.sources:
                family = families.get(source.name)
                if family and family.type == term.type and (term.name, source.adds) not in taken:
                    taken.add((term.name, source.adds))
                    moved.update(() if source.stays else [source.name])
                    yield Placed(heading, family, source)
        used = {name for name, _ in taken}
        for family in families.values():
            if family.name in moved or _is_creation_time(family, families):
                continue
            name = _unprefixed(family.name)
            found = self._claim(name, family, used)
            if found is None:
                found = self._claim(f"{kind}_{name}", family, used)
                problems["renamed_for_clash" if found else "dropped_for_clash"] += len(family.rows)
            if found:
                used.add(found.name)
                yield Placed(found, family)

    def _claim(self, name: str, family: Family, used: set[str]) -> Heading | None:
        if name in used:
            return None
        if owner := self._owners.get(name):
            return owner if (owner.name, owner.type) == (name, family.type) else None
        if any(name + suffix in self._owners for suffix in SUFFIXES[family.type]):
            return None
        return self._own(Heading(name, family.type, family.help or "As the engine reports it."))

    def _own(self, heading: Heading) -> Heading:
        for suffix in ("", *SUFFIXES[heading.type]):
            self._owners[heading.name + suffix] = heading
        return heading


def _unprefixed(name: str) -> str:
    prefix, _, rest = name.partition(":")
    is_engines = prefix in ("vllm", "sglang") and rest[:1].isalpha()
    # Colons are for recording rules. Another library's prefix, such as LMCache's, stays to tell whose it is.
    return (rest if is_engines else name).replace(":", "_")


def _is_creation_time(family: Family, families: dict[str, Family]) -> bool:
    stem = family.name.removesuffix("_created")
    owners = (families.get(stem), families.get(f"{stem}_total"))
    return stem != family.name and any(owner and owner.type != "gauge" for owner in owners)


def _converted(row: Row, source: Source) -> Row | None:
    suffix, labels, value = row
    values = dict(labels.values)
    if source.where and values.pop(source.where[0], None) != source.where[1]:
        return None
    if source.adds:
        values.setdefault(*source.adds)
    if source.relabels and source.relabels[0] in values:
        values[source.relabels[1]] = values.pop(source.relabels[0])
    if source.scale != 1:
        if suffix == "_bucket":
            # From its digits, so that 0.7 ms gives 0.0007 and not its neighbour.
            if isfinite(float(values["le"])):
                values["le"] = floatToGoString(Fraction(values["le"]) * source.scale)  # type: ignore[no-untyped-call]
        elif suffix != "_count":
            value = value * source.scale.numerator / source.scale.denominator
    return suffix, Labels.of(values), value
