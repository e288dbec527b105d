"""How the figures of a router's processes are combined. tests/router/app/test_processes.py has real ones."""

import os
from collections import Counter

import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.exporters.joint_metrics import RULES, JointMetrics, ProcessState
from kvrouter.state.questions import Questions


class Process:
    """Nobody answers its questions, as when Redis is down."""

    def __init__(self, folder, number, states, workers=("w",), counters=("routed_requests", "event_batches")):
        self.counters = counters
        self.workers = list(workers)
        self.values = Counter()
        self.joint = JointMetrics(folder, number, 5.0, lambda: states, self._read, Questions(), TimeSlicer())

    async def _read(self):
        families = [
            kind(f"kvrouter_{name}", "", labels=["worker"])
            for kind, names in (
                (CounterMetricFamily, self.counters),
                (GaugeMetricFamily, ("open_requests", "active_blocks", "events_connected")),
            )
            for name in names
        ]
        for family in families:
            for worker in self.workers:
                family.add_metric([worker], self.values[family.name.removeprefix("kvrouter_")])
        return families

    async def scrape(self, worker="w", **values):
        self.values.update(values)
        families = await self.joint.families()
        return [each.value for one in families for each in one.samples if each.labels["worker"] == worker]


@pytest.fixture
def states():
    return [ProcessState(os.getpid(), True, 0)] * 2


async def test_own_figures_add_up_and_shared_ones_count_once(tmp_path, states):
    first, second = (Process(tmp_path, number, states) for number in range(2))
    await first.scrape(routed_requests=1, event_batches=10, open_requests=3, active_blocks=50)
    assert await second.scrape(
        routed_requests=2, event_batches=9, open_requests=4, active_blocks=51, events_connected=1
    ) == [3, 10, 7, 51, 0]


async def test_scrape_problems_add_up_since_the_processes_take_turns_at_scraping(tmp_path, states):
    first, second = (
        Process(tmp_path, each, states, counters=["engine_scrape_problems"]) for each in range(2)
    )
    await first.scrape(engine_scrape_problems=2)
    assert (await second.scrape(engine_scrape_problems=3))[0] == 5


async def test_a_dead_process_keeps_its_counts_but_not_its_gauges(tmp_path, states):
    first, second = (Process(tmp_path, number, states) for number in range(2))
    await first.scrape(routed_requests=5, event_batches=10, open_requests=3)
    states[0] = ProcessState(0, False, 1)
    assert await second.scrape(routed_requests=1, event_batches=8, events_connected=1) == [6, 10, 0, 0, 1]

    states[0] = states[1]
    for total in (6, 7):  # Each replacement is replaced in its turn, and at first knows no worker.
        replacement = Process(tmp_path, 0, states, workers=())
        await replacement.scrape()
        assert (await second.scrape())[0] == total
        replacement.workers = ["w"]
        assert (await replacement.scrape(routed_requests=1))[0] == total + 1


async def test_a_workers_series_leave_as_soon_as_one_process_drops_it_and_return_from_zero(tmp_path, states):
    await Process(tmp_path, 0, states).scrape(routed_requests=5)
    first, second = (Process(tmp_path, number, states) for number in range(2))
    await first.scrape()
    assert (await second.scrape())[0] == 5
    first.workers = []
    await first.scrape()
    assert await second.scrape() == [0]  # Only a gauge of the state that this process still has.
    first.workers = ["w"]
    assert (await first.scrape())[0] == 0


async def test_counts_that_cannot_be_saved_are_not_served(tmp_path, states, caplog):
    first, second = (Process(tmp_path, number, states) for number in range(2))
    await first.scrape(routed_requests=1)
    (tmp_path / "figures-0.new").mkdir()
    assert [(await first.scrape(routed_requests=1))[0], (await second.scrape())[0]] == [1, 1]
    assert "counts are missing from /metrics" in caplog.text
    (tmp_path / "figures-0.new").rmdir()
    assert (await first.scrape())[0] == 2


async def test_every_rule_names_a_series(rig):
    families = await (await rig.router(ready=False)).router.own_metrics.families()
    assert RULES.keys() <= {family.name for family in families}
