"""Wakes a busy fleet's subscribers together. A batch costs far less while the CPU's caches are warm."""

import asyncio
import time

BEAT_S = 0.025
_WINDOW_S = 1.0
_BATCHES_PER_BEAT = 2
"""With fewer, waiting would gain nothing."""


class PollTicker:
    def __init__(self) -> None:
        self.batches = 0
        """Subscribers count here each one that they take."""
        self._counting_since = time.monotonic()
        self._is_busy = False
        self._waiting: set[asyncio.Event] = set()

    def wake(self, subscriber: asyncio.Event) -> None:
        """At once, or within a beat if many batches have come lately."""
        if self._waiting:
            self._waiting.add(subscriber)
            return
        now = time.monotonic()
        if (counted_s := now - self._counting_since) >= _WINDOW_S:
            self._is_busy = self.batches >= _BATCHES_PER_BEAT * counted_s / BEAT_S
            self.batches, self._counting_since = 0, now
        if self._is_busy:
            self._waiting.add(subscriber)
            asyncio.get_running_loop().call_later(BEAT_S, self._wake_all)
        else:
            subscriber.set()

    def _wake_all(self) -> None:
        while self._waiting:
            self._waiting.pop().set()
