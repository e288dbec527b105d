"""A router that has only the chart's RBAC, in front of simulated engines that pod objects point at."""

import asyncio
import json
import shutil
import time

import pytest

from kvrouter.router.discovery import credentials, kube_api
from tests.kubernetes.relay import Relay
from tests.support.pods import pod_object, pod_status, replace_file, write_kubeconfig
from tests.support.process import Command
from tests.support.rig import prefill_of, tokens, until_only_stored
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)

PROMPT = tokens(64, seed=1)
SELECTORS = {
    "prefillSelector": "app=engine,role=prefill",
    "decodeSelector": "app=engine,role in (decode)",
    "workerSelector": "role=worker,!paused",
}


@pytest.fixture
async def space(new_namespace, rig, tmp_path, monkeypatch):
    """A namespace with the chart in it. A router in this process finds what it would in the chart's pod."""
    space = await new_namespace()
    space.chart = {}
    for manifest in await space.render({"discovery": SELECTORS}):
        await space.create(manifest)
        space.chart[manifest["kind"], manifest["metadata"]["name"]] = manifest
    space.account = space.chart["Deployment", "kvrouter"]["spec"]["template"]["spec"]["serviceAccountName"]
    space.first_token = await space.token(space.account, "first")
    await until_answered(space, space.first_token, 200)

    space.relay = await rig.stack.enter_async_context(Relay(space.plane.port))
    shutil.copy(space.plane.folder / "ca.crt", tmp_path)
    (tmp_path / "namespace").write_text(space.name)
    (tmp_path / "token").write_text(space.first_token)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(space.relay.port))
    # No periodic list unless a test asks for one, so that only the watch can report changes.
    rig.default_flags |= {"worker_selector": SELECTORS["workerSelector"], "relist_interval": "600"}
    return space


async def answer(space, token, path):
    return (await space.client.get(path, headers={"authorization": f"Bearer {token}"})).status_code


async def until_answered(space, token, status):
    async def is_answered():
        await asyncio.sleep(0.1)
        return await answer(space, token, space.path("pods")) == status

    await eventually(is_answered, within=60)


async def watching(rig, **flags):
    gateway = await rig.router(**flags)
    await gateway.until_source("ok")
    return gateway


async def test_the_charts_account_may_list_pods_in_its_namespace_and_no_more(space, new_namespace, rig):
    await space.run_pod(pod_object("pod", await rig.engine()))
    other = await new_namespace()
    for path in (space.path("pods/pod"), space.path("secrets"), other.path("pods"), "/api/v1/pods"):
        assert await answer(space, space.first_token, path) == 403
    assert space.chart["Role", "kvrouter"]["rules"] == [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    ]
    gateway = await rig.router(ready=False, namespace=other.name)
    await gateway.until_source("failing", 'cannot list resource "pods"')


