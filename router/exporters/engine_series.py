"""Serves all workers' own metrics under unified names. Scrapes are parsed on request, in time slices."""

from collections.abc import AsyncIterator, Iterable
from math import isfinite

from prometheus_client import Metric
from prometheus_client.samples import Sample

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.exporters.renaming import Heading, Renamer
from kvrouter.router.exporters.scrape_parser import (
    LINES_PER_STEP,
    WORKER_LABELS,
    Labels,
    ParsedScrape,
    Row,
    escaped,
)
from kvrouter.router.workers.worker import Worker

_NON_FINITE = {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}
_SCRAPED_BYTES_PER_PART = 2**20


async def unified_parts(workers: Iterable[Worker]) -> AsyncIterator[list[Metric]]:
    """Yields a few workers' families at a time, since a large fleet's would slow garbage collection."""
    renamer, size = Renamer(), 0
    group: list[Worker] = []
    for worker in _in_order(workers):
        group.append(worker)
        size += len(worker.scrapes.last.body) if worker.scrapes.last else 0
        if size >= _SCRAPED_BYTES_PER_PART:
            yield await unified_families(group, renamer)
            group, size = [], 0
    if families := await unified_families(group, renamer):
        yield families


async def unified_families(workers: Iterable[Worker], renamer: Renamer | None = None) -> list[Metric]:
    """The families as objects, for OTLP. The series of one histogram may differ in their buckets."""
    families: dict[Heading, Metric] = {}
    async for heading, worker_labels, rows in _batches(workers, renamer or Renamer()):
        if heading not in families:
            name = heading.name.removesuffix("_total") if heading.type == "counter" else heading.name
            families[heading] = Metric(name, heading.help, heading.type)
        families[heading].samples += [
            Sample(heading.name + suffix, {**labels.values, **worker_labels.values}, value)
            for suffix, labels, value in rows
        ]
    return list(families.values())


async def unified_text(workers: Iterable[Worker]) -> list[bytes]:
    """The Prometheus text format, in parts. Only one worker's parsed samples are in memory at a time."""
    families: dict[Heading, list[bytes]] = {}
    async for heading, worker_labels, rows in _batches(workers, Renamer()):
        name, last = heading.name, worker_labels.text.removesuffix(",")
        if heading not in families:
            families[heading] = [
                f"# HELP {name} {escaped(heading.help)}\n# TYPE {name} {heading.type}\n".encode()
            ]
        lines = [
            f"{name}{suffix}{{{labels.text}{last}}} {value if isfinite(value) else _NON_FINITE[str(value)]}\n"
            for suffix, labels, value in rows
        ]
        families[heading].append("".join(lines).encode())
    parts: list[bytes] = []
    for family in families.values():
        parts += family
    return parts


def _in_order(workers: Iterable[Worker]) -> list[Worker]:
    """The same order on all replicas, so that they resolve name clashes alike."""
    return sorted(workers, key=lambda worker: worker.id)


async def _batches(
    workers: Iterable[Worker], renamer: Renamer
) -> AsyncIterator[tuple[Heading, Labels, list[Row]]]:
    slicer = TimeSlicer()
    for worker in _in_order(workers):
        scrape = worker.scrapes.read()
        if scrape is None or not worker.healthy:
            continue
        kind = worker.facts.kind
        worker_labels = Labels.of(
            dict(zip(WORKER_LABELS, (worker.id, worker.spec.role.value, kind), strict=True))
        )
        exposition = ParsedScrape(renamer.source_types)
        await slicer.run(exposition.read(scrape.body))
        for renamed in renamer.rename(exposition.families, kind, exposition.skipped):
            for start in range(0, len(renamed.family.rows), LINES_PER_STEP):
                if rows := renamed.rows(start, LINES_PER_STEP):
                    yield renamed.heading, worker_labels, rows
                await slicer.pause()
        if not scrape.problems_counted:
            scrape.problems_counted = True
            worker.scrapes.problems += exposition.skipped
