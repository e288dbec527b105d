"""What the chart renders, and what it refuses."""

import base64
import json

import pytest
import yaml

from kvrouter.router.config.load import load_settings
from tests.deploy.tools import RefusedError, render, run
from tests.kubernetes.cluster import CHART

EVERYTHING = """
simulator: {enabled: true}
lmcache: {enabled: true}
tls: {secret: router-tls}
networkPolicy: {enabled: true}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
alerts: {enabled: true, labels: {release: monitoring}}
grafanaDashboard: {enabled: true}
imagePullSecrets: [{name: registry}]
nodeSelector: {pool: cpu}
tolerations: [{operator: Exists}]
podLabels: {team: inference}
podAnnotations: {owner: platform}
"""
OWN_SECRETS = """
keys: {api: {secret: ours}, admin: {secret: ours}, worker: {secret: engines, key: token}}
redis: {urlFrom: {secret: cache}}
"""
VALUES = {
    "default": "",
    "everything": EVERYTHING,
    "own secrets": OWN_SECRETS,
    **{path.name: path.read_text() for path in sorted(CHART.glob("examples/*-values.yaml"))},
}


def settings_of(manifests, folder):
    (folder / "config.yaml").write_text(manifests.config)
    # The flag hides the simulator's tokenizer, which only the image has.
    return load_settings({"config": str(folder / "config.yaml"), "tokenizer": str(folder)}, {})


def secrets_of(container):
    references = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef") for each in container["env"]}
    return {name: f"{each['name']}/{each['key']}" for name, each in references.items() if each}


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_it_passes_the_strict_lint_and_the_router_reads_its_config(values, tmp_path):
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", CHART, "-f", "-", given=values)
    settings = settings_of(render(values), tmp_path)
    assert (settings.port, settings.admin_port, settings.max_open_bytes) == (8080, 8081, 2**29)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("replicaCount: 3", "replicaCount"),
        ("replicas: two", "/replicas"),
        ("image: {repository: 'team/kvrouter:1'}", "/image/repository"),
        ("image: {tag: 1.10}", "/image/tag"),
        ("discovery: {prefillSelector: {app: vllm}}", "/discovery/prefillSelector"),
        ("discovery: {decodeSelector: 'app: vllm'}", "/discovery/decodeSelector"),
        ("discovery: {namespace: GPUs}", "/discovery/namespace"),
        ("config: {polcy: kv_aware}", "polcy"),
        ("config: {policy: cache_aware}", "/config/policy"),
        ("config: {ttft_target: 0}", "/config/ttft_target"),
        ("config: {api_key: plain}", "api_key"),
        ("config: {shutdown_grace: 600}", "shutdown_grace"),
        ("env: [{name: KVROUTER_SHUTDOWN_GRACE, value: 1h}]", "set shutdown.delaySeconds"),
        ("config: {stall_timeout: 0m}", "/config/stall_timeout"),
        ("config: {max_body_bytes: 64 megs}", "/config/max_body_bytes"),
        ("config: {host: 127.0.0.1}", "/config/host"),
        ("config: {worker: [{name: no-url}]}", "url"),
        ("service: {port: 70000}", "/service/port"),
        ("shutdown: {graceSeconds: -1}", "/shutdown/graceSeconds"),
        ("redis: {url: 'http://cache'}", "/redis/url"),
        ("networkPolicy: {clients: [{matchLabels: {app: chat}}]}", "matchLabels"),
        ("simulator: {engine: tgi}", "/simulator/engine"),
        ("redis: {url: 'redis://:hunter2@cache'}", "put the URL in a Secret"),
        ("redis: {url: 'redis://cache', urlFrom: {secret: cache}}", "not both"),
        ("redis: {bundled: {enabled: false}}", "share their load through Redis"),
        ("{simulator: {enabled: true}, discovery: {workerSelector: a=b}}", "takes over discovery"),
        ("{simulator: {enabled: true}, discovery: {inferencePool: qwen}}", "takes over discovery"),
        ("discovery: {inferencePool: gpus/qwen}", "/discovery/inferencePool"),
        (
            "{replicas: 1, redis: {bundled: {enabled: false}}, config: {response_store: redis}}",
            "is redis, so",
        ),
        (
            "{replicas: 1, redis: {bundled: {enabled: false}}, config: {processes: 2}}",
            "processes share their",
        ),
        ("env: [{name: KVROUTER_PROCESSES, value: '4'}]", "set config.processes"),
        ("resources: {limits: {cpu: auto}}", "resources.limits.cpu cannot be auto"),
        ("httpRoute: {enabled: true}", "must name a Gateway"),
        ("httpRoute: {timeout: 1.5h}", "/httpRoute/timeout"),
        ("httpRoute: {hostnames: ['https://llm.example.com']}", "/httpRoute/hostnames"),
        ("lmcache: {enabled: true, port: 8081}", "must differ"),
        ("keys: {api: {key: admin-key}}", "they would be equal"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    with pytest.raises(RefusedError, match=named):
        render(values)


def test_an_upgrade_may_reuse_values_that_lack_the_later_sections():
    """`helm upgrade --reuse-values` takes the old chart's defaults too. A null removes a default."""
    old = "{tls: null, httpRoute: null, autoscaling: null, keys: {tenants: null, api: {besideTenants: null}}}"
    assert render(old).pod() == render().pod()


def test_the_defaults_are_highly_available_and_grant_nothing():
    manifests = render()
    assert manifests.every("Deployment")["kvrouter"]["spec"]["replicas"] == 2
    assert manifests.every("PodDisruptionBudget")["kvrouter"]["spec"]["maxUnavailable"] == 1
    assert not manifests.every("Role")
    assert manifests.pod()["spec"]["automountServiceAccountToken"] is False
    keys = [base64.b64decode(each) for each in manifests.every("Secret")["kvrouter-keys"]["data"].values()]
    assert [len(each) for each in set(keys)] == [40] * 3


@pytest.mark.parametrize(
    ("values", "image", "policy"),
    [
        ("", "kvrouter:0.1.0", "Never"),
        ("image: {repository: team/kvrouter, tag: '7'}", "team/kvrouter:7", "IfNotPresent"),
        (
            f"image: {{repository: a/b, digest: 'sha256:{'0' * 64}'}}",
            f"a/b@sha256:{'0' * 64}",
            "IfNotPresent",
        ),
    ],
)
def test_only_an_image_that_the_user_names_is_pulled(values, image, policy):
    container = render(values).container()
    assert (container["image"], container["imagePullPolicy"]) == (image, policy)


@pytest.mark.parametrize(("values", "scheme"), [("", "http"), ("tls: {secret: ours}", "https")])
def test_all_that_calls_the_router_follows_its_tls(values, scheme, tmp_path):
    manifests = render(f"serviceMonitor: {{enabled: true}}\n{values}")
    container = manifests.container()
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    scrapes = manifests.every("ServiceMonitor")["kvrouter"]["spec"]["endpoints"]
    assert {each.get("scheme", "http").lower() for each in probes + scrapes} == {scheme}
    assert {"name": "KVROUTER_URL", "value": f"{scheme}://127.0.0.1:8081"} in container["env"]
    if scheme == "https":
        assert {"name": "tls", "secret": {"secretName": "ours"}} in manifests.pod()["spec"]["volumes"]
        [folder] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "tls"]
        settings = settings_of(manifests, tmp_path)
        assert (settings.tls_cert, settings.tls_key) == (f"{folder}/tls.crt", f"{folder}/tls.key")


