"""Gathers events of one block each into larger changes.

A generated block has an event of its own, and so has the block that made room for it. SGLang before 0.5.19
sends a prompt in that way too. Applied alone, each would cost as much as several blocks of a long event.
"""

from collections.abc import Iterator

from kvrouter.events.types import DEVICE, BlockRemoved, BlockStored, Event
from kvrouter.state.index.changes import STEP_BLOCKS, Extended, Removed, Stored
from kvrouter.state.index.keys import chain
from kvrouter.state.index.rank_index import RankIndex
from kvrouter.state.index.tables import Table

_MOST_EVENTS = STEP_BLOCKS // 4


def gather(events: list[Event], start: int, index: RankIndex) -> list[Removed | Extended | Stored]:
    """Changes for the one-block events from `start` on, with one hash for each event. There may be none.

    It takes removals, then the next block of any number of chains, then further blocks of the last of those.
    It stops at an event that would mean something else in that order.
    """
    geometry, device, lower = index.geometry, index.blocks.device, index.blocks.lower_tables()
    block_size, group = index.block_size, geometry.group
    evicted: dict[int, None] = {}
    stored: dict[int, None] = {}
    children: dict[int, int] = {}  # The new keys, by their parents'.
    further: list[bytes] = []
    for at in range(start, min(len(events), start + _MOST_EVENTS)):
        event = events[at]
        if type(event) is not BlockStored and type(event) is not BlockRemoved:
            break
        if len(event.hashes) != 1 or event.tier is not DEVICE or event.group != group:
            break
        [engine_hash] = event.hashes
        if isinstance(event, BlockRemoved):
            if (key := device.get(engine_hash)) is None or key in children or engine_hash in evicted:
                break
            evicted[engine_hash] = None
            continue
        if event.window or event.media or event.block_size != block_size or event.parent is None:
            break
        if engine_hash in device or engine_hash in stored or (lower and _is_in(lower, engine_hash)):
            break
        if (parent := device.get(event.parent)) is None:
            if event.parent != next(reversed(stored), None):
                break
            further.append(event.tokens)
        elif further or parent in children or event.parent in evicted:
            break
        else:
            [children[parent]] = chain(parent, event.tokens, block_size)
        stored[engine_hash] = None
    removals = [Removed(DEVICE, list(evicted))] if evicted else []
    return [*removals, *_stores(list(stored), children, further, block_size)]


def _stores(
    hashes: list[int], children: dict[int, int], further: list[bytes], block_size: int
) -> Iterator[Extended | Stored]:
    if keys := list(children.values()):
        yield Extended(list(children), hashes[: len(keys)], keys)
    if further:
        yield Stored(DEVICE, keys[-1], hashes[len(keys) :], chain(keys[-1], b"".join(further), block_size))


def _is_in(tables: list[Table[int | None]], engine_hash: int) -> bool:
    return any(engine_hash in table for table in tables)
