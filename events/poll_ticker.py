"""Wakes a busy fleet's subscribers together, since batches cost far less CPU when handled back to back."""

import asyncio
import time
from collections.abc import Callable

TICK_S = 0.025
_WINDOW_S = 1.0
_BATCHES_PER_TICK = 2
"""Below this rate, delaying the batches would save nothing."""


class PollTicker:
    def __init__(self, on_tick: Callable[[], None] = lambda: None) -> None:
        self.batches = 0
        """Subscribers add each batch that they receive."""
        self._on_tick = on_tick
        self._counting_since = time.monotonic()
        self._is_busy = False
        self._waiting: set[asyncio.Event] = set()

    def wake(self, subscriber: asyncio.Event) -> None:
        """Set the event now, or at the next tick if the batch rate is high."""
        if self._waiting:
            self._waiting.add(subscriber)
            return
        now = time.monotonic()
        if (counted_s := now - self._counting_since) >= _WINDOW_S:
            self._is_busy = self.batches >= _BATCHES_PER_TICK * counted_s / TICK_S
            self.batches, self._counting_since = 0, now
        # A burst after a quiet time need not wait for the window to end.
        if self._is_busy or self.batches >= _BATCHES_PER_TICK * _WINDOW_S / TICK_S:
            self._waiting.add(subscriber)
            asyncio.get_running_loop().call_later(TICK_S, self._wake_all)
        else:
            subscriber.set()

    def _wake_all(self) -> None:
        self._on_tick()
        while self._waiting:
            self._waiting.pop().set()