def test_every_container_has_a_read_only_file_system_and_requests():
    manifests = render(EVERYTHING)
    assert len(manifests.every("Deployment")) == 4
    for name in manifests.every("Deployment"):
        assert manifests.pod(name)["spec"]["enableServiceLinks"] is False
        assert manifests.container(name)["securityContext"]["readOnlyRootFilesystem"] is True
        assert manifests.container(name)["resources"]["requests"].keys() == {"cpu", "memory"}


@pytest.mark.parametrize("values", ["", "shutdown: {delaySeconds: 0, graceSeconds: 3600}"])
def test_the_kubelet_waits_for_the_whole_shutdown(values, tmp_path):
    manifests = render(values)
    settings = settings_of(manifests, tmp_path)
    grace_s = manifests.pod()["spec"]["terminationGracePeriodSeconds"]
    assert grace_s == settings.shutdown_delay + settings.shutdown_grace + 10


@pytest.mark.parametrize(
    ("processes", "given", "requests", "limits"),
    [
        (1, "{}", {"cpu": "500m", "memory": "512Mi"}, {"memory": "4Gi"}),
        (4, "{}", {"cpu": "2000m", "memory": "2048Mi"}, {"memory": "16Gi"}),
        (4, "{requests: {cpu: 3}, limits: null}", {"cpu": 3, "memory": "2048Mi"}, None),
    ],
)
def test_resources_follow_the_processes_unless_they_are_given(processes, given, requests, limits):
    values = f"{{config: {{processes: {processes}}}, resources: {given}}}"
    resources = render(values).container()["resources"]
    assert (resources["requests"], resources.get("limits")) == (requests, limits)


def test_times_and_sizes_may_have_units(tmp_path):
    settings = settings_of(render("config: {request_timeout: 1h30m, max_body_bytes: 8MiB}"), tmp_path)
    assert (settings.request_timeout, settings.max_body_bytes) == (5400, 2**23)


