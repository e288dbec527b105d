"""All workers' series under one vocabulary. The work is done on request, in slices of the event loop."""

from collections.abc import AsyncIterator, Iterable
from math import isfinite

from prometheus_client import Metric
from prometheus_client.samples import Sample

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.exporters.renaming import LISTED_TYPES, Heading, Names
from kvrouter.router.exporters.scrape_parser import (
    LINES_PER_STEP,
    OUR_LABELS,
    Exposition,
    Labels,
    Row,
    escaped,
)
from kvrouter.router.workers.worker import Worker

_SPELT = {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}
_SCRAPED_BYTES_PER_PART = 2**20


async def unified_parts(workers: Iterable[Worker]) -> AsyncIterator[list[Metric]]:
    """A few workers' families at a time. A large fleet's all at once would make garbage collection slow."""
    names, size = Names(), 0
    group: list[Worker] = []
    for worker in _in_order(workers):
        group.append(worker)
        size += len(worker.scrapes.last.body) if worker.scrapes.last else 0
        if size >= _SCRAPED_BYTES_PER_PART:
            yield await unified_families(group, names)
            group, size = [], 0
    if families := await unified_families(group, names):
        yield families


async def unified_families(workers: Iterable[Worker], names: Names | None = None) -> list[Metric]:
    """Counters, gauges, histograms and summaries. The series of one histogram may differ in their buckets."""
    families: dict[Heading, Metric] = {}
    async for heading, ours, rows in _batches(workers, names or Names()):
        if heading not in families:
            name = heading.name.removesuffix("_total") if heading.type == "counter" else heading.name
            families[heading] = Metric(name, heading.help, heading.type)
        families[heading].samples += [
            Sample(heading.name + suffix, {**labels.values, **ours.values}, value)
            for suffix, labels, value in rows
        ]
    return list(families.values())


async def unified_text(workers: Iterable[Worker]) -> list[bytes]:
    """The same as an exposition, in parts. It makes no object per sample that outlives its worker's turn."""
    families: dict[Heading, list[bytes]] = {}
    async for heading, ours, rows in _batches(workers, Names()):
        name, last = heading.name, ours.text.removesuffix(",")
        if heading not in families:
            families[heading] = [
                f"# HELP {name} {escaped(heading.help)}\n# TYPE {name} {heading.type}\n".encode()
            ]
        lines = [
            f"{name}{suffix}{{{labels.text}{last}}} {value if isfinite(value) else _SPELT[str(value)]}\n"
            for suffix, labels, value in rows
        ]
        families[heading].append("".join(lines).encode())
    parts: list[bytes] = []
    for family in families.values():
        parts += family
    return parts


def _in_order(workers: Iterable[Worker]) -> list[Worker]:
    """The same on all replicas, so that they settle a clash of names alike."""
    return sorted(workers, key=lambda worker: worker.id)


async def _batches(
    workers: Iterable[Worker], names: Names
) -> AsyncIterator[tuple[Heading, Labels, list[Row]]]:
    slicer = TimeSlicer()
    for worker in _in_order(workers):
        scrape = worker.scrapes.read()
        if scrape is None or not worker.healthy:
            continue
        kind = worker.facts.kind
        ours = Labels.of(dict(zip(OUR_LABELS, (worker.id, worker.spec.role.value, kind), strict=True)))
        exposition = Exposition(LISTED_TYPES)
        await slicer.run(exposition.read(scrape.body))
        for placed in names.place(exposition.families, kind, exposition.skipped):
            for start in range(0, len(placed.family.rows), LINES_PER_STEP):
                if rows := placed.rows(start, LINES_PER_STEP):
                    yield placed.heading, ours, rows
                await slicer.pause()
        if not scrape.is_counted:
            scrape.is_counted = True
            worker.scrapes.problems += exposition.skipped
