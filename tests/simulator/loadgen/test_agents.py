"""The closed loop: its traces, its pacing and its figures."""

import json
import math
from contextlib import closing
from itertools import islice, pairwise
from statistics import fmean

import pytest

from kvrouter.router.cli.bench_runs import client_for
from kvrouter.router.http.address import Address
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.simulator.loadgen.agent_summary import summarize_agents
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.load import LoadGenerator
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.coding import coding_conversations
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.stage import Stage


def line(session, think_ms, *ids, **more):
    lengths = {"input_length": 32 * len(ids) - 4, "output_length": 4}
    return json.dumps({"session_id": session, "think_ms": think_ms, "hash_ids": ids, **lengths, **more})


# Two conversations, with their lines mixed, that share block 0.
LINES = [line("a", 0, 0, 1), line(7, None, 0, 5), line("a", 2000, 0, 2, 3), line("a", 99_000, 0, 2, 4, 6)]


@pytest.fixture
def workload(tmp_path):
    def workload(lines=LINES, **parameters):
        path = tmp_path / "agents.jsonl"
        path.write_text("\n".join(lines))
        usual = {"agents": 1, "ramp_sec": 0, "conversations": "even", "trace_block_size": 32}
        return AgentWorkload(trace=str(path), **usual | parameters)

    return workload


def playings(workload, turns=12):
    """Those of the first agent that are whole."""
    found = {}
    for request in islice(workload.loops(seed=0)[0], turns):
        found.setdefault(request.session, []).append(request)
    return list(found.values())[1:-1]


def test_a_playing_shares_only_the_common_blocks_with_an_earlier_one(workload):
    first, second, *_ = playings(workload())
    assert [each.prompt_tokens for each in first] == [60, 92, 124]
    assert [each.ends_session for each in first] == [False, False, True]
    assert first[2].tokens()[:64] == first[1].tokens()[:64]
    assert second[2].tokens()[:32] == first[2].tokens()[:32]
    assert second[2].tokens()[32:64] != first[2].tokens()[32:64]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [(0, 60, 4), (2, 92, 4), (30, 124, 4)]),
        ({"max_pause_sec": -1}, [(0, 60, 4), (2, 92, 4), (99, 124, 4)]),
        ({"speedup": 10, "shrink": 8}, [(0, 8, 1), (0.2, 12, 1), (3, 16, 1)]),
        ({"conversations": "odd"}, [(0, 60, 4)]),
    ],
)
def test_pauses_and_lengths_follow_the_parameters(workload, parameters, expected):
    turns = playings(workload(**parameters))[0]
    assert [(each.arrival_s, each.prompt_tokens, each.output_tokens) for each in turns] == expected


@pytest.mark.parametrize(
    ("lines", "parameters", "message"),
    [
        (['{"input_length": 1, "output_length": 1, "hash_ids": [0]}'], {}, "line 1: .*missing.*session_id"),
        ([LINES[0], line("a", -5, 0)], {}, "line 2: .*think_ms"),
        ([LINES[0], line("a", None, 0)], {}, "turn 2 of session 'a' has no think_ms"),
        ([line(None, 0, 0)], {}, "line 1: .*session_id"),
        (LINES[:1], {"conversations": "odd"}, "no odd ones"),
        (LINES, {"shrink": 5}, r"shrink \(5\) must divide"),
    ],
)
def test_a_mistake_is_named(workload, lines, parameters, message):
    with pytest.raises(WorkloadError, match=message):
        workload(lines, **parameters)


def test_generated_agents_begin_one_by_one_with_contexts_as_long_as_they_will_stay():
    turns = [turn for each in coding_conversations(0, 512) for turn in each]
    usual = fmean(turn.input_length for turn in turns)
    assert 65_000 < usual < 85_000
    assert max(turn.input_length for turn in turns) <= 131_072
    first = [next(loop) for loop in AgentWorkload(agents=100, ramp_sec=50).loops(seed=0)]
    assert [each.arrival_s for each in first] == [number / 2 for number in range(100)]
    assert fmean(each.prompt_tokens for each in first) == pytest.approx(usual, rel=0.1)