def test_a_public_service_has_only_the_front_door():
    services = render("{service: {type: LoadBalancer}, lmcache: {enabled: true}}").every("Service")
    assert {
        name: (each["spec"].get("type"), [port["targetPort"] for port in each["spec"]["ports"]])
        for name, each in services.items()
    } == {
        "kvrouter": ("LoadBalancer", ["http"]),
        "kvrouter-admin": (None, ["admin", "lmcache"]),
        "kvrouter-redis": (None, ["redis"]),
    }


@pytest.mark.parametrize(
    ("given", "timeouts"),
    [("", {"request": "0s"}), ("timeout: 2h", {"request": "2h"}), ("timeout: ''", None)],
)
def test_a_gateway_reaches_only_the_front_door_and_cuts_no_stream(given, timeouts):
    route = f"httpRoute: {{enabled: true, parentRefs: [{{name: public}}], {given}}}"
    [rule] = render(f"service: {{port: 80}}\n{route}").every("HTTPRoute")["kvrouter"]["spec"]["rules"]
    assert (rule["backendRefs"], rule.get("timeouts")) == ([{"name": "kvrouter", "port": 80}], timeouts)


def test_with_the_users_secrets_and_redis_nothing_is_made_up():
    manifests = render(OWN_SECRETS)
    assert manifests.all == render(OWN_SECRETS).all
    assert (list(manifests.every("Deployment")), manifests.every("Secret")) == (["kvrouter"], {})
    assert secrets_of(manifests.container()) == {
        "KVROUTER_ADMIN_KEY": "ours/admin-key",
        "KVROUTER_API_KEY": "ours/api-key",
        "KVROUTER_WORKER_KEY": "engines/token",
        "KVROUTER_REDIS": "cache/redis-url",
    }


def test_discovery_may_only_list_and_watch_pods_where_the_engines_are(tmp_path):
    manifests = render("discovery: {workerSelector: app=vllm, namespace: gpus}")
    [role], [binding] = manifests.every("Role").values(), manifests.every("RoleBinding").values()
    assert role["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
    assert {role["metadata"]["namespace"], binding["metadata"]["namespace"]} == {"gpus"}
    assert binding["roleRef"]["name"] == role["metadata"]["name"]
    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": "kvrouter", "namespace": "llm"}]
    assert manifests.pod()["spec"]["automountServiceAccountToken"] is True
    assert settings_of(manifests, tmp_path).namespace == "gpus"


def test_a_change_of_settings_restarts_the_routers_but_one_of_workers_does_not():
    first = render("config: {worker: ['a:8000']}")
    assert render("config: {worker: ['a:8000', 'b:8000']}").pod() == first.pod()
    changed = render("config: {worker: ['a:8000'], shed: true}")
    assert changed.pod() != first.pod()
    assert changed.pod("kvrouter-redis") == first.pod("kvrouter-redis")


def test_each_selector_finds_one_kind_of_pod():
    manifests = render(EVERYTHING)

    def found(selector, objects):
        labels = selector.get("matchLabels", selector).items()
        return [name for name, each in objects.items() if labels <= each["metadata"]["labels"].items()]

    pods = {name: manifests.pod(name) for name in manifests.every("Deployment")}
    for kind in ("Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"):
        for name, each in manifests.every(kind).items():
            selector = each["spec"].get("selector") or each["spec"]["podSelector"]
            assert found(selector, pods) == [name.removesuffix("-admin")]
    monitor = manifests.every("ServiceMonitor")["kvrouter"]
    assert found(monitor["spec"]["selector"], manifests.every("Service")) == ["kvrouter-admin"]


def test_the_rules_and_the_dashboard_are_carried_unchanged():
    manifests = render(EVERYTHING)
    rules = manifests.every("PrometheusRule")["kvrouter"]
    assert rules["spec"] == yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == "monitoring"
    dashboard = manifests.every("ConfigMap")["kvrouter-grafana"]["data"]["kvrouter.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files" / "grafana-dashboard.json").read_text())


def test_the_longest_names_still_fit(tmp_path):
    manifests = render(EVERYTHING, release="r" * 53, namespace="n" * 63)
    assert max(len(each["metadata"]["name"]) for each in manifests.all) == 63
    assert settings_of(manifests, tmp_path).fleet.startswith("n" * 63)


def test_an_ipv6_cluster_hears_notices_too(tmp_path):
    settings = settings_of(render("{config: {host: '::'}, lmcache: {enabled: true}}"), tmp_path)
    assert (settings.host, settings.lmcache_notify) == ("::", "tcp://[::]:7500")
