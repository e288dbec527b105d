"""CRDs of other projects, written from their published schemas. They have only the fields that we use."""

from tests.support.waiting import eventually

_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_PORT = _NUMBER | {"minimum": 1, "maximum": 65535}


def _fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items, **limits):
    return {"type": "array", "items": items, **limits}


_POOL = _fields(
    *("selector", "targetPorts", "endpointPickerRef"),
    selector=_fields("matchLabels", matchLabels=_TEXTS),
    targetPorts=_list(_fields("number", number=_PORT), minItems=1),
    endpointPickerRef=_fields("name", name=_TEXT, failureMode=_TEXT | {"default": "FailClose"}),
)
_ROUTE = _fields(
    parentRefs=_list(_fields("name", name=_TEXT, namespace=_TEXT, sectionName=_TEXT)),
    hostnames=_list(_TEXT),
    rules=_list(
        _fields(
            matches=_list(_fields(path=_fields(type=_TEXT | {"enum": ["Exact", "PathPrefix"]}, value=_TEXT))),
            backendRefs=_list(_fields("name", name=_TEXT, port=_PORT)),
            timeouts=_fields(request=_TEXT | {"pattern": "^([0-9]{1,5}(h|m|s|ms)){1,4}$"}),
        )
    ),
)
_SCALED = _fields(
    *("scaleTargetRef", "triggers"),
    scaleTargetRef=_fields("name", apiVersion=_TEXT, kind=_TEXT, name=_TEXT),
    minReplicaCount=_NUMBER,
    maxReplicaCount=_NUMBER,
    advanced=_fields(horizontalPodAutoscalerConfig=_fields(behavior=_ANYTHING)),
    triggers=_list(
        _fields(
            *("type", "metadata"),
            type=_TEXT,
            metricType=_TEXT,
            metadata=_TEXTS,
            authenticationRef=_fields("name", name=_TEXT, kind=_TEXT),
        )
    ),
)
_SPECS = {
    "ScaledObject": ("keda.sh/v1alpha1", _SCALED),
    "InferencePool": ("inference.networking.k8s.io/v1", _POOL),
    "HTTPRoute": ("gateway.networking.k8s.io/v1", _ROUTE),
    "ServiceMonitor": ("monitoring.coreos.com/v1", _ANYTHING),
    "PrometheusRule": ("monitoring.coreos.com/v1", _ANYTHING),
}


async def define(space, *kinds):
    """Returns once the API server serves each kind."""
    for kind in kinds:
        if not await _is_served(space, kind):
            await space.create(_definition(kind))
            await eventually(lambda kind=kind: _is_served(space, kind), within=60)


async def undefine(space, kind):
    name = _definition(kind)["metadata"]["name"]
    path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"

    async def is_gone():
        return (await space.client.get(path)).status_code == 404 and not await _is_served(space, kind)

    await space.client.delete(path)
    await eventually(is_gone, within=60)


async def _is_served(space, kind):
    reply = await space.client.get(f"/apis/{_SPECS[kind][0]}")
    return reply.is_success and any(each["kind"] == kind for each in reply.json()["resources"])


def _definition(kind):
    api_version, spec = _SPECS[kind]
    (group, version), plural = api_version.split("/"), kind.lower() + "s"
    schema = {"openAPIV3Schema": _fields("spec", spec=spec)}
    # A group under k8s.io is refused without this.
    annotations = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
