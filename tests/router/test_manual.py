"""The reference pages name everything that the code has."""

from pathlib import Path

from router.config.load import KEYS
from router.telemetry import metrics

DOCS = Path(__file__).parents[2] / "docs"


def undocumented(names, page):
    text = (DOCS / page).read_text()
    return [name for name in names if f"`{name}`" not in text]


def test_every_setting_is_documented():
    assert undocumented(KEYS, "configuration.md") == []


def test_every_series_is_documented():
    names = [
        series.name for name, table in vars(metrics).items() if name.endswith("_SERIES") for series in table
    ]
    assert "active_blocks" in names
    assert undocumented(names, "metrics.md") == []