def test_each_turn_follows_its_agents_last_reply_and_chat_keeps_its_own_times(workload):
    agents = workload(agents=20, chat_rate=0.5)
    fleet = VirtualFleet(unsplit=1, block_size=16, blocks=4096)
    outcomes = run("least_loaded", fleet, [Stage(agents, time_duration_sec=50)], 5, seed=0)
    assert sum(each.sent_s == 0 for each in outcomes if each.agent is not None) == 20
    for agent in range(20):
        own = [each for each in outcomes if each.agent == agent]
        pauses = [{60: 0, 92: 2, 124: 30}[each.prompt_tokens] for each in own[1:]]
        assert [b.sent_s - a.end_s for a, b in pairwise(own)] == pytest.approx(pauses)
    planned = [each.arrival_s for each in Stage(agents, time_duration_sec=50).requests(seed=0)]
    assert [each.sent_s for each in outcomes if each.agent is None] == planned != []


def test_an_agent_whose_turns_fail_at_once_does_not_spin(workload):
    stages = [Stage(workload(conversations="odd"), time_duration_sec=3.5)]
    outcomes = run("kv_aware", VirtualFleet(unsplit=1, block_size=2, blocks=8), stages, 5, seed=0)
    assert [(each.sent_s, each.status) for each in outcomes] == [(0, 400), (1, 400), (2, 400), (3, 400)]


async def test_over_sockets_turns_hit_the_cache_and_name_their_session(rig, workload):
    engine, pool = await rig.engine(), rig.stack.enter_context(closing(ConnectionPool()))
    client = client_for(pool, Address.parse(engine.url), ClientOptions(session_header="x-session-id"))
    await client.discover_model()
    agents = workload(speedup=10_000)
    outcomes = await LoadGenerator(client, [Stage(agents, total_requests=9)], seed=0).run()
    assert [each.completed for each in outcomes] == [True] * 9
    assert [each.cached_tokens for each in outcomes[3:] if each.prompt_tokens == 124] == [64, 64]
    sessions = [each.session for each in islice(agents.loops(seed=0)[0], 9)]
    assert [each.headers["x-session-id"] for each in engine.requests] == sessions


def test_the_figures_leave_out_the_warm_up_and_the_emptying_but_not_a_long_wait():
    def turn(agent, sent_s, first_token_s, end_s, **more):
        times = {"arrival_s": sent_s, "sent_s": sent_s, "first_token_s": first_token_s, "end_s": end_s}
        return Outcome(agent=agent, prompt_tokens=100, output_tokens=40, **times, **more)

    outcomes = [
        turn(0, 0, 1, 10, cached_tokens=0),
        turn(0, 15, 16, 25, cached_tokens=50),
        turn(0, 30, 31, 50, cached_tokens=100),
        turn(0, 60, None, 61, error="refused"),
        turn(1, 5, 18, 35, cached_tokens=60),
        turn(1, 40, 900, 901, cached_tokens=0),
        turn(0, 100, 101, 102),
        *(turn(None, 50, 50 + wait_s, 60) for wait_s in (1, 2, 3, 6)),
    ]
    found = summarize_agents(outcomes, ttft_target_s=5, warm_up_share=0.2)
    assert (found.turns_per_s, found.hit_rate, found.mean_turn_s) == (3 / 80, 0.7, (5 + 20 + 1 + 15 + 60) / 3)
    assert (found.worst_wait_s, found.failed, found.chat_in_target) == (60, 1, 0.75)
    assert math.isclose(found.least_served, 1 / 1.5)
    assert summarize_agents(outcomes[:1], 5, 0.2) is summarize_agents(outcomes[-4:], 5, 0.2) is None