async def test_pods_are_added_and_follow_readiness_under_the_charts_config(space, rig, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(space.chart["ConfigMap", "kvrouter"]["data"]["config.yaml"])
    cluster = {"server": space.plane.url, "certificate-authority": "ca.crt"}
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", cluster, {"tokenFile": "token"})
    links = {"KVROUTER_REDIS_PORT": "tcp://127.0.0.1:6379", "KVROUTER_SERVICE_HOST": "127.0.0.1"}
    flags = ("--host", "127.0.0.1", "--port", "0", "--admin-port", "0", "--kubeconfig", kubeconfig)
    command = await Command.start(rig.stack, "serve", "--config", config, "--bypass=never", *flags, **links)
    listening = json.loads(await command.line_with('"listening"'))
    gateway = await rig.gateway(listening["url"], listening["admin_url"])
    await gateway.until_source("ok")
    assert (await gateway.http.get("/ready")).status_code == 503

    engines = {name: await rig.engine(role=name[:-2]) for name in ("prefill-0", "prefill-1", "decode-0")}
    for name, engine in engines.items():
        labels = {"app": "engine", "role": engine.config.role}
        await space.run_pod(pod_object(name, engine, labels, ready=name != "prefill-1"))
    await space.run_pod(pod_object("typo", await rig.engine(), annotations={"port": "eighty"}))
    await gateway.until_states({"prefill-0": "ready", "prefill-1": "down", "decode-0": "ready"})
    await gateway.until_skipped({"typo": "bad_annotation"})
    await gateway.ready()
    assert prefill_of(await gateway.complete(PROMPT)) == "prefill-0"

    await space.set_status("prefill-1", pod_status())
    await space.set_status("prefill-0", pod_status(ready=False))
    await gateway.until_states({"prefill-0": "down", "prefill-1": "ready", "decode-0": "ready"})
    assert prefill_of(await gateway.complete(PROMPT)) == "prefill-1"
    assert (await gateway.worker("prefill-0"))["cached_blocks"] == 4
    assert await gateway.metric("discovery_errors_total") == 0
    assert "is not a setting" not in command.output


async def test_a_list_of_several_pages_is_read_whole(space, rig, monkeypatch):
    monkeypatch.setattr(kube_api, "_ITEMS_PER_PAGE", 2)
    for number in range(5):
        await space.run_pod(
            pod_object(f"pod-{number}", await rig.stub(), {"role": "worker"} if number != 1 else {})
        )
    assert sorted(await (await rig.router()).each("id")) == ["pod-0", "pod-2", "pod-3", "pod-4"]


async def test_a_terminating_pods_stream_moves_before_its_grace_period_ends(space, rig):
    leaving, staying = await rig.engine(time_scale=1), await rig.engine()
    await space.run_pod(pod_object("leaving", leaving))
    gateway = await watching(rig)
    body = {"prompt": PROMPT, "max_tokens": 400}
    async with gateway.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as running:
        lines = running.aiter_lines()
        first = await anext(lines)
        leaving.pause()
        await space.run_pod(pod_object("staying", staying))
        deleted_at = time.time()
        await space.delete_pod("leaving", grace_s=300)
        await gateway.until_states({"leaving": "draining", "staying": "ready"})
        # The API server's timestamps are in whole seconds.
        assert deleted_at - 1 <= (await gateway.worker("leaving"))["drain_deadline"] - 150 <= time.time()
        whole = await gateway.complete(**body)
        assert (prefill_of(whole), leaving.open_requests) == ("staying", 1)

        await space.delete_pod("leaving", grace_s=2)
        *events, end = [line.removeprefix("data: ") for line in [first, *[x async for x in lines]] if line]
    text = "".join(json.loads(each)["choices"][0]["text"] for each in events)
    assert (text, end) == (whole.json()["choices"][0]["text"], "[DONE]")
    assert await gateway.metric("resumed_streams_total", outcome="continued") == 1
    await eventually(lambda: not leaving.open_requests)


@pytest.mark.parametrize("successor", ["engine-0", "another"])
async def test_a_new_pod_at_an_old_address_starts_empty_on_every_replica(space, rig, successor):
    # The engine lives on and cannot replay, so only the pod's UID can tell the two caches apart.
    redis, engine = await rig.redis(), await rig.engine(replay=False)
    await space.run_pod(pod_object("engine-0", engine))
    first = await watching(rig, redis=redis.url)
    await first.complete(PROMPT)
    await first.until_mirrors([engine])
    await first.until_stored()
    second = await watching(rig, redis=redis.url)
    assert await second.cached(PROMPT) == [48]

    space.relay.hold()
    space.relay.cut()
    # A name is free only once its pod is gone, but an address is reused while the old pod still shows it.
    await space.delete_pod("engine-0", grace_s=0 if successor == "engine-0" else 300)
    uid = await space.run_pod(pod_object(successor, engine))
    space.relay.release()
    for gateway in (first, second):
        await gateway.until("pod_uid", [uid])
        await gateway.until_states({successor: "ready"})
        assert await gateway.cached(PROMPT) == [0]


async def test_fault_30_pods_that_go_behind_a_silent_watch_are_removed(space, rig):
    redis, names = await rig.redis(), ["deleted", "evicted", "no-ip", "relabelled", "stays"]
    engines = {name: await rig.engine() for name in names}
    for name, engine in engines.items():
        await space.run_pod(pod_object(name, engine))
    gateway = await watching(rig, redis=redis.url, relist_interval="2", policy="round_robin")
    await gateway.until_states(dict.fromkeys(names, "ready"))
    for _ in names:
        await gateway.complete(PROMPT)
    await gateway.until("cached_blocks", [4] * len(names))
    for position in range(len(names)):
        await gateway.until_stored(position)

    space.relay.hold()
    space.relay.silence()
    await space.delete_pod("deleted")
    await space.set_status("evicted", pod_status(phase="Failed", ready=False))
    await space.set_status("no-ip", pod_status(ip=""))
    await space.patch_pod("relabelled", {"metadata": {"labels": {"paused": "yes"}}})
    await eventually(lambda: space.relay.held)
    assert await gateway.each("state") == ["ready"] * len(names)
    space.relay.release()

    await gateway.until_states({"stays": "ready"})
    await eventually(lambda: [name for name in names if engines[name].ranks[0].subscribers] == ["stays"])
    page = (await gateway.admin.get("/metrics")).text
    assert [name for name in names if f'worker="{name}"' in page] == ["stays"]
    await until_only_stored(redis, "stays")


async def test_a_rotated_token_is_picked_up(space, rig, tmp_path):
    await space.run_pod(pod_object("first", await rig.engine()))
    gateway = await watching(rig)
    await space.call("DELETE", space.path("secrets/first"))
    await until_answered(space, space.first_token, 401)
    space.relay.cut()
    await gateway.until_source("failing", "unauthorized")
    await gateway.complete(PROMPT)

    await space.run_pod(pod_object("second", await rig.engine()))
    replace_file(tmp_path / "token", await space.token(space.account, "second"))
    await gateway.until_states({"first": "ready", "second": "ready"})


async def test_an_expired_watch_is_followed_by_a_list(space, rig, monkeypatch):
    monkeypatch.setattr(kube_api, "_TIMEOUT_S", 300)
    await space.run_pod(pod_object("first", await rig.engine()))
    space.relay.hold(after=1)
    gateway = await rig.router()
    await eventually(lambda: space.relay.held)
    # The watch is on its way. A new API server has no history from before its start.
    await space.run_pod(pod_object("second", await rig.engine()))
    space.plane.kill("kube-apiserver")
    await asyncio.to_thread(space.plane.start_api_server)
    space.relay.release()
    await gateway.until_states({"first": "ready", "second": "ready"})
    assert (await gateway.until_source("ok"))["errors"] == {"expired": 1}


async def test_requests_are_served_throughout_a_restart_of_the_api_server(space, rig):
    await space.run_pod(pod_object("first", await rig.engine()))
    gateway = await watching(rig)
    space.plane.kill("kube-apiserver")
    restart = asyncio.create_task(asyncio.to_thread(space.plane.start_api_server))
    served = 0
    try:
        await gateway.until_source("failing", "unreachable")
        while not restart.done():
            await gateway.complete(PROMPT)
            assert (await gateway.http.get("/ready")).status_code == 200
            served += 1
            await asyncio.wait([restart], timeout=0.05)
    finally:
        await restart

    await space.run_pod(pod_object("second", await rig.engine()))
    await gateway.until_states({"first": "ready", "second": "ready"})
    await gateway.until_source("ok")
    assert (await gateway.rank())["routed_requests"] == served > 0
