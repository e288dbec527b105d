"""What becomes of the lines of a scrape."""

import asyncio
import random
import re
from itertools import pairwise

import pytest

from kvrouter.router.exporters import scrape_layout
from kvrouter.router.exporters.engine_series import unified_families, unified_parts, unified_text
from kvrouter.router.exporters.scrape_parser import MAX_LINE_BYTES, MAX_NAMES, ParsedScrape
from tests.support.promtool import complaints, promtool
from tests.support.scrapes import RECORDED, kind_of, recorded_scrape, samples_of, scraped, served, values_of

OURS = {"worker": "w", "role": "worker", "engine_kind": "vllm"}


def histogram(name, buckets, total, labels=""):
    lines = [f'{name}_bucket{{{labels}le="{bound}"}} {count}' for bound, count in buckets.items()]
    lines += [f"{name}_sum{{{labels}}} {total}", f"{name}_count{{{labels}}} {buckets['+Inf']}"]
    return "\n".join([f"# TYPE {name} histogram", *lines, ""])


def buckets_of(text, name, **labels):
    return {each.labels["le"]: each.value for each in samples_of(text, f"{name}_bucket", **labels)}


async def series(*workers):
    text = await served(*workers)
    assert promtool("check", "metrics", text=text)[0] in (0, 3), "3 is for naming rules alone"
    return {(each.name, each.labels["worker"]): each.value for each in samples_of(text)}


async def test_unlisted_series_lose_only_the_engines_prefix_and_counters_end_in_total():
    body = """
# HELP vllm:novel A \\\\ and a\\nline.
# TYPE vllm:novel gauge
vllm:novel 1 1700000000000
# TYPE vllm:bare counter
vllm:bare 2
# TYPE vllm:declared_bare counter
vllm:declared_bare_total 3
# TYPE vllm:bare_created gauge
vllm:bare_created 1.7e9
vllm:files_created 4
lmcache:hits_total 5
process_open_fds 6
"""
    text = await served(scraped(body))
    assert {each.name: each.value for each in samples_of(text, **OURS)} == {
        "novel": 1,
        "bare_total": 2,
        "declared_bare_total": 3,
        "files_created": 4,
        "lmcache_hits_total": 5,
        "process_open_fds": 6,
    }
    assert "# HELP novel A \\\\ and a\\nline.\n" in text
    assert "1700000000000" not in text
    assert complaints(text) == []


async def test_an_engines_labels_give_way_to_ours_and_keep_their_values():
    body = r'lmcache:x{role="sender", exported_role="e",worker="0",model_name="a\"}{,\\n\né", } 1'
    theirs = {"exported_exported_role": "sender", "exported_role": "e", "exported_worker": "0"}
    expected = OURS | theirs | {"model_name": 'a"}{,\\n\né'}
    assert [each.labels for each in samples_of(await served(scraped(body)))] == [expected]
    assert [each.labels for each in (await unified_families([scraped(body)]))[0].samples] == [expected]


async def test_units_are_converted_in_bounds_and_sums_and_each_worker_keeps_its_buckets():
    sglang = histogram("sglang:kv_transfer_latency_ms", {"0.7": 1, "2500.0": 2, "+Inf": 3}, 4500)
    sglang += histogram("sglang:kv_transfer_total_mb", {"0.5": 1, "+Inf": 3}, 6)
    vllm = histogram("vllm:nixl_xfer_time_seconds", {"0.005": 4, "+Inf": 5}, 0.25)
    text = await served(scraped(sglang, "s", "sglang"), scraped(vllm, "v"))
    assert buckets_of(text, "kv_transfer_time_seconds", worker="s") == {"0.0007": 1, "2.5": 2, "+Inf": 3}
    assert buckets_of(text, "kv_transfer_time_seconds", worker="v") == {"0.005": 4, "+Inf": 5}
    assert values_of(text, "kv_transfer_time_seconds_sum") == [4.5, 0.25]
    assert values_of(text, "kv_transfer_time_seconds_count") == [3, 5]
    assert buckets_of(text, "kv_transfer_bytes") == {"524288.0": 1, "+Inf": 3}
    assert values_of(text, "kv_transfer_bytes_sum") == [6 * 2**20]
    assert complaints(text) == []


