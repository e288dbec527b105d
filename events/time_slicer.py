"""Shares the event loop between long jobs and everything else."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kvrouter.events.poll_ticker import PollTicker

_TIME_SLICE_S = 0.002
# A request needs several turns of the loop. After a long step, such as a dict resize, rest for those.
_LONG_STEP_S = 0.005
_REST_S = 0.002
_CANCEL_AGAIN_S = 3.0  # Longer than any task takes to clean up.


class TimeSlicer:
    """Long jobs share one time slice per turn of the loop, so many jobs delay requests no more than one."""

    def __init__(self) -> None:
        self.poll_ticker = PollTicker(self._begin_slice)
        self._turn = asyncio.Lock()
        self._slice_ends_at = 0.0

    async def pause(self, rest_s: float = 0) -> None:
        if time.monotonic() > self._slice_ends_at:
            async with self._turn:
                await asyncio.sleep(rest_s)
            self._begin_slice()

    def _begin_slice(self) -> None:
        self._slice_ends_at = time.monotonic() + _TIME_SLICE_S

    async def run(self, steps: Iterable[None]) -> None:
        began_at = time.monotonic()
        for _ in steps:
            now = time.monotonic()
            if now > self._slice_ends_at:
                await self.pause(_REST_S if now - began_at > _LONG_STEP_S else 0)
                now = time.monotonic()
            began_at = now


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    """Return when the event is set or the time is up, whichever comes first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def end_tasks(*tasks: asyncio.Task[Any]) -> None:
    """Cancel and wait. The cancel is repeated, since a library that uses `asyncio.wait_for` can lose one."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=_CANCEL_AGAIN_S)
