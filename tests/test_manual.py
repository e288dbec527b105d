"""The reference pages name everything that the code has, and nothing else."""

import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

from kvrouter.events.reasons import GapOutcome, ResetReason, SkipReason
from kvrouter.router import exporters
from kvrouter.router.config.load import KEYS
from kvrouter.router.discovery.status import ErrorReason, PodSkipReason
from kvrouter.router.engines.scrapes import ScrapeProblem
from kvrouter.router.exporters.metrics import Series
from kvrouter.router.handoff.notices import NoticeOutcome
from kvrouter.router.health.stall_detector import StallFinding
from kvrouter.router.pipeline.failover import NoRetry
from kvrouter.router.protocol.resume.outcomes import ResumeOutcome
from kvrouter.router.scheduling.dispatcher import HoldOutcome
from kvrouter.router.scheduling.fair_queue import TurnOutcome
from kvrouter.router.scheduling.policies import least_loaded
from kvrouter.router.scheduling.shedding import ShedReason
from kvrouter.router.scheduling.sizing.advice import Basis
from kvrouter.router.scheduling.waiting_room import WaitOutcome, WaitReason
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.latency import MEASURES
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.tokenize.counters import TokenizeFallback, TokenizeReason, TokenSource
from kvrouter.state.reasons import RestoreOutcome, StoreProblem, StoreState
from kvrouter.state.responses import StoreOutcome
from tests.support.rig import prefill_of, tokens

ROOT = Path(__file__).parents[1]


def listed(page, heading):
    """The names in the first column of every table whose first heading is this."""
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", (ROOT / "docs" / page).read_text(), re.M)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


def test_the_settings_are_those_documented():
    assert listed("configuration.md", "Key") == set(KEYS) | {"config"}


def test_the_series_are_those_documented():
    modules = [
        import_module(f"{exporters.__name__}.{each.name}") for each in iter_modules(exporters.__path__)
    ]
    tables = [table for each in modules for name, table in vars(each).items() if name.endswith("_SERIES")]
    names = {series.name for table in tables for series in table if isinstance(series, Series)} | {
        f"{name}_seconds" for name in MEASURES
    }
    assert listed("metrics.md", "Series") == names


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text())]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert broken == []


def test_the_readme_lists_every_page():
    listed_pages = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed_pages == {page.name for page in ROOT.glob("docs/*.md")}


async def test_the_example_policy_follows_the_cache(rig, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)[1]
    example = {}
    exec(source, example)
    for name in ("choose_prefill", "choose_decode"):
        monkeypatch.setattr(least_loaded, name, example[name])
    engines = [*await rig.pair(), *await rig.pair()]
    gateway = await rig.router(*engines, policy="least_loaded")
    replies = [await gateway.complete(tokens(64, seed)) for seed in (1, 1, 2, 2)]
    first, again, other, other_again = map(prefill_of, replies)
    assert first == again != other == other_again


def test_the_warnings_are_those_documented():
    section = (ROOT / "docs/warnings.md").read_text().partition("## Worker warnings")[2].partition("\n## ")[0]
    cells = [row.split("|")[1] for row in section.splitlines() if row.startswith("| `")]
    assert {name for cell in cells for name in re.findall(r"`(\w+)`", cell)} == set(WorkerWarning)


@pytest.mark.parametrize(
    ("page", "reasons"),
    [
        ("metrics.md", [HandoffFallback, NoRetry, NoticeOutcome, StallFinding, HoldOutcome, ShedReason]),
        ("metrics.md", [TokenSource, TokenizeFallback, TokenizeReason, SkipReason, GapOutcome, ResetReason]),
        ("metrics.md", [StoreState, StoreProblem, RestoreOutcome, WaitReason, WaitOutcome, TurnOutcome]),
        ("sizing.md", [Basis]),
        ("resuming.md", [ResumeOutcome]),
        ("responses.md", [StoreOutcome]),
        ("engine-metrics.md", [ScrapeProblem]),
        ("warnings.md", [ErrorReason, PodSkipReason]),
    ],
)
def test_every_reason_is_documented(page, reasons):
    text = (ROOT / "docs" / page).read_text()
    assert [each for kind in reasons for each in kind if f"`{each}`" not in text] == []
