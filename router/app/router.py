"""Builds the parts of one router, gives each what it needs, and runs their periodic housekeeping."""

import asyncio
import logging
import time
from dataclasses import replace

from kvrouter.router.app.freezer import FleetFreezer
from kvrouter.router.app.process import Process
from kvrouter.router.config.settings import Settings
from kvrouter.router.discovery.reconciler import WorkerReconciler
from kvrouter.router.discovery.sources import Discovery, pod_namespace
from kvrouter.router.exporters.joint_metrics import JointMetrics
from kvrouter.router.exporters.own_metrics import OwnMetrics
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.handoff.exchange import Services
from kvrouter.router.handoff.notices import Notices
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.model_lookup import ModelLookup
from kvrouter.router.health.stall_detector import StallDetector
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.pipeline import history, privacy, tenant_usage
from kvrouter.router.pipeline.access_log import AccessLog
from kvrouter.router.pipeline.aliases import Aliases
from kvrouter.router.pipeline.feedback import Feedback
from kvrouter.router.pipeline.front_ends import FrontEnds
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.outcomes import Outcomes
from kvrouter.router.pipeline.periods import Periods
from kvrouter.router.pipeline.pipeline import Pipeline
from kvrouter.router.pipeline.placer import Placer
from kvrouter.router.pipeline.planner import Planner
from kvrouter.router.pipeline.resumer import Resumer
from kvrouter.router.pipeline.stored_responses import StoredResponses
from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.scheduling.admission import AdmissionQueue
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.scheduling.sizing.advisor import Advisor
from kvrouter.router.scheduling.sizing.service import Sizing
from kvrouter.router.tokenize.reader import PromptReader
from kvrouter.state.redis.store import RedisStore
from kvrouter.state.store import MemoryStore, Store, StoreStatus

log = logging.getLogger(__name__)

_TICK_S = 0.05
_BACKGROUND_GRACE_S = 2.0


