"""An InferencePool and its pods, behind a stub of the API server."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from kvrouter.router.config.load import load_settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.discovery import sources
from kvrouter.router.discovery.pods import PodObject
from kvrouter.router.discovery.pools import Pool
from tests.support.doctor import faults_of, run_doctor
from tests.support.pods import pod_object, pool_object, pool_spec
from tests.support.rig import free_port, prefill_of, tokens
from tests.support.stub import reply
from tests.support.waiting import eventually

PROMPT = tokens(64, seed=1)
ROLE = "llm-d.ai/role"
DECLARED = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")


@pytest.fixture
def kube(kube, rig, monkeypatch):
    monkeypatch.setattr(sources, "_FIRST_LIST_TIMEOUT_S", 600)
    rig.default_flags |= {"worker_selector": None, "inference_pool": "qwen"}
    return kube


def member(name, ip="127.0.0.1", labels=(), **options):
    """It declares a port that nothing serves, so only the pool or an annotation can give the right one."""
    return pod_object(name, DECLARED, {"app": "qwen", **dict(labels)}, ip=ip, **options)


def port_of(engine):
    return int(engine.url.rpartition(":")[2])


def read(labels=(), annotations=(), ports=(8000,)):
    pod = member("a", labels=labels)
    pod["metadata"] |= {"namespace": "serving", "uid": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}
    pod["metadata"]["annotations"] = dict(annotations)
    return Pool("app=qwen", ports).read_pod(msgspec.convert(pod, PodObject))


@pytest.mark.parametrize(
    ("label", "role"),
    [
        ("prefill", "prefill"),
        ("encode-prefill", "prefill"),
        ("decode", "decode"),
        ("prefill-decode", "worker"),
        ("encode-prefill-decode", "worker"),
        ("both", "worker"),
        (None, "worker"),
    ],
)
def test_llm_ds_label_gives_the_role(label, role):
    assert [each.role for each in read({ROLE: label} if label else {}).specs] == [role]


@pytest.mark.parametrize(
    ("annotations", "workers"),
    [
        ({}, {"a": 5557, "a-8001": 5558, "a-8002": 5559}),
        ({"llm-d.ai/active-ports": "8002, 8001,9000"}, {"a-8001": 5558, "a-8002": 5559}),
        ({"inference.networking.k8s.io/active-ports": "8000,8002"}, {"a": 5557, "a-8002": 5559}),
        ({"llm-d.ai/active-ports": ""}, {}),
        ({"kvrouter/port": "8200-8201", "llm-d.ai/active-ports": "8000"}, {"a": 5557, "a-8201": 5558}),
    ],
)
def test_a_rank_keeps_its_name_and_event_port_whichever_ports_are_active(annotations, workers):
    pod = read(annotations=annotations | {"kvrouter/events": "5557"}, ports=(8000, 8001, 8002))
    assert {each.id: int(each.events.rpartition(":")[2]) for each in pod.specs} == workers
    assert pod.problem == (None if workers else ("no_address", "none of its ports is active"))


@pytest.mark.parametrize(("name", "words"), [("gpus/qwen", "as --namespace"), ("a,b", "of one Kubernetes")])
def test_a_bad_name_is_refused(name, words):
    with pytest.raises(ConfigError, match=words):
        load_settings({"inference_pool": name}, {})


async def test_a_split_pool_is_served_and_a_selector_overrules_it(rig, kube):
    port = free_port()
    prefill = await rig.engine(role="prefill", port=port, host="127.0.0.2")
    decode = await rig.engine(role="decode", port=port, host="127.0.0.3")
    kube.pools.create(pool_object("other", 1, app="other"))
    kube.pools.create(pool_object("qwen", port, app="qwen", tier="gpu"))
    for name, engine in (("prefill", prefill), ("decode", decode), ("encode", decode)):
        kube.create(member(name, engine.config.host, {"tier": "gpu", ROLE: name}))
    kube.create(member("outside", labels={"tier": "cpu"}))
    gateway = await rig.router(worker_selector="mine=yes")
    await gateway.until_states({"prefill": "ready", "decode": "ready"})
    await gateway.until_skipped({"encode": "unknown_role"})
    headers = (await gateway.complete(PROMPT)).headers
    assert (headers["x-kvrouter-prefill"], headers["x-kvrouter-decode"]) == ("prefill", "decode")
    assert decode.transferred_blocks > 0
    assert await gateway.metric("discovery_found", source="inference_pool") == 3

    unsplit = await rig.stub()
    kube.create(pod_object("mine", unsplit, {"app": "qwen", "tier": "gpu", ROLE: "prefill", "mine": "yes"}))
    await gateway.until_states({"prefill": "ready", "decode": "ready", "mine": "ready"})
    assert (await gateway.worker("mine"))["role"] == "worker"


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
async def test_an_unsplit_engine_that_is_labelled_decode_serves(rig, kube, kind):
    engine = await rig.engine(kind=kind)
    kube.pools.create(pool_object("qwen", port_of(engine), app="qwen"))
    kube.create(member("only", labels={ROLE: "decode"}))
    gateway = await rig.router()
    await gateway.complete(PROMPT)

    kube.create(member("pending", ip=""))  # All workers are compared with their definitions again.
    await gateway.until_skipped({"pending": "no_address"})
    await eventually(lambda: not gateway.router.reconciler.is_busy)
    worker = await gateway.worker("only")
    assert (worker["role"], worker["state"], worker["ranks"][0]["routed_requests"]) == ("worker", "ready", 1)


async def test_a_prefill_engine_that_is_labelled_decode_still_gets_nothing(rig, kube):
    engine = await rig.engine(kind="sglang", role="prefill", connector="sglang")
    kube.pools.create(pool_object("qwen", port_of(engine), app="qwen"))
    kube.create(member("only", labels={ROLE: "decode"}))
    gateway = await rig.router(ready=False)
    await gateway.until_states({"only": "ready"})
    assert (await gateway.each("role"), (await gateway.post(prompt=PROMPT)).status_code) == (["decode"], 503)


async def test_after_an_edit_the_old_pods_serve_until_the_new_ones_can(rig, kube, monkeypatch):
    monkeypatch.setattr("kvrouter.router.discovery.reconciler._FIRST_PROBE_TIMEOUT_S", 600)
    may_answer = asyncio.Event()

    async def slow_health(call):
        await may_answer.wait()
        return reply("")

    blue, green = await rig.engine(), await rig.stub(routes={"/health": slow_health})
    kube.create(member("blue", labels={"colour": "blue"}))
    kube.create(member("green", labels={"colour": "green"}))
    kube.pools.create(pool_object("qwen", port_of(blue), colour="blue"))
    gateway = await rig.router()

    kube.answers["list"] = reply("", 503)
    kube.pools.update("qwen", spec=pool_spec(port_of(green), colour="green"))
    await gateway.until_source("failing", "server_error")
    assert prefill_of(await gateway.complete(PROMPT)) == "blue"
    kube.answers.clear()
    await gateway.until_states({"blue": "ready", "green": "down"})
    assert prefill_of(await gateway.complete(PROMPT)) == "blue"
    may_answer.set()
    await gateway.until_states({"green": "ready"})

    kube.pools.update("qwen", spec=pool_spec(port_of(blue), colour="green"))
    await gateway.until("url", [blue.url])


async def test_a_pool_may_come_late_go_and_return(rig, kube):
    engine = await rig.stub()
    kube.create(member("only"))
    gateway = await rig.router(f"{(await rig.stub()).url},name=fixed")
    for _ in range(2):
        source = await gateway.until_source("failing", "pool_missing: namespace serving has no InferencePool")
        await gateway.until_states({"fixed": "ready"})
        kube.pools.create(pool_object("qwen", port_of(engine), app="qwen"))
        await gateway.until_states({"fixed": "ready", "only": "ready"})
        await gateway.until_source("ok")
        kube.pools.delete("qwen")
    assert (source["source"], source["target"]) == ("inference_pool", "qwen")
    await gateway.until_states({"fixed": "ready"})
    assert await gateway.metric("discovery_found") == 0


async def test_while_the_pool_cannot_be_read_its_workers_stay_and_its_pods_are_followed(rig, kube):
    engine = await rig.engine()
    kube.pools.create(pool_object("qwen", port_of(engine), app="qwen"))
    kube.create(member("only"))
    gateway = await rig.router()
    for verb, answer, words in [
        ("list", reply("404 page not found", 404), "crd_missing: the API server has no InferencePool in"),
        ("list", reply("", 503), "server_error"),
        ("list", reply({"kind": "List", "metadata": {"resourceVersion": "1"}, "items": []}), "bad_reply"),
        ("watch", reply({"message": "cannot watch"}, 403), "forbidden"),
    ]:
        kube.pools.answers = {verb: answer}
        kube.server.drop_connections()
        await gateway.until_source("failing", words)
        await gateway.complete(PROMPT)
    kube.create(member("pending", ip=""))
    await gateway.until_skipped({"pending": "no_address"})
    assert await gateway.metric("discovery_up") == 0

    kube.pools.answers = {}
    for spec, words in [(pool_spec(8000), "no selector"), (pool_spec(app="qwen"), "targetPorts")]:
        kube.pools.update("qwen", spec=spec)
        await gateway.until_source("failing", words)
    kube.pools.update("qwen", spec=pool_spec(port_of(engine), app="qwen"))
    await gateway.until_source("ok")
    assert (await gateway.rank())["routed_requests"] == 4


async def test_doctor_says_that_the_pool_is_missing(kube):
    report = await run_doctor(kubeconfig=kube.kubeconfig, inference_pool="qwen")
    assert ("workers", "fail") in faults_of(report)
    assert any("has no InferencePool named qwen" in check.detail for check in report.checks)
