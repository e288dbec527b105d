"""One replica probes a worker for all, and the others look for themselves when that might mislead them."""

import asyncio
import math
from itertools import count

import pytest

from kvrouter.router.engines import scrapes
from kvrouter.router.health import sharing
from kvrouter.state.redis import bus, readings
from kvrouter.state.redis.bookings import BusMessage
from kvrouter.state.redis.records import encode_record
from tests.support.rig import http_client, tokens
from tests.support.scrapes import values_of
from tests.support.stub import reply
from tests.support.waiting import eventually

each_kind = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture
def patient(monkeypatch):
    """No probe is made merely because time has passed, so a test shows that its own cause suffices."""
    monkeypatch.setattr(sharing, "_DELIVERY_S", math.inf)
    monkeypatch.setattr(sharing, "_INTERVALS_BETWEEN_ROUTINE_PROBES", (1e6, 1e6))
    monkeypatch.setattr(bus, "_SLOW_AFTER_S", math.inf)
    monkeypatch.setattr(readings, "_MAX_AGE_S", math.inf)


def name_of(gateway):
    return gateway.router.store.readings.process


def probes(gateway):
    return gateway.router.fleet.probes


async def replicas(rig, worker, *keys, **flags):
    """The prober and its follower. With `keys`, the worker can tell them apart by their `key`."""
    gateways = [
        await rig.router(worker, **flags, **key) for key in [{"worker_key": k} for k in keys] or [{}] * 2
    ]
    for gateway, key in zip(gateways, keys, strict=False):
        gateway.key = f"Bearer {key}"
    [worker_id] = await gateways[0].each("id")
    prober, follower = sorted(gateways, key=lambda each: sharing.place_of(name_of(each), worker_id))
    await until_following(follower, prober)
    return prober, follower


async def until_following(follower, prober, more=1):
    wanted = probes(follower).readings_taken + more
    await eventually(lambda: probes(follower).readings_taken >= wanted)
    await follower.until("probed_by", [name_of(prober)])


def refuse(stub, gateway):
    async def health(call):
        return reply("", 503 if call.headers["authorization"] == gateway.key else 200)

    stub.routes["/health"] = health


@each_kind
async def test_a_follower_sees_load_queues_and_progress_without_probing(rig, redis, patient, kind):
    engine = await rig.engine(kind=kind, time_scale=0.1, max_running=1, events="off")
    prober, follower = await replicas(rig, engine)
    own_probes = await follower.metric("probes_total")
    [[leading], [rank]] = (each.router.fleet.workers[0].ranks for each in (prober, follower))
    idle = rank.work_done
    direct = await rig.stack.enter_async_context(http_client(engine.url))
    body = {"prompt": tokens(800, 0), "max_tokens": 9000}
    held = [asyncio.create_task(direct.post("/v1/completions", json=body)) for _ in range(2)]
    await eventually(lambda: rank.queue.waiting == 1 and rank.state.load.unseen_blocks >= 50)
    engine.pause()
    await eventually(lambda: rank.work_done == leading.work_done != idle)
    assert await follower.metric("probes_total") == own_probes
    assert await follower.metric("shared_probes_total") >= 2
    assert await prober.metric("shared_probes_total") == 0
    for each in held:
        each.cancel()
    await asyncio.wait(held)


async def test_a_follower_learns_of_a_death_and_of_the_return(rig, redis, patient):
    engine = await rig.engine(events="off")
    prober, follower = await replicas(rig, engine)
    await engine.stop()
    await follower.until("state", ["down"])
    assert await follower.metric("probes_total", reason="prober_failed") == 1
    await engine.start()
    await follower.until("state", ["ready"])
    await until_following(follower, prober)


async def test_a_follower_forgets_its_prompts_when_only_the_start_time_shows_a_restart(rig, redis, patient):
    routes = {
        "/metrics": reply("process_start_time_seconds 1\n"),
        "/v1/completions": reply({"choices": [{}]}),
    }
    stub = await rig.stub(routes=routes)
    prober, follower = await replicas(rig, stub.url)
    await follower.complete(tokens(64, 0))
    assert await follower.cached(tokens(64, 0)) != [0]
    stub.routes["/metrics"] = reply("process_start_time_seconds 2\n")
    await follower.until_cached([0], tokens(64, 0))
    await until_following(follower, prober)


async def test_a_follower_forgets_the_blocks_of_a_restarted_engine(rig, redis, patient):
    engine = await rig.engine()
    prober, follower = await replicas(rig, engine)
    await prober.complete(tokens(64, 0))
    await follower.until_mirrors([engine])
    await engine.restart()
    await follower.until("cached_blocks", [0])
    await until_following(follower, prober)


async def test_a_follower_learns_of_a_new_adapter(rig, redis, patient):
    stub = await rig.stub()
    prober, follower = await replicas(rig, stub.url)
    stub.routes["/v1/models"] = reply({"data": [{"id": "sim"}, {"id": "tuned", "parent": "sim"}]})
    await follower.until("adapters", [["tuned"]])
    assert await follower.metric("probes_total", reason="worker_changed") == 1
    await until_following(follower, prober)


async def test_a_follower_finds_a_hang_although_its_own_probes_alternate_with_readings(rig, redis, patient):
    engine = await rig.engine()
    _, follower = await replicas(rig, engine, hang_timeout="1.5")
    engine.faults.hang = True
    follower.begin(tokens(40, 0), stream=True)
    await follower.until_warned("hung")
    engine.faults.hang = False
    await follower.until("warnings", [[]])


