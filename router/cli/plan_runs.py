"""Runs the trials of `kvrouter plan` on several cores, with a progress bar."""

import gc
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import click
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kvrouter.router.virtual.planning.search import RunTrials, Search, Trial, one_by_one
from kvrouter.router.virtual.planning.trial import Setting, sustained
from kvrouter.simulator.loadgen import terminal
from kvrouter.simulator.loadgen.summary import Summary

_LOG_INTERVAL_S = 10


def run_search(search: Search, jobs: int) -> None:
    with _processes(min(jobs, len(search.candidates))) as run_trials, _progress(search) as on_progress:
        search.run(run_trials, on_progress)


@contextmanager
def _processes(jobs: int) -> Iterator[RunTrials]:
    if jobs == 1:
        yield one_by_one
        return

    def run_trials(setting: Setting, trials: list[Trial]) -> Iterable[Summary | None]:
        return pool.map(partial(sustained, setting), *zip(*trials, strict=True))

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare_process) as pool:
        try:
            yield run_trials
        except BrokenExecutor:
            raise click.ClickException(
                "a trial's process was killed; if memory ran out, lower --jobs"
            ) from None
        finally:
            signal.signal(signal.SIGTERM, before)
            for child in multiprocessing.active_children():  # Or Ctrl-C would wait for the running trials.
                child.terminate()


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()


@contextmanager
def _progress(search: Search) -> Iterator[Callable[[int, int], None]]:
    console, logged_at = terminal.console(stderr=True), time.monotonic()
    console.print(
        f"Trying {len(search.candidates)} fleets, with up to {search.requests:,} requests in a trial."
    )
    columns = BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    bar = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    task = bar.add_task("starting", total=None)

    def update(done: int, total: int) -> None:
        nonlocal logged_at
        text = f"{done} of about {total} trials" + (f"; {search.best.split} leads" if search.best else "")
        bar.update(task, completed=done, total=total, description=text)
        if not console.is_terminal and time.monotonic() > logged_at + _LOG_INTERVAL_S:
            logged_at = time.monotonic()
            console.print(text)

    with bar:
        yield update
