"""The reference pages name everything that the code has, and nothing else."""

import re
from pathlib import Path

from router.config.load import KEYS
from router.telemetry import metrics
from router.telemetry.latency import MEASURES

ROOT = Path(__file__).parents[2]


def listed(page, heading):
    """The names in the first column of every table whose first heading is this."""
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", (ROOT / "docs" / page).read_text(), re.M)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_settings_are_those_documented():
    assert listed("configuration.md", "Key") == set(KEYS) | {"config"}


def test_the_series_are_those_documented():
    tables = [table for name, table in vars(metrics).items() if name.endswith("_SERIES")]
    names = {series.name for table in tables for series in table} | {f"{name}_seconds" for name in MEASURES}
    assert listed("metrics.md", "Series") == names
