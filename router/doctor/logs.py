"""Reads the engine logs that the user names, and finds the faults that we know in them."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kvrouter.router.doctor.checks import Check, CheckStage, Status
from kvrouter.router.handoff.connector import LogFault, all_connectors
from kvrouter.router.tokenize.threads import in_daemon_thread

_TAIL_BYTES = 4 * 2**20
_TIMEOUT_S = 5.0
_MAX_UNDECODABLE_SHARE = 0.1
_HARMLESS = "PrometheusLogger instance already created"
_OUT_OF_MEMORY = LogFault(
    "CUDA out of memory",
    ("request", "prefill", "decode"),
    "Lower --gpu-memory-utilization on vLLM, or --mem-fraction-static on SGLang.",
)


@dataclass
class EngineLog:
    path: Path
    worker: str = ""
    """Empty if the user did not say whose it is."""
    start: int = 0
    """The file's size before our first request. `older` is the text up to there, and `newer` the rest."""
    older: str = ""
    newer: str = ""
    error: str | None = "it was not read in time"

    async def mark_start(self) -> None:
        await self._bounded(self._mark_start)

    async def read(self) -> None:
        await self._bounded(self._read)

    async def _bounded(self, work: Callable[[], None]) -> None:
        """A pipe or a network file system can block for ever."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await asyncio.wrap_future(in_daemon_thread(work))
        except OSError as error:
            self.error = error.strerror or f"it did not end within {_TIMEOUT_S:g} s"

    def _mark_start(self) -> None:
        self.start = self.path.stat().st_size

    def _read(self) -> None:
        with self.path.open("rb") as file:
            is_pipe = not file.seekable()
            first = 0 if is_pipe else file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES)
            while is_pipe and (more := file.read(_TAIL_BYTES)):
                first, text = first + len(more), text[len(more) :] + more
        if flaw := _why_unusable(text):
            self.error = flaw
            return
        if first:  # The tail begins in the middle of a line.
            whole = text.partition(b"\n")[2]
            first, text = first + len(text) - len(whole), whole
        # A pipe's lines all count as older. A file that has shrunk was rotated, so its lines are all newer.
        was_rotated = self.start > first + len(text)
        border = len(text) if is_pipe else 0 if was_rotated else max(0, self.start - first)
        self.older, self.newer = (
            text[:border].decode(errors="replace"),
            text[border:].decode(errors="replace"),
        )
        self.error = None

    @property
    def text(self) -> str:
        return self.older + self.newer


def _why_unusable(text: bytes) -> str | None:
    """Finding no fault in an empty or binary log would prove nothing."""
    if not text.strip():
        return "it is empty"
    undecodable = text.decode(errors="replace").count("\N{REPLACEMENT CHARACTER}")
    return "it is not plain text" if undecodable > len(text) * _MAX_UNDECODABLE_SHARE else None


def logged_hit(
    logs: list[EngineLog], pattern: re.Pattern[str], request_id: str, worker_id: str
) -> int | None:
    """The hit that decode logged for a request. Prefill logs 0, so 0 counts only in decode's own log."""
    hits = [
        int(found[1])
        for log in logs
        if log.worker in ("", worker_id) and request_id in log.text
        for line in log.text.splitlines()
        if request_id in line and (found := pattern.search(line)) and (log.worker or int(found[1]))
    ]
    return max(hits, default=None)


def explained(checks: list[Check], logs: list[EngineLog]) -> list[Check]:
    """Add a log's fault and fix to each failed check that it explains, and add checks of the logs."""
    own: list[Check] = []
    faults = [fault for each in all_connectors().values() for fault in each.advice.log_faults]
    for log in logs:
        found = [known for known in (*faults, _OUT_OF_MEMORY) if known.text in log.text]
        own += (replace(check, worker=log.worker) for check in _checks_of_log(log, found, checks))
        for known in found:
            checks = [
                _with_cause(each, log, known) if _explains(log, known, each) else each for each in checks
            ]
    return checks + own


def _explains(log: EngineLog, known: LogFault, check: Check) -> bool:
    is_same_worker = log.worker in ("", check.worker, check.peer)
    return is_same_worker and check.status is Status.FAIL and check.name in known.stages


def _with_cause(check: Check, log: EngineLog, known: LogFault) -> Check:
    # An older line may be of a fault that has since been mended, so the check's own advice then stays too.
    is_certain = known.text in log.newer and log.worker
    fix = known.fix if is_certain else check.fix if known.fix in check.fix else f"{known.fix} {check.fix}"
    return replace(check, detail=f'{log.path.name} has "{known.text}", and {check.detail}', fix=fix)


def _checks_of_log(log: EngineLog, found: list[LogFault], checks: list[Check]) -> Iterator[Check]:
    stage = CheckStage("logs")
    if log.error:
        yield stage.skipped(f"{log.path}: {log.error}", "Give --log the engine's output, as readable text.")
    elif not found:
        note = f'; "{_HARMLESS}" is harmless' if _HARMLESS in log.text else ""
        yield stage.passed(f"{log.path.name} has no fault that doctor knows{note}")
    for known in found:
        detail = f'{log.path.name} has "{known.text}"'
        if known.text in log.newer or any(_explains(log, known, check) for check in checks):
            yield stage.failed(detail, known.fix)
        else:
            yield stage.warned(f"{detail}, from before this run", known.fix)
