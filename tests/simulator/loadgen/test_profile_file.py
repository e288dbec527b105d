import json
import re
from dataclasses import astuple
from pathlib import Path

import pytest

from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.plan import read_plan
from kvrouter.simulator.workloads.profile_file import read_profile

MANUAL = (Path(__file__).parents[3] / "docs/bench.md").read_text()
ROWS = re.findall(r"^\| `(\w+_[mun]s)` \|(.*)\|$", MANUAL, re.MULTILINE)


def column(number):
    return {term: float(cells.split("|")[number]) for term, cells in ROWS}


@pytest.mark.parametrize(("number", "name"), list(enumerate(PROFILES)))
def test_a_file_of_the_manuals_figures_is_the_named_profile(tmp_path, number, name):
    (tmp_path / "mine.json").write_text(json.dumps(column(number)))
    stages = {"stages": [{"type": "AgentWorkload"}]}
    (tmp_path / "plan.json").write_text(json.dumps({"workload": stages, "fleet": {"profile": "mine.json"}}))
    mine = read_plan(str(tmp_path / "plan.json"), {}).fleet.timing
    assert astuple(mine)[1:] == pytest.approx(astuple(read_profile(name))[1:], rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "prefill_step_ms is missing"),
        ([], "expected an object"),
        (column(0) | {"decode_step_ms": 0}, "decode_step_ms must be a number from 0.01"),
        (column(0) | {"transfer_ms": "1,5"}, "transfer_ms must be a number from 0 to"),
        (column(0) | {"transfer_ms": float("nan")}, "transfer_ms must be a number from 0 to"),
        (column(0) | {"transfer_s": 1}, "unknown key 'transfer_s'; did you mean 'transfer_ms'"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    (path := tmp_path / "mine.json").write_text(json.dumps(content))
    with pytest.raises(WorkloadError, match=f"mine.json: {message}"):
        read_profile(str(path))
