"""Shares the event loop between long jobs and everything else."""

import asyncio
import time
from collections.abc import Iterable

_TIME_SLICE_S = 0.002


class Pacer:
    """The jobs of one pacer take turns at one time slice, so that many of them stall no more than one."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._slice_ends_at = 0.0

    async def pause(self) -> None:
        if time.monotonic() > self._slice_ends_at:
            async with self._turn:
                await asyncio.sleep(0)
            self._slice_ends_at = time.monotonic() + _TIME_SLICE_S

    async def run(self, steps: Iterable[None]) -> None:
        for _ in steps:
            if time.monotonic() > self._slice_ends_at:
                await self.pause()
