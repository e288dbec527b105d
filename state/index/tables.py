"""The index's tables by key or hash, and bulk work on them.

A dict is resized in one step, which takes about 5 ms for each 100,000 entries. So a table that outgrows
`LARGEST_DICT` is split into many dicts. That makes it slower to use, and it loses the order of its entries.
"""

from collections.abc import Generator, Iterator, MutableMapping, Sequence
from itertools import chain, islice, repeat
from operator import contains, itemgetter, mod, setitem
from typing import Any, TypeVar

LARGEST_DICT = 80_000
_PARTS = 61

Value = TypeVar("Value")


class SplitTable(MutableMapping[int, Value]):
    __slots__ = ("parts",)

    def __init__(self) -> None:
        self.parts: list[dict[int, Value]] = [{} for _ in range(_PARTS)]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.parts)

    def __reversed__(self) -> Iterator[int]:
        return chain.from_iterable(map(reversed, reversed(self.parts)))

    def __contains__(self, key: Any) -> bool:
        return key in self.parts[key % _PARTS]

    def __getitem__(self, key: int) -> Value:
        return self.parts[key % _PARTS][key]

    def __setitem__(self, key: int, value: Value) -> None:
        self.parts[key % _PARTS][key] = value

    def __delitem__(self, key: int) -> None:
        del self.parts[key % _PARTS][key]

    def get(self, key: int, default: Any = None) -> Any:
        return self.parts[key % _PARTS].get(key, default)

    def pop(self, key: int, *default: Any) -> Any:
        return self.parts[key % _PARTS].pop(key, *default)


Table = dict[int, Value] | SplitTable[Value]


def dicts_for(table: Table[Value], keys: list[int]) -> Iterator[dict[int, Value]]:
    """The dict that each key belongs in. It spares bulk work a Python call for each key."""
    if type(table) is dict:
        return repeat(table)
    return map(_parts_of(table).__getitem__, map(mod, keys, repeat(_PARTS)))


def is_too_large(table: Table[Any]) -> bool:
    return type(table) is dict and len(table) > LARGEST_DICT


def split(table: Table[Value], step: int) -> Generator[None, None, SplitTable[Value]]:
    """Copies a table, pausing every `step` entries. It must not change meanwhile."""
    copy, keys, values = SplitTable[Value](), iter(table), iter(table.values())
    while some := list(islice(keys, step)):
        set_each(copy, some, list(islice(values, step)))
        yield
    return copy


def add_if_all_new(table: Table[Value], keys: list[int], values: Sequence[Value]) -> bool:
    """Add every key, or none."""
    size = len(table)
    # Looking first is quicker than undoing, for the same reason as `prefetch`.
    if type(table) is dict:
        if not table.keys().isdisjoint(keys):
            return False
        set_each(table, keys, values)
    else:
        parts = list(dicts_for(table, keys))
        if any(map(contains, parts, keys)):
            return False
        list(map(setitem, parts, keys, values))
    if len(table) == size + len(keys):
        return True
    pop_each(table, keys)  # One of them came twice.
    return False


def set_each(table: Table[Value], keys: list[int], values: Sequence[Value]) -> None:
    if type(table) is dict:
        table.update(zip(keys, values, strict=False))
    else:
        list(map(setitem, dicts_for(table, keys), keys, values))


def get_each(table: Table[Value], keys: list[int]) -> Iterator[Value | None]:
    return map(table.get, keys) if type(table) is dict else map(dict.get, dicts_for(table, keys), keys)


def prefetch(table: Table[Any], keys: list[int]) -> None:
    """Bring entries into the CPU's cache. So tight a loop waits for several cache misses at once."""
    if type(table) is dict and len(keys) > 1:
        try:  # noqa: SIM105
            itemgetter(*keys)(table)
        except KeyError:
            pass


def pop_each(table: Table[Value], keys: list[int]) -> list[Value | None]:
    prefetch(table, keys)
    return list(map(dict.pop, dicts_for(table, keys), keys, repeat(None)))


def in_steps(table: Table[Any], step: int) -> Iterator[list[int]]:
    """The keys, a few at a time. If the table changes meanwhile, these include all that it has kept."""
    for part in _parts_of(table):
        keys = list(part)
        for start in range(0, len(keys), step):
            yield keys[start : start + step]


def drain(table: Table[Any], step: int) -> Iterator[None]:
    """Empty a table, pausing every `step` entries."""
    for part in _parts_of(table):
        while part:
            for _ in range(min(step, len(part))):
                part.popitem()
            yield


def _parts_of(table: Table[Value]) -> list[dict[int, Value]]:
    return [table] if isinstance(table, dict) else table.parts
