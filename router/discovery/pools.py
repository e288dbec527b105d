"""What an InferencePool of the Gateway API says about its pods, with llm-d's conventions. There is no I/O."""

from dataclasses import dataclass, replace

from msgspec import Struct, field

from kvrouter.router.config import values
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.discovery.pods import Pod, PodObject, read_pod
from kvrouter.router.discovery.status import ErrorReason, PodSkipReason, SourceError

_ROLE_LABEL = "llm-d.ai/role"
_ROLES = {
    "prefill": Role.PREFILL,
    "encode-prefill": Role.PREFILL,
    "decode": Role.DECODE,
    "prefill-decode": Role.WORKER,
    "encode-prefill-decode": Role.WORKER,
    "both": Role.WORKER,
}
_ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")


class _Selector(Struct, rename="camel"):
    match_labels: dict[str, str] = {}


class _Port(Struct):
    number: int = 0


class _PoolSpec(Struct, rename="camel"):
    selector: _Selector = field(default_factory=_Selector)
    target_ports: list[_Port] = []


class PoolObject(Struct):
    spec: _PoolSpec = field(default_factory=_PoolSpec)


@dataclass(frozen=True)
class Pool:
    selector: str
    ports: tuple[int, ...]

    def read_pod(self, pod_object: PodObject) -> Pod | None:
        label = pod_object.metadata.labels.get(_ROLE_LABEL)
        role = _ROLES.get(label) if label else Role.WORKER
        if (pod := read_pod(pod_object, role or Role.WORKER, self.ports)) is None:
            return None
        if role is None:
            problem = f"its label {_ROLE_LABEL} is '{label}', and not one of: {', '.join(_ROLES)}"
            return replace(pod, specs=(), problem=(PodSkipReason.UNKNOWN_ROLE, problem))

        inactive = self._inactive_ports(pod_object)
        specs = tuple(
            # llm-d labels the pods of an unsplit fleet `decode` too.
            replace(spec, may_be_unsplit=role is Role.DECODE)
            for spec in pod.specs
            if spec.address.port not in inactive
        )
        if pod.specs and not specs:
            return replace(pod, specs=(), problem=(PodSkipReason.NO_ADDRESS, "none of its ports is active"))
        return replace(pod, specs=specs)

    def _inactive_ports(self, pod_object: PodObject) -> set[int]:
        for name in _ACTIVE_PORTS:
            if (text := pod_object.metadata.annotations.get(name)) is not None:
                active = {each.strip() for each in text.split(",")}
                return {port for port in self.ports if str(port) not in active}
        return set()


def read_pool(pool_object: PoolObject) -> Pool:
    """Raises SourceError for a pool that the published CRD would not have let in."""
    labels = pool_object.spec.selector.match_labels
    ports = tuple(dict.fromkeys(each.number for each in pool_object.spec.target_ports))
    try:
        if not labels:  # An empty selector would match every pod of the namespace.
            raise ValueError("it has no selector.matchLabels")
        if not (ports and all(0 < each <= 65535 for each in ports)):
            raise ValueError("its targetPorts must list numbers from 1 to 65535")
        return Pool(values.label_selector(",".join(map("=".join, sorted(labels.items())))), ports)
    except ValueError as error:
        raise SourceError(ErrorReason.INVALID, f"the pool cannot be used: {error}") from None
