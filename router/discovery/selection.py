"""Decides which pods become workers. The order of events plays no part, so all replicas agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile

from kvrouter.router.config.worker_spec import MAX_WORKERS, Role, WorkerSpec
from kvrouter.router.discovery.pods import GroupMember, Pod
from kvrouter.router.discovery.reconciler import Definition
from kvrouter.router.discovery.status import PodSkipReason, SkippedPod


def select(
    matched: Mapping[Role, Iterable[Pod]], configured: Sequence[WorkerSpec], pooled: Iterable[Pod] = ()
) -> tuple[list[Definition], list[SkippedPod]]:
    """A selector that matches a pod of the pool has the last word on it."""
    matches: dict[str, dict[Role, Pod]] = {}
    for role, pods in matched.items():
        for pod in pods:
            matches.setdefault(pod.uid, {})[role] = pod
    found = {pod.uid: pod for pod in pooled}
    found |= {pod.uid: pod for by_role in matches.values() for pod in by_role.values()}
    members = [(pod, pod.member) for pod in found.values() if pod.member]
    groups: dict[str, dict[int, str]] = {}
    for _, member in sorted(members, key=lambda each: (each[0].created_at, each[0].uid)):
        groups.setdefault(member.group, {})[member.index] = member.host

    usable: list[tuple[Pod, WorkerSpec]] = []
    skipped: list[SkippedPod] = []
    for pod in found.values():
        if len(matches.get(pod.uid, ())) > 1:
            roles = " and ".join(matches[pod.uid])
            skipped.append(
                SkippedPod(pod.name, PodSkipReason.TWO_SELECTORS, f"it matches the {roles} selectors")
            )
        elif pod.problem:
            skipped.append(SkippedPod(pod.name, *pod.problem))
        else:
            hosts = _group_hosts(pod.member, groups)
            usable += [(pod, replace(spec, group_hosts=hosts)) for spec in pod.specs]

    # Of the pods that claim one address or name, the first in order of precedence keeps it.
    for reason, claim_of, precedence in (
        (PodSkipReason.ADDRESS_TAKEN, _url, _address_precedence),
        (PodSkipReason.NAME_TAKEN, _name, _name_precedence),
    ):
        owners = {claim_of(spec): spec for spec in configured}
        claimants, usable = sorted(usable, key=lambda each: precedence(*each)), []
        for pod, spec in claimants:
            if (owner := owners.setdefault(claim_of(spec), spec)) is spec:
                usable.append((pod, spec))
            else:
                skipped.append(
                    SkippedPod(pod.name, reason, f"{claim_of(spec)} belongs to {owner.defined_in}")
                )

    room = max(0, MAX_WORKERS - len(configured))
    full = f"a fleet holds at most {MAX_WORKERS} workers"
    skipped += [SkippedPod(pod.name, PodSkipReason.FLEET_FULL, full) for pod, _ in usable[room:]]
    chosen = [Definition(spec, pod.is_ready, pod.drain_deadline) for pod, spec in usable[:room]]
    return chosen, sorted(skipped, key=lambda each: each.pod)


def _group_hosts(member: GroupMember | None, groups: dict[str, dict[int, str]]) -> tuple[str, ...]:
    """For a group's leader, the hosts of its other pods in order, up to the first that has no IP yet."""
    if member is None or member.index:
        return ()
    hosts = groups[member.group]
    return tuple(hosts[index] for index in takewhile(hosts.__contains__, count(1)))


def _url(spec: WorkerSpec) -> str:
    return spec.address.url


def _name(spec: WorkerSpec) -> str:
    return f"the name '{spec.id}'"


def _address_precedence(pod: Pod, spec: WorkerSpec) -> tuple[object, ...]:
    # A pod's IP goes to a newer pod once it is free. A node's port stays with the pod that had it first.
    age_order = pod.created_at if pod.uses_host_network else -pod.created_at
    return pod.is_terminating, not pod.is_ready, age_order, pod.uid


def _name_precedence(pod: Pod, spec: WorkerSpec) -> tuple[object, ...]:
    return pod.is_terminating, spec.id != pod.name, pod.created_at, pod.uid
