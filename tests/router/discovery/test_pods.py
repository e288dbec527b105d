"""Pods that come, change and go, behind a stub of the API server."""

import asyncio
import logging

import pytest

from kvrouter.router.discovery import sources
from tests.support.fleets import split_engines
from tests.support.kube_stub import PODS
from tests.support.pods import pod_object, pod_status
from tests.support.process import Command
from tests.support.publisher import stored
from tests.support.rig import prefill_of, tokens, until_acquainted, until_only_stored
from tests.support.stub import STREAM_HEAD, chunk, reply
from tests.support.waiting import eventually

PROMPT = tokens(64, seed=1)


async def test_a_split_fleet_is_found_with_its_annotations(rig, kube):
    [prefill], [decode], _ = await split_engines(rig, "mooncake")
    for role, engine in (("prefill", prefill), ("decode", decode)):
        keys = dict(item.split("=") for item in engine.spec.split(",")[1:])
        kube.create(pod_object(f"{role}-0", engine, {"role": role}, keys))
    gateway = await rig.router(prefill_selector="role=prefill", decode_selector="role=decode")
    await gateway.until_states({"prefill-0": "ready", "decode-0": "ready"})
    headers = (await gateway.complete(PROMPT)).headers
    assert (headers["x-kvrouter-prefill"], headers["x-kvrouter-decode"]) == ("prefill-0", "decode-0")
    assert decode.transferred_blocks > 0

    refusal = await gateway.admin.delete("/admin/workers/decode-0")
    assert (refusal.status_code, "pod serving/decode-0" in refusal.text) == (409, True)
    assert await gateway.metric("discovery_found", source="decode_selector") == 1
    assert {call.path for call in kube.server.calls} == {PODS}


async def test_a_pod_that_is_not_ready_gets_nothing_and_keeps_its_cache(rig, kube):
    first, second = await rig.engines(2)
    kube.create(pod_object("first", first))
    gateway = await rig.router()
    await gateway.complete(PROMPT)
    await gateway.until_mirrors([first])
    kube.create(pod_object("second", second, ready=False))
    await gateway.until_states({"first": "ready", "second": "down"})
    await gateway.until_warned("pod_not_ready", worker=1)

    kube.update("second", pod_status(), annotations={"note": "a line\u2028separator"})
    kube.update("first", pod_status(ready=False))
    await gateway.until_states({"first": "down", "second": "ready"})
    assert prefill_of(await gateway.complete(PROMPT)) == "second"

    kube.update("first", pod_status())
    await gateway.until_states({"first": "ready", "second": "ready"})
    worker = await gateway.worker("first")
    assert (worker["cached_blocks"], worker["ranks"][0]["routed_requests"], worker["warnings"]) == (4, 1, [])
    assert (await gateway.discovery())["sources"][0]["errors"] == {}


async def test_a_stream_outlives_its_pods_readiness_termination_and_deletion(rig, kube):
    may_end, event = asyncio.Event(), b'data: {"choices":[{"index":0,"text":"word"}]}\n\n'

    async def stream(call):
        call.writer.write(STREAM_HEAD + chunk(event))
        await may_end.wait()
        return chunk(event + b"data: [DONE]\n\n") + chunk(b"")

    kube.create(pod_object("only", await rig.stub(routes={"/v1/completions": stream})))
    gateway = await rig.router()
    async with gateway.http.stream(
        "POST", "/v1/completions", json={"prompt": PROMPT, "stream": True}
    ) as running:
        pieces = running.aiter_bytes()
        received = await anext(pieces)
        kube.update("only", pod_status(ready=False))
        await gateway.until_states({"only": "down"})
        kube.update("only", pod_status())
        kube.terminate("only")
        await gateway.until_states({"only": "draining"})
        assert (await gateway.admin.delete("/admin/workers/only/drain")).json()["state"] == "draining"
        assert (await gateway.post(prompt=PROMPT)).status_code == 503
        kube.delete("only")
        await gateway.until_states({})
        may_end.set()
        received += b"".join([piece async for piece in pieces])
    assert received == event + event + b"data: [DONE]\n\n"


async def test_fault_30_a_list_removes_what_the_watch_missed_with_all_that_it_held(rig, kube, monkeypatch):
    monkeypatch.setattr("kvrouter.router.http.pool.IDLE_EXPIRY_S", 0.3)
    redis, names = await rig.redis(), ["deleted", "no-ip", "relabelled", "evicted", "stays"]
    engines, publishers = {}, {}
    for name in names:
        engines[name], publishers[name] = await rig.stub(), rig.publisher()
        keys = dict(item.split("=") for item in publishers[name].spec.split(","))
        kube.create(pod_object(name, engines[name], annotations=keys))
    gateway = await rig.router(redis=redis.url, relist_interval="0.1")
    for publisher in publishers.values():
        await publisher.subscribed()
        publisher.send(stored([1], PROMPT[:4]))
    await gateway.until("cached_blocks", [1] * 5)
    for position in range(5):
        await gateway.until_stored(position)

    kube.is_mute = True
    kube.delete("deleted")
    kube.update("no-ip", pod_status(ip=""))
    kube.update("relabelled", labels={"role": "spare"})
    kube.update("evicted", pod_status(phase="Failed"))
    await gateway.until_states({"stays": "ready"})
    await gateway.until_skipped({"no-ip": "no_address"})
    assert await gateway.each("cached_blocks") == [1]
    page = (await gateway.admin.get("/metrics")).text
    assert [name for name in names if f'worker="{name}"' in page] == ["stays"]
    await until_only_stored(redis, "stays")
    for name in names[:-1]:
        await publishers[name].deserted()
    await eventually(lambda: not any(engines[name].open_writers for name in names[:-1]))


