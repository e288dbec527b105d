"""Where SGLang's radix tree behaves differently from vLLM's pool."""

from simulator.core.changes import Removed
from simulator.core.pool import BlockPool
from simulator.core.sequence import Block, Sequence


class RadixPool(BlockPool):
    """Equal blocks are merged, and a tree node is evicted whole.

    A node is a run of blocks. One ends wherever a match or an insertion has ended.
    """

    def _reuse(self, sequence: Sequence, hits: list[Block]) -> None:
        super()._reuse(sequence, hits)
        if hits:
            hits[-1].ends_node = True

    def _insert(self, sequence: Sequence, first: int, end: int) -> None:
        blocks = sequence.blocks
        while first < end and (copies := self._copies.get(sequence.digests[first])):
            self._drop(blocks[first])
            blocks[first] = copies[0]
            self._hold(copies[0])
            first += 1
        if first:
            blocks[first - 1].ends_node = True
        if first < end:
            for index in range(max(first, 1), end):
                blocks[index].parent = blocks[index - 1]
            blocks[end - 1].ends_node = True
            super()._insert(sequence, first, end)

    def _evict(self, oldest: Block) -> None:
        node = [oldest]
        while (parent := node[-1].parent) and not parent.ends_node:
            node.append(parent)
        digests = [self._forget(block) for block in reversed(node)]
        if self.changes and isinstance(self.changes[-1], Removed):
            self.changes[-1].digests.extend(digests)
        else:
            self.changes.append(Removed(digests))
