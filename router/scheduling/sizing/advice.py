"""The reply of /admin/sizing. Its field names are part of the public interface."""

from dataclasses import dataclass
from enum import StrEnum, auto

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.sizing.needs import Limit


class Basis(StrEnum):
    """What the figures rest on. All but the first keep them from falling, or leave them out."""

    TRAFFIC = auto()
    NOT_LEARNT = auto()
    WATCHING = auto()
    LATE = auto()
    ROLE_DOWN = auto()
    STORE_DOWN = auto()
    UNSEEN_TRAFFIC = auto()


@dataclass
class RoleAdvice:
    role: Role
    workers: int
    """Those that are up."""
    ranks_per_worker: float
    cache_tokens: int | None
    """On the device of one rank."""
    desired_workers: int | None = None
    needed_workers: float | None = None
    """For the traffic of the moment, before it is rounded and steadied."""
    limit: Limit | None = None
    expected_hit_rate: float | None = None
    correction: float = 1.0


@dataclass
class Advice:
    model: str
    basis: Basis
    roles: list[RoleAdvice]
    text: str = ""
    """The same, in words."""
    window_seconds: float = 0.0
    requests_per_second: float = 0.0
    unserved_per_second: float = 0.0
    working_set_tokens: int = 0
    late_share: float = 0.0
    unreachable_share: float = 0.0
    profile: dict[str, float] | None = None


@dataclass
class SizingReport:
    models: list[Advice]
    ttft_target_seconds: float
    gap_target_seconds: float


_CAVEATS = {
    Basis.NOT_LEARNT: "Too few requests have been timed, so the only advice is to grow if they are late.",
    Basis.WATCHING: "For its first 10 minutes, the router advises only to grow if requests are late.",
    Basis.LATE: "Requests are late or turned away, so no worker should be removed.",
    Basis.ROLE_DOWN: "A role has no worker up, so the traffic is unknown and no worker should be removed.",
    Basis.STORE_DOWN: "Redis is down and other replicas' traffic is unknown, so no worker should be removed.",
    Basis.UNSEEN_TRAFFIC: "Some traffic bypasses the router, so no worker should be removed.",
}
_NOTABLE_UNREACHABLE_SHARE = 0.05


def describe(advice: Advice) -> str:
    sentences = []
    if roles := [_describe_role(each) for each in advice.roles if each.desired_workers]:
        sentences.append(
            f"For {advice.requests_per_second:.3g} requests a second, run {' and '.join(roles)}."
        )
    if advice.basis in _CAVEATS:
        sentences.append(_CAVEATS[advice.basis])
    if advice.unreachable_share > _NOTABLE_UNREACHABLE_SHARE:
        sentences.append(
            f"{advice.unreachable_share:.0%} of prompts are too long for --ttft-target on any fleet."
        )
    return " ".join(sentences)


def _describe_role(each: RoleAdvice) -> str:
    name = "unsplit" if each.role is Role.WORKER else each.role
    plural = "s" * (each.desired_workers != 1)
    limit = f", limited by {each.limit}" if each.limit else ""
    return f"{each.desired_workers} {name} worker{plural} (now {each.workers}{limit})"
