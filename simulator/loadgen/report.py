"""The HTML report: one file, with no scripts and no outside assets."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import msgspec
from jinja2 import Environment, StrictUndefined

from kvrouter.simulator.loadgen import plots, table
from kvrouter.simulator.loadgen.results import Run, is_sweep, titles

_TEMPLATE = Path(__file__).with_name("report.html")


def as_html(runs: Sequence[Run]) -> bytes:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        runs=runs,
        titles=titles(runs),
        line_names=plots.line_names(runs),
        is_sweep=is_sweep(runs),
        tables=list(table.tables(runs)),
        notes=table.notes(runs),
        warnings=table.warnings(runs),
        plots=list(plots.plots(runs)),
        frame=plots,
        percent=table.percent,
        settings=_settings,
    )
    return page.encode()


def _settings(run: Run) -> str:
    settings = {**run.subject, **asdict(run.method), "stages": run.stages}
    return msgspec.json.format(msgspec.json.encode(settings)).decode()
