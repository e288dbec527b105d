"""Virtual time: it jumps from one scheduled call to the next."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._order = count()

    def at(self, when: float, call: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        heappush(self._calls, (when, next(self._order), call, arguments))

    def run(self, until: float = math.inf) -> None:
        """Makes the calls in order of time, until none is left or the next is after `until`."""
        calls = self._calls
        while calls and calls[0][0] <= until:
            self.now, _, call, arguments = heappop(calls)
            call(*arguments)
