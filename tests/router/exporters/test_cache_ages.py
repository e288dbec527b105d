"""The age series and /admin/cache, through sockets."""

import asyncio
import time

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.publisher import removed, stored
from tests.support.rig import tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

TEXT = tokens(16, 0)


async def tokens_of(gateway, event, **labels):
    return await gateway.metric("kv_age_tokens_total", event=event, **labels)


async def scrape(gateway):
    """Like `gateway.metric`, for many looks at one scrape."""
    families = text_string_to_metric_families((await gateway.admin.get("/metrics")).text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        each.value
        for each in samples
        if each.name == f"kvrouter_{name}" and labels.items() <= each.labels.items()
    )


async def report_of(gateway):
    answer = await gateway.admin.get("/admin/cache")
    assert answer.status_code == 200, answer.text
    return answer.json()


async def scripted(rig, *answers, kind="vllm", history=(), **flags):
    """A router with a worker for each answer, and the publishers of their events."""
    stubs = [await rig.stub(kind, routes={"/v1/completions": answer}) for answer in answers]
    publishers = [rig.publisher(replay=bool(history)) for _ in stubs]
    for event in history:
        publishers[0].send(event, live=False)
    specs = [f"{stub.url},{publisher.spec}" for stub, publisher in zip(stubs, publishers, strict=True)]
    gateway = await rig.router(*specs, **flags)
    for publisher in publishers:
        await publisher.subscribed()
    return gateway, *publishers


async def test_the_series_and_the_report_follow_a_store_a_hit_a_demotion_and_an_eviction(rig):
    gateway, publisher = await scripted(rig, reply({}), kind="sglang", admin_key="secret")
    assert (await gateway.http.get("/admin/cache")).status_code == 401
    [device] = (await report_of(gateway))["tiers"]
    assert (device["hit_rate"], device["verdict"]["code"]) == (None, "too_little_data")

    began_at = time.monotonic()
    await gateway.until_applied(publisher.send(stored([1, 2, 3, 4], TEXT)))
    await gateway.explain([*TEXT, 1])
    await gateway.complete([*TEXT[:8], 1])
    publisher.send(stored([1, 2, 3], TEXT[:12], medium="CPU_PINNED"))
    await gateway.until_applied(publisher.send(removed(2, 3, 4)))
    await gateway.complete([*TEXT, 1])
    await gateway.until_applied(publisher.send(removed(1, 2, 3, medium="CPU_PINNED")))

    metric = await scrape(gateway)
    for event, tier, outcome, blocks, reuses in [
        ("hit", "device", "hit", 3, None),
        ("hit", "host", "hit", 2, None),
        ("evict", "device", "demoted", 2, 1),
        ("evict", "device", "dropped", 1, 0),
        ("evict", "host", "dropped", 3, 5),
    ]:
        labels = {"tier": tier, "outcome": outcome, "role": "worker"}
        assert metric("kv_age_tokens_total", event=event, **labels) == 4 * blocks
        assert metric("kv_age_seconds_count", event=event, **labels) == blocks
        seconds = metric("kv_age_seconds_sum", event=event, **labels)
        assert 0 < seconds < blocks * (time.monotonic() - began_at)
        if event == "evict":
            assert metric("kv_lifetime_seconds_bucket", le="7200.0", **labels) == blocks
            assert metric("kv_reuses_sum", **labels) == reuses
    assert metric("kv_reuses_bucket", le="0.0") == 2
    assert metric("kv_missed_tokens_total", tier="device", outcome="loaded") == 8

    report = await report_of(gateway)
    assert report["workers"][0]["tiers"] == report["tiers"]
    device, host = report["tiers"]
    assert (report["prompt_tokens"], device["hit_rate"], host["hit_rate"]) == (26, 12 / 26, 8 / 26)
    assert [sum(device[f"{curve}_tokens"]) for curve in ("hit", "demoted", "dropped")] == [12, 8, 4]
    assert len(device["hit_tokens"]) == len(report["age_bounds_seconds"]) + 1
    assert device["missed_after_eviction_tokens"] == 12
    assert device["gains"][-1] == {
        "capacity_factor": 4,
        "extra_hit_rate": 12 / 26,
        "saved_prefill_rate": 4 / 26,
    }