async def test_fault_30_replicas_share_a_pod_and_its_successor_inherits_nothing(rig, kube):
    # The engine lives on and cannot replay, so only the pod's UID can tell the two caches apart.
    redis, engine = await rig.redis(), await rig.engine(replay=False)
    kube.create(pod_object("engine-0", engine))
    first = await rig.router(redis=redis.url)
    await first.complete(PROMPT)
    await first.until_mirrors([engine])
    await first.until_stored()
    second = await rig.router(redis=redis.url)
    assert await second.cached(PROMPT) == [48]
    await until_acquainted(first, second)
    await first.admin.post("/admin/workers/engine-0/drain")
    await second.until_states({"engine-0": "draining"})

    # No router sees the old pod go, so its blocks and its drain are still in Redis.
    await first.stop()
    await second.stop()
    kube.delete("engine-0")
    uid = kube.create(pod_object("engine-0", engine))
    third = await rig.router(redis=redis.url)
    assert (await third.each("pod_uid"), await third.cached(PROMPT)) == ([uid], [0])

    await third.complete(tokens(64, seed=2))
    await third.until("cached_blocks", [4])
    await third.admin.post("/admin/workers/engine-0/drain")
    kube.delete("engine-0")
    uid = kube.create(pod_object("engine-0", engine))
    await third.until("pod_uid", [uid])
    await third.until_states({"engine-0": "ready"})
    assert await third.each("cached_blocks") == [0]

    async def the_drain_is_gone():
        return b'"value":null' in await redis.call("HGET", "kvrouter:v1:default:workers", "drain:engine-0")

    await eventually(the_drain_is_gone)


async def test_pods_that_cannot_be_workers_are_reported_and_harm_no_other(rig, kube, caplog):
    good, spare, fixed = [await rig.stub() for _ in range(3)]
    kube.create(pod_object("good", good))
    kube.create(pod_object("typo", spare, annotations={"conector": "nixl"}))
    kube.create(pod_object("both", spare, {"role": "worker", "half": "decode"}))
    kube.create(pod_object("twin", fixed))
    gateway = await rig.router(f"{fixed.url},name=fixed", decode_selector="half=decode")
    skipped = {"typo": "bad_annotation", "both": "two_selectors", "twin": "address_taken"}
    await gateway.until_skipped(skipped)
    await gateway.until_states({"fixed": "ready", "good": "ready"})
    for reason in skipped.values():
        assert await gateway.metric("discovery_skipped_pods", reason=reason) == 1

    kube.answers["list"] = reply({"message": "pods is forbidden"}, 403)
    kube.end_watches()
    await gateway.until_source("failing", "forbidden")
    status = await Command.start(rig.stack, "status", "--url", gateway.url)
    assert await status.ended() == 0
    assert "decode_selector half=decode in serving: failing, 1 pod, listed" in status.output
    assert "forbidden: the API server answered 403: pods is forbidden" in status.output
    assert (
        "pod typo is skipped: bad_annotation: unknown annotation 'kvrouter/conector'; did you"
        in status.output
    )

    kube.answers.clear()
    kube.update("typo", annotations={})
    await gateway.until_states({"fixed": "ready", "good": "ready", "typo": "ready"})
    logged = [(each.pod, each.reason) for each in caplog.records if each.msg == "skipped a pod"]
    assert sorted(logged) == sorted(skipped.items())


async def test_a_pod_hides_a_worker_of_the_admin_api_until_it_goes(rig, kube):
    engine = await rig.stub()
    gateway = await rig.router(ready=False)
    await gateway.admin.post("/admin/workers", json={"url": engine.url, "name": "added"})
    kube.create(pod_object("pod", engine))
    await gateway.until_states({"pod": "ready"})
    assert list((await gateway.store())["skipped_workers"]) == ["added"]
    kube.delete("pod")
    await gateway.until_states({"added": "ready"})


