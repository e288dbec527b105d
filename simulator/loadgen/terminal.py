"""Progress and results on a terminal, or in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from kvrouter.simulator.loadgen.results import Run
from kvrouter.simulator.loadgen.table import notes, tables, warnings

_LOG_INTERVAL_S = 10
_LOG_WIDTH = 240


def console(*, stderr: bool) -> Console:
    # Labels and errors come from servers and files, so they must not be read as markup.
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _LOG_WIDTH
    return made


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many requests have ended, and how many of those failed."""
    output, logged_at = console(stderr=True), time.monotonic()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[failures]}", style="red"),
    )
    bar = Progress(*columns, console=output, transient=True, refresh_per_second=2)
    task = bar.add_task(label, total=total, failures="")

    def update(ended: int, failed: int) -> None:
        nonlocal logged_at
        failures = f"{failed:,} failed" if failed else ""
        if output.is_terminal:
            bar.update(task, completed=ended, total=max(total, ended), failures=failures)
        elif time.monotonic() - logged_at > _LOG_INTERVAL_S:
            logged_at = time.monotonic()
            output.print(f"{label}: {ended:,} ended" + (f", {failures}" if failed else ""))

    if output.is_terminal:
        with bar:
            yield update
    else:
        output.print(f"{label}: sending about {total:,} requests")
        yield update


def show(runs: Sequence[Run], output: Console) -> None:
    for table in tables(runs):
        grid = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
        grid.add_column(table.title, overflow="fold")
        for label in table.columns:
            grid.add_column(label, justify="right", overflow="fold")
        for section in table.sections:
            for name, cells in section:
                grid.add_row(name, *cells)
            grid.add_section()
        output.print(grid, "")
    for note in notes(runs):
        output.print(note, soft_wrap=True)
    for warning in warnings(runs):
        output.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
