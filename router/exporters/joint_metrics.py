"""One set of series for a router of several processes.

Each process keeps its latest figures in a file, and a scrape asks the others to bring theirs up to date and
then combines the files. A file only ever moves forward, and the process that replaces its writer counts on
from it. So no counter goes backwards, whichever process is scraped and whatever becomes of Redis.
"""

import asyncio
import logging
import math
import operator
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from prometheus_client import Metric

from kvrouter.events.time_slicer import TimeSlicer, end_tasks
from kvrouter.state.questions import Questions

log = logging.getLogger(__name__)

Combine = Callable[[float, float], float]

# By the family's name, which lacks a counter's `_total`. Other counters and histograms are summed. Other
# gauges show state that the processes share, and come from the one that is scraped.
RULES: dict[str, Combine] = {
    # Every process counts the same events.
    **dict.fromkeys(
        (
            "kvrouter_event_batches",
            "kvrouter_event_replayed_batches",
            "kvrouter_events_skipped",
            "kvrouter_orphan_blocks",
            "kvrouter_discovery_reads",
            "kvrouter_discovery_errors",
            "kvrouter_tls_certificate_reloads",
        ),
        max,
    ),
    # Trouble in any process must show.
    **dict.fromkeys(("kvrouter_worker_warning", "kvrouter_store_lag_seconds"), max),
    # Or an autoscaler would be told one process's figure, and then another's.
    "kvrouter_desired_workers": max,
    **dict.fromkeys(("kvrouter_events_connected", "kvrouter_discovery_up"), min),
    # Each process has its own.
    **dict.fromkeys(
        (
            "kvrouter_open_requests",
            "kvrouter_held_requests",
            "kvrouter_waiting_conversations",
            "kvrouter_tenant_inflight_requests",
            "kvrouter_tenant_waiting_requests",
            "process_virtual_memory_bytes",
            "process_resident_memory_bytes",
            "process_open_fds",
            "process_max_fds",
        ),
        operator.add,
    ),
}
_SUBJECT_LABELS = ("worker", "model", "tenant")
"""Series leave with what these name."""
_TOPIC = "metrics"
_PAGE_SAMPLES = 500
# Between scrapes, figures are saved as often as about half a percent of a core allows.
_PAUSE_PER_SAMPLE_S = 0.002
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0

_Key = tuple[str, ...]
"""A sample's name, then its labels' names, then their values."""
_Values = dict[_Key, float]
_Subject = tuple[str, str]


class ProcessState(NamedTuple):
    pid: int
    """0 while the process is being replaced."""
    is_ready: bool
    restarts: int


class _Page(Struct, array_like=True):
    family: str
    only_grows: bool
    values: _Values


class _Figures(Struct, array_like=True):
    pid: int = 0
    taken_at: float = 0.0
    subjects: set[_Subject] = set()
    pages: list[Raw] = []


