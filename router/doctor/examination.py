"""Runs a private router against the fleet, and keeps what it observes.

That router has no Redis and no port, so those that serve the fleet see only a few more requests.
"""

import asyncio
import time
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.app.router import Router
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import setup_checks
from kvrouter.router.doctor.checks import Check, Status
from kvrouter.router.doctor.counters import Counters
from kvrouter.router.doctor.event_checks import is_overheard
from kvrouter.router.doctor.kv_checks import Unheard
from kvrouter.router.doctor.leg_checks import legs
from kvrouter.router.doctor.logs import EngineLog
from kvrouter.router.doctor.routes import alone, covering, groups_of, second_chances
from kvrouter.router.doctor.visits import Visit, Visitor, catch_up
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.handoff.notices import Notices
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.workers.worker import Rank, Worker

_POLL_S = 0.05
_SETTLING_SHARE = 1 / 3
_LONGEST_SETTLING_S = 40.0
_REQUEST_SHARE = 1 / 4
_WIND_UP_S = 10.0
_AT_ONCE = 32


@dataclass(frozen=True)
class Options:
    timeout_s: float = 1200.0
    """A request's share of it is the 300 s that engines allow one step."""
    prompt_tokens: int = 600
    model: str | None = None
    logs: list[EngineLog] = field(default_factory=list)
    keeps_documents: bool = False