class Router:
    def __init__(self, settings: Settings, process: Process | None = None) -> None:
        """Starts probing at once, so it needs a running event loop."""
        namespace = pod_namespace(settings)  # First, since it may refuse the start.
        self.settings = settings
        self.process = process
        share, name = (process.share_of(settings), process.name) if process else (settings, None)
        redis_store = RedisStore(settings.redis, settings.fleet, name) if settings.redis else None
        self.store: Store = redis_store or MemoryStore()
        self.redis = redis_store.context if redis_store else None
        self.fleet = Fleet(self.store, settings, all_connectors())
        self.model_lookup = ModelLookup(self.fleet)
        self.prompts = PromptReader(self.fleet, settings.tokenizers)
        self.scheduler = Scheduler(
            settings.policy,
            settings.ttft_target,
            bypass=settings.bypass == "auto",
            working_set=settings.working_set == "auto",
            waiting_list=self.store.waiting,
        )
        self.admission = AdmissionQueue(self.scheduler, settings.shed, self.store.tenants.shares)
        self.sizing = Sizing(Advisor(self.scheduler, settings.gap_target), self.admission, self.store)
        self.connections = ConnectionPool()
        self.descriptors = self.connections.descriptors = self.fleet.descriptors
        self.stats = stats = TrafficStats()
        self.periods = Periods(stats)
        self.tenants = Tenants(settings, self.store.tenants, self._count_reachable_replicas)
        self.open_requests = OpenRequests(share, self.descriptors)
        shared_responses = process.open_responses() if process else None
        self.responses = StoredResponses(settings, self.redis, self.open_requests, shared_responses)
        self.aliases = Aliases(settings.aliases, self.fleet)
        self.services = Services(
            self.connections,
            StallDetector(self.fleet, self.connections, settings),
            Notices(self.store, share.lmcache_notify, settings.lmcache_timeout),
            uses_our_key=bool(settings.worker_key) or self.tenants.needs_key,
        )
        self.planner = Planner(
            settings, self.tenants, self.open_requests, self.fleet, self.model_lookup, self.prompts, stats
        )
        placer = Placer(
            self.planner,
            self.admission,
            self.scheduler,
            self.fleet,
            self.model_lookup,
            self.services,
            stats,
            settings.max_retries,
        )
        feedback = Feedback(self.fleet, stats)
        resumer = Resumer(settings, placer, self.prompts, self.open_requests.bodies, stats)
        outcomes = Outcomes(stats, AccessLog.if_wanted(settings.access_log))
        self.store.questions.answerers[history.TOPIC] = stats.history.answer
        self.store.questions.answerers[tenant_usage.TOPIC] = self._tenant_usage
        self.pipeline = Pipeline(
            settings,
            self.tenants,
            self.open_requests,
            self.responses,
            self.aliases,
            self.planner,
            placer,
            feedback,
            outcomes,
            resumer,
            FrontEnds(settings, self.services, stats.retries),
        )
        self.stop_by = 0.0
        """When the grace for running requests ends, once the router is stopping."""
        self._has_started = False
        self.reconciler = WorkerReconciler(self.fleet, settings.workers)
        self.discovery = Discovery(settings, namespace, self.reconciler, self.store.slicer, self._reloaded)
        self.own_metrics = OwnMetrics(
            self.fleet,
            self.store,
            self.store_status,
            self.discovery,
            self.open_requests,
            self.responses,
            self.aliases,
            self.services,
            self.prompts,
            self.admission,
            self.scheduler,
            self.sizing,
            stats,
            self.tenants,
        )
        if process:
            self.own_metrics.joint = JointMetrics(
                process.assignment.folder,
                process.assignment.number,
                process.assignment.started_ns / 1e9,
                process.states,
                self.own_metrics.of_this_process,
                self.store.questions,
                self.store.slicer,
            )
        self._housekeeper = asyncio.create_task(self._housekeeping())

    def why_not_ready(self) -> str | None:
        return self.why_not_ready_here() or (self.process.why_others_cannot_serve() if self.process else None)

    def why_not_ready_here(self) -> str | None:
        """Once start-up has been seen to end, its conditions are not checked again."""
        if self.open_requests.is_stopping:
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

    def begin_stopping(self) -> None:
        """Fail /ready, and close each connection after its next reply."""
        self.open_requests.is_stopping = True

    async def drain(self) -> None:
        """Refuse new requests, and give those that are running their grace."""
        self.begin_stopping()
        self.stop_by = time.monotonic() + self.settings.shutdown_grace
        log.info("stopping", extra={"open_requests": len(self.open_requests)})
        await self.open_requests.close(self.settings.shutdown_grace)

    async def close(self) -> None:
        self._housekeeper.cancel()
        await self.services.background.close(_BACKGROUND_GRACE_S)
        await self.services.notices.close()
        await self.services.stall_detector.close()
        await self.sizing.close()
        self.admission.close()
        self.prompts.close()
        await self.responses.close()
        await self.model_lookup.close()
        await self.discovery.close()
        await self.reconciler.close()
        await self.fleet.close()
        await self.store.close()
        self.connections.close()

    def _reloaded(self, settings: Settings) -> None:
        self.aliases.table = settings.aliases
        self.tenants.configure(settings.tenants)
        self.services.uses_our_key |= self.tenants.needs_key
        self._follow_tenants()

    def _follow_tenants(self) -> None:
        privacy.check_workers(self.fleet.workers, self.tenants.by_name.values())
        self.admission.dispatcher.fair_queue.keep_only(self.tenants.by_name)

    def _count_reachable_replicas(self) -> int:
        return 1 if self.store.is_down else self.scheduler.replicas

    async def _tenant_usage(self, _: str) -> list[tenant_usage.TenantUsage]:
        return tenant_usage.own_usage(self.tenants, self.admission.dispatcher.fair_queue)

    async def _housekeeping(self) -> None:
        catalog, freezer = None, FleetFreezer()
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            try:
                self.open_requests.enforce(now)
                self.fleet.tick(now)
                self.scheduler.tick(now, self.fleet.catalog.base_models)
                self.scheduler.replicas = self.store.processes
                if catalog is not self.fleet.catalog:
                    catalog = self.fleet.catalog
                    self.scheduler.follow_fleet(self.fleet.workers)
                    self.admission.dispatcher.follow_fleet(now)
                    self.sizing.advisor.follow_fleet(self.fleet.workers, now)
                    self.stats.keep_only(catalog.base_models)
                    freezer.follow_fleet(self.fleet.workers, now)
                    self._follow_tenants()
                self.tenants.tick(now)
                freezer.tick(now)
                self.admission.dispatcher.tick(now)
                self.periods.tick(now, self.fleet.workers)
                self.prompts.follow_fleet()
                self.connections.expire_idle(now)
            except Exception:
                log.exception("housekeeping failed")