async def test_replayed_history_is_undated_and_a_filled_gap_has_the_engines_time(rig):
    gateway, publisher = await scripted(rig, reply({}), history=[stored([1, 2, 3], TEXT[:12]), removed(3)])
    await gateway.until_applied(1)
    await gateway.complete([*TEXT[:8], 1])
    assert await gateway.metric("kv_undated_tokens_total", event="hit") == 8
    assert await gateway.metric("kv_age_seconds_count") == 0

    def send_at(engine_time, event, live):
        return publisher.send_payload(msgspec.msgpack.encode([engine_time, [event], 0]), live)

    await gateway.until_applied(send_at(50.0, stored([7], TEXT[4:8]), live=True))
    await asyncio.sleep(0.3)
    send_at(50.25, removed(7), live=False)
    await gateway.until_applied(send_at(50.3, stored([8], TEXT[8:12]), live=True))
    assert await gateway.metric("kv_lifetime_seconds_count") == 1
    assert await gateway.metric("kv_lifetime_seconds_sum") == pytest.approx(0.25)


async def test_a_retried_request_hits_once_on_the_worker_that_served_it(rig):
    gateway, busy, sound = await scripted(rig, reply({}, 503), reply({}))
    await gateway.until_applied(busy.send(stored([1, 2, 3, 4], TEXT)), worker=0)
    await gateway.until_applied(sound.send(stored([1], TEXT[:4])), worker=1)
    await gateway.complete([*TEXT, 1])
    assert await gateway.metric("retries_total") == 1
    assert [await tokens_of(gateway, "hit", worker=each) for each in await gateway.each("id")] == [0, 4]
    await gateway.until_applied(busy.send(removed(4, 3, 2, 1)), worker=0)
    assert await gateway.metric("kv_reuses_bucket", le="0.0") == 4


async def test_a_retry_on_the_same_worker_does_not_hit_what_the_first_attempt_stored(rig):
    async def store_and_hang_up_once(call):
        if publisher.next_seq > 1:
            return reply({})
        await gateway.until_applied(publisher.send(stored([2, 3, 4], TEXT[4:], parent=1)))
        return call.writer.transport.abort()

    gateway, publisher = await scripted(rig, store_and_hang_up_once)
    await gateway.until_applied(publisher.send(stored([1], TEXT[:4])))
    await gateway.complete([*TEXT, 1])
    await gateway.until_applied(publisher.send(removed(4, 3, 2, 1)))
    assert await gateway.metric("retries_total") == 1
    assert (await tokens_of(gateway, "hit"), await gateway.metric("kv_reuses_sum")) == (4, 1)


async def test_a_hand_off_counts_once_and_the_decode_worker_has_a_curve_of_its_own(rig):
    engines, text = await rig.pair(block_size=16), tokens(65, 0)
    gateway = await rig.router(*engines)
    for _ in range(2):
        await gateway.complete(text)
        await gateway.until("cached_blocks", [4, 4])
    assert await tokens_of(gateway, "hit") == await tokens_of(gateway, "hit", role="prefill") == 64
    report = await report_of(gateway)
    assert [
        (each["prompt_tokens"], sum(each["tiers"][0]["hit_tokens"])) for each in (report, *report["workers"])
    ] == [(130, 64)] * 3


async def test_a_prefill_whose_reply_trails_the_whole_answer_still_counts_its_hit(rig):
    async def never(call):
        await call.reader.read()

    prefill = await rig.stub("sglang", routes={"/v1/completions": never})
    decode, publisher = await rig.stub("sglang", routes={"/v1/completions": reply({})}), rig.publisher()
    gateway = await rig.router(prefill=[f"{prefill.url},{publisher.spec}"], decode=[decode.url])
    await publisher.subscribed()
    await gateway.until_applied(publisher.send(stored([1, 2, 3, 4], TEXT)))
    await gateway.complete([*TEXT, 1])
    assert await tokens_of(gateway, "hit") == len(TEXT)


async def test_a_small_and_an_ample_engine_get_different_verdicts_and_the_estimate_holds(rig):
    documents = [tokens(64, seed) for seed in range(4)]

    async def device_report(blocks):
        engine = await rig.engine(block_size=16, num_blocks=blocks, max_model_len=128)
        gateway = await rig.router(engine)
        for document in documents * 6:
            await gateway.complete([*document, 1], max_tokens=1)

            async def mirrors():
                return await gateway.hashes() == engine.ranks[0].cached_hashes

            await eventually(mirrors)
        return (await report_of(gateway))["tiers"][0]

    small, ample = await device_report(11), await device_report(22)
    assert (small["verdict"]["code"], ample["verdict"]["code"]) == ("evicts_before_reuse", "evicts_finished")
    [doubled] = [gain for gain in small["gains"] if gain["capacity_factor"] == 2]
    assert doubled["extra_hit_rate"] == pytest.approx(ample["hit_rate"] - small["hit_rate"], abs=0.02)
    assert doubled["extra_hit_rate"] > 0.5
