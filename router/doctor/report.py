"""Prints the checks, as text or as JSON."""

import io
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvrouter.router.doctor.checks import Check, Status
from kvrouter.router.doctor.redaction import Redactor
from kvrouter.router.workers.worker import Worker

_MAX_DETAIL = 400
_WORKERS_IN_FULL = 6
_SHOWN_OF_A_KIND = 4
_STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red", "skip": "dim"}
_TALLIES = {"FAIL": "failed", "warn": "warned", "skip": "not checked", "ok": "passed"}


@dataclass
class Report:
    checks: list[Check]
    headings: dict[str, str]
    """What each worker is, by its id."""

    @classmethod
    def of(cls, checks: list[Check], workers: list[Worker], redactor: Redactor) -> "Report":
        """Checks quote the engines, so secrets and terminal control characters are removed."""

        def safe(text: str) -> str:
            text = _printable(redactor.text(text))
            return text if len(text) <= _MAX_DETAIL else text[:_MAX_DETAIL] + "..."

        return cls(
            [replace(check, detail=safe(check.detail), fix=_printable(check.fix)) for check in checks],
            {worker.id: safe(_heading(worker)) for worker in workers},
        )

    @property
    def has_failed(self) -> bool:
        return any(check.status is Status.FAIL for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"checks": [asdict(check) for check in self.checks]}

    def as_text(self, width: int, verbose: bool = False, has_colour: bool = False) -> str:
        text = io.StringIO()
        colours: Literal["standard"] | None = "standard" if has_colour else None
        console = Console(
            file=text,
            width=width,
            color_system=colours,
            force_terminal=has_colour,
            markup=False,
            highlight=False,
        )
        self._print(console, verbose)
        return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())

    def _print(self, console: Console, verbose: bool) -> None:
        """The fixes come last, so that they stay on the screen."""
        in_full = verbose or len(self.headings) <= _WORKERS_IN_FULL
        for own in _grouped(self.checks, lambda check: check.worker):
            name = own[0].worker
            title = Text.assemble((name or "fleet", "bold"), "  ", (self.headings.get(name, ""), "dim"))
            if in_full:
                console.print(title, Padding(_table(own, self._has_ranks(name)), (0, 0, 1, 2), expand=False))
            else:
                console.print(Text.assemble(_mark(min(own, key=_severity)), "  ", title, "  ", _tally(own)))
        if not in_full:
            console.print("--verbose lists every check.\n", style="dim")
        # Leave out a log's fault if a failed check already quotes it.
        quoted = {check.detail.partition(", and ")[0] for check in self.checks if check.name != "logs"}
        advised = [
            check
            for check in self.checks
            if check.fix and not (check.name == "logs" and check.detail in quoted)
        ]
        for section, status in (("Warnings", Status.WARN), ("Failures", Status.FAIL)):
            if found := [check for check in advised if check.status is status]:
                console.print(section, style=_STYLES["FAIL" if status is Status.FAIL else "warn"])
                for same in _grouped(found, lambda check: (check.name, check.fix)):
                    console.print(Padding(self._advice(same), (0, 0, 1, 2), expand=False))
        console.print(_tally(self.checks))

    def _has_ranks(self, worker_id: str) -> bool:
        return len({check.rank for check in self.checks if check.worker == worker_id} - {None}) > 1

    def _advice(self, checks: list[Check]) -> Table:
        table = _grid(2)
        workers = _grouped(checks, lambda check: check.worker)
        for position, own in enumerate(workers[:_SHOWN_OF_A_KIND]):
            where = f"{own[0].worker}: " if own[0].worker else ""
            detail = _detail(own, self._has_ranks(own[0].worker))
            table.add_row(Text("" if position else own[0].name, "bold"), Text(where + detail))
        if rest := workers[_SHOWN_OF_A_KIND:]:
            table.add_row("", Text(f"and likewise {', '.join(own[0].worker for own in rest)}"))
        table.add_row(Text("fix", "bold cyan"), Text(checks[0].fix, "cyan"))
        return table


def _printable(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _heading(worker: Worker) -> str:
    parts = [str(worker.spec.role)]
    if worker.ranks:
        parts.append(f"{worker.facts.kind} {worker.facts.version or ''}".strip())
    if len(worker.ranks) > 1:
        parts.append(f"{len(worker.ranks)} ranks")
    return ", ".join(parts)


def _label(check: Check) -> str:
    return (
        {Status.PASS: "ok", Status.WARN: "warn", Status.FAIL: "FAIL"}[check.status] if check.ran else "skip"
    )


def _severity(check: Check) -> int:
    return list(_TALLIES).index(_label(check))


def _mark(check: Check) -> Text:
    return Text(_label(check).ljust(4), _STYLES[_label(check)])


def _tally(checks: list[Check]) -> Text:
    counts = Counter(map(_label, checks))
    parts = (
        Text(f"{counts[label]} {word}", _STYLES[label]) for label, word in _TALLIES.items() if counts[label]
    )
    return Text(", ").join(parts)


def _grid(columns: int) -> Table:
    table = Table.grid(padding=(0, 2))
    for _ in range(columns - 2):
        table.add_column(no_wrap=True)
    table.add_column(no_wrap=True, min_width=12)
    table.add_column(overflow="fold")
    return table


def _table(checks: list[Check], has_ranks: bool) -> Table:
    table = _grid(3)

    def alike(check: Check) -> Hashable:
        if not check.ran:
            return check.detail
        return check.name, check.status, check.fix, check.detail if check.rank is None else ""

    for same in _grouped(checks, alike):
        first, names = same[0], list(dict.fromkeys(check.name for check in same))
        detail = _detail([check for check in same if check.name == first.name], has_ranks)
        if names[1:]:
            detail = detail.replace(":", f", nor {', '.join(names[1:])}:", 1)
        table.add_row(_mark(first), first.name, Text(detail, "" if first.ran else "dim"))
    return table


def _detail(same: list[Check], with_ranks: bool) -> str:
    """The first check's detail, with a count of the other ranks that have the same finding."""
    ranks = list(dict.fromkeys(check.rank for check in same if check.rank is not None))
    if not with_ranks or not ranks:
        return same[0].detail
    if len(ranks) == 1:
        return f"{same[0].detail} (rank {ranks[0]})"
    return f"{same[0].detail} (rank {ranks[0]} and {len(ranks) - 1} more)"


def _grouped(checks: Iterable[Check], key: Callable[[Check], Hashable]) -> list[list[Check]]:
    groups: dict[Hashable, list[Check]] = {}
    for check in checks:
        groups.setdefault(key(check), []).append(check)
    return list(groups.values())
