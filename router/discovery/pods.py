"""Turns a pod from the API server into the workers that it runs. There is no I/O here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count, takewhile

from msgspec import Struct, field

from kvrouter.router.config import values
from kvrouter.router.config.worker_spec import EVENTS_OFF, SPEC_KEYS, Role, WorkerSpec, parse_spec
from kvrouter.router.discovery.status import PodSkipReason
from kvrouter.router.engines.endpoints import for_rank
from kvrouter.router.http.address import bracketed

_PREFIX = "kvrouter/"
_ANNOTATIONS = ("port", *SPEC_KEYS)
_DEFAULT_PORT = 8000
_MAX_PORTS = 64
_GROUP_LABEL = "leaderworkerset.sigs.k8s.io/group-key"
_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"
_MAX_ID_CHARACTERS = 128
_MAX_PROBLEM_CHARACTERS = 300


class _PodMetadata(Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    """When the grace period ends."""
    deletion_grace_period_seconds: int = 30
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}


class _ContainerPort(Struct, rename="camel"):
    container_port: int
    name: str = ""


class _Container(Struct):
    ports: list[_ContainerPort] = []


class _PodSpec(Struct, rename="camel"):
    containers: list[_Container] = []
    host_network: bool = False


class _PodCondition(Struct):
    type: str
    status: str


class _Ip(Struct):
    ip: str = ""


class _PodStatus(Struct):
    phase: str = ""
    ip: str = field(default="", name="podIP")
    ips: list[_Ip] = field(default_factory=list, name="podIPs")
    conditions: list[_PodCondition] = []


class PodObject(Struct):
    metadata: _PodMetadata
    spec: _PodSpec
    status: _PodStatus = field(default_factory=_PodStatus)


@dataclass(frozen=True)
class GroupMember:
    """A pod's place in a LeaderWorkerSet's group, which is how multi-node servers are run."""

    group: str
    index: int
    host: str


@dataclass(frozen=True)
class Pod:
    """The fields of a pod that matter to routing. Changes to its other fields are ignored."""

    name: str
    uid: str
    created_at: float
    is_ready: bool
    drain_deadline: float | None
    """None unless it is terminating."""
    uses_host_network: bool
    specs: tuple[WorkerSpec, ...]
    """One for each serving port."""
    problem: tuple[PodSkipReason, str] | None
    """Why it has no specs, if it has none."""
    member: GroupMember | None = None

    @property
    def is_terminating(self) -> bool:
        return self.drain_deadline is not None


def read_pod(pod: PodObject, role: Role, ports: Sequence[int] = ()) -> Pod | None:
    """None for a finished pod, whose status still shows an IP that another pod may now have.

    `ports` take the place of those that the pod declares, but not of its annotation.
    """
    metadata, status = pod.metadata, pod.status
    if status.phase in ("Succeeded", "Failed"):
        return None
    specs: list[WorkerSpec] = []
    problem = None if status.ip else (PodSkipReason.NO_ADDRESS, "it has no IP address")
    try:
        specs = _specs_of(pod, role, ports) if status.ip else []
    except ValueError as error:
        problem = PodSkipReason.BAD_ANNOTATION, str(error)[:_MAX_PROBLEM_CHARACTERS]
    return Pod(
        name=metadata.name,
        uid=metadata.uid,
        created_at=metadata.creation_timestamp.timestamp(),
        is_ready=_PodCondition("Ready", "True") in status.conditions,
        drain_deadline=_drain_deadline(metadata),
        uses_host_network=pod.spec.host_network,
        specs=tuple(specs),
        problem=problem,
        member=_group_member(pod),
    )


def _drain_deadline(metadata: _PodMetadata) -> float | None:
    """Halfway through the grace period, since the engine is stopped as soon as its preStop hook ends."""
    if metadata.deletion_timestamp is None:
        return None
    return metadata.deletion_timestamp.timestamp() - metadata.deletion_grace_period_seconds / 2


def _group_member(pod: PodObject) -> GroupMember | None:
    group, index = (pod.metadata.labels.get(name, "") for name in (_GROUP_LABEL, _INDEX_LABEL))
    if not (group and index.isdecimal() and pod.status.ip):
        return None
    return GroupMember(group, int(index), _other_ipv4(pod) or pod.status.ip)


def _other_ipv4(pod: PodObject) -> str | None:
    return next((each.ip for each in pod.status.ips if ":" not in each.ip and each.ip != pod.status.ip), None)


def _specs_of(pod: PodObject, role: Role, ports: Sequence[int]) -> list[WorkerSpec]:
    metadata, keys = pod.metadata, {}
    for name, text in metadata.annotations.items():
        if name.startswith(_PREFIX):
            key = values.normal_name(name.removeprefix(_PREFIX))
            if key not in _ANNOTATIONS:
                raise ValueError(f"unknown annotation '{name}'; {values.suggest(key, _ANNOTATIONS)}")
            if text.strip():
                keys[key] = text.strip()
    annotation = keys.pop("port", None)
    first_port, *more_ports = _ports_of(pod, annotation, ports)
    url = f"http://{bracketed(pod.status.ip)}:{first_port}"
    owner = f"pod {metadata.namespace}/{metadata.name}"
    try:
        first = parse_spec({"name": _id_of(metadata), **keys, "url": url}, role, owner, metadata.uid)
    except ValueError as error:
        raise ValueError(f"{_PREFIX}{error}") from None
    first = replace(first, ipv4_host=_other_ipv4(pod))
    if more_ports and (first.init_port or first.alloc_port):
        if annotation:
            raise ValueError(f"{_PREFIX}port: several engines cannot share init_port and alloc_port")
        return [first]
    return [first, *(_at_port(first, port, position) for position, port in enumerate(more_ports, 1))]


def _at_port(first: WorkerSpec, port: int, position: int) -> WorkerSpec:
    """vLLM serves one rank on each port, and adds that rank to its event ports."""

    def offset(endpoint: str | None) -> str | None:
        return for_rank(endpoint, position) if endpoint and endpoint != EVENTS_OFF else endpoint

    address = replace(first.address, port=port)
    name = f"{first.id}-{port}"[-_MAX_ID_CHARACTERS:].lstrip("-._")
    return replace(
        first, address=address, name=name, events=offset(first.events), replay=offset(first.replay)
    )


def _id_of(metadata: _PodMetadata) -> str:
    if len(metadata.name) <= _MAX_ID_CHARACTERS:
        return metadata.name
    return f"{metadata.name[: _MAX_ID_CHARACTERS - 9]}-{metadata.uid[:8]}"


def _ports_of(pod: PodObject, annotation: str | None, given: Sequence[int]) -> Sequence[int]:
    declared = [port for container in pod.spec.containers for port in container.ports]
    if annotation is None:
        return (given or _serving_ports(declared))[:_MAX_PORTS]
    named = {port.name: port.container_port for port in reversed(declared) if port.name}
    ports: dict[int, None] = {}
    for item in re.split(r"\s*[,:]\s*", annotation):
        ports |= dict.fromkeys(([named[item]] if item in named else _port_range(item))[: _MAX_PORTS + 1])
        if len(ports) > _MAX_PORTS:
            raise ValueError(f"{_PREFIX}port: a pod may have at most {_MAX_PORTS} serving ports")
    return list(ports)


def _port_range(item: str) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", item)
    low, high = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < low <= high <= 65535:
        raise ValueError(
            f"{_PREFIX}port: '{item}' is neither a port number nor a range nor a container port's name"
        )
    return range(low, high + 1)


def _serving_ports(declared: list[_ContainerPort]) -> list[int]:
    """The main HTTP port, and those that are named or numbered in a series with it.

    Any other port may be a KV side channel or a sidecar, and is never probed.
    """
    if not declared:
        return [_DEFAULT_PORT]
    first = next((port for port in declared if port.name == "http"), None)
    first = first or next((port for port in declared if _stem(port.name) == "http"), declared[0])
    alike = {port.container_port for port in declared if _stem(port.name) == _stem(first.name)}
    if first.name:
        return [first.container_port, *sorted(alike - {first.container_port})]
    return list(takewhile(alike.__contains__, count(first.container_port)))


def _stem(name: str) -> str:
    return name.rstrip("0123456789").removesuffix("-")
