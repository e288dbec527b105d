"""Chooses the fewest pairs that cover every rank. No I/O here."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple

from kvrouter.router.errors import ApiError
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.model_pool import can_serve_whole
from kvrouter.router.workers.worker import Rank, Worker


class Route(NamedTuple):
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


class Group(NamedTuple):
    """Ranks that the router would pair with each other."""

    model: str
    prefill: list[Rank]
    decode: list[Rank]


def groups_of(workers: list[Worker]) -> Iterator[Group]:
    catalog = Catalog(workers)
    for model in dict.fromkeys(name for worker in workers for name in worker.facts.models or [""]):
        with suppress(ApiError):
            pool = catalog.pool(model)
            for pairing, decode in pool.decode.items():
                if prefill := [rank for rank in pool.prefill if pool.pairing(rank.worker) == pairing]:
                    yield Group(model, prefill, decode)


def covering(workers: list[Worker], groups: list[Group]) -> list[Route]:
    routes: list[Route] = []
    covered: set[Rank] = set()
    for group in groups:
        if not covered.issuperset(group.prefill + group.decode):  # A model may have several names.
            turns = range(max(len(group.prefill), len(group.decode)))
            pairs = zip(cycle(group.prefill), cycle(group.decode), turns)
            routes += [Route(group.model, prefill, decode) for prefill, decode, _ in pairs]
            covered.update(group.prefill + group.decode)
    return routes + alone(workers, covered)


def alone(workers: list[Worker], covered: Collection[Rank]) -> list[Route]:
    """Never a prefill worker, since a plain request kills one that runs LMCache."""
    ranks = (
        rank for worker in filter(can_serve_whole, workers) for rank in worker.ranks if rank not in covered
    )
    return [Route(rank.worker.facts.base_model, rank, rank) for rank in ranks]


def second_chances(
    groups: list[Group], tried: Collection[Route], sound: Collection[Rank], faulty: Collection[Rank]
) -> list[Route]:
    """Another peer for each rank that may only have failed through the one that it had."""
    routes: list[Route] = []
    had = {(route.prefill, route.decode) for route in tried}
    settled = {*sound, *faulty}
    for group in groups:
        for own, others in ((group.prefill, group.decode), (group.decode, group.prefill)):
            peers = sorted(
                (each for each in others if each not in faulty), key=lambda each: each not in sound
            )
            for rank in own:
                pairs = ((rank, peer) if own is group.prefill else (peer, rank) for peer in peers)
                if rank not in settled and (pair := next((each for each in pairs if each not in had), None)):
                    routes.append(Route(group.model, *pair))
                    settled.update(pair)
    return routes
