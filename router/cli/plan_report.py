"""What `kvrouter plan` found, for a terminal, as JSON, and as a page with a plot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from jinja2 import Environment, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Table

from kvrouter.router.virtual.planning.search import Candidate, Search
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.warm_up import warm_ups

_TEMPLATE = Path(__file__).with_name("plan.html")
_BAR_CELLS = 16
# A queue that grows slowly does not show in a trial that is shorter than this many TTFT targets.
_SHORT_TRIAL_TARGETS = 8


@dataclass
class Row:
    """The field names here and in the report are part of the public interface."""

    name: str
    prefill: int
    decode: int
    unsplit: int
    sustains: float
    fails_at: float | None
    hit_rate: float | None
    ttft_p90_s: float | None
    token_gap_p90_s: float | None


@dataclass
class Report:
    format: Literal[1]
    unit: str
    recommended: Row
    findings: list[str]
    notes: list[str]
    fleets: list[Row]


def report_of(search: Search, has_load: bool, notes: list[str]) -> Report:
    """`has_load` says that the workload's own load is the user's, and not a default."""
    best = search.best
    assert best is not None
    unit = "agents" if search.setting.has_agents else "requests/s"
    findings = list(_findings(search, best, unit, has_load))
    rows = [_row(each) for each in search.candidates]
    return Report(1, unit, _row(best), findings, [*_notes(search, best), *notes], rows)


def _row(each: Candidate) -> Row:
    (prefill, others), summary = each.split, each.summary
    return Row(
        name=str(each.split),
        prefill=prefill,
        decode=others if prefill else 0,
        unsplit=0 if prefill else others,
        sustains=each.sustains,
        fails_at=each.fails_at if each.fails_at < math.inf else None,
        hit_rate=summary.hit_rate if summary else None,
        ttft_p90_s=summary.ttft_s.p90 if summary and summary.ttft_s else None,
        token_gap_p90_s=summary.token_gap_s.p90 if summary and summary.token_gap_s else None,
    )


def _findings(search: Search, best: Candidate, unit: str, has_load: bool) -> Iterator[str]:
    setting = search.setting
    yield (
        f"Run {best.split}. It sustains {_load(best.sustains)} {unit}, with 90% of requests within "
        f"{setting.ttft_target_s:g} s to the first token and "
        f"{setting.gap_target_s * 1000:g} ms between tokens."
    )
    others = [each for each in search.candidates if bool(each.split.prefill) != bool(best.split.prefill)]
    if rival := max(others, key=lambda each: each.sustains, default=None):
        name = f"The best split, {rival.split}," if rival.split.prefill else "The unsplit fleet"
        yield f"{name} sustains {_span(rival.sustains, rival.fails_at)}."
    if has_load:
        own = getattr(setting.workload, "agents", None) or setting.workload.mean_rate
        verdict = "is enough" if best.sustains >= own else "is too small"
        yield (
            f"The workload's own load is {_load(own)} {unit}, so this fleet {verdict}: "
            f"it carries {best.sustains / own:,.2f} times that."
        )


def _notes(search: Search, best: Candidate) -> Iterator[str]:
    setting, engine = search.setting, search.setting.engine
    yield (
        f"Simulated with {engine.profile.name} and {engine.blocks * engine.block_size:,} tokens of cache "
        f"on each rank, in {sum(each.trials for each in search.candidates)} trials "
        f"of up to {search.requests:,} requests."
    )
    if setting.share < 1:
        yield (
            f"Each trial ran {search.engines} of the {search.engines / setting.share:,.0f} ranks, "
            "on their share of the traffic."
        )
    if best.summary and best.summary.duration_s < _SHORT_TRIAL_TARGETS * setting.ttft_target_s:
        cure = "use a longer trace" if setting.workload.length else "raise --trial-requests"
        yield (
            f"A trial measured only {best.summary.duration_s:.0f} s of traffic, "
            f"which may overstate the capacity: {cure}."
        )
    for warm_up in warm_ups([Stage(setting.workload)], [round(search.requests / setting.share)]):
        if warm_up.is_too_short:
            yield warm_up.warning()


def _load(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _span(sustains: float, fails_at: float | None) -> str:
    if fails_at in (None, math.inf):
        return f"over {_load(sustains)}"
    return f"{_load(sustains)} to {_load(fails_at or 0)}" if sustains else f"under {_load(fails_at or 0)}"


def _cells(row: Row) -> list[str]:
    return [
        _span(row.sustains, row.fails_at),
        "-" if row.hit_rate is None else f"{row.hit_rate:.0%}",
        "-" if row.ttft_p90_s is None else f"{row.ttft_p90_s:.2f} s",
        "-" if row.token_gap_p90_s is None else f"{row.token_gap_p90_s * 1000:.0f} ms",
    ]


def _titles(report: Report) -> list[str]:
    return [report.unit.capitalize(), "Hits", "TTFT p90", "Gap p90"]


def show(report: Report, console: Console) -> None:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Fleet", no_wrap=True)
    table.add_column("Capacity", overflow="crop")
    for title in _titles(report):
        table.add_column(title, justify="right", no_wrap=True)
    most, cell = max(each.sustains for each in report.fleets), "#" if console.options.ascii_only else "█"
    for row in report.fleets:
        bar = cell * round(_BAR_CELLS * row.sustains / most)
        table.add_row(row.name, bar, *_cells(row), style="bold green" if row == report.recommended else None)
    console.print(table, "")
    console.print(report.findings[0], style="bold", soft_wrap=True)
    for line in (*report.findings[1:], *report.notes):
        console.print(line, soft_wrap=True)


def as_json(report: Report) -> bytes:
    return msgspec.json.encode(report) + b"\n"


def as_html(report: Report) -> bytes:
    highest = max(each.fails_at or each.sustains for each in report.fleets)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return page.render(
        report=report, titles=_titles(report), cells=_cells, highest=highest, load=_load
    ).encode()
