"""Agents in a closed loop, in virtual time, on caches that hold about a dozen of their conversations."""

from dataclasses import replace
from heapq import merge
from itertools import takewhile
from operator import attrgetter
from statistics import fmean

import pytest

from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import Simulation
from kvrouter.simulator.loadgen.agent_summary import summarize_agents
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.feed import Feed
from kvrouter.simulator.workloads.parameters import NO_LIMIT
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from tests.support.tenant_runs import Team, run_teams, served_after

UNSPLIT = VirtualFleet(unsplit=2, blocks=1024)
SPLIT = VirtualFleet(prefill=1, decode=1, blocks=1024)
DURATION_S = 800


def play(workload, fleet, duration_s=DURATION_S, bypass=True, working_set=True):
    schedulers = [Scheduler("kv_aware", 5, bypass, working_set) for _ in range(fleet.replicas)]
    stage = Stage(workload, time_duration_sec=duration_s, max_concurrent_requests=NO_LIMIT)
    simulation = Simulation(fleet, schedulers, False, Feed([stage], 1, None), 1, None)
    waited = []
    schedulers[0].waiting_list.publish = _noting(schedulers[0].waiting_list.publish, waited)
    simulation.clock.run()
    return simulation.outcomes, schedulers[0], any(waited)


def _noting(publish, waited):
    def noted(model, claims):
        waited.append(claims)
        publish(model, claims)

    return noted


def summary_of(outcomes):
    return summarize_agents(outcomes, 5, 0.3, DURATION_S)


def test_admission_more_than_makes_up_for_its_waits_and_chat_does_not_wait():
    workload = AgentWorkload(agents=22, ramp_sec=100, chat_rate=0.1)
    ours = summary_of(play(workload, UNSPLIT)[0])
    thrashing = summary_of(play(workload, UNSPLIT, working_set=False)[0])
    assert ours.turns_per_s > 1.6 * thrashing.turns_per_s
    assert ours.chat_in_target > 0.9


@pytest.mark.parametrize(
    ("fleet", "bypass", "agents"),
    [(replace(UNSPLIT, replicas=2), True, 22), (SPLIT, True, 22), (SPLIT, False, 11)],
    ids=["two replicas", "split", "split without bypass"],
)
def test_an_overloaded_fleet_keeps_its_hits_and_serves_every_agent(fleet, bypass, agents):
    outcomes, _, has_waited = play(AgentWorkload(agents=agents, ramp_sec=100), fleet, bypass=bypass)
    summary = summary_of(outcomes)
    assert has_waited
    assert summary.hit_rate > 0.85
    assert summary.worst_wait_s < 300
    assert (summary.failed, summary.least_served > 0.1) == (0, True)


def test_prefill_workers_serve_conversations_only_once_the_decode_caches_are_full():
    _, scheduler, has_waited = play(AgentWorkload(agents=4, ramp_sec=50), SPLIT, 400)
    assert (has_waited, scheduler.bypasses["decode_caches_full"]) == (False, 0)
    _, scheduler, _ = play(AgentWorkload(agents=10, ramp_sec=50), SPLIT, 400)
    assert scheduler.bypasses["decode_caches_full"] > 20


def test_tenants_get_turns_by_share_and_a_light_one_waits_less():
    few, many = AgentWorkload(agents=2, ramp_sec=100), AgentWorkload(agents=12, ramp_sec=100)
    runs = run_teams(UNSPLIT, [Team(few), Team(many, share=3), Team(many)], DURATION_S)
    light, large, small = (served_after(each, DURATION_S / 3) for each in runs)
    assert fmean(each.ttft_s for each in light) < fmean(each.ttft_s for each in small) / 2
    assert len(large) > 1.6 * len(small) > 0


def test_documents_that_outgrow_the_caches_are_not_taken_for_conversations():
    workload = RAGWorkload(num_documents=60, docs_per_request=1, document_size=32_768, request_rate=0.5)
    outcomes, _, has_waited = play(workload, UNSPLIT, 400)
    assert sum(each.cached_tokens < 2000 for each in outcomes) > len(outcomes) / 3
    assert not has_waited


def test_short_chats_that_outgrow_the_caches_do_not_take_turns_even_when_many_are_late():
    fleet = VirtualFleet(prefill=1, decode=1, blocks=512)
    workload = ChatWorkload(
        max_question_size=6000, max_output_tokens=1000, turn_interval_sec=12, request_rate=3.8
    )
    outcomes, scheduler, _ = play(workload, fleet, 200)
    [residency] = scheduler.residencies.values()
    assert residency.thrashes_until > 0
    assert fmean(each.ttft_s > 5 for each in outcomes) > 0.1
    left_alone = play(workload, fleet, 200, working_set=False)[0]
    assert [each.ttft_s for each in outcomes] == [each.ttft_s for each in left_alone]


class ChatsWithABurstOfLongOnes(ChatWorkload):
    def requests(self, seed, stage=0):
        long = ChatWorkload(
            turns=12,
            system_prompt_size=30_000,
            num_system_prompts=1_000_000,
            max_question_size=300,
            max_output_tokens=100,
            turn_interval_sec=8,
            request_rate=1,
        )
        burst = takewhile(lambda each: each.arrival_s < 80, long.requests(seed, 7))
        return merge(super().requests(seed, stage), burst, key=attrgetter("arrival_s"))


def test_short_chats_stop_taking_turns_once_the_long_conversations_have_gone():
    fleet = VirtualFleet(unsplit=2, blocks=160)
    workload = ChatsWithABurstOfLongOnes(
        max_question_size=6000, max_output_tokens=1000, turn_interval_sec=12, request_rate=1.3
    )
    outcomes, _, has_waited = play(workload, fleet)
    ours, left_alone = (
        fmean(each.ttft_s < 5 for each in run if each.arrival_s > DURATION_S / 2)
        for run in (outcomes, play(workload, fleet, working_set=False)[0])
    )
    assert has_waited
    assert ours > 0.85 * left_alone > 0.5


def test_long_chats_do_not_take_turns_while_the_fleet_can_afford_their_evictions():
    workload = ChatWorkload(
        turns=30, max_question_size=1200, max_output_tokens=400, turn_interval_sec=8, request_rate=1.2
    )
    outcomes, scheduler, has_waited = play(workload, VirtualFleet(unsplit=2, blocks=160), 600)
    [residency] = scheduler.residencies.values()
    assert residency.thrashes_until > 0
    assert fmean(each.ttft_s < 5 for each in outcomes) > 0.98
    assert not has_waited
