"""Re-reads each worker's /v1/models when a request names an unknown model, such as a new LoRA adapter."""

import asyncio
import math
import time
from contextlib import suppress

from msgspec import Struct

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.monitor import Monitor

_MAX_WAIT_S = 2.0
# A client that keeps naming a wrong model costs a worker at most 20 calls a second, and the fleet 500.
_MIN_GAP_S = 0.05
_GAP_PER_WORKER_S = 0.002


class _ListedModel(Struct):
    id: str


class _Listing(Struct):
    data: list[_ListedModel]


class ModelLookup:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._next_round: asyncio.Task[None] | None = None
        """The round of calls that is waiting to start. All requests that arrive meanwhile share it."""
        self._rounds: set[asyncio.Task[None]] = set()
        self._asked_at = -math.inf

    async def refresh(self) -> None:
        """Returns once the catalog has what the workers list now, or after a short wait."""
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._ask_all())
            self._rounds.add(self._next_round)
            self._next_round.add_done_callback(self._rounds.discard)
        await asyncio.wait([self._next_round], timeout=_MAX_WAIT_S)

    async def close(self) -> None:
        await end_tasks(*self._rounds)

    async def _ask_all(self) -> None:
        gap_s = max(_MIN_GAP_S, _GAP_PER_WORKER_S * len(self._fleet.monitors))
        await asyncio.sleep(max(0.0, self._asked_at + gap_s - time.monotonic()))
        self._next_round, self._asked_at = None, time.monotonic()
        monitors = [each for each in self._fleet.monitors.values() if each.worker.is_trusted]
        await asyncio.gather(*map(_ask, monitors))


async def _ask(monitor: Monitor) -> None:
    with suppress(ProbeError, TimeoutError):
        async with asyncio.timeout(_MAX_WAIT_S):
            listing = await monitor.client.read("/v1/models", _Listing)
            known = {card["id"] for card in monitor.worker.facts.cards}
            if listing and {card.id for card in listing.data} != known:
                await monitor.rediscover().wait()