async def test_an_expired_watch_and_a_rotated_token_lose_nothing(rig, kube, caplog):
    caplog.set_level(logging.DEBUG, "router")
    kube.create(pod_object("first", await rig.stub()))
    gateway = await rig.router()
    await gateway.until_source("ok")
    await eventually(lambda: any("watch" in call.query for call in kube.server.calls))
    kube.is_mute = True
    kube.create(pod_object("second", await rig.stub()))
    kube.expire_watches()
    await gateway.until_states({"first": "ready", "second": "ready"})
    source = await gateway.until_source("ok")
    assert (source["errors"], source["last_error"], source["reads"]) == ({"expired": 1}, None, 2)

    kube.token, kube.is_mute = "second-secret", False
    kube.server.drop_connections()
    await gateway.until_source("failing", "unauthorized")
    kube.delete("first")
    kube.rotate_token("second-secret")
    await gateway.until_states({"second": "ready"})
    await gateway.until_source("ok", "unauthorized")
    assert "secret" not in str([vars(record) for record in caplog.records])


async def test_no_failure_of_the_api_server_removes_a_worker(rig, kube, monkeypatch):
    kube.create(pod_object("only", await rig.engine()))
    gateway = await rig.router()

    async def shorten_timeout():
        """Also waits for the end of any call that began with the long timeout."""
        monkeypatch.setattr("kvrouter.router.discovery.kube_api._TIMEOUT_S", 0.2)
        before = await gateway.metric("discovery_errors_total")

        async def has_failed_again():
            return await gateway.metric("discovery_errors_total") > before

        await eventually(has_failed_again)

    for verb, answer, words in [
        ("list", reply("upstream is down", 503), "server_error"),
        ("list", reply({}), "bad_reply: the reply is not that of a Kubernetes API server: Object missing"),
        ("list", reply({"message": "slow down"}, 429), "throttled"),
        ("list", reply("<html>Sign in</html>"), "bad_reply"),
        ("list", b"not HTTP\r\n\r\n", "unreachable"),
        ("watch", reply({"message": "cannot watch"}, 403), "forbidden"),
        ("watch", STREAM_HEAD + chunk(b"{]\n"), "bad_reply"),
        ("list", None, "no answer within"),
    ]:
        if answer is None:
            await shorten_timeout()
        kube.answers = {verb: answer}
        kube.server.drop_connections()
        await gateway.until_source("failing", words)
        assert prefill_of(await gateway.complete(PROMPT)) == "only"
    assert await gateway.metric("discovery_up") == 0
    assert await gateway.metric("discovery_errors_total", reason="throttled") >= 1
    assert (await gateway.http.get("/ready")).status_code == 200

    monkeypatch.setattr("kvrouter.router.discovery.kube_api._TIMEOUT_S", 10)
    kube.answers = {}
    await gateway.until_source("ok")
    assert (await gateway.rank())["routed_requests"] == 8


@pytest.mark.parametrize("list_comes", [True, False])
async def test_ready_waits_for_the_first_list_but_not_for_ever(rig, kube, monkeypatch, list_comes):
    monkeypatch.setattr(sources, "_FIRST_LIST_TIMEOUT_S", 600 if list_comes else 0.1)
    kube.create(pod_object("pod", await rig.stub()))
    kube.answers["list"] = reply("", 503)
    gateway = await rig.router(f"{(await rig.stub()).url},name=fixed", ready=False)
    await gateway.until_source("failing")
    await gateway.until_states({"fixed": "ready"})
    if list_comes:
        assert "the pods are being listed" in (await gateway.http.get("/ready")).text
        kube.answers.clear()
    await gateway.ready()
    assert await gateway.each("id") == ["fixed", "pod"][: 1 + list_comes]


async def test_without_a_selector_nothing_is_contacted(rig, kube):
    gateway = await rig.router(await rig.engine(), worker_selector=None, namespace="serving")
    await gateway.complete(PROMPT)
    assert ((await gateway.discovery())["sources"], kube.server.connections) == ([], 0)


async def test_a_pod_with_several_serving_ports_is_used_on_each(rig, kube):
    engines = await rig.engines(2)
    pod, second = pod_object("ranks", engines[0]), int(engines[1].url.rpartition(":")[2])
    pod["spec"]["containers"][0]["ports"].append({"name": "http-1", "containerPort": second})
    kube.create(pod)
    gateway = await rig.router(policy="round_robin")
    await gateway.until_states({"ranks": "ready", f"ranks-{second}": "ready"})
    for seed in range(2):
        await gateway.complete(tokens(40, seed))
    assert [len(each.requests) for each in engines] == [1, 1]
    kube.update("ranks", pod_status(phase="Failed"))
    await gateway.until_states({})


async def test_a_leader_worker_sets_pods_show_where_each_rank_publishes(rig, kube):
    leader = await rig.engine(kind="sglang", ranks=2, attn_dp=True, nodes=("127.0.0.2",))
    follower = await rig.engine(kind="sglang", is_follower=True, host="127.0.0.2")
    for index, engine in enumerate((leader, follower)):
        group = {"group-key": "abc", "worker-index": str(index)}
        labels = {"role": "worker"} | {f"leaderworkerset.sigs.k8s.io/{key}": group[key] for key in group}
        kube.create(pod_object(f"node-{index}", engine, labels, ip=engine.config.host))
    gateway = await rig.router()
    await gateway.until_states({"node-0": "ready", "node-1": "down"})
    await eventually(lambda: all(rank.subscribed for rank in leader.ranks))