async def test_two_connectors_of_one_worker_stay_apart():
    body = histogram("vllm:nixl_bytes_transferred", {"2048.0": 1, "+Inf": 1}, 9)
    body += histogram("vllm:mooncake_bytes_transferred", {"4096.0": 2, "+Inf": 2}, 7)
    text = await served(scraped(body))
    assert buckets_of(text, "kv_transfer_bytes", connector="nixl") == {"2048.0": 1, "+Inf": 1}
    assert buckets_of(text, "kv_transfer_bytes", connector="mooncake") == {"4096.0": 2, "+Inf": 2}


async def test_an_earlier_name_stands_in_only_where_the_later_is_missing():
    old = "vllm:gpu_cache_usage_perc 0.25\nvllm:prefix_cache_hits_total 16\n"
    new = f"{old}vllm:kv_cache_usage_perc 0.5\nvllm:prompt_tokens_cached_total 48\n"
    assert await series(scraped(old, "old"), scraped(new, "new")) == {
        ("kv_cache_usage_perc", "old"): 0.25,
        ("cached_tokens_total", "old"): 16,
        ("prefix_cache_hits_total", "old"): 16,
        ("kv_cache_usage_perc", "new"): 0.5,
        ("gpu_cache_usage_perc", "new"): 0.25,
        ("cached_tokens_total", "new"): 48,
        ("prefix_cache_hits_total", "new"): 16,
    }


async def test_the_stages_of_a_fetch_become_the_decode_queues():
    stages = {"waiting_to_start": 2, "in_progress": 3, "completed_waiting": 4}
    name = "num_requests_kv_fetch_by_stage"
    text = await served(scraped("".join(f'vllm:{name}{{stage="{s}"}} {n}\n' for s, n in stages.items())))
    for queue, depth in {"prealloc": 2, "transfer": 3}.items():
        [sample] = samples_of(text, f"num_decode_{queue}_queue_reqs")
        assert (sample.labels, sample.value) == (OURS, depth)
    assert values_of(text, name) == [2, 3, 4]


async def test_a_listed_name_needs_no_type_line_but_must_not_have_another_type():
    untyped = histogram("sglang:kv_transfer_latency_ms", {"+Inf": 1}, 500).partition("\n")[2]
    gauge = "# TYPE sglang:kv_transfer_latency_ms gauge\nsglang:kv_transfer_latency_ms 7\n"
    found = await series(scraped(untyped, "a", "sglang"), scraped(gauge, "b", "sglang"))
    assert found["kv_transfer_time_seconds_sum", "a"] == 0.5
    assert [(name, value) for (name, worker), value in found.items() if worker == "b"] == [
        ("kv_transfer_latency_ms", 7)
    ]


@pytest.mark.parametrize("order", [1, -1])
async def test_a_name_that_is_taken_gets_the_engines_kind(order):
    first = scraped(histogram("vllm:wait", {"+Inf": 1}, 2) + "vllm:depth 3\ndepth 4\nvllm_depth 5\n", "a")
    second = scraped(
        "sglang:wait 6\nsglang:wait_count 7\nsglang:kv_transfer_bytes 8\n"
        "sglang:num_requests_running 9\nsglang:num_running_reqs 10\n",
        "b",
        "sglang",
    )
    third = scraped("depth 1\nsglang_depth 2\nsglang:depth 3\n", "c", "sglang")
    found = await series(*[first, second, third][::order])
    assert {name: value for (name, worker), value in found.items() if worker == "b"} == {
        "sglang_wait": 6,
        "sglang_wait_count": 7,
        "sglang_kv_transfer_bytes": 8,
        "sglang_num_requests_running": 9,
        "num_requests_running": 10,
    }
    assert [found[name, "a"] for name in ("wait_sum", "depth", "vllm_depth")] == [2, 3, 4]
    assert second.scrapes.problems == {"renamed_for_clash": 4}
    assert third.scrapes.problems == {"dropped_for_clash": 1}