class Examination:
    def __init__(self, settings: Settings, options: Options) -> None:
        self.settings = settings
        self.options = options
        self.router = Router(_private(settings, options))
        self.workers: list[Worker] = []
        self.setup: list[Check] = []
        self.fit: list[Worker] = []
        """Those that may be sent requests."""
        self.overheard: set[Rank] = set()
        self.replayed: set[Rank] = set()
        self.unheard: Unheard | None = None
        self.before: dict[Worker, Counters] = {}
        self.after: dict[Worker, Counters] = {}
        self.documents: dict[tuple[Worker, str], bytes] = {}
        self.cut_short: str | None = None
        timeout_s = options.timeout_s * _REQUEST_SHARE
        self._visitor = Visitor(self.router, options.prompt_tokens, timeout_s, self.overheard)

    @property
    def visits(self) -> list[Visit]:
        return self._visitor.visits

    def caches_prefixes(self, worker: Worker) -> bool:
        return worker.facts.keeps_cache and not self.before.get(worker, Counters()).denies_prefix_caching

    async def run(self, stop: asyncio.Event) -> None:
        observing, stopped = asyncio.create_task(self._observe()), asyncio.create_task(stop.wait())
        await asyncio.wait(
            [observing, stopped], timeout=self.options.timeout_s, return_when="FIRST_COMPLETED"
        )
        if observing.done():
            stopped.cancel()
            observing.result()
        else:
            late = f"its {self.options.timeout_s:g} s ran out"
            self.cut_short = "doctor was interrupted" if stop.is_set() else f"doctor stopped when {late}"
            await end_tasks(observing, stopped)
            self.workers = self.workers or self.router.fleet.workers
        await asyncio.gather(
            # Only the legs that these errands send can free what a broken-off hand-off holds.
            self.router.services.background.close(_WIND_UP_S),
            self._keep_documents(),
            *(log.read() for log in self.options.logs),
        )

    async def _observe(self) -> None:
        await asyncio.gather(
            self._settle(), self._ping_redis(), *(log.mark_start() for log in self.options.logs)
        )
        self.workers = self.router.fleet.workers
        self.setup += map(setup_checks.reachable, self.workers)
        await _in_turns(self._inspect(worker) for worker in self.workers if worker.healthy)
        self.fit.sort(key=self.workers.index)
        groups = list(groups_of(self.fit))
        if any(connector_of(group.prefill[0].worker).sends_notices for group in groups):
            self._listen_for_notices()
        # One slow answer is not a broken replay.
        doubtful = [rank for worker in self.fit for rank in worker.ranks if _replay_failed(rank)]
        await asyncio.gather(self._visitor.visit_all(covering(self.fit, groups)), *map(catch_up, doubtful))
        tried = [visit.route for visit in self.visits]
        await self._visitor.visit_all(second_chances(groups, tried, *self._sound_and_faulty()))
        await self._visitor.visit_all(alone(self.fit, covered=self._reached()))

    async def _settle(self) -> None:
        router = self.router
        give_up_at = time.monotonic() + min(self.options.timeout_s * _SETTLING_SHARE, _LONGEST_SETTLING_S)
        while time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_S)
            router.prompts.follow_fleet()
            are_probed = all(each.first_probe_done.is_set() for each in router.fleet.monitors.values())
            are_known = not (router.discovery.is_starting or router.reconciler.is_busy)
            if are_known and are_probed and router.fleet.has_settled and router.prompts.settled:
                return

    async def _ping_redis(self) -> None:
        if self.settings.redis:
            self.setup.append(await setup_checks.redis(self.settings.redis))

    async def _inspect(self, worker: Worker) -> None:
        if (monitor := self.router.fleet.monitors.get(worker.id)) is None:
            return
        self.setup.append(setup_checks.model(worker, self.workers, self.options.model))
        self.before[worker] = await Counters.of(monitor.client)
        if misfit := await setup_checks.misfit(worker):
            self.setup.append(misfit)
        else:
            self.fit.append(worker)
            if worker.spec.role is not Role.WORKER:
                self.setup.append(setup_checks.pairing(worker, self.workers))
        self.setup.append(await setup_checks.tokenizer(worker, self.router))
        await asyncio.gather(*map(self._look_for_other_listener, worker.ranks))

    async def _look_for_other_listener(self, rank: Rank) -> None:
        if await is_overheard(rank):
            self.overheard.add(rank)
            await catch_up(rank)
            self.replayed.add(rank)

    def _listen_for_notices(self) -> None:
        """Unheard, we still wait the whole time: chunks that land after decode's leg would never be freed."""
        services, settings = self.router.services, self.settings
        if settings.lmcache_notify is None:
            services.notices = Notices(self.router.store, "nowhere", settings.lmcache_timeout)
            fix = "Give --lmcache-notify, and point prefill's pd_proxy_host and pd_proxy_port at it."
            self.unheard = Unheard("nothing listens for its notices", fix)
            return
        try:
            services.notices.listen()
        except ConfigError as error:
            fix = "If a running router has that address, its lmcache_notices_total shows whether they arrive."
            self.unheard = Unheard(str(error).removeprefix("lmcache_notify: "), fix)

    def _reached(self) -> set[Rank]:
        legs_sent = (leg for visit in self.visits for each in visit.attempts for leg in each.legs)
        tried_whole = (visit.route.decode for visit in self.visits if visit.route.is_whole)
        return {*(leg.rank for leg in legs_sent if not leg.is_clean_up), *tried_whole}

    def _sound_and_faulty(self) -> tuple[set[Rank], set[Rank]]:
        sound: set[Rank] = set()
        faulty: set[Rank] = set()
        for visit in self.visits:
            if (
                visit.cold
                and not visit.failure
                and HandoffFallback.NO_HANDOFF_DATA not in visit.cold.fallbacks
            ):
                sound.update(visit.route.ranks)
            blamed = {each.worker for each in legs(visit) if each.status is Status.FAIL and not each.peer}
            faulty.update(rank for rank in visit.route.ranks if rank.worker.id in blamed)
        return sound, faulty

    async def _keep_documents(self) -> None:
        async def keep(worker: Worker) -> None:
            client = self.router.fleet.monitors[worker.id].client
            self.after[worker] = await Counters.of(client)
            for path in ("/v1/models", *worker.engine.config_routes):
                with suppress(ProbeError):
                    if document := await client.call(path):
                        self.documents[worker, path] = document

        if self.options.keeps_documents:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WIND_UP_S):
                    await _in_turns(
                        keep(each) for each in self.before if each.id in self.router.fleet.monitors
                    )


def _private(settings: Settings, options: Options) -> Settings:
    """Silence ends a request early only if --hang-timeout was set, since a slow step shows no progress."""
    limit_s = options.timeout_s if settings.hang_timeout == Settings.hang_timeout else settings.hang_timeout
    return replace(settings, redis=None, hang_timeout=limit_s, stall_timeout=limit_s)


def _replay_failed(rank: Rank) -> bool:
    return bool(rank.subscriber and rank.subscriber.status.replay_error)


async def _in_turns(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    waiting = iter(jobs)

    async def work() -> None:
        for job in waiting:
            await job

    async with asyncio.TaskGroup() as tasks:
        for _ in range(_AT_ONCE):
            tasks.create_task(work())
