"""Serves all workers' own metrics under unified names. Scrapes are parsed on request, in time slices."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Generator, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.samples import Sample

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.engines.scrapes import Scrape, bring_up_to_date
from kvrouter.router.exporters.renaming import Heading, Renamer, scaled
from kvrouter.router.exporters.scrape_layout import Layout, Lines, naming_of
from kvrouter.router.exporters.scrape_parser import (
    LINES_PER_STEP,
    WORKER_LABELS,
    Labels,
    ParsedScrape,
    escaped,
)
from kvrouter.router.workers.worker import Worker

_SCRAPED_BYTES_PER_PART = 2**20
_PARTS_JOINED = 64

Layouts = dict[tuple[str, bytes], Layout]
"""By engine kind, and the digest of a scrape's lines."""


async def unified_parts(workers: Iterable[Worker]) -> AsyncIterator[list[Metric]]:
    """Yields a few workers' families at a time, since a large fleet's would slow garbage collection."""
    renamer, size = Renamer(), 0
    group: list[Worker] = []
    for worker in await _up_to_date(workers):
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
    renamer, slicer = renamer or Renamer(), TimeSlicer()
    for worker, scrape, ours in _scrapes_of(workers):
        parsed = ParsedScrape(renamer.source_types)
        await slicer.run(parsed.read(scrape.body))
        for each in renamer.rename(parsed.families, worker.facts.kind, parsed.skipped):
            heading = each.heading
            for start in range(0, len(each.family.rows), LINES_PER_STEP):
                if samples := [
                    Sample(
                        heading.name + suffix,
                        {**labels.values, **ours.values},
                        scaled(value, each.scale_of(suffix)),
                    )
                    for suffix, labels, value, _ in each.relabelled(start, LINES_PER_STEP)
                ]:
                    if heading not in families:
                        name = (
                            heading.name.removesuffix("_total") if heading.type == "counter" else heading.name
                        )
                        families[heading] = Metric(name, heading.help, heading.type)
                    families[heading].samples += samples
                await slicer.pause()
        _count_problems(worker, scrape, parsed.skipped)
    return list(families.values())


async def unified_text(workers: Iterable[Worker], layouts: Layouts | None = None) -> list[bytes]:
    """The Prometheus text format, in parts. `layouts` keeps what the next call can use again."""
    rendering = _Rendering({} if layouts is None else layouts)
    await TimeSlicer().run(rendering.run(await _up_to_date(workers)))
    return rendering.parts


class _Rendering:
    def __init__(self, layouts: Layouts) -> None:
        self.parts: list[bytes] = []
        self._layouts = layouts
        self._renamer = Renamer()
        self._families: defaultdict[Heading, list[bytes]] = defaultdict(list)
        self._problems: dict[Layout, Counter[str]] = {}
        """For each layout that has been used so far. Once given, names do not change within a rendering."""

    def run(self, workers: Iterable[Worker]) -> Iterator[None]:
        families = self._families
        for worker, scrape, ours in _scrapes_of(workers):
            lines = Lines()
            yield from lines.read(scrape.body)
            key = worker.facts.kind, lines.digest
            layout = self._layouts.get(key)
            if not (layout and layout.fits(lines) and self._is_named_alike(layout, key[0])):
                layout = self._layouts[key] = yield from self._parse(scrape.body, lines, key[0])
            for parts in layout.render(lines, ours.text.removesuffix(",").encode()):
                for heading, part in parts:
                    families[heading].append(part)
                yield
            _count_problems(worker, scrape, self._problems[layout])
        for key in [key for key, layout in self._layouts.items() if layout not in self._problems]:
            del self._layouts[key]
        for heading in list(families):
            header = f"# HELP {heading.name} {escaped(heading.help)}\n# TYPE {heading.name} {heading.type}\n"
            self.parts.append(header.encode())
            own = families.pop(heading)
            for start in range(0, len(own), _PARTS_JOINED):
                self.parts.append(b"".join(own[start : start + _PARTS_JOINED]))
                yield

    def _is_named_alike(self, layout: Layout, kind: str) -> bool:
        if layout not in self._problems:
            problems = layout.skipped.copy()
            if naming_of(list(self._renamer.rename(layout.families, kind, problems))) != layout.naming:
                return False
            self._problems[layout] = problems
        return True

    def _parse(self, body: bytes, lines: Lines, kind: str) -> Generator[None, None, Layout]:
        parsed = ParsedScrape(self._renamer.source_types)
        yield from parsed.read(body)
        layout, problems = Layout(parsed), parsed.skipped.copy()
        yield from layout.build(parsed, list(self._renamer.rename(parsed.families, kind, problems)), lines)
        self._problems[layout] = problems
        return layout


async def _up_to_date(workers: Iterable[Worker]) -> list[Worker]:
    ordered = _in_order(workers)
    await bring_up_to_date(worker.scrapes for worker in ordered)
    return ordered


def _in_order(workers: Iterable[Worker]) -> list[Worker]:
    """The same order on all replicas, so that they resolve name clashes alike."""
    return sorted(workers, key=lambda worker: worker.id)


def _scrapes_of(workers: Iterable[Worker]) -> Iterator[tuple[Worker, Scrape, Labels]]:
    for worker in _in_order(workers):
        if worker.healthy and (scrape := worker.scrapes.last):
            values = worker.id, worker.spec.role.value, worker.facts.kind
            yield worker, scrape, Labels.of(dict(zip(WORKER_LABELS, values, strict=True)))


def _count_problems(worker: Worker, scrape: Scrape, problems: Counter[str]) -> None:
    if problems and not scrape.problems_counted:
        scrape.problems_counted = True
        worker.scrapes.problems += problems