async def test_parts_hold_whole_workers_and_settle_clashes_as_the_text_does(monkeypatch):
    monkeypatch.setattr("kvrouter.router.exporters.engine_series._SCRAPED_BYTES_PER_PART", 20)
    bodies = {"d": "x 4\n", "c": "x 3\n" + "\n" * 20, "b": "x 2\n", "a": histogram("x", {"+Inf": 1}, 1)}
    parts = [
        [(each.name, each.labels["worker"]) for family in part for each in family.samples]
        async for part in unified_parts(scraped(body, name) for name, body in bodies.items())
    ]
    assert parts == [
        [("x_bucket", "a"), ("x_sum", "a"), ("x_count", "a")],
        [("vllm_x", "b"), ("vllm_x", "c")],
        [("vllm_x", "d")],
    ]


BAD_LINES = {
    b"<html><body>Bad gateway</body></html>": "malformed_line",
    b"no_value": "malformed_line",
    b"x three": "malformed_line",
    b"x 1 2 3": "malformed_line",
    b"9x 1": "malformed_line",
    b'x{a="1} 1': "malformed_line",
    b'x{a="1" b="2"} 1': "malformed_line",
    b'x{a="1",a="2"} 1': "malformed_line",
    b'x{a="\\q"} 1': "malformed_line",
    b'x{a="\xff"} 1': "malformed_line",
    b'x{__name__="y"} 1': "malformed_line",
    b"# TYPE h histogram\nh_bucket 1": "malformed_line",
    b'# TYPE h histogram\nh_bucket{le="many"} 1': "malformed_line",
    b"# TYPE h histogram\nh 1": "malformed_line",
    b"# TYPE s summary\ns 1": "malformed_line",
    b'good{b="2",a="1"} 5': "duplicate",
    b'x{a="%b"} 1' % (b"y" * MAX_LINE_BYTES): "long_line",
}


@pytest.mark.parametrize(("line", "reason"), BAD_LINES.items(), ids=lambda each: str(each[:30]))
async def test_a_bad_line_costs_only_itself_and_is_counted_once(line, reason):
    worker = scraped(b'good{a="1",b="2"} 1\n%b\nlater 2' % line)
    for _ in range(2):
        assert [(each.name, each.value) for each in samples_of(await served(worker))] == [
            ("good", 1),
            ("later", 2),
        ]
    assert worker.scrapes.problems == {reason: 1}


async def test_the_names_of_a_scrape_are_bounded():
    worker = scraped("".join(f"name_{number} 1\n" for number in range(MAX_NAMES + 7)))
    assert len(await unified_families([worker])) == MAX_NAMES
    assert worker.scrapes.problems == {"too_many_names": 7}


async def test_prometheus_can_parse_whatever_comes_of_damaged_scrapes():
    body = (
        histogram("sglang:kv_transfer_latency_ms", {"1e1": 1, "+Inf": 2}, 3, 'role="a\\"b",')
        + '# HELP a_total Text\\n.\n# TYPE a_total counter\na_total{x="1"} NaN\na_created{x="1"} 1e9\n'
        + '# TYPE s summary\ns{quantile="0.5"} -Inf\ns_sum 1\ns_count 1\n# TYPE g gauge\nvllm:g 1.5 12\n'
    ).encode()
    dice, workers = random.Random(6), []
    for number in range(400):
        damaged = bytearray(body)
        for _ in range(4):
            at = dice.randrange(len(damaged))
            damaged[at : at + dice.randrange(3)] = dice.choice(
                [b"", *(bytes([each]) for each in b'{}",\\\n\r #:_9e\0\xff')]
            )
        workers.append(scraped(bytes(damaged), f"w{number}"))
    status, output = promtool("check", "metrics", text=await served(*workers))
    assert status in (0, 3), output
    assert sum(each.scrapes.problems["malformed_line"] for each in workers) > 400
    assert len(samples_of(await served(*workers), "kv_transfer_time_seconds_bucket")) > 400