async def test_a_prober_with_a_bad_path_takes_the_worker_down_only_for_itself(rig, redis, patient):
    stub = await rig.stub()
    prober, follower = await replicas(rig, stub.url, "one", "two")
    catalog = follower.router.fleet.catalog
    refuse(stub, prober)
    await prober.until("state", ["down"])
    await follower.until("probed_by", [name_of(follower)])
    assert follower.router.fleet.catalog is catalog
    assert await prober.each("state") == ["down"]


async def test_a_follower_with_a_bad_path_is_not_talked_out_of_it(rig, redis, patient):
    stub = await rig.stub(routes={"/v1/completions": b""})
    prober, follower = await replicas(rig, stub.url, "one", "two")
    refuse(stub, follower)
    follower.begin([1, 2, 3])
    await follower.until("state", ["down"])
    assert await follower.metric("probes_total", reason="silent_request") == 1
    taken, sent = probes(follower).readings_taken, probes(prober).reasons.total()
    await eventually(lambda: probes(prober).reasons.total() > sent + 3)
    assert (probes(follower).readings_taken, await follower.each("state")) == (taken, ["down"])
    assert await prober.each("state") == ["ready"]


async def test_a_follower_does_not_say_that_load_is_unseen_once_readings_show_it(rig, redis, patient):
    stub = await rig.stub()
    prober, follower = await replicas(rig, stub.url, "one", "two")
    [worker] = follower.router.fleet.workers

    async def broken_for_the_follower(call):
        return reply("", 500 if call.headers["authorization"] == follower.key else 200)

    stub.routes["/metrics"] = reply("", 500)
    await follower.until_warned("usage_unknown")
    stub.routes["/metrics"] = broken_for_the_follower
    await until_following(follower, prober)
    assert "usage_unknown" not in worker.warnings


async def test_a_follower_takes_over_from_a_prober_that_has_gone(rig, redis):
    engine = await rig.engine(events="off")
    prober, follower = await replicas(rig, engine)
    await prober.stop()
    await engine.stop()
    await follower.until("state", ["down"])
    await follower.until("probed_by", [name_of(follower)])


async def test_a_follower_probes_while_redis_is_silent_and_follows_again_after(rig, redis):
    engine = await rig.engine(events="off")
    prober, follower = await replicas(rig, engine)
    before = probes(follower).reasons["store_down"]
    redis.freeze()
    await eventually(lambda: probes(follower).reasons["store_down"] > before)
    await engine.stop()
    await follower.until("state", ["down"])
    await engine.start()
    redis.thaw()
    await until_following(follower, prober)


async def test_readings_that_may_be_old_are_not_used(rig, redis, patient, monkeypatch):
    _, follower = await replicas(rig, (await rig.stub()).url)
    store, heard = follower.router.store, []
    store.readings.listeners["other"] = lambda sender, reading: heard.append(sender)
    store.readings.take('["prompt", [["other", 1]]]')
    monkeypatch.setattr(bus, "_SLOW_AFTER_S", -1.0)  # Every echo is now too slow.
    store.readings.take('["late", [["other", 1]]]')
    assert heard == ["prompt"]


async def test_a_replica_that_shares_nothing_or_nonsense_is_not_waited_for(rig, redis, patient):
    """An older release sends no readings, whatever its place."""
    gateway = await rig.router((await rig.stub()).url)
    [worker] = await gateway.each("id")
    own_place = sharing.place_of(name_of(gateway), worker)
    other = next(name for name in map(str, count()) if sharing.place_of(name, worker) < own_place)
    await eventually(lambda: gateway.router.store.readings.is_current)
    hints = [("readings", None, f'["{other}", [["{worker}", 1, null, []]]]'), ("readings", None, "[")]
    message = encode_record(BusMessage(other, 1, [], hints, False), "bookings")
    await redis.call("XADD", gateway.router.redis.bus_key, "*", "m", message)
    await eventually(lambda: gateway.router.redis.problems["damaged_record"])
    assert await gateway.each("probed_by") == [name_of(gateway)]


@each_kind
async def test_a_follower_serves_the_engines_present_metrics(rig, redis, patient, kind):
    engine = await rig.engine(kind=kind, events="off")
    prober, follower = await replicas(rig, engine)
    await prober.complete(tokens(64, 0))
    await until_following(follower, prober)

    async def counts_the_prompt():
        return (
            sum(values_of((await follower.admin.get("/metrics/engines")).text, "prompt_tokens_total")) == 64
        )

    await eventually(counts_the_prompt)


async def test_a_follower_leaves_out_a_late_scrape_and_serves_no_old_one(rig, redis, patient, monkeypatch):
    monkeypatch.setattr(scrapes, "_CATCH_UP_TIMEOUT_S", 0.05)
    scrape = reply("vllm:num_requests_running 7\n")
    stub = await rig.stub(routes={"/metrics": scrape})
    _, follower = await replicas(rig, stub.url, "one", "two")

    async def silent_to_the_follower(call):
        return None if call.headers["authorization"] == follower.key else scrape

    stub.routes["/metrics"] = silent_to_the_follower
    assert (await follower.admin.get("/metrics/engines")).text == ""
    assert await follower.metric("engine_scrape_problems_total", reason="late") == 1
