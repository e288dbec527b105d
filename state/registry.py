"""What operators have set through the admin API, as named values of which the latest write wins."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

_KEPT_DELETIONS = 1024


class RegistryValue(Struct, frozen=True):
    time: int
    """Unix milliseconds."""
    value: Any
    """None marks a deletion. It is kept, since a missing name may only mean that Redis was emptied."""


class Registry:
    def __init__(self) -> None:
        self.settings: dict[str, RegistryValue] = {}
        self.on_merge: Callable[[bool], None] = lambda is_first: None
        """Called after the first read of the store, and after each later read that changed something."""
        self.has_merged = False

    def value(self, name: str) -> Any:
        return self.settings[name].value if name in self.settings else None

    def set_at(self, name: str) -> int:
        """When the name got its value, or 0 if it has none."""
        return 0 if self.value(name) is None else self.settings[name].time

    def set(self, name: str, value: Any) -> None:
        # Later than what it replaces, even if another replica's clock runs ahead of ours.
        earliest = self.settings[name].time + 1 if name in self.settings else 0
        self.settings[name] = RegistryValue(max(earliest, time.time_ns() // 10**6), value)
        self._prune()

    def merge(self, stored: Mapping[str, RegistryValue]) -> None:
        before = dict(self.settings)
        for name, setting in stored.items():
            if name not in before or setting.time >= before[name].time:
                self.settings[name] = setting
        self._prune()
        is_first, self.has_merged = not self.has_merged, True
        if is_first or self.settings != before:
            self.on_merge(is_first)

    def _prune(self) -> None:
        deletions = sorted((each.time, name) for name, each in self.settings.items() if each.value is None)
        for _, name in deletions[:-_KEPT_DELETIONS]:
            del self.settings[name]
