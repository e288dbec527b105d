"""Tenants in the chart: what it renders, and `helm upgrade` under running routers."""

import hashlib

import pytest

from tests.deploy.test_chart import secrets_of
from tests.deploy.test_release import ELSEWHERE
from tests.deploy.tools import RefusedError, render
from tests.support.waiting import eventually

SECRET = "keys: {tenants: {secret: teams}}\n"
DIGEST = "sha256:" + hashlib.sha256(b"batch-key").hexdigest()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("config: {tenants: [{name: a, keys: [hunter2]}]}", "would show in the ConfigMap"),
        ("config: {tenants: [{name: a, keys: hunter2}]}", "/config/tenants/0/keys"),
        ("config: {tenants: [{name: a, keys: [{text: hunter2}]}]}", "/config/tenants/0/keys"),
        ("config: {tenants: [{name: a, key: hunter2}]}", "'key' not allowed"),
        ("config: {tenants: [{name: a}]}", "name a Secret in keys.tenants.secret"),
        (SECRET + "config: {tenants: [{name: a}, {name: a}]}", "lists a twice"),
        (SECRET + "config: {tenants: [{name: default}]}", "is that of keys.api"),
        (SECRET + "config: {tenants: [{name: ../a}]}", "/config/tenants/0/name"),
        (SECRET + "config: {tenants: [{name: a, share: 0}]}", "/config/tenants/0/share"),
        ("keys: {tenants: {secret: teams}, api: {enabled: false}}", "would open the router"),
        ("{config: {tenants: []}, keys: {api: {enabled: false}}}", "would open the router"),
    ],
)
def test_a_mistake_is_refused_and_repeats_no_key(values, named):
    with pytest.raises(RefusedError, match=named) as refusal:
        render(values)
    assert "hunter2" not in str(refusal.value)


def test_only_turning_tenants_on_or_off_restarts_the_routers():
    none, some = render(SECRET), render(SECRET + "config: {tenants: [{name: a, share: 3}]}")
    assert (none.pod(), "tenants: []" in none.config) == (some.pod(), True)
    # A running router refuses a file that has lost its list.
    assert render(f"config: {{tenants: [{{name: a, keys: ['{DIGEST}']}}]}}").pod() != render().pod()


def test_the_api_key_returns_when_the_tenants_go():
    only_tenants = render("keys: {api: {besideTenants: false}, tenants: {secret: teams}}")
    assert "KVROUTER_API_KEY" not in secrets_of(only_tenants.container())
    for values in ("keys: {api: {besideTenants: false}}", SECRET):
        assert "KVROUTER_API_KEY" in secrets_of(render(values).container())


async def test_tenants_and_keys_change_without_a_restart(rig, release):
    async def until_served(**expected):
        async def matches():
            for key, is_served in expected.items():
                reply = await gateway.post(prompt="Hi", headers={"authorization": f"Bearer {key}-key"})
                if reply.status_code != (200 if is_served else 401):
                    return False
            return True

        await eventually(matches, within=60)

    tenants = [{"name": "search", "share": 0.5, "tokens_per_minute": 20_000_000, "models": ["sim"]}]
    values = {
        "replicas": 1,
        "redis": {"bundled": {"enabled": False}},
        "keys": {"api": {"besideTenants": False}, "tenants": {"secret": "teams"}},
        "config": {"worker": (await rig.engine(host=ELSEWHERE)).url, "tenants": tenants},
    }
    await release.write_secret("teams", search="old-key\n")
    await release.apply(values)
    await release.run()
    [pod], template = release.pods.values(), (await release.deployments())["kvrouter"]["spec"]
    gateway = await rig.gateway(pod.url(8080), pod.url(8081), (await release.secret())["admin-key"])
    await until_served(old=True, new=False)

    await release.write_secret("teams", search="old-key\nnew-key\n")
    await release.sync_files()
    await until_served(old=True, new=True)

    tenants += [{"name": "chat"}, {"name": "batch", "keys": [DIGEST]}]
    with pytest.raises(AssertionError, match="the Secret teams has no entry chat"):
        await release.apply(values)
    await release.write_secret("teams", search="new-key", chat="chat-key")
    await release.apply(values)
    # The kubelet may bring the new config before the Secret that it needs.
    await release.sync_files("configMap")
    await gateway.until_source("failing", "cannot read")
    await release.sync_files("secret")
    await until_served(old=False, new=True, chat=True, batch=True)
    assert "new-key" not in await release.helm("get", "all", "kvrouter") + pod.command.output

    await release.write_secret("teams", search="new-key", chat="")
    await release.apply(values)
    await release.sync_files()
    await until_served(new=True, chat=False)

    del values["config"]["tenants"]
    await release.apply(values)
    await release.sync_files()
    await until_served(new=False, chat=False, batch=False)
    assert (await gateway.post(prompt="no key")).status_code == 401
    assert (await release.deployments())["kvrouter"]["spec"] == template
