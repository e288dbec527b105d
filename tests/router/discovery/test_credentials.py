"""Service accounts and kubeconfig files."""

import base64

import pytest
import trustme

from kvrouter.router.config.values import ConfigError
from tests.support.kube_stub import AUTHORITY
from tests.support.pods import NAMESPACE, pod_object, write_kubeconfig


def encoded(pem):
    return base64.b64encode(pem.bytes()).decode()


async def test_in_a_pod_the_service_account_and_its_namespace_are_used(rig, kube, monkeypatch):
    kube.create(pod_object("pod", await rig.stub()))
    with pytest.raises(ConfigError, match="not a Kubernetes pod, so a selector needs --kubeconfig"):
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
        ({}, {"exec": {"command": "cloud-login"}}, "'exec' is not supported"),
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