class JointMetrics:
    def __init__(
        self,
        folder: Path,
        number: int,
        started_s: float,
        states: Callable[[], list[ProcessState]],
        read_own: Callable[[], Awaitable[list[Metric]]],
        questions: Questions,
        slicer: TimeSlicer,
    ) -> None:
        self.states = states
        self.age_s = 0.0
        """Of the oldest figures of a live process in the last scrape."""
        self._paths = [folder / f"figures-{each}" for each in range(len(states()))]
        self._path = self._paths[number]
        self._started_s = started_s
        self._read_own = read_own
        self._questions = questions
        self._slicer = slicer
        self._saving = asyncio.Lock()
        self._save_at = 0.0
        self._has_failed = False
        self._subjects: set[_Subject] = set()
        before = _load(self._path)
        self._inherited: defaultdict[str, _Values] = defaultdict(dict)
        for page in filter(operator.attrgetter("only_grows"), map(_decode_page, before.pages)):
            self._inherited[page.family] |= page.values
        self._inherited_subjects = before.subjects
        questions.answerers[_TOPIC] = self._answer

    @asynccontextmanager
    async def saving(self) -> AsyncIterator[None]:
        """Without this, a scrape during an outage of Redis would never see this process's counts move."""

        async def keep_saving() -> None:
            while True:
                try:
                    if time.monotonic() >= self._save_at:
                        await asyncio.shield(self._save())
                except Exception:
                    log.exception("saving this process's figures failed")
                await asyncio.sleep(max(_SHORTEST_PAUSE_S / 4, self._save_at - time.monotonic()))

        task = asyncio.create_task(keep_saving())
        try:
            yield
        finally:
            await end_tasks(task)
            await self._save()

    async def families(self) -> list[Metric]:
        asking = self._questions.ask_processes(_TOPIC, "", bool)
        # A write that is left to finish in its thread must keep the lock, or it could land after a later one.
        families, _ = await asyncio.gather(asyncio.shield(self._save()), asking)
        figures = [await asyncio.to_thread(_load, path) for path in self._paths]
        await self._slicer.run(self._combine(families, figures))
        return families

    async def _answer(self, _: str) -> bool:
        await asyncio.shield(self._save())
        return True

    async def _save(self) -> list[Metric]:
        async with self._saving:
            figures = _Figures(os.getpid(), time.monotonic())
            families = await self._read_own()
            await self._slicer.run(self._fill(figures, families))
            pause_s = _PAUSE_PER_SAMPLE_S * sum(len(family.samples) for family in families)
            self._save_at = time.monotonic() + min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
            try:
                await asyncio.to_thread(_store, self._path, figures)
                self._has_failed = False
            except OSError as error:
                if not self._has_failed:
                    cause = f"{self._path.parent}: {error.strerror}"
                    log.warning("this process's counts are missing from /metrics", extra={"cause": cause})
                self._has_failed = True
            return families

    def _fill(self, figures: _Figures, families: list[Metric]) -> Iterator[None]:
        subjects: set[_Subject] = set()
        own: dict[str, _Values] = {family.name: {} for family in families}
        for family in families:
            for name, labels, value, *_ in family.samples:
                subjects.update((label, labels[label]) for label in _SUBJECT_LABELS if label in labels)
                own[family.name][name, *labels, *labels.values()] = float(value)
                yield
        if gone := (self._subjects - subjects) & self._inherited_subjects:
            yield from self._disinherit(gone)
        self._subjects, figures.subjects = subjects, subjects | self._inherited_subjects
        for family in filter(_rule_of, families):
            values = own[family.name]
            for key, value in self._inherited[family.name].items():
                values[key] = values.get(key, 0) + value
                yield
            items = iter(values.items())
            while page := dict(islice(items, _PAGE_SAMPLES)):
                figures.pages.append(Raw(_encode(_Page(family.name, family.type != "gauge", page))))
                yield

    def _disinherit(self, gone: set[_Subject]) -> Iterator[None]:
        self._inherited_subjects -= gone
        for values in self._inherited.values():
            for key in list(values):
                if not gone.isdisjoint(_labels_of(key).items()):
                    del values[key]
                yield

    def _combine(self, families: list[Metric], figures: list[_Figures]) -> Iterator[None]:
        """Replaces the samples of the families that have a rule."""
        rules = {family.name: rule for family in families if (rule := _rule_of(family))}
        combined: dict[str, _Values] = {name: {} for name in rules}
        # Once one process has dropped a worker, a sum of the others would be a step back.
        subjects, oldest_at = self._subjects, math.inf
        for each, state in zip(figures, self.states(), strict=True):
            if is_live := each.pid == state.pid != 0:
                subjects, oldest_at = subjects & each.subjects, min(oldest_at, each.taken_at)
            for page in map(_decode_page, each.pages):
                if page.family in rules and (is_live or page.only_grows):
                    values, rule = combined[page.family], rules[page.family]
                    for key, value in page.values.items():
                        values[key] = rule(values[key], value) if key in values else value
                yield
        self.age_s = max(0.0, time.monotonic() - oldest_at)
        for family in families:
            if family.name == "process_start_time_seconds":  # A later one would be read as a reset.
                family.samples = [each._replace(value=self._started_s) for each in family.samples]
            elif family.name in rules:
                family.samples = []
                for key, value in combined[family.name].items():
                    labels = _labels_of(key)
                    if all((name, labels[name]) in subjects for name in _SUBJECT_LABELS if name in labels):
                        family.add_sample(key[0], labels, value)
                    yield


_encode = msgspec.msgpack.Encoder().encode
_decode_page = msgspec.msgpack.Decoder(_Page).decode


def _rule_of(family: Metric) -> Combine | None:
    return RULES.get(family.name) or (None if family.type == "gauge" else operator.add)


def _labels_of(key: _Key) -> dict[str, str]:
    middle = len(key) // 2 + 1
    return dict(zip(key[1:middle], key[middle:], strict=True))


def _store(path: Path, figures: _Figures) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(msgspec.msgpack.encode(figures))
    draft.replace(path)


def _load(path: Path) -> _Figures:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Figures)
    except FileNotFoundError:
        return _Figures()
