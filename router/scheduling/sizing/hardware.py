"""What a role's workers are like, and so what more of them would be like."""

from collections.abc import Iterable
from statistics import fmean

from kvrouter.router.scheduling.conversations.working_set import capacity_of
from kvrouter.router.scheduling.sizing.needs import Present
from kvrouter.router.scheduling.sizing.queueing import Cache
from kvrouter.router.workers.roles import takes_plain_requests
from kvrouter.router.workers.worker import Rank, Worker

# Traffic that bypasses the router counts if it holds this share of the active blocks, and of the caches.
_UNSEEN_SHARE = 0.3
_UNSEEN_SHARE_OF_CACHE = 0.02


def ranks_of(workers: Iterable[Worker]) -> list[Rank]:
    return [rank for worker in workers for rank in worker.ranks]


def present_in(workers: list[Worker]) -> Present:
    ranks = ranks_of(workers)
    devices = {rank: tokens for rank in ranks if (tokens := rank.state.index.capacity_tokens)}
    serves_whole = all(takes_plain_requests(each.spec, each.facts) for each in workers)
    if not devices:
        return Present(len(ranks) or 1, Cache(), serves_whole)
    # Only events show the size of a lower tier, so a new worker's is taken to be like the fullest.
    lower = [tokens for rank, device in devices.items() if (tokens := capacity_of(rank)) > device]
    device = fmean(devices.values())
    return Present(len(ranks), Cache(device, max([device, *lower])), serves_whole)


def has_unseen_traffic(ranks: list[Rank]) -> bool:
    unseen = active = capacity = 0
    for state in (rank.state for rank in ranks):
        unseen += state.load.unseen_blocks * state.index.block_size
        active += state.load.active_blocks * state.index.block_size
        capacity += state.index.capacity_tokens or 0
    return unseen > max(_UNSEEN_SHARE * active, _UNSEEN_SHARE_OF_CACHE * capacity)
