"""Divides conversations between sides by weight: between an alias's models, or a model's workers."""

import math
from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Rank, Worker

_MAX_CACHED_POOLS = 256


def by_preference(conversation: int, weights: Mapping[str, float]) -> list[str]:
    """The sides in this conversation's order. Each is first for its weight's part of all conversations.

    This is weighted rendezvous hashing. A side's score depends on no other side, so raising one weight moves
    conversations only to that side, and removing a side moves only its own.
    """

    def score(side: str) -> float:
        draw = ((xxh3_64_intdigest(side.encode(), conversation) >> 12) + 0.5) / 2**52
        return weights[side] / math.log(draw)

    return sorted(weights, key=score)


class WorkerSides:
    """A pool's workers of equal weight are one side, within which the policy chooses as usual."""

    def __init__(self, pool: ModelPool) -> None:
        usable = {*pool.unsplit, *pool.prefill, *pool.standalone}.union(*pool.decode.values())
        # A conversation has a side for each leg. Equal weights on both legs give it matching sides.
        self._legs = [
            _Leg([each for each in pool.members if (each.spec.role is Role.DECODE) is decodes], usable)
            for decodes in (False, True)
        ]
        self._pools: dict[tuple[str, ...], ModelPool] = {}

    def narrow(self, pool: ModelPool, conversation: int, can_split: bool) -> ModelPool:
        """The conversation's part of the pool. All of it, if that part could not serve in the same way."""
        sides = tuple(leg.side_of(conversation) for leg in self._legs)
        if (part := self._pools.get(sides)) is None:
            kept = {rank for leg, side in zip(self._legs, sides, strict=True) for rank in leg.ranks[side]}
            part = pool.without([rank for each in pool.members for rank in each.ranks if rank not in kept])
            if len(self._pools) < _MAX_CACHED_POOLS:
                self._pools[sides] = part
        return part if part.serves(can_split) and part.is_decode_alone == pool.is_decode_alone else pool


class _Leg:
    def __init__(self, workers: list[Worker], usable: set[Rank]) -> None:
        # A side is named by its place, so that it keeps its conversations when its weight or its pods change.
        others = sorted({each.weight for each in workers} - {1.0})
        names = {1.0: ""} | {weight: str(place) for place, weight in enumerate(others)}
        self.ranks: dict[str, list[Rank]] = {"": []}
        self._weights: dict[str, float] = {}
        for worker in workers:
            if ranks := [rank for rank in worker.ranks if rank in usable]:
                side = names[worker.weight]
                self.ranks.setdefault(side, []).extend(ranks)
                self._weights[side] = self._weights.get(side, 0.0) + worker.weight

    def side_of(self, conversation: int) -> str:
        return by_preference(conversation, self._weights)[0] if self._weights else ""


def sides_of(pool: ModelPool) -> WorkerSides | None:
    """None if no worker has a weight."""
    return WorkerSides(pool) if any(each.weight != 1 for each in pool.members) else None
