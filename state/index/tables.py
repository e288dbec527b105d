"""The index's tables by key or hash, and bulk work on them.

A dict is resized in one step, which takes about 5 ms for each 100,000 entries. So a table that outgrows
`LARGEST_DICT` is split into many dicts. That makes it slower to use, and it loses the order of its entries.
"""

from collections.abc import Generator, Iterator, MutableMapping, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

LARGEST_DICT = 80_000
_PARTS = 251

Value = TypeVar("Value")


class SplitTable(MutableMapping[int, Value]):
    __slots__ = ("parts", "size")

    def __init__(self) -> None:
        self.parts: list[dict[int, Value]] = [{} for _ in range(_PARTS)]
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.parts)

    def __reversed__(self) -> Iterator[int]:
        return chain.from_iterable(map(reversed, reversed(self.parts)))

    def __contains__(self, key: Any) -> bool:
        return key is not None and key in self.parts[key % _PARTS]

    def __getitem__(self, key: int) -> Value:
        return self.parts[key % _PARTS][key]

    def __setitem__(self, key: int, value: Value) -> None:
        part = self.parts[key % _PARTS]
        self.size += key not in part
        part[key] = value

    def __delitem__(self, key: int) -> None:
        del self.parts[key % _PARTS][key]
        self.size -= 1

    def get(self, key: int, default: Any = None) -> Any:
        return self.parts[key % _PARTS].get(key, default)


Table = dict[int, Value] | SplitTable[Value]


def split(table: Table[Value], step: int) -> Generator[None, None, SplitTable[Value]]:
    """Copies a table, pausing every `step` entries. It must not change meanwhile."""
    copy, keys, values = SplitTable[Value](), iter(table), iter(table.values())
    while some := list(islice(keys, step)):
        add_if_all_new(copy, some, list(islice(values, step)))
        yield
    return copy


def is_too_large(table: Table[Any]) -> bool:
    return type(table) is dict and len(table) > LARGEST_DICT


def add_if_all_new(table: Table[Value], keys: list[int], values: Sequence[Value]) -> bool:
    """Add every key, or none. They are nearly always new, so it is cheaper to undo than to look first."""
    if not isinstance(table, dict):
        return _add_to_parts(table, keys, values)
    size = len(table)
    list(map(table.setdefault, keys, values))
    if len(table) == size + len(keys):
        return True
    while len(table) > size:
        table.popitem()
    return False


def _add_to_parts(table: SplitTable[Value], keys: list[int], values: Sequence[Value]) -> bool:
    parts = table.parts
    for added, key in enumerate(keys):
        if key in (part := parts[key % _PARTS]):
            pop_each(table, keys[:added])
            table.size += added
            return False
        part[key] = values[added]
    table.size += len(keys)
    return True


def pop_each(table: Table[Value], keys: list[int]) -> list[Value]:
    """Remove the keys. Returns the values of those that were there."""
    if isinstance(table, dict):
        return [table.pop(key) for key in keys if key in table]
    parts = table.parts
    values = [part.pop(key) for key in keys if key in (part := parts[key % _PARTS])]
    table.size -= len(values)
    return values


def in_steps(table: Table[Any], step: int) -> Iterator[list[int]]:
    """The keys, a few at a time. If the table changes meanwhile, these include all that it has kept."""
    for part in _parts_of(table):
        keys = list(part)
        for start in range(0, len(keys), step):
            yield keys[start : start + step]


def drain(table: Table[Any], step: int) -> Iterator[None]:
    """Empty a table that is no longer in use, pausing every `step` entries."""
    for part in _parts_of(table):
        while part:
            for _ in range(min(step, len(part))):
                part.popitem()
            yield


def _parts_of(table: Table[Value]) -> list[dict[int, Value]]:
    return [table] if isinstance(table, dict) else table.parts
