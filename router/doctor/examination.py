"""Tests the fleet through a router of doctor's own, and records what happens.

That router has no Redis and no port, so the routers in service see only a few more requests on the engines.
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
from kvrouter.router.doctor.event_checks import has_other_listener
from kvrouter.router.doctor.kv_checks import NoListener
from kvrouter.router.doctor.leg_checks import legs
from kvrouter.router.doctor.logs import EngineLog
from kvrouter.router.doctor.pair_runs import PairRun, PairRunner, catch_up
from kvrouter.router.doctor.pairs import covering_pairs, pairing_groups, retries_with_other_peers, unpaired
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.handoff.connector import connector_of
from kvrouter.router.handoff.notices import Notices
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.workers.worker import Rank, Worker

_POLL_S = 0.05
_SETTLING_SHARE = 1 / 3
_LONGEST_SETTLING_S = 40.0
_REQUEST_SHARE = 1 / 4
_CLEAN_UP_S = 10.0
_CONCURRENCY = 32


@dataclass(frozen=True)
class Options:
    timeout_s: float = 1200.0
    """For the whole run. One request gets a quarter: the 300 s that engines allow for one step."""
    prompt_tokens: int = 600
    model: str | None = None
    logs: list[EngineLog] = field(default_factory=list)
    keeps_documents: bool = False


class Examination:
    def __init__(self, settings: Settings, options: Options) -> None:
        self.settings = settings
        self.options = options
        self.router = Router(_settings_for_doctor(settings, options))
        self.workers: list[Worker] = []
        self.setup: list[Check] = []
        self.usable: list[Worker] = []
        """The workers that match their SPEC, and so may be sent requests."""
        self.events_taken: set[Rank] = set()
        """Ranks whose publisher connects to another process, such as a running router."""
        self.replayed: set[Rank] = set()
        self.no_listener: NoListener | None = None
        self.before: dict[Worker, Counters] = {}
        self.after: dict[Worker, Counters] = {}
        """The metrics of each reachable worker, before and after the requests."""
        self.documents: dict[tuple[Worker, str], bytes] = {}
        self.cut_short: str | None = None
        """Why the run ended early, if it did."""
        timeout_s = options.timeout_s * _REQUEST_SHARE
        self._runner = PairRunner(
            self.router.fleet,
            self.router.services,
            self.router.planner.shape_of,
            settings,
            options.prompt_tokens,
            timeout_s,
            self.events_taken,
        )

    @property
    def runs(self) -> list[PairRun]:
        return self._runner.runs

    def caches_prefixes(self, worker: Worker) -> bool:
        is_off = self.before.get(worker, Counters()).has(worker.engine.cache_series.prefix_caching_off)
        return worker.facts.keeps_cache and not is_off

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
            # These tasks free the KV that interrupted hand-offs have left on the engines.
            self.router.services.background.close(_CLEAN_UP_S),
            self._keep_documents(),
            *(log.read() for log in self.options.logs),
        )

    async def _observe(self) -> None:
        await asyncio.gather(
            self._settle(), self._ping_redis(), *(log.mark_start() for log in self.options.logs)
        )
        self.workers = self.router.fleet.workers
        self.setup += map(setup_checks.reachable, self.workers)
        await _with_limited_concurrency(self._inspect(worker) for worker in self.workers if worker.healthy)
        self.usable.sort(key=self.workers.index)
        groups = list(pairing_groups(self.usable))
        if any(connector_of(group.prefill[0].worker).sends_notices for group in groups):
            self._listen_for_notices()
        # Try a failed replay again, since it may only have been slow.
        doubtful = [rank for worker in self.usable for rank in worker.ranks if _replay_failed(rank)]
        await asyncio.gather(
            self._runner.run_all(covering_pairs(self.usable, groups)), *map(catch_up, doubtful)
        )
        tried = [run.pair for run in self.runs]
        await self._runner.run_all(retries_with_other_peers(groups, tried, *self._working_and_faulty()))
        await self._runner.run_all(unpaired(self.usable, covered=self._reached()))

    async def _settle(self) -> None:
        """Wait until the workers are discovered and probed, and the tokenizers are loaded."""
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
            self.setup.append(await setup_checks.redis(self.settings.redis, self.settings.fleet))

    async def _inspect(self, worker: Worker) -> None:
        if (monitor := self.router.fleet.monitors.get(worker.id)) is None:
            return
        self.setup.append(setup_checks.model(worker, self.workers, self.options.model))
        self.before[worker] = await Counters.of(monitor.client)
        if spec_mismatch := await setup_checks.spec_mismatch(worker):
            self.setup.append(spec_mismatch)
        else:
            self.usable.append(worker)
            if worker.spec.role is not Role.WORKER:
                self.setup.append(setup_checks.pairing(worker, self.workers))
        self.setup.append(
            await setup_checks.tokenizer(worker, self.router.prompts.tokenizer_for(worker.facts))
        )
        await asyncio.gather(*map(self._look_for_other_listener, worker.ranks))

    async def _look_for_other_listener(self, rank: Rank) -> None:
        if await has_other_listener(rank):
            self.events_taken.add(rank)
            await catch_up(rank)
            self.replayed.add(rank)

    def _listen_for_notices(self) -> None:
        """Without a listener we still wait out the timeout, since late chunks would never be freed."""
        services, settings = self.router.services, self.settings
        if settings.lmcache_notify is None:
            services.notices = Notices(self.router.store, "nowhere", settings.lmcache_timeout)
            fix = "Give --lmcache-notify, and point prefill's pd_proxy_host and pd_proxy_port at it."
            self.no_listener = NoListener("nothing listens for its notices", fix)
            return
        try:
            services.notices.listen()
        except ConfigError as error:
            fix = "If a running router has that address, its lmcache_notices_total shows whether they arrive."
            self.no_listener = NoListener(str(error).removeprefix("lmcache_notify: "), fix)

    def _reached(self) -> set[Rank]:
        legs_sent = (leg for run in self.runs for each in run.attempts for leg in each.legs)
        tried_whole = (run.pair.decode for run in self.runs if run.pair.is_whole)
        return {*(leg.rank for leg in legs_sent if not leg.is_clean_up), *tried_whole}

    def _working_and_faulty(self) -> tuple[set[Rank], set[Rank]]:
        working: set[Rank] = set()
        faulty: set[Rank] = set()
        for run in self.runs:
            if run.cold and not run.failure and HandoffFallback.NO_HANDOFF_DATA not in run.cold.fallbacks:
                working.update(run.pair.ranks)
            failed = {each.worker for each in legs(run) if each.status is Status.FAIL and not each.peer}
            faulty.update(rank for rank in run.pair.ranks if rank.worker.id in failed)
        return working, faulty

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
                async with asyncio.timeout(_CLEAN_UP_S):
                    await _with_limited_concurrency(
                        keep(each) for each in self.before if each.id in self.router.fleet.monitors
                    )


def _settings_for_doctor(settings: Settings, options: Options) -> Settings:
    """No Redis, and no hang detection unless --hang-timeout was set: a slow step looks like a hang."""
    limit_s = options.timeout_s if settings.hang_timeout == Settings.hang_timeout else settings.hang_timeout
    return replace(settings, redis=None, hang_timeout=limit_s, stall_timeout=limit_s)


def _replay_failed(rank: Rank) -> bool:
    return bool(rank.subscriber and rank.subscriber.status.replay_error)


async def _with_limited_concurrency(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    waiting = iter(jobs)

    async def work() -> None:
        for job in waiting:
            await job

    async with asyncio.TaskGroup() as tasks:
        for _ in range(_CONCURRENCY):
            tasks.create_task(work())
