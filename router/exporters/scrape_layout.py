"""Renders a scrape without parsing it, if only its values differ from one that has been parsed.

An engine's lines stay the same from one scrape to the next, and most are the same on every worker. So the
renamed lines are kept as templates, into which the values are copied as the engine wrote them.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import compress, repeat
from math import isfinite
from operator import itemgetter, not_
from typing import NamedTuple

from xxhash import xxh3_128

from kvrouter.router.engines.metric_source import MetricSource
from kvrouter.router.exporters.renaming import Heading, RenamedFamily, scaled
from kvrouter.router.exporters.scrape_parser import LINES_PER_STEP, ParsedScrape, Row

_BYTES_PER_STEP = 2**17
# Neither byte occurs in UTF-8.
_WORKER_LABELS, _END_OF_PART = b"\xff", b"\xfe"
# Only what Prometheus is sure to read as Python does. Any other form of number takes the slow way.
_NUMBERS = re.compile(rb"(?:(?:-?[0-9]{1,40}+(?:\.[0-9]{1,40}+)?+(?:e[-+][0-9]{1,2}+)?+|NaN|[-+]Inf) )*+")
_NON_FINITE = {"nan": b"NaN", "inf": b"+Inf", "-inf": b"-Inf"}

Naming = list[tuple[Heading, str, MetricSource | None]]
"""What each of a scrape's families is served as. It can depend on the other workers' names."""


class Lines:
    """A scrape, with each line cut at its last space."""

    def __init__(self) -> None:
        self.endings: list[bytes] = []
        self.digest = b""
        """Of all the rest."""

    def read(self, body: bytes) -> Iterator[None]:
        digest, start = xxh3_128(), 0
        while start < len(body):
            end = body.find(b"\n", start + _BYTES_PER_STEP)
            end = len(body) if end < 0 else end
            lines = body[start:end].split(b"\n", _BYTES_PER_STEP // 16)
            if b"\n" in lines[-1]:  # The lines are so short that they must go in smaller steps.
                end -= len(lines.pop()) + 1
            cut = list(map(bytes.rpartition, lines, repeat(b" ")))
            self.endings += map(itemgetter(2), cut)
            digest.update(b"\n".join(map(itemgetter(0), cut)) + b"\n")
            start = end + 1
            yield
        self.digest = digest.digest()


class _Template(NamedTuple):
    text: bytearray
    headings: list[Heading]
    lines: list[int]
    """Where each value comes from."""
    scales: list[tuple[int, Fraction]]
    """By their place in `lines`, the values that must be converted."""


class Layout:
    def __init__(self, parsed: ParsedScrape) -> None:
        self.families = {name: replace(family, rows=[]) for name, family in parsed.families.items()}
        self.skipped = parsed.skipped
        self.naming: Naming = []
        self._templates: list[_Template] = []
        self._has_value = bytearray()
        """For each line, whether it ends in a value that can be copied. Any other line must stay as it is."""
        self._other_endings: list[bytes] = []

    def build(self, parsed: ParsedScrape, renamed: list[RenamedFamily], lines: Lines) -> Iterator[None]:
        self.naming, self._has_value = naming_of(renamed), bytearray(len(lines.endings))
        for line in parsed.untimed_lines:
            self._has_value[line] = bool(_NUMBERS.fullmatch(lines.endings[line] + b" "))
            if line % LINES_PER_STEP == 0:
                yield
        self._other_endings = self._others_of(lines)
        for each in renamed:
            for start in range(0, len(each.family.rows), LINES_PER_STEP):
                if rows := each.relabelled(start, LINES_PER_STEP):
                    self._add(each, rows)
                yield

    def _add(self, renamed: RenamedFamily, rows: list[Row]) -> None:
        if not self._templates or len(self._templates[-1].text) >= _BYTES_PER_STEP:
            self._templates.append(_Template(bytearray(), [], [], []))
        text, headings, lines, scales = self._templates[-1]
        headings.append(renamed.heading)
        for suffix, labels, value, line in rows:
            scale = renamed.scale_of(suffix)
            if self._has_value[line]:
                scales += [(len(lines), scale)] if scale else []
                lines.append(line)
            head = f"{renamed.heading.name}{suffix}{{{labels.text}".replace("%", "%%").encode()
            ending = b"%b" if self._has_value[line] else _written(scaled(value, scale))
            text += b"%b%b} %b\n" % (head, _WORKER_LABELS, ending)
        text += _END_OF_PART

    def fits(self, lines: Lines) -> bool:
        """Only for lines with the same digest as those from which it was built."""
        values = b" ".join([*compress(lines.endings, self._has_value), b""])
        return self._others_of(lines) == self._other_endings and bool(_NUMBERS.fullmatch(values))

    def _others_of(self, lines: Lines) -> list[bytes]:
        return list(compress(lines.endings, map(not_, self._has_value)))

    def render(self, lines: Lines, worker_labels: bytes) -> Iterator[Iterator[tuple[Heading, bytes]]]:
        for template in self._templates:
            values = list(map(lines.endings.__getitem__, template.lines))
            for place, scale in template.scales:
                values[place] = _written(scaled(float(values[place]), scale))
            text = bytes(template.text % tuple(values)).replace(_WORKER_LABELS, worker_labels)
            yield zip(template.headings, text.split(_END_OF_PART), strict=False)


def naming_of(renamed: list[RenamedFamily]) -> Naming:
    return [(each.heading, each.family.name, each.source) for each in renamed]


def _written(value: float) -> bytes:
    return b"%r" % value if isfinite(value) else _NON_FINITE[str(value)]
