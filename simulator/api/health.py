"""The health routes of both kinds of engine."""

import asyncio

from kvrouter.simulator.http.server import Exchange
from kvrouter.simulator.process import Process

# SGLang generates a token, polls for it once a second, and gives up after 20 polls.
_POLL_SECONDS = 1.0
_POLLS = 20
_SHORTEST_POLL_SECONDS = 0.01


class Health:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._generation_failed = False

    async def report(self, exchange: Exchange) -> None:
        """vLLM's /health and SGLang's /ready. Neither asks the scheduler."""
        await exchange.reply(503 if self._process.faults.unhealthy or self._generation_failed else 200)

    async def generate(self, exchange: Exchange) -> None:
        """SGLang's /health and /health_generate. One working rank is enough. /ready repeats the result."""
        process = self._process
        poll_s = max(_POLL_SECONDS * process.config.time_scale, _SHORTEST_POLL_SECONDS)
        for _ in range(_POLLS):
            await asyncio.sleep(poll_s)
            is_working = not process.faults.hang and any(rank.paused_at is None for rank in process.ranks)
            if is_working:
                break
        self._generation_failed = not is_working
        await self.report(exchange)
