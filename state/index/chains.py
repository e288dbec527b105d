"""A radix tree over some prompts' keys. Operations cost time per branch point, not per block."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class ChainSegment:
    """A node of the tree: `keys[start:end]`, which the same chains all pass through."""

    keys: list[int]
    start: int
    end: int
    parent: "ChainSegment | None"
    chains: int = 0
    children: dict[int, "ChainSegment"] = field(default_factory=dict)
    owners: int = 0
    """Where the chains are of several ranks, a bit for each rank that has one through here."""

    def shared_end(self, keys: list[int], limit: int) -> int:
        """Where `keys` diverges from the segment. Equal keys have equal ancestors, so it bisects."""
        low, high = self.start + 1, min(self.end, limit)
        if self.keys[high - 1] == keys[high - 1]:
            return high
        while low < high:
            middle = (low + high) >> 1
            if self.keys[middle] == keys[middle]:
                low = middle + 1
            else:
                high = middle
        return low


class Chains:
    def __init__(self) -> None:
        self.distinct_keys = 0
        self._root = ChainSegment([], 0, 0, None)

    def depth(self, keys: list[int], limit: int) -> int:
        """How many leading keys, at most `limit`, some chain has."""
        segment, depth = self._root, 0
        while depth == segment.end < limit and (child := segment.children.get(keys[depth])):
            segment, depth = child, child.shared_end(keys, limit)
        return depth

    def owners(self, keys: list[int], depth: int) -> int:
        """Of the chains that have the first `depth` keys, which is at least 1."""
        segment = self._root
        while child := segment.children.get(keys[segment.end]):
            if (end := child.shared_end(keys, depth)) == depth:
                return child.owners
            if end < child.end:
                break
            segment = child
        return 0

    def unshared(self, segment: ChainSegment) -> int:
        """How many keys only the chain that ends in this segment has."""
        return segment.end - segment.start if segment.chains == 1 else 0

    def add(self, keys: list[int], owner: int = 0) -> ChainSegment:
        """Returns the chain's last segment, which is the handle for `remove`."""
        segment = self._root
        while segment.end < len(keys):
            child = segment.children.get(keys[segment.end])
            if child is None:
                child = segment.children[keys[segment.end]] = ChainSegment(
                    keys, segment.end, len(keys), segment
                )
                self.distinct_keys += child.end - child.start
            elif (end := child.shared_end(keys, len(keys))) < child.end:
                # The lower part stays the same object, since a chain may end in it.
                upper = ChainSegment(
                    child.keys,
                    child.start,
                    end,
                    segment,
                    child.chains,
                    {child.keys[end]: child},
                    child.owners,
                )
                child.start, child.parent = end, upper
                child = segment.children[keys[segment.end]] = upper
            child.chains += 1
            child.owners |= owner
            segment = child
        return segment

    def remove(self, segment: ChainSegment, owner: int = 0, kept: int = 0) -> None:
        """The owner's other chains have `kept` of this one's keys."""
        while (parent := segment.parent) is not None:
            if owner and segment.start >= kept:
                segment.owners &= ~owner
            segment.chains -= 1
            if not segment.chains:
                del parent.children[segment.keys[segment.start]]
                self.distinct_keys -= segment.end - segment.start
            elif len(segment.children) == 1:
                [child] = segment.children.values()
                if child.chains == segment.chains:  # No chain branches or ends here any more.
                    child.start, child.parent = segment.start, parent
                    parent.children[segment.keys[segment.start]] = child
            segment = parent
