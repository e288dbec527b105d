"""Where SGLang's radix tree behaves differently from vLLM's pool."""

from itertools import pairwise

from kvrouter.simulator.core.changes import Removed
from kvrouter.simulator.core.pool import BlockPool
from kvrouter.simulator.core.sequence import Block, Sequence


class RadixPool(BlockPool):
    """Equal blocks are merged, and a tree node is evicted whole.

    A node is a run of blocks. It ends wherever a match or an insertion has ended.
    """

    # SGLang evicts for one page more than a prefill needs.
    _SPARE_BLOCKS = 1

    def _reuse(self, sequence: Sequence, hits: list[Block]) -> None:
        super()._reuse(sequence, hits)
        if hits:
            self._split_after(hits[-1])

    def _insert(self, sequence: Sequence, first: int, end: int) -> None:
        blocks = sequence.blocks
        while first < end and (copies := self._copies.get(sequence.digests[first])):
            self._drop(blocks[first])
            blocks[first] = copies[0]
            self._hold(copies[0])
            first += 1
        if first:
            self._split_after(blocks[first - 1])
        if first < end:
            for earlier, later in pairwise(blocks[first:end]):
                earlier.following, later.previous = later, earlier
            super()._insert(sequence, first, end)

    def _split_after(self, block: Block) -> None:
        """Split a node here. As in SGLang, the second half counts as just used, although it did not match."""
        rest = []
        following, block.following = block.following, None
        while following:
            rest.append(following)
            following = following.following
        if rest:
            rest[0].previous = None
        for idle in reversed(rest):
            if idle in self._evictable:
                self._evictable.move_to_end(idle)

    def _evict(self, oldest: Block) -> None:
        node = [oldest]
        while previous := node[-1].previous:
            node.append(previous)
        digests = [self._forget(block) for block in reversed(node)]
        if self.changes and isinstance(self.changes[-1], Removed) and self.changes[-1].tier == "device":
            self.changes[-1].digests.extend(digests)
        else:
            self.changes.append(Removed(digests))
