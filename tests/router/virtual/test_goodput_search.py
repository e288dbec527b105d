"""The goodput benchmark's search, and its rivals."""

from dataclasses import replace

import pytest

from benchmarks import goodput
from benchmarks.rivals import RIVALS
from kvrouter.router.virtual.fleet import VirtualFleet


@pytest.mark.parametrize("start", [0.5, 7, 300])
def test_the_search_ends_within_a_step_below_the_limit(start):
    assert 7 / goodput.RATE_STEP < goodput.highest_rate(lambda rate: rate <= 7, start, least=0.1) <= 7
    assert goodput.highest_rate(lambda rate: False, start, least=0.1) == 0


@pytest.mark.parametrize("rival", RIVALS)
def test_each_rival_sustains_a_light_load_and_not_a_heavy_one(rival, monkeypatch):
    monkeypatch.setattr(goodput.gc, "collect", lambda: 0)
    zipf = goodput.case_of("Zipf")
    case = replace(zipf, workload=replace(zipf.workload, ramp_requests=0), requests=30, ttft_target_s=2)
    for fleet in (VirtualFleet(prefill=2, decode=2), VirtualFleet(unsplit=2)):
        assert [goodput.sustains(RIVALS[rival](), fleet, case, rate, 1) for rate in (0.2, 50)] == [
            True,
            False,
        ]
