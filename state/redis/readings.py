"""Carries readings between processes, many in one hint on the bus."""

import time
from collections.abc import Callable

import msgspec

from kvrouter.state.readings import Reading, Readings
from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.context import HintKind, StoreContext

_MAX_AGE_S = 1.0
_DECODER = msgspec.json.Decoder(tuple[str, list[Reading]])


class RedisReadings(Readings):
    def __init__(self, context: StoreContext, is_bus_current: Callable[[], bool]) -> None:
        super().__init__(context.replica)
        self._context = context
        self._is_bus_current = is_bus_current
        self._pending: dict[str, tuple[float, Reading]] = {}

    @property
    def is_current(self) -> bool:
        return self._is_bus_current()

    def post(self, reading: Reading, asked_at: float) -> None:
        if self._context.has_peers():
            self._pending[reading.worker] = asked_at, reading

    def flush(self) -> None:
        pending, self._pending = self._pending.values(), {}
        oldest = time.monotonic() - _MAX_AGE_S
        readings = [reading for asked_at, reading in pending if asked_at > oldest]
        if readings and self.is_current:
            detail = msgspec.json.encode((self.process, readings)).decode()
            self._context.hint((HintKind.READINGS, None, detail))

    def take(self, detail: str) -> None:
        if not self.is_current:
            return
        try:
            sender, readings = _DECODER.decode(detail)
        except msgspec.DecodeError:
            self._context.report(StoreProblem.DAMAGED_RECORD)
            return
        for reading in readings:
            if listener := self.listeners.get(reading.worker):
                listener(sender, reading)
