"""Runs the dispatcher on the event loop, so that a request can await its booking."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from kvrouter.router.errors import ApiError
from kvrouter.router.scheduling.booking import Booking, RequestShape
from kvrouter.router.scheduling.dispatcher import Dispatcher
from kvrouter.router.scheduling.queue import HeldRequest
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.state.load.bulletin import Board, ShareUse

log = logging.getLogger(__name__)

# A long queue must not starve the streams, so each dispatch pass is followed by a pause of twice its length.
_PAUSE_PER_PASS = 2
_MAX_PAUSE_S = 0.02
_RETRY_AFTER_FAILURE_S = 1.0


class AdmissionQueue:
    def __init__(self, scheduler: Scheduler, shed: bool, shares: Board[ShareUse] | None = None) -> None:
        self.dispatcher = Dispatcher(scheduler, shed, lambda: self._schedule_pass(0.0), shares)
        self.held: set[HeldRequest] = set()
        self.on_turned_away: Callable[[RequestShape, ModelPool, float], None] = lambda shape, pool, now: None
        """Called when a request is shed, or its client leaves while it is held."""
        self._timer: asyncio.Handle | None = None
        self._next_pass_at = math.inf
        self._paused_until = 0.0

    async def book(self, shape: RequestShape, find_pool: Callable[[], ModelPool]) -> Booking:
        """Raises ApiError if the request is shed, or its model can no longer be served."""
        try:
            result = self.dispatcher.submit(shape, find_pool, time.monotonic())
        except ApiError as error:
            if error.status == 429:
                self.on_turned_away(shape, find_pool(), time.monotonic())
            raise
        return await self._wait(result) if isinstance(result, HeldRequest) else result

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _wait(self, request: HeldRequest) -> Booking:
        # Unlike a future, a queue keeps a booking that arrives just as the client leaves. We must release it.
        results: asyncio.Queue[Booking | ApiError] = asyncio.Queue(1)
        request.on_result = results.put_nowait
        self.held.add(request)
        try:
            result = await results.get()
        except asyncio.CancelledError:
            now = time.monotonic()
            self.dispatcher.withdraw(request, now)
            if results.empty():
                self.on_turned_away(request.shape, request.pool, now)
            elif isinstance(unused := results.get_nowait(), Booking):
                unused.refused(now)
                unused.release(now)
            raise
        finally:
            self.held.remove(request)
        if isinstance(result, ApiError):
            self.on_turned_away(request.shape, request.pool, time.monotonic())
            raise result
        return result

    def _schedule_pass(self, when: float) -> None:
        when = max(when, self._paused_until)
        if when < self._next_pass_at:
            self.close()
            self._next_pass_at = when
            # The loop's timers go by milliseconds, and one that fired early would only be set again.
            delay_s = math.ceil(1000 * max(0.0, when - time.monotonic())) / 1000
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._run_pass)

    def _run_pass(self) -> None:
        began_at, self._next_pass_at = time.monotonic(), math.inf
        try:
            self.dispatcher.advance(began_at)
        except Exception:
            log.exception("dispatching held requests failed")
            self._schedule_pass(began_at + _RETRY_AFTER_FAILURE_S)
            return
        now = time.monotonic()
        self._paused_until = now + min(_MAX_PAUSE_S, _PAUSE_PER_PASS * (now - began_at))
        self._schedule_pass(self.dispatcher.wake_at)
