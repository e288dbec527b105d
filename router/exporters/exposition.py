"""Writes metric families as Prometheus's text, a few samples at a time.

A thread would not do: while it had the interpreter's lock, each system call of the loop would wait 5 ms.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

from kvrouter.events.time_slicer import TimeSlicer

_SAMPLES_PER_STEP = 128
_HEADER_LINES = 2


@dataclass
class _Collected:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


async def as_text(families: list[Metric]) -> list[bytes]:
    """In parts. It empties the families as it goes, since freeing all their samples at once is slow."""
    parts, slicer = [], TimeSlicer()
    for family in families:
        for part in _parts_of(family):
            parts.append(part)
            await slicer.pause()
    return parts


def _parts_of(family: Metric) -> Iterator[bytes]:
    some, samples, is_first = copy(family), family.samples, True
    while samples or is_first:
        some.samples = samples[:_SAMPLES_PER_STEP]
        del samples[:_SAMPLES_PER_STEP]
        text = generate_latest(_Collected(some))
        yield text if is_first else text.split(b"\n", _HEADER_LINES)[-1]
        is_first = False
