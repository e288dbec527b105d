"""Stores of a model that has only sliding-window layers.

vLLM keeps just the last window of a prompt. Its event has the tokens of every block that the step filled,
and hashes only for those that it keeps, which come last. So a step may have no hash at all, and the next
step's parent is then a hash that was never announced.
"""

from msgspec.structs import replace

from kvrouter.events.types import TOKEN_BYTES, BlockStored
from kvrouter.state.index.keys import chain, root_key
from kvrouter.state.index.rank_index import RankIndex

_LONGEST_CHAIN = 2**20


class WindowStores:
    def __init__(self, index: RankIndex) -> None:
        self._index = index
        self._unhashed_chain: list[int] = []
        """The keys so far of a prompt whose stores have had no hash yet."""

    def hashed_part(self, event: BlockStored) -> tuple[list[int] | None, BlockStored]:
        """The ancestors' keys, if the parent hash does not give them, and the event cut to its hashes."""
        index = self._index
        cut = len(event.tokens) - len(event.hashes) * event.block_size * TOKEN_BYTES
        parent = None if event.parent is None else index.blocks.parent_key(event.parent)
        is_placed = event.parent is None or parent is not None
        is_generated = not event.hashes and cut == event.block_size * TOKEN_BYTES
        if is_generated or (is_placed and not cut):
            return None, event
        hashed = replace(event, tokens=event.tokens[cut:])
        if is_placed:
            keys = [] if parent is None else list(index.tree.lineage(parent))[::-1]
        else:
            # Only one prompt at a time is left half prefilled, and it goes first in the next step.
            keys, self._unhashed_chain = self._unhashed_chain, []
            if found := hashed.hashes and index.provisional.find_ancestors(hashed, index.tree):
                return found, hashed
            if not keys:
                return None, hashed
        keys += chain(keys[-1] if keys else _root_of(event, index), event.tokens[:cut], event.block_size)
        if not event.hashes and len(keys) <= _LONGEST_CHAIN:
            self._unhashed_chain = keys
        return keys, hashed


def _root_of(event: BlockStored, index: RankIndex) -> int:
    """A salt is announced only with a prompt's first block, so it is taken from the prompt that we sent."""
    prompt = index.provisional.find_by_prefix(event)
    return root_key(event.adapter, event.salt) if prompt is None else prompt.root
