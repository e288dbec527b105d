"""The API server accepts what the chart renders, in a namespace that enforces the restricted level."""

import pytest
import yaml

from tests.kubernetes.cluster import CHART
from tests.kubernetes.definitions import define

pytestmark = pytest.mark.timeout(400)

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
EXAMPLES = sorted(
    {"vllm", "sglang"} | {path.stem.rpartition("-")[0] for path in CHART.glob("examples/*.yaml")}
)
_PEERS = [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]
_ON_NODES = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["cpu"]}]}
EVERY_OPTION = {
    "image": {"repository": "registry.example/kvrouter", "digest": "sha256:" + "0" * 64},
    "imagePullSecrets": [{"name": "registry"}],
    "keys": {"worker": {"secret": "engines"}, "tenants": {"secret": "teams"}},
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["*.example.com"]},
    "tls": {"secret": "certificate"},
    "lmcache": {"enabled": True},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "envFrom": [{"secretRef": {"name": "more"}}],
    "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    "serviceAccount": {"annotations": {"a": "b"}},
    "podLabels": {"a": "b"},
    "podAnnotations": {"a": "b"},
    "topologySpreadConstraints": [
        {"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
    ],
    "affinity": {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [_ON_NODES]}}
    },
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "reserved", "operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
    "networkPolicy": {"enabled": True, "clients": _PEERS, "operators": _PEERS, "engines": _PEERS},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True, "labels": {"release": "prometheus"}},
    "grafanaDashboard": {"enabled": True, "annotations": {"folder": "serving"}},
    "autoscaling": {
        "targets": [{"name": "engines", "model": "sim", "role": "worker", "maxReplicas": 4}],
        "prometheus": {"serverAddress": "http://prometheus:9090", "authModes": "bearer"},
        "authenticationRef": {"name": "prometheus"},
    },
    "simulator": {"enabled": True},
}
# These exclude the simulator and the bundled Redis.
THE_OTHER_OPTIONS = EVERY_OPTION | {
    "simulator": {"enabled": False},
    "discovery": {"workerSelector": "app=engine", "inferencePool": "qwen", "namespace": "default"},
    "keys": {"api": {"secret": "ours"}, "admin": {"secret": "ours"}},
    "redis": {"urlFrom": {"secret": "ours"}},
    "networkPolicy": {"enabled": True},
}


@pytest.fixture
async def space(new_namespace):
    space = await new_namespace(**RESTRICTED)
    await define(space, "ServiceMonitor", "PrometheusRule", "HTTPRoute", "ScaledObject")
    return space


def pod_of(workload):
    template = workload["spec"]["template"]
    metadata = template["metadata"] | {"name": workload["metadata"]["name"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


async def install(space, values):
    manifests = await space.render(values)
    for manifest in manifests:
        await space.create(manifest)
    # The level is enforced only on pods, and there is no controller here to make them.
    for manifest in manifests:
        if "template" in manifest.get("spec", {}):
            await space.create(pod_of(manifest))
    return manifests


async def test_the_defaults_are_accepted_and_a_lax_variant_is_not(space):
    manifests = await install(space, {})
    assert {"Deployment", "Service", "PodDisruptionBudget"} <= {each["kind"] for each in manifests}
    pod = pod_of(next(each for each in manifests if each["kind"] == "Deployment"))
    pod["metadata"]["name"] = "lax"
    pod["spec"]["securityContext"]["runAsNonRoot"] = False
    with pytest.raises(AssertionError, match="is forbidden: violates PodSecurity"):
        await space.create(pod)


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_is_accepted_and_its_selectors_match_its_engines(space, new_namespace, name):
    values = yaml.safe_load((CHART / "examples" / f"{name}-values.yaml").read_text())
    await install(space, values)
    # The engines' images run as root.
    engines = await new_namespace()
    for manifest in yaml.safe_load_all((CHART / "examples" / f"{name}-engines.yaml").read_text()):
        await engines.create(manifest)
        await engines.create(pod_of(manifest))
    for role in ("prefill", "decode"):
        query = {"labelSelector": values["discovery"][f"{role}Selector"]}
        pods = (await engines.call("GET", engines.path("pods"), params=query))["items"]
        assert [pod["metadata"]["name"] for pod in pods] == [f"{name}-{role}"]


@pytest.mark.parametrize("values", [EVERY_OPTION, THE_OTHER_OPTIONS], ids=["simulator", "own redis"])
async def test_every_option_is_accepted(space, values):
    by_kind = {each["kind"]: each for each in await install(space, values)}
    assert {"NetworkPolicy", "ServiceMonitor", "PrometheusRule", "Role", "RoleBinding", "HTTPRoute"} <= set(
        by_kind
    )
    # KEDA hands these on to an autoscaler of Kubernetes' own.
    scaled = by_kind["ScaledObject"]["spec"]
    spec = scaled["advanced"]["horizontalPodAutoscalerConfig"] | {
        "scaleTargetRef": scaled["scaleTargetRef"],
        "maxReplicas": scaled["maxReplicaCount"],
    }
    autoscaler = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
    await space.create(autoscaler | {"metadata": {"name": "engines"}})
