"""Whose caches hold a model's conversations between their turns."""

from dataclasses import dataclass, field

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling.conversations.working_set import capacity_of
from kvrouter.router.workers.model_pool import can_serve_whole
from kvrouter.router.workers.roles import prefill_serves_whole
from kvrouter.router.workers.worker import Rank

# Conversations live on the decode side, where they need no transfer, unless it has less than this share of
# the prefill side's cache.
_DECODE_SIDE_SHARE = 0.75


@dataclass(frozen=True, slots=True)
class Homes:
    usual: list[Rank] = field(default_factory=list)
    """The unsplit ranks, and one side of a split fleet. The other side's cache only repeats it."""
    spare: list[Rank] = field(default_factory=list)
    """Prefill ranks that can serve conversations whole, once the decode ranks' caches are full."""
    prefill_ranks: int = 0
    """How many ranks can compute the context of a conversation that is admitted."""


def homes_among(ranks: list[Rank], may_bypass: bool) -> Homes:
    by_role: dict[Role, list[Rank]] = {role: [] for role in Role}
    for rank in filter(capacity_of, ranks):
        by_role[rank.worker.spec.role].append(rank)
    unsplit, prefill = by_role[Role.WORKER], by_role[Role.PREFILL]
    decode = [rank for rank in by_role[Role.DECODE] if may_bypass and can_serve_whole(rank.worker)]
    if sum(map(capacity_of, decode)) < _DECODE_SIDE_SHARE * sum(map(capacity_of, prefill)):
        return Homes(unsplit + prefill, [], len(unsplit + prefill))
    if all(prefill_serves_whole(rank.worker.spec, rank.worker.facts) for rank in prefill):
        return Homes(unsplit + decode, prefill, len(unsplit + decode + prefill))
    return Homes(unsplit + decode, [], len(unsplit + prefill))
