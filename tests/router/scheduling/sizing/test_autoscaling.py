from benchmarks.autoscaled import Autoscaled
from kvrouter.router.scheduling.sizing.queueing import Targets
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.profiles import PROFILES
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload


def test_two_replicas_that_shed_agree_and_grow_the_fleet_until_it_meets_the_targets():
    workload = ZipfWorkload(request_rate=2, arrivals="poisson", exponent=0, system_prompt_size=10_000)
    fleet = VirtualFleet(prefill=1, decode=1, replicas=2, profile=PROFILES["slow-gpu"])
    run = Autoscaled(
        fleet, [Stage(workload, max_concurrent_requests=-1)], Targets(6, 0.05), 1, 420, shed=True
    )
    run.clock.run()
    first, last = run.outcomes[:120], run.outcomes[-200:]
    assert sum(each.shed for each in first) > 40
    assert summarize(last, 6, warm_up_share=0).in_target > 0.9
    assert run.sizes[-1][1]["prefill"] <= 4
    for _, (one, other) in run.history[5:]:
        assert abs(one.requests_per_second - other.requests_per_second) < 0.05
        assert 1.5 < one.requests_per_second < 2.6
