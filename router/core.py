"""One running router: its parts, and the clock that moves them on."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import replace

from router.config.settings import Settings
from router.prompts.reader import PromptReader
from router.proxy.body import Body
from router.proxy.headers import bearer
from router.proxy.pool import Pool
from router.scheduling.booking import Job
from router.scheduling.scheduler import Scheduler
from router.workers.fleet import Fleet
from router.workers.roster import Roster
from state.redis.store import RedisStore
from state.store import MemoryStore, Store, StoreStatus

log = logging.getLogger(__name__)

_TICK_S = 0.05


class Router:
    def __init__(self, settings: Settings) -> None:
        """Starts probing at once, so it needs a running event loop."""
        self.settings = settings
        self.store: Store = RedisStore(settings.redis, settings.fleet) if settings.redis else MemoryStore()
        self.fleet = Fleet(self.store, bearer(settings.worker_key), settings.probe_interval)
        self.prompts = PromptReader(self.fleet, settings.tokenizers)
        self.scheduler = Scheduler(settings.policy, settings.ttft_target)
        self.pool = Pool()
        self.outcomes: Counter[str] = Counter()
        self.retries: Counter[str] = Counter()
        self.handoff_fallbacks: Counter[str] = Counter()
        self.is_stopping = False
        self._has_started = False
        for spec in settings.workers:
            self.fleet.add(spec)
        self.roster = Roster(self.fleet)
        self._clock = asyncio.create_task(self._keep_time())

    def why_not_ready(self) -> str | None:
        if self.is_stopping:
            return "the router is stopping"
        if not self.fleet.catalog.can_serve:
            return "no model can be served; see /admin/workers"
        if not self._has_started:
            self.prompts.follow_fleet()
            if not self.prompts.settled:
                return "a tokenizer is loading"
            if self.roster.is_busy or not self.fleet.has_settled:
                return "the workers' caches are being read"
            self._has_started = True
        return None

    def store_status(self) -> StoreStatus:
        return replace(self.store.status(), skipped_workers=self.roster.skipped)

    async def job_for(self, body: Body, is_chat: bool) -> Job:
        """Raises ApiError if the request's model cannot be served."""
        offer = self.fleet.catalog.offer(body.text("model"))
        choices = max(body.count("n") or 1, body.count("best_of") or 1)
        return Job(
            prompts=await self.prompts.read(body, "chat" if is_chat else "completions", offer),
            is_streamed=bool(body.get("stream")),
            can_split=choices == 1 and not _needs_one_engine(body),
            choices=min(choices, 1024),
            max_tokens=body.count("max_completion_tokens") or body.count("max_tokens"),
        )

    async def close(self) -> None:
        self._clock.cancel()
        self.prompts.close()
        await self.roster.close()
        await self.fleet.close()
        await self.store.close()
        self.pool.close()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            try:
                self.fleet.tick(now)
                self.scheduler.tick(now, self.fleet.catalog.base_models)
                self.prompts.follow_fleet()
                self.pool.expire_idle(now)
            except Exception:
                log.exception("housekeeping failed")


def _needs_one_engine(body: Body) -> bool:
    """A hand-off describes one prompt, and decode never sees the prompt's logits."""
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    scores_prompt = body.get("prompt_logprobs") is not None or (
        body.get("echo") and body.get("logprobs") is not None
    )
    return bool(is_batch or scores_prompt or body.get("use_beam_search"))
