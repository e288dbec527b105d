"""Pages through a rank's blocks for the admin API, by ascending engine hash."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import nsmallest

from kvrouter.events.types import Tier
from kvrouter.state.index.tables import in_steps
from kvrouter.state.rank import RankState

_STEP_BLOCKS = 4096


@dataclass(frozen=True)
class BlockInfo:
    hash: int
    tiers: list[Tier]
    active: bool


def scan_blocks(
    state: RankState, page: list[BlockInfo], limit: int, after: int, tier: Tier | None, active: bool | None
) -> Iterator[None]:
    """Append to `page` the first `limit` matching blocks whose hash is above `after`, in short steps.

    Hash order makes a cursor survive stores and removals between pages.
    """
    blocks = state.index.blocks

    def is_active(engine_hash: int) -> bool:
        return engine_hash in blocks.device and state.load.ledger.is_active(
            engine_hash, blocks.device[engine_hash]
        )

    lowest: list[int] = []
    for scanned in [tier] if tier else Tier:
        for hashes in in_steps(blocks.tiers[scanned].keys, _STEP_BLOCKS):
            ceiling = lowest[-1] if len(lowest) == limit else 2**64
            found = [each for each in hashes if after < each < ceiling]
            if active is not None:
                found = [each for each in found if is_active(each) == active]
            lowest = nsmallest(limit, {*lowest, *found})
            yield
    for engine_hash in lowest:
        tiers = [name for name, table in blocks.tiers.items() if engine_hash in table.keys]
        page.append(BlockInfo(engine_hash, tiers, is_active(engine_hash)))
