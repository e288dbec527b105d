"""From a pod as the API server gives it, to the worker that it describes. No I/O here."""

from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct, field

from router.config import values
from router.config.worker_spec import SPEC_KEYS, Role, WorkerSpec, parse_spec
from router.proxy.address import bracketed

_PREFIX = "kvrouter/"
_ANNOTATIONS = ("port", *SPEC_KEYS)
_DEFAULT_PORT = 8000
_MAX_ID_CHARACTERS = 128
_MAX_PROBLEM_CHARACTERS = 300


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    creation_timestamp: datetime
    deletion_timestamp: datetime | None = None
    annotations: dict[str, str] = {}


class _Port(Struct, rename="camel"):
    container_port: int
    name: str = ""


class _Container(Struct):
    ports: list[_Port] = []


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    host_network: bool = False


class _Condition(Struct):
    type: str
    status: str


class _Status(Struct):
    phase: str = ""
    ip: str = field(default="", name="podIP")
    conditions: list[_Condition] = []


class PodObject(Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status = field(default_factory=_Status)


@dataclass(frozen=True)
class Pod:
    """All that we keep of a pod, so that any other change to it is no news."""

    name: str
    uid: str
    created_at: float
    is_ready: bool
    is_terminating: bool
    uses_host_network: bool
    spec: WorkerSpec | None
    """None if it has no address yet, or has a problem."""
    problem: str | None


def read_pod(given: PodObject, role: Role) -> Pod | None:
    """None if its containers have ended for good. It then shows an address that is no longer its own."""
    metadata, status = given.metadata, given.status
    if status.phase in ("Succeeded", "Failed"):
        return None
    spec = problem = None
    try:
        spec = _spec_of(given, role) if status.ip else None
    except ValueError as error:
        problem = str(error)[:_MAX_PROBLEM_CHARACTERS]
    return Pod(
        name=metadata.name,
        uid=metadata.uid,
        created_at=metadata.creation_timestamp.timestamp(),
        is_ready=_Condition("Ready", "True") in status.conditions,
        is_terminating=metadata.deletion_timestamp is not None,
        uses_host_network=given.spec.host_network,
        spec=spec,
        problem=problem,
    )


def _spec_of(pod: PodObject, role: Role) -> WorkerSpec:
    metadata, keys = pod.metadata, {}
    for name, text in metadata.annotations.items():
        if name.startswith(_PREFIX):
            key = values.normal_name(name.removeprefix(_PREFIX))
            if key not in _ANNOTATIONS:
                raise ValueError(f"unknown annotation '{name}'; {values.suggest(key, _ANNOTATIONS)}")
            if text.strip():
                keys[key] = text.strip()
    url = f"http://{bracketed(pod.status.ip)}:{_port_of(pod, keys.pop('port', None))}"
    owner = f"pod {metadata.namespace}/{metadata.name}"
    try:
        return parse_spec({"name": _id_of(metadata), **keys, "url": url}, role, owner, metadata.uid)
    except ValueError as error:
        raise ValueError(f"{_PREFIX}{error}") from None


def _id_of(metadata: _Metadata) -> str:
    if len(metadata.name) <= _MAX_ID_CHARACTERS:
        return metadata.name
    return f"{metadata.name[: _MAX_ID_CHARACTERS - 9]}-{metadata.uid[:8]}"


def _port_of(pod: PodObject, annotation: str | None) -> int:
    ports = [port for container in pod.spec.containers for port in container.ports]
    named = {port.name: port.container_port for port in reversed(ports)}
    if annotation is None:
        return named.get("http") or (ports[0].container_port if ports else _DEFAULT_PORT)
    if annotation in named:
        return named[annotation]
    if not (annotation.isascii() and annotation.isdigit() and 0 < int(annotation) <= 65535):
        raise ValueError(
            f"{_PREFIX}port: '{annotation}' is neither a port number nor a container port's name"
        )
    return int(annotation)
