"""`helm install` and `helm upgrade` against a real API server, with traffic through the release's pods."""

import asyncio
import re
import ssl

import httpx
import pytest
import trustme

from tests.deploy.traffic import check_that_a_prompt_is_found_again
from tests.support.rig import until_acquainted, words

ROUTERS = ("kvrouter-0", "kvrouter-1")
ELSEWHERE = "127.0.0.2"  # To a container, 127.0.0.1 is itself.


async def gateways_of(rig, release):
    key = (await release.secret())["admin-key"]
    pods = [release.pods[name] for name in ROUTERS]
    gateways = [await rig.gateway(pod.url(8080), pod.url(8081), key) for pod in pods]
    await until_acquainted(*gateways)
    return gateways


@pytest.mark.parametrize(
    ("engine", "config"), [("vllm", {}), ("sglang", {"processes": 2, "response_store": "redis"})]
)
async def test_the_trial_finds_its_engines_and_serves_on_both_replicas(rig, release, engine, config):
    simulator = {"enabled": True, "engine": engine, "decode": 1}
    notes = await release.apply({"simulator": simulator, "config": config, "shutdown": {"delaySeconds": 0}})
    assert "exec deploy/kvrouter -- kvrouter status" in notes
    await release.run()
    first, second = await gateways_of(rig, release)
    for gateway in (first, second):
        await gateway.until("state", ["ready"] * 3)
        await gateway.until("warnings", [[]] * 3)
    keys = await release.secret()
    await check_that_a_prompt_is_found_again(first, second, keys["api-key"])

    assert (await first.post(prompt="no key")).status_code == 401
    assert (await first.admin.get("/admin/workers", headers={"authorization": ""})).status_code == 401
    assert (await first.http.get("/metrics")).status_code == 404
    assert "kvrouter-sim-decode-0" in (await first.admin.get("/metrics/engines")).text
    code, status = await release.pods[ROUTERS[0]].execute("kvrouter", "status")
    assert (code, "kvrouter-sim-prefill-1" in status) == (0, True)
    doctor = re.search(r"-- (kvrouter doctor.*)", notes)[1]
    code, report = await release.pods[ROUTERS[0]].execute(*doctor.split())
    assert (code, "kvrouter-sim-prefill-1" in report) == (0, True), report
    assert (
        "NOAUTH" in (await release.pods[ROUTERS[0]].execute("redis-cli", "-h", "kvrouter-redis", "ping"))[1]
    )

    assert set(await asyncio.gather(*(pod.stop() for pod in release.pods.values()))) == {0}
    logs = "".join(pod.command.output for pod in release.pods.values())
    assert not any(key in logs for key in keys.values())


async def test_an_upgrade_keeps_the_keys_and_changes_workers_and_aliases_without_a_restart(rig, release):
    first = await rig.engine(host=ELSEWHERE)
    values = {"config": {"worker": [f"{first.url},name=first"]}}
    await release.apply(values)
    await release.run()
    keys, deployments = await release.secret(), await release.deployments()
    gateways = await gateways_of(rig, release)

    values["config"]["worker"].append({"url": (await rig.engine(host=ELSEWHERE)).url, "name": "second"})
    values["config"]["aliases"] = {"stable": {"sim": 0.95, "next": 0}}
    await release.apply(values)
    assert await release.secret() == keys
    assert {name: each["spec"] for name, each in (await release.deployments()).items()} == {
        name: each["spec"] for name, each in deployments.items()
    }
    await release.sync_files()
    for gateway in gateways:
        await gateway.until("id", ["first", "second"])
        headers = {"authorization": f"Bearer {keys['api-key']}"}
        await gateway.complete("still served", model="stable", headers=headers)

    await release.helm("rollback", "kvrouter", "1")
    assert await release.secret() == keys


async def test_with_a_certificate_the_probes_the_clients_and_the_status_command_work(rig, release):
    config = {"worker": f"{(await rig.engine(host=ELSEWHERE)).url},name=only"}
    alone = {"replicas": 1, "redis": {"bundled": {"enabled": False}}}
    await release.apply(alone | {"tls": {"secret": "certificate"}, "config": config})
    await release.schedule()
    [pod], authority, trusting = release.pods.values(), trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    issued = authority.issue_cert(pod.address)
    entries = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    await release.write_secret("certificate", **{name: pem.bytes().decode() for name, pem in entries.items()})
    await release.run()
    headers = {"authorization": f"Bearer {(await release.secret())['api-key']}"}
    async with httpx.AsyncClient(verify=trusting, trust_env=False, timeout=60) as client:
        reply = await client.post(
            pod.url(8080, "https") + "/v1/completions", json={"prompt": "Hi"}, headers=headers
        )
    assert reply.status_code == 200, reply.text
    code, status = await pod.execute("kvrouter", "status")
    assert (code, "only" in status) == (0, True), status


async def test_lmcaches_notices_reach_the_replica_that_waits(rig, release):
    values = {"lmcache": {"enabled": True}, "keys": {"api": {"enabled": False}}}
    await release.apply(values)
    await release.schedule()
    notify = f"tcp://{release.hosts['kvrouter-admin']}:7500"
    prefill = await rig.engine(role="prefill", connector="lmcache", lmcache_notify=notify, host=ELSEWHERE)
    decode = await rig.engine(role="decode", connector="lmcache", host=ELSEWHERE)
    await release.apply(values | {"config": {"prefill": prefill.spec, "decode": decode.spec}})
    await release.run()
    for gateway in await gateways_of(rig, release):
        await gateway.until("state", ["ready"] * 2)
        await gateway.complete(words(600, gateway.url))
        assert await gateway.metric("lmcache_notices_total", outcome="received") == 1
    assert decode.transfers == 2
