"""Service accounts and kubeconfig files."""

import base64
import json
import os
import subprocess
import sys

import pytest
import trustme

from kvrouter.router.config.values import ConfigError
from tests.support.kube_stub import AUTHORITY
from tests.support.pods import NAMESPACE, pod_object, replace_file, write_kubeconfig
from tests.support.waiting import eventually

EXEC_API = "client.authentication.k8s.io/v1"


def encoded(pem):
    return base64.b64encode(pem.bytes()).decode()


async def test_in_a_pod_the_service_account_and_its_namespace_are_used(rig, kube, monkeypatch):
    kube.create(pod_object("pod", await rig.stub()))
    with pytest.raises(ConfigError, match="not a Kubernetes pod, so a selector or a pool needs --kubeconfig"):
        await rig.router(kubeconfig=None)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kube.server.port))
    with pytest.raises(ConfigError, match=r"service account: cannot read .*namespace: No such file"):
        await rig.router(kubeconfig=None)
    (kube.folder / "namespace").write_text(NAMESPACE)
    assert await (await rig.router(kubeconfig=None)).each("id") == ["pod"]


async def test_the_server_is_verified_and_a_client_certificate_works(rig, kube):
    kube.create(pod_object("pod", await rig.stub()))
    ours = AUTHORITY.issue_cert("router")
    user = {
        "client-certificate-data": encoded(ours.cert_chain_pems[0]),
        "client-key-data": encoded(ours.private_key_pem),
    }

    def configure(**cluster):
        write_kubeconfig(kube.folder / "kubeconfig", kube.cluster | cluster, user, namespace="other")

    stranger = {"certificate-authority-data": encoded(trustme.CA().cert_pem)}
    configure(**stranger)
    gateway = await rig.router(ready=False, namespace=NAMESPACE, relist_interval="0.05")
    await gateway.until_source("failing", "certificate verify failed")
    configure(**{"tls-server-name": "someone.else"})
    await gateway.until_source("failing", "someone.else")
    assert kube.server.calls == []
    configure(**{"tls-server-name": "kubernetes.default"})
    await gateway.until_states({"pod": "ready"})

    (kube.folder / "kubeconfig").unlink()
    await gateway.until_source("failing", "bad_credentials")
    configure(**stranger, **{"insecure-skip-tls-verify": True})
    await gateway.until_source("ok")


@pytest.mark.parametrize(
    ("cluster", "user", "words"),
    [
        ({}, {"token": "hunter2", "as": "admin"}, "'as' is not supported"),
        ({"proxy-url": "http://127.0.0.1:1"}, {}, "'proxy-url' is not supported"),
        ({}, {"tokenFile": os.devnull}, "the token is empty"),
        ("- hunter2", None, "it is not a kubeconfig"),
        ("users: []", None, "it names no current context"),
        ({}, {"token": "hunter2\nmore"}, "must be printable ASCII"),
        ({}, {"tokenFile": "nowhere"}, "cannot read .*nowhere"),
        ({}, {"client-certificate-data": "aHVudGVyMg=="}, "a certificate or its key cannot be used"),
        ({}, None, "it has no user 'router'"),
        ({"server": "http://127.0.0.1:1"}, {"token": "hunter2"}, "a token is sent only over https"),
        ({"server": "https://me:hunter2@127.0.0.1:1"}, {}, "the server must be a URL"),
        ({"server": None}, {}, "server"),
        ("token: 'hunter2", None, "it is not valid YAML"),
    ],
)
async def test_a_kubeconfig_that_cannot_work_stops_the_start(rig, kube, cluster, user, words):
    path = kube.folder / "kubeconfig"
    if isinstance(cluster, str):
        path.write_text(cluster)
    else:
        write_kubeconfig(path, kube.cluster | cluster, user)
    with pytest.raises(ConfigError, match=f"kubeconfig {path}: .*{words}") as raised:
        await rig.router()
    assert "hunter2" not in str(raised.value)


def use_plugin(kube, script):
    """Each run appends its process id to the file `runs`."""
    plugin = {
        "apiVersion": EXEC_API,
        "command": "sh",
        "args": ["-c", f'cd "$FOLDER"; echo $$ >>runs; {script}'],
        "env": [{"name": "FOLDER", "value": str(kube.folder)}],
    }
    write_kubeconfig(kube.folder / "kubeconfig", kube.cluster, {"exec": plugin})


def plugin_runs(kube):
    return [int(pid) for pid in (kube.folder / "runs").read_text().split()]


def issue(kube, **status):
    credential = {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status}
    replace_file(kube.folder / "credential", json.dumps(credential))


async def test_a_plugins_token_is_kept_until_it_expires_or_is_refused(rig, kube):
    kube.create(pod_object("pod", await rig.stub()))
    use_plugin(kube, "cat credential")
    issue(kube, token=kube.token, expirationTimestamp="2999-01-01T00:00:00Z")
    gateway = await rig.router(relist_interval="0.02")
    await eventually(lambda: len(kube.server.calls) > 5)
    assert len(plugin_runs(kube)) == 1

    issue(kube, token="short-lived", expirationTimestamp="2000-01-01T00:00:00Z")
    kube.token = "short-lived"
    kube.create(pod_object("later", await rig.stub()))
    await gateway.until_states({"pod": "ready", "later": "ready"})
    await eventually(lambda: len(plugin_runs(kube)) > 3)


async def test_a_plugin_may_issue_a_client_certificate(rig, kube):
    kube.create(pod_object("pod", await rig.stub()))
    ours = AUTHORITY.issue_cert("router")
    certificate, key = (pem.bytes().decode() for pem in (ours.cert_chain_pems[0], ours.private_key_pem))
    use_plugin(kube, "cat credential")
    issue(kube, clientCertificateData=certificate, clientKeyData=key)
    assert await (await rig.router()).each("id") == ["pod"]


async def test_a_failing_plugin_is_reported_and_a_hung_one_is_killed(rig, kube, monkeypatch):
    use_plugin(kube, "echo please log in >&2; exit 3")
    gateway = await rig.router(ready=False)
    await gateway.until_source("failing", "process returned 3. please log in")
    use_plugin(kube, "cat credential")
    issue(kube)
    await gateway.until_source("failing", "the token is empty")

    monkeypatch.setattr("kvrouter.router.discovery.kubeconfig._PLUGIN_TIMEOUT_S", 0.2)
    use_plugin(kube, "echo $$ >>hung; exec sleep 600")
    await gateway.until_source("failing", "did not finish within 0.2 s")
    with pytest.raises(ProcessLookupError):
        os.kill(int((kube.folder / "hung").read_text().split()[0]), 0)
    assert kube.server.calls == []


async def test_the_router_answers_while_a_plugin_runs(rig, kube):
    issue(kube, token=kube.token)
    use_plugin(kube, "until [ -e go ]; do sleep 0.02; done; cat credential")
    gateway = await rig.router(ready=False)
    await eventually((kube.folder / "runs").exists)
    assert (await gateway.discovery())["sources"][0]["state"] == "connecting"
    (kube.folder / "go").touch()
    await gateway.until_source("ok")


def test_the_kubernetes_library_is_imported_only_for_a_kubeconfig():
    code = "import sys, kvrouter.router.cli.serve; sys.exit('kubernetes_asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
