"""A drain with a deadline, given through the admin API or by a pod's deletion."""

import asyncio
import json
import time
from datetime import UTC, datetime

from click.testing import CliRunner

from kvrouter.router.cli.status import status
from tests.support.pods import pod_object
from tests.support.waiting import eventually

DRAIN = "/admin/workers/leaving/drain"
REGISTRY = "kvrouter:v1:default:workers"


async def waiting_request(gateway, engine):
    engine.pause()
    before = engine.open_requests
    client = gateway.begin([1], stream=True)
    await eventually(lambda: engine.open_requests > before)
    return client


async def add(gateway, name, engine):
    assert (await gateway.admin.post("/admin/workers", json={"url": engine.url, "name": name})).is_success


async def until_deadline(gateway, expected):
    async def matches():
        return (await gateway.worker("leaving"))["drain_deadline"] == expected

    await eventually(matches)


async def assert_moved(gateway, client):
    answer = await client
    assert (answer.status_code, answer.headers["x-kvrouter-decode"]) == (200, "staying")
    assert await gateway.metric("retries_total", reason="drained") == 1


async def status_of(gateway):
    return (await asyncio.to_thread(CliRunner().invoke, status, ["--url", gateway.url])).output


async def test_every_replica_moves_its_requests_at_the_deadline_and_no_sooner(rig):
    leaving, staying = await rig.engines(2)
    spec, redis = f"{leaving.url},name=leaving", (await rig.redis()).url
    replicas = first, second = [await rig.router(spec, redis=redis) for _ in range(2)]
    clients = [await waiting_request(each, leaving) for each in replicas]
    await add(first, "staying", staying)

    asked_at = time.time()
    deadline = (await first.admin.post(DRAIN, params={"deadline": "1h"})).json()["drain_deadline"]
    assert asked_at - 0.001 <= deadline - 3600 <= time.time() + 0.001
    await until_deadline(second, deadline)
    await second.until("state", ["draining", "ready"])
    assert "leaving: its requests move to other workers in 3" in await status_of(second)
    newcomer = await rig.router(spec, redis=redis)
    await until_deadline(newcomer, deadline)
    assert leaving.open_requests == 2

    await newcomer.admin.post(DRAIN, params={"deadline": "50ms"})
    for gateway, client in zip(replicas, clients, strict=True):
        await assert_moved(gateway, client)
    await first.until("inflight_requests", [0, 0])
    assert "requests that have not moved: 0" in await status_of(first)


async def test_an_overdue_request_stays_until_another_worker_can_take_it(rig):
    leaving, staying = await rig.engines(2)
    gateway = await rig.router(f"{leaving.url},name=leaving")
    client = await waiting_request(gateway, leaving)
    await gateway.admin.post(DRAIN, params={"deadline": "0"})
    assert "requests that have not moved: 1" in await status_of(gateway)
    await add(gateway, "staying", staying)
    await assert_moved(gateway, client)


async def test_a_worker_that_is_removed_before_its_deadline_gives_up_its_requests_on_every_replica(rig):
    leaving, staying = await rig.engines(2)
    redis = (await rig.redis()).url
    replicas = first, second = [await rig.router(redis=redis, ready=False) for _ in range(2)]
    await add(first, "leaving", leaving)
    await second.until("state", ["ready"])
    clients = [await waiting_request(each, leaving) for each in replicas]
    await add(first, "staying", staying)
    await first.admin.post(DRAIN, params={"deadline": "1h"})
    for gateway in replicas:
        await gateway.until("state", ["draining", "ready"])
    await first.admin.delete("/admin/workers/leaving")
    for gateway, client in zip(replicas, clients, strict=True):
        await assert_moved(gateway, client)


async def test_a_later_drain_or_undrain_ends_a_deadline_even_from_a_release_that_has_none(rig):
    redis = await rig.redis()
    gateway = await rig.router(f"{(await rig.stub()).url},name=leaving", redis=redis.url)

    async def store_as_an_earlier_release(name, value):
        record = json.loads(await redis.call("HGET", REGISTRY, name))
        record |= {"time": record["time"] + 1, "value": value}
        await redis.call("HSET", REGISTRY, name, json.dumps(record), "revision", str(record["time"])[::-1])

    for undo, state in (
        (lambda: gateway.admin.post(DRAIN), "draining"),
        (lambda: gateway.admin.delete(DRAIN), "ready"),
        (lambda: store_as_an_earlier_release("drain:leaving", True), "draining"),
        (lambda: store_as_an_earlier_release("drain:leaving", None), "ready"),
        (lambda: store_as_an_earlier_release("deadline:leaving", "damaged"), "draining"),
    ):
        assert (await gateway.admin.post(DRAIN, params={"deadline": "1h"})).json()["drain_deadline"]
        record = json.loads(await redis.call("HGET", REGISTRY, "drain:leaving"))
        assert (record["format"], record["value"]) == (1, True)  # All that the earlier release reads.
        await undo()
        await until_deadline(gateway, None)
        assert await gateway.each("state") == [state]


async def test_a_deadline_that_cannot_be_understood_drains_nothing(rig):
    gateway = await rig.router(f"{(await rig.stub()).url},name=leaving")
    bad_values = ("", "soon", "-5", "nan", "inf", "8d", "1798711200", "2027-01-01T00:00:00Z")
    for options, words in (
        *(({"params": {"deadline": each}}, f"such as 30s or 2m, but is '{each}'") for each in bad_values),
        ({"params": {"timeout": "30"}}, "drain?deadline=30s"),
        ({"json": {"deadline": 30}}, "drain?deadline=30s"),
    ):
        answer = await gateway.admin.post(DRAIN, **options)
        error = answer.json()["error"]
        assert (answer.status_code, error["code"], error["param"]) == (400, "invalid_parameter", "deadline")
        assert words in error["message"]
    assert await gateway.each("state") == ["ready"]
    assert (await gateway.admin.post(DRAIN, json={})).json()["state"] == "draining"


async def test_a_terminating_pods_requests_move_halfway_through_its_grace_period(rig, kube):
    leaving, staying = await rig.engines(2)
    kube.create(pod_object("leaving", leaving))
    gateway = await rig.router()
    client = await waiting_request(gateway, leaving)
    kube.create(pod_object("staying", staying))
    now = int(time.time())

    def terminate(left_s):
        ends_at = datetime.fromtimestamp(now + left_s, UTC).isoformat()
        kube.update("leaving", deletionTimestamp=ends_at, deletionGracePeriodSeconds=3600)

    terminate(left_s=3600)
    await until_deadline(gateway, now + 1800)
    await gateway.until_states({"leaving": "draining", "staying": "ready"})
    later = await gateway.admin.post(DRAIN, params={"deadline": "1d"})
    assert (later.json()["drain_deadline"], leaving.open_requests) == (now + 1800, 1)

    terminate(left_s=1800)
    await assert_moved(gateway, client)
