"""One running router: its parts, and the clock that moves them on."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import replace

from kvrouter.router.config.settings import Settings
from kvrouter.router.discovery.reconciler import WorkerReconciler
from kvrouter.router.discovery.sources import Discovery, pod_namespace
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.handoff.exchange import Services
from kvrouter.router.handoff.notices import Notices
from kvrouter.router.handoff.splitting import why_whole
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.model_lookup import ModelLookup
from kvrouter.router.health.stall_detector import StallDetector
from kvrouter.router.http.headers import Headers
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.pipeline.failover import RetryBudget
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.priority import priority_of
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.tokenize.reader import PromptReader
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.state.redis.store import RedisStore
from kvrouter.state.store import MemoryStore, Store, StoreStatus

log = logging.getLogger(__name__)

_TICK_S = 0.05
# Without a limit of its own, a reply would be cut where a short context ends.
_ROOM_FOR_A_REPLY = 1024
_BACKGROUND_GRACE_S = 2.0


class Router:
    def __init__(self, settings: Settings) -> None:
        """Starts probing at once, so it needs a running event loop."""
        namespace = pod_namespace(settings)  # First, since it may refuse the start.
        self.settings = settings
        self.store: Store = RedisStore(settings.redis, settings.fleet) if settings.redis else MemoryStore()
        self.fleet = Fleet(self.store, settings, all_connectors())
        self.model_lookup = ModelLookup(self.fleet)
        self.prompts = PromptReader(self.fleet, settings.tokenizers)
        self.scheduler = Scheduler(settings.policy, settings.ttft_target, settings.bypass == "auto")
        self.admission = AdmissionQueue(self.scheduler, settings.shed)
        self.connections = ConnectionPool()
        self.outcomes: Counter[str] = Counter()
        self.retries: Counter[str] = Counter()
        self.retries_refused: Counter[str] = Counter()
        self.retry_budget = RetryBudget()
        self.open_requests = OpenRequests(settings)
        self.services = Services(
            self.connections,
            StallDetector(self.fleet, self.connections, settings),
            Notices(self.store, settings.lmcache_notify, settings.lmcache_timeout),
            uses_our_key=bool(settings.worker_key or settings.api_key),
        )
        self.is_stopping = False
        self.stop_by = 0.0
        self._has_started = False
        self.reconciler = WorkerReconciler(self.fleet, settings.workers)
        self.discovery = Discovery(settings, namespace, self.reconciler, self.store.slicer)
        self._clock = asyncio.create_task(self._keep_time())

    def why_not_ready(self) -> str | None:
        if self.is_stopping:
            return "the router is stopping"
        if self.discovery.is_starting:
            return "the pods are being listed"
        if not self.fleet.catalog.can_serve:
            return "no model can be served; see /admin/workers"
        if not self._has_started:
            self.prompts.follow_fleet()
            if not self.prompts.settled:
                return "a tokenizer is loading"
            if self.reconciler.is_busy or not self.fleet.has_settled:
                return "the workers' caches are being read"
            self._has_started = True
        return None

    def store_status(self) -> StoreStatus:
        return replace(self.store.status(), skipped_workers=self.reconciler.skipped)

    async def job_for(self, api: Api, body: Body, headers: Headers) -> RequestShape:
        """Raises ApiError if the fleet cannot serve the request."""
        model = body.text("model")
        if model and not self.fleet.catalog.serves(model):
            await self.model_lookup.refresh()
        pool = self.fleet.catalog.pool(model)
        obstacle = why_whole(api, body, pool.members)
        if obstacle and pool.must_split:
            message = f"A hand-off cannot carry {obstacle.what}, and this model's workers do not serve alone."
            raise ApiError(400, "cannot_split", message, obstacle.param)
        return RequestShape(
            prompts=await self.prompts.read(body, api, pool),
            is_streamed=bool(body.get("stream")),
            can_split=obstacle is None,
            choices=min(max(body.count("n") or 1, body.count("best_of") or 1), 1024),
            max_tokens=next(filter(None, map(body.count, reversed(api.limits))), None) if api.limits else 1,
            priority=priority_of(headers, body, pool),
        )

    def pool_for(self, job: RequestShape, body: Body) -> ModelPool:
        """The ranks that should get the request now. Raises ApiError if there are none."""
        pool = self.fleet.catalog.pool(body.text("model"))
        if len(pool.context_lengths) < 2:
            return pool
        is_exact = all(each.is_exact for each in job.prompts.values())
        # A prompt that we could not count has at most one token for each byte.
        length = max([each.length for each in job.prompts.values()] + ([] if is_exact else [len(body.raw)]))
        needed = length + (job.max_tokens or 1)
        roomy = pool.fitting(length + (job.max_tokens or _ROOM_FOR_A_REPLY))
        if fitting := next(
            (each for each in (roomy, pool.fitting(needed)) if each.serves(job.can_split)), None
        ):
            return fitting
        is_awaited = not all(each.is_up for each in pool.fitting(needed).members)
        if is_exact and is_awaited and needed <= pool.context_lengths[-1]:
            raise ApiError(
                503, "no_worker", "No worker with a context long enough for this request is ready."
            )
        return pool

    async def drain(self) -> None:
        """Refuse new requests, and give those that are running their grace."""
        self.is_stopping, self.stop_by = True, time.monotonic() + self.settings.shutdown_grace
        log.info("stopping", extra={"open_requests": len(self.open_requests)})
        await self.open_requests.close(self.settings.shutdown_grace)

    async def close(self) -> None:
        self._clock.cancel()
        await self.services.background.close(_BACKGROUND_GRACE_S)
        await self.services.notices.close()
        await self.services.stall_detector.close()
        self.admission.close()
        self.prompts.close()
        await self.model_lookup.close()
        await self.discovery.close()
        await self.reconciler.close()
        await self.fleet.close()
        await self.store.close()
        self.connections.close()

    async def _keep_time(self) -> None:
        catalog = self.fleet.catalog
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            try:
                self.open_requests.enforce(now)
                self.fleet.tick(now)
                self.scheduler.tick(now, self.fleet.catalog.base_models)
                self.scheduler.replicas = len(self.store.status().replicas) if self.store.has_peers else 1
                if catalog is not self.fleet.catalog:
                    catalog = self.fleet.catalog
                    self.admission.dispatcher.follow_fleet(now)
                self.prompts.follow_fleet()
                self.connections.expire_idle(now)
            except Exception:
                log.exception("housekeeping failed")