@pytest.mark.parametrize("read", [unified_text, unified_families])
async def test_the_event_loop_has_turns_within_one_large_scrape(read, monkeypatch):
    """The clock moves on at each look, so a turn is due after a count of steps and not after a time."""
    looks = []
    monkeypatch.setattr(
        "kvrouter.events.time_slicer.time",
        type("Clock", (), {"monotonic": lambda: looks.append(1) or len(looks) / 1000}),
    )
    body = "".join(f'vllm:x{{n="{number}"}} 1\n' for number in range(10_000))
    reading, turns = asyncio.create_task(read([scraped(body)])), [0]
    while not reading.done():
        await asyncio.sleep(0)
        turns.append(len(looks))
    assert await reading
    assert len(turns) > 2 * 10_000 / 512
    assert max(later - earlier for earlier, later in pairwise(turns)) < 10


def with_other_values(body, chance):
    """Only some values change, so that every kind of number is also met by a layout that has not seen it."""
    forms = ["7", "-0.5", "1.5e+09", "NaN", "+Inf"] + ["1e5", "1e+999", "x", "3 17", "4\r", ""] * (
        chance.random() < 0.5
    )
    lines = body.split("\n")
    samples = [place for place, line in enumerate(lines) if line and not line.startswith("#")]
    for place in chance.sample(samples, 2):
        lines[place] = f"{lines[place].rpartition(' ')[0]} {chance.choice(forms)}"
    return "\n".join(lines)


async def test_text_from_kept_layouts_agrees_with_a_fresh_parse():
    body = histogram("sglang:kv_transfer_latency_ms", {"1.0": 1, "+Inf": 2}, 3, 'a="5% b",')
    body += "# HELP wait Its help.\n# TYPE wait gauge\nwait 1\nwait 2\ntimed 5 1700000000\n"
    chance, layouts = random.Random(0), {}
    for _ in range(150):
        bodies = {
            "b": with_other_values(body, chance),
            "c": body.replace("gauge", chance.choice(["gauge", "counter"])),
        }
        if chance.random() < 0.3:  # It comes first, and takes a name from the others.
            bodies["a"] = histogram("wait", {"+Inf": 1}, 2)
        kept, fresh = ([scraped(each, name, "sglang") for name, each in bodies.items()] for _ in range(2))
        text = b"".join(await unified_text(kept, layouts)).decode()
        expected = [each for family in await unified_families(fresh) for each in family.samples]
        found, expected = (
            [(each.name, each.labels, str(float(each.value))) for each in both]
            for both in (samples_of(text), expected)
        )
        assert found == expected
        assert [each.scrapes.problems for each in kept] == [each.scrapes.problems for each in fresh]
        assert len(layouts) <= len(bodies)


@pytest.mark.parametrize("name", RECORDED)
async def test_a_real_scrape_is_parsed_once_however_its_values_change(name, monkeypatch):
    body, layouts = recorded_scrape(name), {}
    await unified_text([scraped(body, "a", kind_of(name))], layouts)
    monkeypatch.delattr(ParsedScrape, "read")
    changed = re.sub(r"(?m)^([^#].* )\S+$", r"\g<1>42.0", body)
    text = b"".join(await unified_text([scraped(changed, "b", kind_of(name))], layouts)).decode()
    assert re.search(r'(?m)^num_requests_running\{.*worker="b"\} 42.0$', text)


async def test_a_scrape_of_many_steps_comes_out_whole(monkeypatch):
    monkeypatch.setattr(scrape_layout, "_BYTES_PER_STEP", 256)
    body = "".join(f'x{{n="{number}"}} {number}\n' + "\n" * (number % 40) for number in range(300))
    assert values_of(await served(scraped(body, "a"), scraped(body, "b")), "x") == [*range(300)] * 2
