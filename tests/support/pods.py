"""Pods and pools that point at this machine, and kubeconfig files."""

from urllib.parse import urlsplit

import yaml

NAMESPACE = "serving"


def pod_status(ip="127.0.0.1", ready=True, phase="Running"):
    return {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": str(ready)}]}


def pod_object(name, engine, labels=(("role", "worker"),), annotations=(), **status):
    """`engine` is anything with a URL on loopback."""
    port = {"name": "http", "containerPort": urlsplit(engine.url).port}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": dict(labels),
            "annotations": {f"kvrouter/{key}": value for key, value in dict(annotations).items()},
        },
        "spec": {"containers": [{"name": "engine", "image": "engine", "ports": [port]}]},
        "status": pod_status(**status),
    }


def pool_spec(*ports, **labels):
    return {"selector": {"matchLabels": labels}, "targetPorts": [{"number": each} for each in ports]}


def pool_object(name, *ports, **labels):
    return {
        "apiVersion": "inference.networking.k8s.io/v1",
        "kind": "InferencePool",
        "metadata": {"name": name},
        "spec": pool_spec(*ports, **labels) | {"endpointPickerRef": {"name": "picker"}},
    }


def write_kubeconfig(path, cluster, user, namespace=NAMESPACE):
    context = {"cluster": "test", "user": "router", "namespace": namespace}
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": context}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "router", "user": user}],
    }
    replace_file(path, yaml.safe_dump(config))
    return str(path)


def replace_file(path, text):
    """In one step, as the kubelet does."""
    staged = path.with_name(path.name + ".new")
    staged.write_text(text)
    staged.replace(path)
