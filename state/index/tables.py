"""Bulk work on the index's large dicts."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")


def add_if_all_new(table: dict[int, Value], keys: list[int], values: Sequence[Value]) -> bool:
    """Add every key, or none. They are nearly always new, so it is cheaper to undo than to look first."""
    size = len(table)
    list(map(table.setdefault, keys, values))
    if len(table) == size + len(keys):
        return True
    while len(table) > size:
        table.popitem()
    return False


def drain(table: dict[int, Any], step: int) -> Iterator[None]:
    """Empty a table, pausing every `step` entries."""
    while table:
        for _ in range(min(step, len(table))):
            table.popitem()
        yield
