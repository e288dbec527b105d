import json
from collections import Counter
from itertools import islice

import pytest
from click.testing import CliRunner

from kvrouter.router.cli.plan import plan
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.planning.search import Search
from kvrouter.router.virtual.planning.thinning import thinned
from kvrouter.router.virtual.planning.trial import Setting, Split, sustained
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.simulator.workloads.trace_file import TraceLine
from kvrouter.simulator.workloads.zipf import ZipfWorkload

_STRICT_GAPS = (
    "--workload zipf --exponent 0 --min-output-tokens 300 --max-output-tokens 300 --gap-target 12ms"
)


def run(arguments):
    return CliRunner().invoke(plan, arguments.split())


def searched(capacity, workers, workload=None, ranks=1):
    search = Search(Setting(workload or ChatWorkload(), VirtualFleet(unsplit=1), 50, 0.05), workers, ranks)
    search.run(lambda setting, trials: [each.load <= capacity(each.split) or None for each in trials])
    return search


def test_long_prompts_with_strict_gaps_are_split_and_the_report_says_so(tmp_path):
    result = run(
        f"--workers 3 {_STRICT_GAPS} --request-rate 50 --trial-requests 40 --jobs 2 "
        f"--json - --html {tmp_path}/p"
    )
    report = json.loads(result.stdout)
    assert [each["prefill"] for each in report["fleets"]] == [0, 1, 2]
    assert report["recommended"] == report["fleets"][1]
    assert report["recommended"]["sustains"] > report["fleets"][0]["fails_at"]
    assert "Run 1 prefill + 2 decode." in result.stderr
    assert "is too small" in result.stderr
    assert any("Trials this short" in each for each in report["notes"])
    assert (tmp_path / "p").read_text().count('<rect class="untried"') == 3


@pytest.mark.parametrize("scale", [0.3, 1, 9])
@pytest.mark.parametrize(("unsplit", "best"), [(40, Split(3, 5)), (63, Split(0, 8))])
def test_the_search_finds_the_peak_however_wrong_its_guess(scale, unsplit, best):
    def capacity(split):
        return scale * (min(20 * split.prefill, 13 * split.others) or unsplit)

    search = searched(capacity, 8)
    assert search.best.split == best
    assert search.best.sustains > capacity(best) / 1.031
    assert all(each.sustains <= capacity(each.split) < each.fails_at for each in search.candidates)


@pytest.mark.parametrize(
    ("workers", "ranks", "prefills"), [(64, 1, range(0, 64, 4)), (4, 8, range(4)), (1, 1, [0])]
)
def test_a_large_fleet_is_tried_as_a_part_of_itself(workers, ranks, prefills):
    search = searched(lambda split: 100, workers, ranks=ranks)
    assert [each.split for each in search.candidates] == [(each, workers - each) for each in prefills]
    assert {sum(each.tried_as) for each in search.candidates} == {min(16, workers * ranks)}


def test_agents_are_counted_in_whole_numbers_and_a_hopeless_search_ends():
    assert searched(lambda split: 7, 2, AgentWorkload()).best.sustains == 7
    assert searched(lambda split: 0, 2).best is None


def test_a_part_of_the_fleet_gets_whole_conversations():
    def turns(requests):
        return Counter(each.segments[1].key for each in requests)

    whole = list(islice(ChatWorkload(request_rate=5).requests(1), 2000))
    part = thinned(whole, 0.25, 1).kept
    assert len(part) == 500
    assert len(turns(part).items() - turns(whole).items()) <= 1


def trace_setting(lines):
    """Each line is the ids of its blocks, and the length of its reply."""
    lines = tuple(TraceLine(512 * len(ids), reply, ids, 1000 * at) for at, (ids, reply) in enumerate(lines))
    return Setting(TraceWorkload(lines=lines), VirtualFleet(unsplit=1), 5, 0.015)


@pytest.mark.parametrize(("first_replies", "passes"), [(20, True), (4000, False)])
def test_the_start_of_a_trace_counts_though_it_is_the_warm_up(first_replies, passes):
    setting = trace_setting(
        (tuple(range(16 * at, 16 * at + 16)), first_replies if at < 30 else 20) for at in range(100)
    )
    assert bool(sustained(setting, Split(1, 1), 1, Search(setting, 2).requests)) is passes


def test_the_start_of_a_trace_comes_again_as_new_conversations_with_the_same_system_prompt():
    setting = trace_setting(((0, 1 + at // 2), 20) for at in range(70))
    requests = list(setting.stage(2, Search(setting, 2).requests).requests(0))
    assert [each.arrival_s for each in requests] == pytest.approx([at / 2 for at in range(100)])
    systems, conversations = map(Counter, zip(*(each.segments for each in requests), strict=True))
    assert (list(systems.values()), list(conversations.values())) == ([100], [2] * 50)


@pytest.mark.parametrize("seed", range(4))
def test_a_trial_offers_the_load_that_it_is_credited_with(seed):
    setting = Setting(ChatWorkload(arrivals="poisson"), VirtualFleet(unsplit=1), 5, 0.05, seed)
    measured = list(setting.stage(5, 2000).requests(seed))[600:]
    assert len(measured) / (measured[-1].arrival_s - measured[0].arrival_s) == pytest.approx(5, rel=0.02)


def test_a_queue_of_long_prompts_that_keeps_growing_is_not_sustained():
    workload = ZipfWorkload(exponent=0, min_output_tokens=2, max_output_tokens=2)
    setting = Setting(workload, VirtualFleet(unsplit=1), 5, 0.05)
    assert [bool(sustained(setting, Split(1, 1), load, 150)) for load in (1.4, 2.2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--workers 4", "say what the traffic is"),
        ("--workload chat", "say how many workers"),
        ("--workers 2000 --workload chat", "from 1 to 1,024"),
        ("--workers 200 --ranks 8 --workload chat", "is 1,600, and may be at most 1,024"),
        ("--workers 32 --trace {short}", "has 30 requests, and a fleet of this size needs 40"),
        ("--workers 4 --trace missing.jsonl", "missing.jsonl"),
        ("--workers 4 --workload chat --profile h200", "did you mean 'h200-8b'"),
        ("--workers 4 --workload rag --num-documents 100", "no fleet meets --ttft-target 5"),
        ("--workers 4 --workload chat --gap-target 5ms", "no fleet meets --gap-target 0.005"),
        ("--workers 4 --workload rag --num-blocks 16", "raise --num-blocks"),
        ("--workers 4 --workload chat --model m", "--model needs --url"),
        ("--workers 4 --workload chat --html missing/plan.html", "there is no folder missing"),
    ],
)
def test_a_mistake_is_named_before_any_trial(arguments, words, tmp_path):
    line = {"timestamp": 0, "input_length": 9, "output_length": 9, "hash_ids": [0]}
    (short := tmp_path / "short.jsonl").write_text(f"{json.dumps(line)}\n" * 30)
    result = run(arguments.format(short=short))
    assert (result.exit_code, "Trying" in result.stderr) == (2, False)
    assert words in result.stderr
