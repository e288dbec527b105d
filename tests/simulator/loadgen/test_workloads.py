import math
from collections import Counter
from itertools import islice, pairwise
from random import Random

import pytest

from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.feed import Feed
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.request import Segment
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.warm_up import planned_requests, requests_to_see, warm_ups
from kvrouter.simulator.workloads.zipf import ZipfWorkload


def first(count, workload, seed=0, stage=0):
    return list(islice(workload.requests(seed, stage), count))


def intervals(requests):
    return [later.arrival_s - earlier.arrival_s for earlier, later in pairwise(requests)]


@pytest.mark.parametrize("kind", [RAGWorkload, ZipfWorkload, ChatWorkload])
def test_a_seed_decides_everything(kind):
    workload = kind(arrivals="poisson")
    requests = first(20, workload, seed=1)
    assert requests == first(20, workload, seed=1)
    assert requests[0].tokens()[:16] != first(1, workload, seed=2)[0].tokens()[:16]
    assert [len(each.tokens()) for each in requests] == [each.prompt_tokens for each in requests]
    assert min(intervals(requests)) >= 0


def test_a_shorter_segment_is_a_prefix_of_the_longer():
    assert Segment("a", 100).tokens() == Segment("a", 512).tokens()[:100] != Segment("b", 100).tokens()


def test_rag_prompts_are_the_combinations_of_the_documents():
    assert first(1, RAGWorkload())[0].prompt_tokens == 1024 + 4 * 16384
    workload = RAGWorkload(num_documents=6, docs_per_request=3, document_size=4, system_prompt_size=2)
    prompts = {tuple(each.tokens()) for each in first(400, workload)}
    assert len(prompts) == workload.distinct_prompts == 20
    assert len({prompt[:2] for prompt in prompts}) == 1
    assert all(len({prompt[2:6], prompt[6:10], prompt[10:]}) == 3 for prompt in prompts)
    assert {tuple(each.tokens()) for each in first(400, workload, stage=1)} == prompts


def test_zipf_popularity_falls_with_rank_and_questions_never_recur():
    requests = first(3000, ZipfWorkload(num_system_prompts=3))
    counts = Counter(each.segments[0] for each in requests)
    assert sorted(counts.values()) == pytest.approx([3000 * share / 11 for share in (2, 3, 6)], rel=0.1)
    assert len({each.segments[1].key for each in requests}) == 3000
    assert all(
        128 <= each.segments[1].length <= 1536 and 64 <= each.output_tokens <= 448 for each in requests
    )


def test_a_chat_turn_extends_the_one_before():
    requests = first(600, ChatWorkload(turns=3, request_rate=10, turn_interval_sec=1))
    turns = [each for each in requests if each.segments[1] == requests[0].segments[1]]
    assert len(turns) == 3
    for earlier, later in pairwise(turns):
        assert later.tokens()[: earlier.prompt_tokens] == earlier.tokens()
        assert later.segments[-2].length == earlier.output_tokens
        assert 0.5 <= later.arrival_s - earlier.arrival_s <= 1.5
    assert requests[-1].arrival_s == pytest.approx(60, rel=0.05)


@pytest.mark.parametrize(
    ("spacing", "shortest", "longest"),
    [({}, 0.25, 0.25), ({"jitter": 0.5}, 0.125, 0.375), ({"jitter": 1}, 0, 0.5)],
)
def test_jitter_varies_the_interval_around_its_mean(spacing, shortest, longest):
    gaps = intervals(first(1000, RAGWorkload(request_rate=4, **spacing)))
    assert (min(gaps), sum(gaps) / 999, max(gaps)) == pytest.approx((shortest, 0.25, longest), abs=0.01)


def test_poisson_arrivals_and_the_ramp():
    gaps = intervals(first(2001, RAGWorkload(request_rate=4, arrivals="poisson")))
    assert sum(gap > 0.25 for gap in gaps) / 2000 == pytest.approx(1 / math.e, abs=0.03)
    ramped = intervals(first(5, RAGWorkload(ramp_requests=2)))
    assert ramped == pytest.approx([10, 1 / 0.55, 1, 1])


def sends(stages, service_s, duration_s=None):
    """The stage, arrival and sending of each request, if every one takes `service_s`."""
    feed, now, ends, sent = Feed(stages, 0, duration_s), 0.0, [], []
    while True:
        while arrival := feed.take(now):
            sent.append((arrival.stage, arrival.arrival_s, now))
            ends.append((now + service_s, arrival))
        if feed.done:
            return sent
        now = min(ends[0][0] if ends else math.inf, math.inf if feed.wake_s is None else feed.wake_s)
        if ends and ends[0][0] == now:
            feed.release(ends.pop(0)[1], now, completed=True)


def test_arrivals_wait_at_the_cap_and_each_stage_has_its_own_limits():
    stages = [
        Stage(RAGWorkload(), total_requests=3, max_concurrent_requests=2),
        Stage(RAGWorkload(), time_duration_sec=2.5, max_concurrent_requests=-1),
    ]
    assert sends(stages, 5) == [(0, 0, 0), (0, 1, 1), (0, 2, 5), (1, 10, 10), (1, 11, 11), (1, 12, 12)]


def test_nothing_is_sent_after_a_duration():
    assert sends([Stage(RAGWorkload(), time_duration_sec=7, max_concurrent_requests=1)], 5) == [
        (0, 0, 0),
        (0, 1, 5),
    ]
    assert sends([Stage(RAGWorkload())] * 2, 0.5, duration_s=2) == [(0, 0, 0), (0, 1, 1)]


@pytest.mark.parametrize(("distinct", "needed"), [(210, [145, 292, 630]), (1140, [790, 1579, 3406])])
def test_warm_up_figures(distinct, needed):
    assert [requests_to_see(distinct, percent) for percent in (50, 75, 95)] == needed


def test_the_warm_up_figure_is_what_the_workload_takes():
    def requests_until_half_are_seen(seed):
        seen = set()
        for count, request in enumerate(RAGWorkload().requests(seed), 1):
            seen.add(request.segments)
            if len(seen) == 105:
                return count
        raise AssertionError

    seeds = Random(0).sample(range(1000), 20)
    assert sum(map(requests_until_half_are_seen, seeds)) / 20 == pytest.approx(145, rel=0.04)


def test_a_short_run_is_noticed_and_like_stages_add_up():
    stages = [Stage(RAGWorkload(), 400), Stage(ZipfWorkload(), 100), Stage(RAGWorkload(request_rate=2))]
    assert planned_requests(stages, 615) == [400, 100, 230]
    assert [each.is_too_short for each in warm_ups(stages, [400, 100, 230])] == [False]
    assert [each.is_too_short for each in warm_ups(stages, [400, 100, 229])] == [True]
    [vast] = warm_ups([Stage(RAGWorkload(num_documents=10**6, docs_per_request=2000))], [5])
    assert vast.is_too_short
    assert "10^15" in vast.description()
