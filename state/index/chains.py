"""The key chains of some prompts, joined where they begin alike. No step takes time for each block."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Run:
    """The stretch `keys[start:end]`, which the same chains all pass through."""

    keys: list[int]
    start: int
    end: int
    parent: "Run | None"
    chains: int = 0
    children: dict[int, "Run"] = field(default_factory=dict)

    def shared_end(self, keys: list[int], limit: int) -> int:
        """Where `keys` parts from it. Equal keys have equal ancestors, so a binary search will do."""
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
        self._root = Run([], 0, 0, None)

    def depth(self, keys: list[int], limit: int) -> int:
        """How many leading keys, at most `limit`, some chain has."""
        run, depth = self._root, 0
        while depth == run.end < limit and (child := run.children.get(keys[depth])):
            run, depth = child, child.shared_end(keys, limit)
        return depth

    def add(self, keys: list[int]) -> Run:
        """Returns what `remove` takes."""
        run = self._root
        while run.end < len(keys):
            child = run.children.get(keys[run.end])
            if child is None:
                child = run.children[keys[run.end]] = Run(keys, run.end, len(keys), run)
                self.distinct_keys += child.end - child.start
            elif (end := child.shared_end(keys, len(keys))) < child.end:
                # The lower part stays the same object, since a chain may end in it.
                upper = Run(child.keys, child.start, end, run, child.chains, {child.keys[end]: child})
                child.start, child.parent = end, upper
                child = run.children[keys[run.end]] = upper
            child.chains += 1
            run = child
        return run

    def remove(self, run: Run) -> None:
        while (parent := run.parent) is not None:
            run.chains -= 1
            if not run.chains:
                del parent.children[run.keys[run.start]]
                self.distinct_keys -= run.end - run.start
            elif len(run.children) == 1:
                [child] = run.children.values()
                if child.chains == run.chains:  # Nothing parts or ends here any more.
                    child.start, child.parent = run.start, parent
                    parent.children[run.keys[run.start]] = child
            run = parent
