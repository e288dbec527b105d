"""Reads an engine's Prometheus text, a few lines at a time.

prometheus_client's parser gives up at the first bad line, passes some that Prometheus refuses, and is too
slow for a large fleet.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from kvrouter.router.engines.scrapes import ScrapeProblem

WORKER_LABELS = ("worker", "role", "engine_kind")
"""The router adds these to every sample."""
SUFFIXES = {
    "counter": ("",),
    "gauge": ("",),
    "histogram": ("_bucket", "_sum", "_count"),
    "summary": ("", "_sum", "_count"),
}
MAX_LINE_BYTES = 16 * 2**10
MAX_NAMES = 4096
LINES_PER_STEP = 128

_MAX_CACHED_BYTES = 512
_BOUNDS = {("histogram", "_bucket"): "le", ("summary", ""): "quantile"}
_NAME = re.compile(r"(?!_total$)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r'\s*+((?!__)[a-zA-Z_][a-zA-Z0-9_]*+)\s*+=\s*+"((?:[^"\\]++|\\[\\"n])*+)"\s*+(?:,\s*+|$)')
_BOUND = re.compile(r"[-+]?(?:(?:[0-9]{1,40}(?:\.[0-9]{0,40})?)(?:[eE][-+]?[0-9]{1,2})?|Inf|inf)")
_ESCAPE = re.compile(r'\\([\\"n])')


class Labels(NamedTuple):
    text: str
    """The `name="value",` pairs, sorted and escaped."""
    values: Mapping[str, str]

    @classmethod
    def of(cls, values: Mapping[str, str]) -> "Labels":
        quoted = {name: escaped(value).replace('"', '\\"') for name, value in values.items()}
        return cls("".join(f'{name}="{value}",' for name, value in sorted(quoted.items())), values)


Row = tuple[str, Labels, float, int]
"""The suffix of a sample's name, its labels, its value and the number of its line."""


@dataclass
class Family:
    name: str
    """A counter's name always ends in `_total` here, even if the engine left that off."""
    type: str
    help: str
    rows: list[Row] = field(default_factory=list)
    size: int = 0
    """How many rows it has. A layout keeps this, and not the rows."""


class _SampleName(NamedTuple):
    """What the name of a sample implies."""

    family: Family
    suffix: str
    bound: str | None
    """The label that its samples must have: `le` or `quantile`."""
    seen: set[str]
    """The label sets read so far, to drop duplicates."""


class ParsedScrape:
    def __init__(self, assumed_types: Mapping[str, str]) -> None:
        """`assumed_types` gives the types of names that have no TYPE line."""
        self.families: dict[str, Family] = {}
        self.skipped: Counter[str] = Counter()
        self.untimed_lines: list[int] = []
        """The samples that have no timestamp, and so end in their value."""
        self._assumed_types = assumed_types
        self._types: dict[str, str] = {}
        self._helps: dict[str, str] = {}
        self._names: dict[bytes, _SampleName] = {}
        self._seen: dict[str, set[str]] = {}

    def read(self, body: bytes) -> Iterator[None]:
        """Fills `families`, and yields between steps so that the event loop can run."""
        for number, line in enumerate(io.BytesIO(body)):
            if number % LINES_PER_STEP == 0 or len(line) > _MAX_CACHED_BYTES:
                yield
            try:
                if len(line) > MAX_LINE_BYTES:
                    self.skipped[ScrapeProblem.LONG_LINE] += 1
                elif (line := line.strip()).startswith(b"#"):
                    self._comment(line.decode())
                elif line:
                    self._sample(line, number)
            except ValueError:
                self.skipped[ScrapeProblem.MALFORMED_LINE] += 1

    def _comment(self, line: str) -> None:
        words = line[1:].split(maxsplit=2)
        if len(words) < 3:
            return
        keyword, name, rest = words
        if keyword == "HELP" and len(self._helps) < MAX_NAMES:
            self._helps[name] = _unescaped(rest)
        elif keyword == "TYPE" and rest in SUFFIXES and len(self._types) < MAX_NAMES:
            self._types.setdefault(name, rest)

    def _sample(self, line: bytes, number: int) -> None:
        head, brace, numbers = line.rpartition(b"}")
        if brace:
            name, text = head.split(b"{", 1)
        else:
            (name, numbers), text = line.split(maxsplit=1), b""
        labels = _cached_labels(text) if len(text) <= _MAX_CACHED_BYTES else _labels(text)
        try:
            value = float(numbers)
            self.untimed_lines.append(number)
        except ValueError:
            value, _timestamp = map(float, numbers.split())
        known = self._names.get(name) or self._new_name(name)
        if known is None:
            self.skipped[ScrapeProblem.TOO_MANY_NAMES] += 1
        elif known.bound and known.bound not in labels.values:
            raise ValueError(f"no {known.bound} label")
        elif labels.text in known.seen:
            self.skipped[ScrapeProblem.DUPLICATE] += 1
        else:
            known.seen.add(labels.text)
            known.family.rows.append((known.suffix, labels, value, number))
            known.family.size += 1

    def _new_name(self, written: bytes) -> _SampleName | None:
        name = written.decode().rstrip()
        if not _NAME.fullmatch(name):
            raise ValueError("not a name")
        if len(self._names) >= MAX_NAMES:
            return None
        declared, kind, suffix = self._declaration(name)
        family_name = declared.removesuffix("_total") + "_total" if kind == "counter" else declared
        family = self.families.setdefault(
            family_name, Family(family_name, kind, self._helps.get(declared, ""))
        )
        if family.type != kind or suffix not in SUFFIXES[kind]:
            raise ValueError("not a sample of its family")
        seen = self._seen.setdefault(family_name + suffix, set())
        known = self._names[written] = _SampleName(family, suffix, _BOUNDS.get((kind, suffix)), seen)
        return known

    def _declaration(self, name: str) -> tuple[str, str, str]:
        """The name that a sample's family was declared by, its type, and the sample's suffix."""
        stem, _, ending = name.rpartition("_")
        for types in (self._types, self._assumed_types):
            if name in types:
                return name, types[name], ""
            if stem in types and f"_{ending}" in SUFFIXES[types[stem]]:
                return stem, types[stem], f"_{ending}"
            if ending == "total" and types.get(stem) == "counter":
                return stem, "counter", ""
        return name, "counter" if ending == "total" else "gauge", ""


def escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: "\n" if found[1] == "n" else found[1], text) if "\\" in text else text


def _labels(written: bytes) -> Labels:
    text, position = written.decode().strip(), 0
    values: dict[str, str] = {}
    while position < len(text):
        found = _LABEL.match(text, position)
        if not found or found[1] in values:
            raise ValueError("not a label")
        values[found[1]], position = _unescaped(found[2]), found.end()
    if not all(_BOUND.fullmatch(values[name]) for name in _BOUNDS.values() if name in values):
        raise ValueError("not a bound")
    for name in WORKER_LABELS:
        if name in values:  # As Prometheus does with a label that clashes with a target's.
            free = name
            while free in values:
                free = f"exported_{free}"
            values[free] = values.pop(name)
    return Labels.of(values)


# Most label sets recur, in every family and on every worker.
_cached_labels = lru_cache(maxsize=8192)(_labels)
