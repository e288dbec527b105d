"""Chooses the fewest prefill and decode pairs that together test every rank."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple

from kvrouter.router.errors import ApiError
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.model_pool import can_serve_whole
from kvrouter.router.workers.worker import Rank, Worker


class RankPair(NamedTuple):
    model: str
    prefill: Rank
    decode: Rank
    """The same as `prefill` if one rank serves the request whole."""

    @property
    def is_whole(self) -> bool:
        return self.prefill is self.decode

    @property
    def ranks(self) -> list[Rank]:
        return [self.prefill] if self.is_whole else [self.prefill, self.decode]


class PairingGroup(NamedTuple):
    """Ranks that the router would pair with each other."""

    model: str
    prefill: list[Rank]
    decode: list[Rank]


def pairing_groups(workers: list[Worker]) -> Iterator[PairingGroup]:
    catalog = Catalog(workers)
    for model in dict.fromkeys(name for worker in workers for name in worker.facts.models or [""]):
        with suppress(ApiError):
            pool = catalog.pool(model)
            for pairing, decode in pool.decode.items():
                if prefill := [rank for rank in pool.prefill if pool.pairing(rank.worker) == pairing]:
                    yield PairingGroup(model, prefill, decode)


def covering_pairs(workers: list[Worker], groups: list[PairingGroup]) -> list[RankPair]:
    pairs: list[RankPair] = []
    covered: set[Rank] = set()
    for group in groups:
        if not covered.issuperset(group.prefill + group.decode):  # A model may have several names.
            turns = range(max(len(group.prefill), len(group.decode)))
            matched = zip(cycle(group.prefill), cycle(group.decode), turns)
            pairs += [RankPair(group.model, prefill, decode) for prefill, decode, _ in matched]
            covered.update(group.prefill + group.decode)
    return pairs + unpaired(workers, covered)


def unpaired(workers: list[Worker], covered: Collection[Rank]) -> list[RankPair]:
    """Each rank that no pair covers, by itself. Never a prefill rank, which a plain request may crash."""
    ranks = (
        rank for worker in filter(can_serve_whole, workers) for rank in worker.ranks if rank not in covered
    )
    return [RankPair(rank.worker.facts.base_model, rank, rank) for rank in ranks]


def retries_with_other_peers(
    groups: list[PairingGroup],
    tried: Collection[RankPair],
    working: Collection[Rank],
    faulty: Collection[Rank],
) -> list[RankPair]:
    """A new pair for each rank whose failure may have been its peer's fault."""
    pairs: list[RankPair] = []
    tried_ranks = {(pair.prefill, pair.decode) for pair in tried}
    decided = {*working, *faulty}
    for group in groups:
        for own, others in ((group.prefill, group.decode), (group.decode, group.prefill)):
            peers = sorted(
                (each for each in others if each not in faulty), key=lambda each: each not in working
            )
            for rank in own:
                options = ((rank, peer) if own is group.prefill else (peer, rank) for peer in peers)
                if rank not in decided and (
                    pair := next((each for each in options if each not in tried_ranks), None)
                ):
                    pairs.append(RankPair(group.model, *pair))
                    decided.update(pair)
    return pairs
