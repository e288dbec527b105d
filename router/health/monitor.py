"""Keeps one worker's facts, health, usage and event subscriptions up to date."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from kvrouter.events.sockets import Context, EventSource
from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import end_tasks, wait_at_most
from kvrouter.router.config.settings import Settings
from kvrouter.router.engines import probe
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.connector_traits import ConnectorTable
from kvrouter.router.engines.facts import EngineFacts, HealthReading
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.health.canary import uses_health_generate
from kvrouter.router.health.diagnosis import diagnose
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.rank import RankState
from kvrouter.state.store import Store

log = logging.getLogger(__name__)

_CHECKS_PER_DISCOVERY = 10
_CHECKS_PER_USAGE_LAPSE = 3
_FAILURES_TO_GO_DOWN = 2
_LINK_TIMEOUT_S = 3.0
_HISTORY_TIMEOUT_S = 30.0


class Monitor:
    def __init__(
        self,
        worker: Worker,
        client: WorkerClient,
        store: Store,
        zmq_context: Context,
        settings: Settings,
        connectors: ConnectorTable,
        on_change: Callable[[], None],
    ) -> None:
        self.worker = worker
        self.client = client
        self.first_probe_done = asyncio.Event()
        self._store = store
        self._zmq_context = zmq_context
        self._interval_s = settings.probe_interval
        self._max_batch_bytes = settings.max_event_bytes
        self._connectors = connectors
        self._on_change = on_change
        self._subscriptions: dict[Rank, asyncio.Task[None]] = {}
        self._start_time: float | None = None
        self._created_at = time.monotonic()
        self._progress_lasts_s = settings.hang_timeout / 4
        self._failing_since = 0.0
        self._is_rediscovery_wanted = False
        self._discovered = asyncio.Event()
        self._probe_warning: WorkerWarning | None = None
        self._checks_until_discovery = 0
        self._discovery_gap = 1
        self._probe_wanted = asyncio.Event()
        self._scraping: asyncio.Task[None] | None = None
        self._task = asyncio.create_task(self._run())

    @property
    def has_settled(self) -> bool:
        """It has been probed and its history read, or start-up has waited long enough for that."""
        streams = [rank.subscriber.status for rank in self.worker.ranks if rank.subscriber]
        if self.first_probe_done.is_set() and all(each.joined for each in streams):
            return True
        is_reading = any(each.linked and not each.joined for each in streams)
        return time.monotonic() > self._created_at + (_HISTORY_TIMEOUT_S if is_reading else _LINK_TIMEOUT_S)

    async def stop(self, forget: bool) -> None:
        await end_tasks(self._task)
        if self._scraping:
            await end_tasks(self._scraping)
        await self._close_ranks(forget)

    def resync(self) -> None:
        self._checks_until_discovery = 0
        for rank in self.worker.ranks:
            rank.state.index.forget_sent()
            if rank.subscriber:
                rank.subscriber.resync()

    def rediscover(self) -> asyncio.Event:
        """Read the worker's facts again at once. The event is set when that has been done."""
        self._is_rediscovery_wanted = True
        self._probe_wanted.set()
        return self._discovered

    def went_down(self, error: ProbeError) -> None:
        self._checks_until_discovery = 0
        self._discovery_gap = 1
        self.worker.scrapes.forget()
        self._warn_down(error.reason, str(error))
        self._set_healthy(False)

    def suspect(self, error: ProbeError) -> None:
        self._checks_until_discovery = 0
        self._warn_down(error.reason, str(error))
        self._set_suspect(True)

    def _warn_down(self, reason: WorkerWarning | None, message: str | None) -> None:
        if self._probe_warning and self._probe_warning != reason:
            self.worker.warn(self._probe_warning, None)
        self._probe_warning = reason
        if reason:
            self.worker.warn(reason, message)

    async def _run(self) -> None:
        while True:
            try:
                await self._probe()
            except ProbeError as error:
                self._probe_failed(error)
            except Exception:
                log.exception("probing failed", extra={"worker": self.worker.id})
                self.went_down(
                    ProbeError(WorkerWarning.UNEXPECTED_REPLY, "probing failed; see the router's log")
                )
            self.first_probe_done.set()
            await wait_at_most(self._probe_wanted, self._interval_s)
            self._probe_wanted.clear()

    def _probe_failed(self, error: ProbeError) -> None:
        if (
            error.reason == WorkerWarning.OUT_OF_SOCKETS
        ):  # That is our trouble, so the worker stays as it was.
            self._warn_down(error.reason, str(error))
            self.worker.scrapes.failed(error)
            return
        worker, now = self.worker, time.monotonic()
        for rank in worker.ranks:
            rank.observe_counters(now)
        if not worker.failed_probes:
            self._failing_since = now
        worker.failed_probes += 1
        # Whatever its running requests do, it cannot take new ones if it refuses us or sleeps.
        is_final = error.certain and error.reason != WorkerWarning.UNHEALTHY
        if worker.healthy and not is_final and worker.failed_probes < _FAILURES_TO_GO_DOWN:
            return
        worked_at = max([rank.progress.progress_at for rank in worker.ranks], default=0.0)
        is_working = worked_at > max(self._failing_since, now - self._progress_lasts_s)
        # SGLang calls itself unhealthy once a canary of ours has timed out, which is only our suspicion.
        is_our_doing = uses_health_generate(worker) and any(rank.is_suspect for rank in worker.ranks)
        if is_final or not worker.healthy or (error.certain and not (is_working or is_our_doing)):
            worker.is_dead = error.certain and not is_final and worker.engine.unhealthy_means_dead
            self.went_down(error)
        elif is_working:
            self._warn_down(error.reason, str(error))
            self._set_suspect(False)
        else:
            self.suspect(error)

    def _set_suspect(self, is_suspect: bool) -> None:
        if self.worker.is_suspect != is_suspect:
            self.worker.is_suspect = is_suspect
            self._on_change()

    async def _probe(self) -> None:
        worker = self.worker
        self._checks_until_discovery -= 1
        if self._checks_until_discovery <= 0 or self._is_rediscovery_wanted:
            self._is_rediscovery_wanted = False
            discovered, self._discovered = self._discovered, asyncio.Event()
            try:
                await self._discover()
            finally:
                discovered.set()
        is_scraping = self._scraping is not None and not self._scraping.done()
        if not worker.engine.check_reads_metrics and not is_scraping and worker.scrapes.is_due():
            self._scraping = asyncio.create_task(self._scrape())
        asked_at = time.monotonic()
        known = [rank.state.load.known_active_blocks for rank in worker.ranks]
        reading = await worker.engine.check(self.client, worker.scrapes)
        if (
            reading.error and self._probe_warning == WorkerWarning.ASLEEP
        ):  # Only its metrics can say that it has woken.
            return
        self._take(reading, asked_at, known)
        if worker.failed_probes and worker.healthy:
            worker.recovered_at = time.monotonic()
        worker.failed_probes, worker.is_dead = 0, False
        self._set_suspect(False)
        is_asking_again = self._discovery_gap < _CHECKS_PER_DISCOVERY
        if is_asking_again and worker.guesses_bootstrap_port and not worker.healthy:
            # A hand-off to the wrong port fails. Only once we have asked several times is the default tried.
            self._warn_down(WorkerWarning.UNHEALTHY, "/server_info has not yet told its bootstrap port")
            return
        if is_asking_again and worker.facts.is_role_unread and not worker.healthy:
            # A request can kill an engine that was given the wrong role.
            self._warn_down(
                WorkerWarning.UNHEALTHY,
                "it has not yet shown its role, since a route that describes it fails",
            )
            return
        self._warn_down(None, None)
        diagnose(worker, self._store, time.monotonic())
        self._set_healthy(True)

    async def _scrape(self) -> None:
        """Beside the check, since SGLang's health and load do not depend on its metrics."""
        with suppress(ProbeError):
            await self.worker.scrapes.fetch(self.client)

    def _take(self, reading: HealthReading, asked_at: float, known: list[int]) -> None:
        self.worker.warn(
            WorkerWarning.USAGE_UNKNOWN, reading.error and f"load that bypasses us is unseen: {reading.error}"
        )
        if not self.worker.facts.has_one_front_end:
            reading = replace(reading, start_time=None)
        restarted = reading.start_time is not None and self._start_time not in (None, reading.start_time)
        if restarted:
            self._checks_until_discovery = 0
        self._start_time = reading.start_time or self._start_time
        valid_until = time.monotonic() + _CHECKS_PER_USAGE_LAPSE * self._interval_s
        for rank, known_when_asked in zip(self.worker.ranks, known, strict=True):
            state = rank.state
            rank.work_done = reading.work_done.get(rank.number, rank.work_done)
            if rank.subscriber:
                rank.subscriber.engine_answered(reading.start_time, asked_at)
            if restarted or (reading.start_time is None and not self.worker.healthy):
                state.index.forget_sent()
            if rank.number in reading.usage and state.index.capacity_tokens:
                state.load.note_usage(
                    reading.usage[rank.number] * state.index.capacity_tokens, known_when_asked, valid_until
                )

    def _set_healthy(self, healthy: bool) -> None:
        if self.worker.healthy != healthy:
            self.worker.healthy = healthy
            log.info("worker is up" if healthy else "worker is down", extra={"worker": self.worker.id})
            self._on_change()

    async def _discover(self) -> None:
        worker = self.worker
        facts, problems = await probe.discover(self.client, worker.spec, self._connectors)
        worker.warn(WorkerWarning.DISCOVERY, f"some facts are missing: {problems[0]}" if problems else None)
        # Until it has answered in full we act on guesses, such as its ranks, so we soon ask again.
        self._checks_until_discovery = self._discovery_gap if problems else _CHECKS_PER_DISCOVERY
        self._discovery_gap = min(2 * self._checks_until_discovery, _CHECKS_PER_DISCOVERY)
        if problems and worker.ranks and facts.models == worker.facts.models:
            # A passing failure must not be taken for an engine that has lost its ranks or events.
            port = facts.bootstrap_port or worker.facts.bootstrap_port
            transfer = worker.facts.transfer or facts.transfer
            facts = replace(
                worker.facts,
                adapters=facts.adapters,
                cards=facts.cards,
                bootstrap_port=port,
                transfer=transfer,
            )
        if facts == worker.facts:
            return
        if _layout(facts) != _layout(worker.facts):
            await self._close_ranks(forget=True)
            self._open_ranks(facts)
        worker.facts = facts
        self._on_change()
        for rank in worker.ranks:
            found = facts.ranks[rank.number]
            rank.state.index.reported_block_size = found.block_size
            rank.state.index.keeps_cache = facts.keeps_cache
            rank.state.index.capacity_tokens = found.capacity_tokens
            await self._follow(rank, found.source)

    def _open_ranks(self, facts: EngineFacts) -> None:
        worker = self.worker
        for position, (number, found) in enumerate(facts.ranks.items()):
            state = RankState(profile_of(facts.kind).event_dialect, found.block_size, found.capacity_tokens)
            # The header counts a server's own ranks from 0, whatever their numbers in a larger group.
            rank = Rank(worker, number, state, position if len(facts.ranks) > 1 else None)
            worker.ranks.append(rank)
            self._store.open(rank.id, state)

    async def _close_ranks(self, forget: bool) -> None:
        ranks, self.worker.ranks = self.worker.ranks, []
        self._on_change()

        async def close(rank: Rank) -> None:
            await self._unsubscribe(rank)
            await self._store.close_rank(rank.id, forget)

        # Shielded, since a rank that is out of the list would never be closed by anyone else.
        await asyncio.shield(asyncio.gather(*map(close, ranks)))

    async def _follow(self, rank: Rank, source: EventSource | None) -> None:
        if source == (rank.subscriber.source if rank.subscriber else None):
            return
        store = self._store
        if rank.subscriber:
            # Another event address means another process.
            await self._unsubscribe(rank)
            await store.slicer.run(rank.state.reset(new_incarnation=True))
        if source:
            rank.subscriber = Subscriber(
                self._zmq_context,
                store.slicer,
                source,
                rank.state,
                self._probe_wanted.set,
                self._max_batch_bytes,
            )
            following = store.follow(rank.id, rank.subscriber, self.worker.cache_identity)
            self._subscriptions[rank] = asyncio.create_task(following)

    async def _unsubscribe(self, rank: Rank) -> None:
        rank.subscriber = None
        if task := self._subscriptions.pop(rank, None):
            await end_tasks(task)


def _layout(facts: EngineFacts) -> object:
    """If this changes, nothing that we know about the worker's ranks still holds."""
    return facts.kind, facts.base_model, list(facts.ranks)
