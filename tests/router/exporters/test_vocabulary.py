"""Full scrapes of real engines, and the page that describes their renaming."""

import asyncio
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrouter.router.exporters.engine_series import unified_families
from kvrouter.router.exporters.vocabulary import vocabulary
from tests.support.promtool import complaints
from tests.support.scrapes import RECORDED, kind_of, recorded_scrape, recorded_worker, samples_of, served

PAGE = Path(__file__).parents[3] / "docs" / "engine-metrics.md"
SCALES = {1: "", 0.001: " / 1000", 2**20: " * 2^20", 2**30: " * 2^30"}


ON_BOTH = {
    *("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"),
    *("prompt_tokens_total", "generation_tokens_total", "cached_tokens_total"),
    *("num_decode_prealloc_queue_reqs", "num_decode_transfer_queue_reqs"),
    *("request_queue_time_seconds", "request_prefill_time_seconds", "time_to_first_token_seconds"),
    *("inter_token_latency_seconds", "request_time_per_output_token_seconds", "e2e_request_latency_seconds"),
    *("request_prompt_tokens", "request_prefill_kv_computed_tokens", "request_generation_tokens"),
    *("kv_transfer_time_seconds", "kv_transfer_bytes", "kv_transfer_failures_total"),
    "num_retracted_requests_total",
}
# The model's KV has 30 layers of 3 heads of 64 values, twice, at 2 bytes each.
BYTES_PER_TOKEN = 30 * 3 * 64 * 2 * 2


@pytest.fixture(scope="module")
def text():
    workers = [recorded_worker(name) for name in RECORDED]
    text = asyncio.run(served(*workers))
    assert [worker.scrapes.problems for worker in workers] == [{}] * 5
    return text


@pytest.fixture(scope="module")
def samples(text):
    return samples_of(text)


def total(samples, name, **labels):
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_both_engines_come_out_under_the_same_names(text):
    names = {"vllm": set(), "sglang": set()}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            assert sample.labels["engine_kind"] == kind_of(sample.labels["worker"])
            assert sample.labels["worker"].endswith(sample.labels["role"])
            names[sample.labels["engine_kind"]].add(family.name + "_total" * (family.type == "counter"))
    assert names["vllm"] & names["sglang"] & {term.name for term in vocabulary()} == ON_BOTH
    assert {"num_prefill_bootstrap_queue_reqs", "num_prefill_inflight_queue_reqs", "gen_throughput"} < names[
        "sglang"
    ]
    assert {"request_success_total", "cache_config_info", "process_open_fds"} < names["vllm"]
    assert complaints(text) == []


@pytest.mark.parametrize("pair", ["nixl", "sglang"])
def test_the_same_traffic_gives_the_same_figures(samples, pair):
    """Each pair served four prompts twice, with 8 output tokens."""
    prefill, decode = ({"worker": f"{pair}-{role}"} for role in ("prefill", "decode"))
    assert total(samples, "prompt_tokens_total", **prefill) == 1194
    assert total(samples, "request_prompt_tokens_sum", **prefill) == 1194
    assert total(samples, "generation_tokens_total", **decode) == 64
    assert total(samples, "time_to_first_token_seconds_count", **decode) == 8
    cached = total(samples, "cached_tokens_total", **prefill)
    assert 400 < cached == 1194 - total(samples, "request_prefill_kv_computed_tokens_sum", **prefill)


def test_transfers_are_in_bytes_and_seconds(samples):
    # Whole blocks move: on vLLM the 23 that decode lacked, and on SGLang all 76 pages of the prompts.
    for kind, tokens in {"vllm": 23 * 32, "sglang": 76 * 16}.items():
        assert total(samples, "kv_transfer_bytes_count", engine_kind=kind) == 8
        assert total(samples, "kv_transfer_bytes_sum", engine_kind=kind) == tokens * BYTES_PER_TOKEN
        seconds = total(samples, "kv_transfer_time_seconds_sum", engine_kind=kind)
        assert 0.001 < seconds < total(samples, "e2e_request_latency_seconds_sum", engine_kind=kind)


@pytest.mark.parametrize("name", RECORDED)
def test_no_sample_is_lost_or_changed_unless_the_table_says_so(samples, name):
    """prometheus_client's parser reads the scrape, as a check on ours."""
    sources = {source.name: (term, source) for term in vocabulary() for source in term.sources}
    ours = Counter(
        (each.name, frozenset(each.labels.items()), str(each.value))
        for each in samples
        if each.labels["worker"] == name
    )
    added = {"worker": name, "role": name.partition("-")[2], "engine_kind": kind_of(name)}
    unchanged = 0
    for family in text_string_to_metric_families(recorded_scrape(name)):
        scraped = family.name + "_total" * (family.type == "counter")
        term, source = sources.get(scraped, (None, None))
        moves = source is not None and not source.stays
        served_as = term.name if moves else scraped.rpartition(":")[2]
        if moves and source.changes_samples:
            assert sum(each[0].startswith(served_as) for each in ours) >= len(family.samples)
        elif not scraped.endswith("_created"):
            for sample in family.samples:
                labels = frozenset((sample.labels | added).items())
                assert ours[served_as + sample.name.removeprefix(scraped), labels, str(sample.value)] == 1, (
                    sample
                )
                unchanged += 1
    assert unchanged > 400
    assert not any(each[0].endswith("_created") for each in ours)


def comparable(family):
    samples = [(each.name, each.labels, str(each.value)) for each in family.samples]
    return family.name, family.type, family.documentation, samples


def test_the_families_for_otlp_are_those_of_the_text(text):
    families = asyncio.run(unified_families(map(recorded_worker, RECORDED)))
    assert " NaN\n" in text
    assert list(map(comparable, families)) == list(map(comparable, text_string_to_metric_families(text)))


def described(source):
    where = '{{{}="{}"}}'.format(*source.where) if source.where else ""
    notes = [
        source.adds and 'as `{}="{}"`'.format(*source.adds),
        source.relabels and "with `{}` as `{}`".format(*source.relabels),
        source.stays and "(kept)",
    ]
    name = source.name.partition(":")[2]
    return " ".join([f"`{name}{where}`{SCALES[float(source.scale)]}", *filter(None, notes)])


def row_of(term):
    cells = [f"`{term.name}`", term.type]
    for prefix in ("vllm:", "sglang:"):
        first, *others = [each for each in term.sources if each.name.startswith(prefix)] or [None]
        cell = described(first).replace(f"`{term.name}`", "the same") if first else "none"
        cells.append(
            cell + "".join(("; and " if each.adds else "; or else ") + described(each) for each in others)
        )
    return f"| {' | '.join(cells)} |"


def test_the_page_has_exactly_the_table():
    table = PAGE.read_text().partition("| Name | Type | vLLM | SGLang |\n|---|---|---|---|\n")[2]
    assert table.partition("\n\n")[0] == "\n".join(map(row_of, vocabulary()))
