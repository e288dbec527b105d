"""A router that has only the chart's RBAC and config, and follows an InferencePool."""

import pytest
import yaml

from tests.kubernetes.definitions import define, undefine
from tests.kubernetes.test_discovery import PROMPT, answer, until_answered
from tests.support.pods import pod_object, pool_object, pool_spec, write_kubeconfig
from tests.support.rig import free_port, prefill_of

pytestmark = pytest.mark.timeout(400)

MERGE = {"content-type": "application/merge-patch+json"}


@pytest.fixture
async def space(new_namespace, rig, tmp_path):
    space = await new_namespace()
    space.pools = f"/apis/inference.networking.k8s.io/v1/namespaces/{space.name}/inferencepools"
    for manifest in await space.render({"discovery": {"inferencePool": "qwen"}}):
        await space.create(manifest)
        if manifest["kind"] == "ConfigMap":
            config = yaml.safe_load(manifest["data"]["config.yaml"])
    space.router_token = await space.token("kvrouter", "token")
    await until_answered(space, space.router_token, 200)
    cluster = {"server": space.plane.url, "certificate-authority": str(space.plane.folder / "ca.crt")}
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", cluster, {"token": space.router_token})
    rig.default_flags |= {key: config[key] for key in ("inference_pool", "namespace")}
    rig.default_flags |= {"kubeconfig": kubeconfig, "relist_interval": "600"}
    return space


async def run_member(space, rig, name, host, port, role="worker", **labels):
    engine = await rig.engine(role=role, host=host, port=port)
    labels["llm-d.ai/role"] = "decode" if role == "worker" else role
    pod = pod_object(name, engine, labels, ip=host)
    del pod["spec"]["containers"][0]["ports"]  # So only the pool can tell the port.
    await space.run_pod(pod)
    return engine


async def test_a_pool_is_followed_from_before_its_crd_until_after_it(space, rig):
    await undefine(space, "InferencePool")
    port = free_port()
    await run_member(space, rig, "prefill", "127.0.0.2", port, "prefill", app="split")
    decode = await run_member(space, rig, "decode", "127.0.0.3", port, "decode", app="split")
    await run_member(space, rig, "unsplit", "127.0.0.4", port, app="unsplit")
    gateway = await rig.router(ready=False)
    await gateway.until_source("failing", "crd_missing")
    await define(space, "InferencePool")
    await space.create(pool_object("other", port, app="unsplit"))
    await gateway.until_source("failing", "pool_missing")

    await space.create(pool_object("qwen", port, app="split"))
    await gateway.until_states({"prefill": "ready", "decode": "ready"})
    await gateway.until_source("ok")
    assert (prefill_of(await gateway.complete(PROMPT)), decode.transferred_blocks > 0) == ("prefill", True)

    edit = {"spec": pool_spec(port, app="unsplit")}
    await space.call("PATCH", f"{space.pools}/qwen", json=edit, headers=MERGE)
    await gateway.until_states({"unsplit": "ready"})
    assert prefill_of(await gateway.complete(PROMPT)) == "unsplit"

    await space.call("DELETE", f"{space.pools}/qwen")
    await gateway.until_states({})
    await space.create(pool_object("qwen", port, app="unsplit"))
    await gateway.until_states({"unsplit": "ready"})
    await undefine(space, "InferencePool")  # That deletes the pools first.
    await gateway.until_states({})
    await gateway.until_source("failing", "crd_missing")


async def test_the_account_may_read_only_its_pool_and_losing_that_right_loses_no_worker(space, rig):
    await define(space, "InferencePool")
    port = free_port()
    await space.create(pool_object("qwen", port, app="qwen"))
    for query, status in (("qwen", 200), ("other", 403), (None, 403)):
        path = space.pools + (f"?fieldSelector=metadata.name={query}" if query else "")
        assert await answer(space, space.router_token, path) == status
    await run_member(space, rig, "first", "127.0.0.2", port, app="qwen")
    gateway = await rig.router(relist_interval="1")

    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{space.name}/roles/kvrouter"
    rules = (await space.call("GET", role))["rules"]
    await space.call("PATCH", role, json={"rules": rules[:1]}, headers=MERGE)
    await gateway.until_source("failing", 'cannot list resource "inferencepools"')
    await run_member(space, rig, "second", "127.0.0.3", port, app="qwen")
    await gateway.until_states({"first": "ready", "second": "ready"})
    await gateway.complete(PROMPT)

    await space.call("PATCH", role, json={"rules": rules}, headers=MERGE)
    await gateway.until_source("ok")
