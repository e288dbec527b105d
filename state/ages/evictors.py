"""For the first key of each run with evicted blocks, the rank that last evicted some."""

from typing import Generic, TypeVar

from kvrouter.state.index.tables import SplitTable, Table, get_each

# A whole fleet shares the table, and it is split in one step, so that is done while it is small.
_LARGEST_DICT = 10_000

Owner = TypeVar("Owner")


class Evictors(Generic[Owner]):
    def __init__(self) -> None:
        self.table: Table[Owner] = {}

    def __bool__(self) -> bool:
        return type(self.table) is not dict or bool(self.table)

    def note(self, key: int, owner: Owner) -> None:
        table = self.table
        table[key] = owner
        if isinstance(table, dict) and len(table) > _LARGEST_DICT:
            self.table = SplitTable()
            self.table.update(table)

    def forget(self, key: int, owner: Owner) -> None:
        if self.table.get(key) is owner:
            del self.table[key]

    def of_deepest(self, keys: list[int]) -> Owner | None:
        return next(filter(None, get_each(self.table, keys[::-1])), None)
