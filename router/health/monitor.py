"""Probes one worker in a loop, and decides whether it is up, suspect or down.

Each probe is a health check, which also reads the worker's load. Every tenth probe first repeats discovery.
With Redis, another process's readings stand in for most probes, as `sharing` decides.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from xxhash import xxh3_64_intdigest

from kvrouter.events.sockets import Context
from kvrouter.events.time_slicer import end_tasks, wait_at_most
from kvrouter.router.config.settings import Settings
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.connector_traits import ConnectorTable
from kvrouter.router.engines.facts import HealthReading
from kvrouter.router.engines.probe import discover
from kvrouter.router.health.diagnosis import diagnose
from kvrouter.router.health.sharing import ProbeReason, Probes, ProbeSharing
from kvrouter.router.health.subscriptions import RankSubscriptions
from kvrouter.router.http.descriptors import Descriptors
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.roles import with_settled_role
from kvrouter.router.workers.worker import Worker
from kvrouter.state.readings import RankReading, Reading
from kvrouter.state.store import Store

log = logging.getLogger(__name__)

_CHECKS_PER_DISCOVERY = 10
_CHECKS_UNTIL_USAGE_EXPIRES = 3
_READINGS_PER_DIAGNOSIS = 5
_FAILURES_TO_GO_DOWN = 2
_DESCRIPTORS = 2  # A health check and a scrape can run together.
# How long start-up waits for a worker's event sockets to connect, and then for the replay of past events.
_CONNECT_TIMEOUT_S = 3.0
_REPLAY_TIMEOUT_S = 30.0


class Monitor:
    def __init__(
        self,
        worker: Worker,
        client: WorkerClient,
        store: Store,
        probes: Probes,
        zmq_context: Context,
        descriptors: Descriptors,
        settings: Settings,
        connectors: ConnectorTable,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called whenever the worker changes in a way that affects where requests may go."""
        self.worker = worker
        self.client = client
        self.first_probe_done = asyncio.Event()
        self._sharing = ProbeSharing(probes, worker)
        self._store = store
        self._probes = probes
        self._connectors = connectors
        self._on_change = on_change
        self._interval_s = settings.probe_interval
        self._recent_progress_s = settings.hang_timeout / 4
        self._created_at = time.monotonic()
        self._engine_start_time: float | None = None
        self._digest = self._readings_taken = 0
        self._is_probing = False
        self._queue_read_at = -math.inf
        self._failing_since = 0.0
        self._probe_warning: WorkerWarning | None = None
        self._probe_wanted = asyncio.Event()
        self._is_rediscovery_wanted = False
        self._discovered = asyncio.Event()
        self._checks_until_discovery = 0
        self._discovery_backoff = 1
        """In checks. It doubles after each incomplete discovery, up to _CHECKS_PER_DISCOVERY."""
        self._subscriptions = RankSubscriptions(
            worker,
            store,
            zmq_context,
            descriptors,
            settings.max_event_bytes,
            on_change,
            self._probe_wanted.set,
        )
        self._scraping: asyncio.Task[None] | None = None
        store.readings.listeners[worker.id] = self._take_shared
        self._task = asyncio.create_task(self._run(descriptors))

    @property
    def has_settled(self) -> bool:
        """The worker has been probed and its past events replayed, or start-up has waited long enough."""
        streams = [rank.subscriber.status for rank in self.worker.ranks if rank.subscriber]
        if self.first_probe_done.is_set() and all(each.joined for each in streams):
            return True
        is_replaying = any(each.linked and not each.joined for each in streams)
        return time.monotonic() > self._created_at + (
            _REPLAY_TIMEOUT_S if is_replaying else _CONNECT_TIMEOUT_S
        )

    async def stop(self, forget: bool) -> None:
        del self._store.readings.listeners[self.worker.id]
        self.worker.scrapes.catch_up = None
        await end_tasks(self._task)
        if self._scraping:
            await end_tasks(self._scraping)
        await self._subscriptions.close(forget)

    def resync(self) -> None:
        """Discard what is known of the worker's cache, and rebuild it from the engine's events."""
        self._checks_until_discovery = 0
        for rank in self.worker.ranks:
            rank.state.index.forget_sent()
            if rank.subscriber:
                rank.subscriber.resync()

    def rediscover(self) -> asyncio.Event:
        """Repeat discovery at once. The returned event is set when it has finished."""
        self._is_rediscovery_wanted = True
        self._probe_wanted.set()
        return self._discovered

    def mark_down(self, error: ProbeError) -> None:
        self._checks_until_discovery = 0
        self._discovery_backoff = 1
        self.worker.scrapes.forget()
        self._set_probe_warning(error.reason, str(error))
        self._set_healthy(False)

    def mark_suspect(self, error: ProbeError) -> None:
        self._checks_until_discovery = 0
        self._set_probe_warning(error.reason, str(error))
        self._set_suspect(True)

    async def _run(self, descriptors: Descriptors) -> None:
        async with descriptors.reserved(
            _DESCRIPTORS, partial(self.worker.warn, WorkerWarning.OUT_OF_SOCKETS)
        ):
            await self._probe_in_a_loop()

    async def _probe_in_a_loop(self) -> None:
        while True:
            now = time.monotonic()
            if self._sharing.why_probe(now, self._has_doubt(), self._has_silent_request(now)):
                await self._guarded_probe()
            await wait_at_most(self._probe_wanted, self._sharing.wait_s(time.monotonic()))
            self._probe_wanted.clear()

    def _has_doubt(self) -> bool:
        """Whether something is amiss that only a probe of our own can settle."""
        worker = self.worker
        if worker.failed_probes or self._probe_warning or WorkerWarning.DISCOVERY in worker.warnings:
            return True
        wants_discovery = self._checks_until_discovery <= 0 or self._is_rediscovery_wanted
        return wants_discovery or any(rank.is_suspect or rank.may_have_restarted for rank in worker.ranks)

    def _has_silent_request(self, now: float) -> bool:
        return any(rank.progress.has_reply_silent_since(now - self._interval_s) for rank in self.worker.ranks)

    async def _guarded_probe(self) -> None:
        self._is_probing, is_shareable = True, False
        try:
            is_shareable = await self._probe()
        except ProbeError as error:
            self._probe_failed(error)
        except Exception:
            log.exception("probing failed", extra={"worker": self.worker.id})
            self.mark_down(ProbeError(WorkerWarning.UNEXPECTED_REPLY, "probing failed; see the router's log"))
        if not is_shareable:
            self._sharing.withdraw(time.monotonic())
        self._is_probing = False
        self.first_probe_done.set()

    async def _probe(self) -> bool:
        """True if it found nothing wrong."""
        worker = self.worker
        self._checks_until_discovery -= 1
        if self._checks_until_discovery <= 0 or self._is_rediscovery_wanted:
            self._is_rediscovery_wanted = False
            discovered, self._discovered = self._discovered, asyncio.Event()
            try:
                await self._discover()
            finally:
                discovered.set()
        if not worker.engine.check_reads_metrics and worker.scrapes.is_due():
            self._start_scrape()
        asked_at = time.monotonic()
        active_blocks = [rank.state.load.known_active_blocks for rank in worker.ranks]
        found = await worker.engine.check(self.client, worker.scrapes)
        # A sleeping engine passes its health check. Only its metrics can show that it has woken.
        if found.error and self._probe_warning == WorkerWarning.ASLEEP:
            return False
        worker.warn(
            WorkerWarning.USAGE_UNKNOWN, found.error and f"load that bypasses us is unseen: {found.error}"
        )
        reading = self._pack(found, active_blocks)
        self._apply_reading(reading, asked_at)
        self._probe_passed()
        if found.error or not worker.healthy:
            return False
        self._sharing.share(reading, asked_at)
        return True

    async def _discover(self) -> None:
        worker = self.worker
        facts, problems = await discover(self.client, worker.spec, self._connectors)
        worker.warn(WorkerWarning.DISCOVERY, f"some facts are missing: {problems[0]}" if problems else None)
        # Missing facts, such as the number of ranks, are filled with defaults, so ask again soon.
        self._checks_until_discovery = self._discovery_backoff if problems else _CHECKS_PER_DISCOVERY
        self._discovery_backoff = min(2 * self._checks_until_discovery, _CHECKS_PER_DISCOVERY)
        if problems and worker.ranks and facts.models == worker.facts.models:
            # Keep the earlier facts: a route that fails once does not mean that ranks or events are gone.
            facts = replace(
                worker.facts,
                adapters=facts.adapters,
                cards=facts.cards,
                bootstrap_port=facts.bootstrap_port or worker.facts.bootstrap_port,
                transfer=worker.facts.transfer or facts.transfer,
            )
        if facts != worker.facts:
            worker.spec = with_settled_role(worker.spec, facts)
            await self._subscriptions.update(facts)
        # The cards hold times, which differ with each reply.
        known = worker.spec.address.url, self._interval_s, replace(worker.facts, cards=[])
        self._digest = _hash_of(known)

    def _start_scrape(self) -> asyncio.Task[None]:
        if self._scraping is None or self._scraping.done():
            self._scraping = asyncio.create_task(self._scrape())
        return self._scraping

    async def _scrape(self) -> None:
        """Runs as a task of its own, so that a slow /metrics does not delay the health check."""
        with suppress(ProbeError):
            await self.worker.scrapes.fetch(self.client)

    def _pack(self, found: HealthReading, active_blocks: list[int]) -> Reading:
        """`active_blocks` is the load of each rank that the router knew of when the check was sent."""
        worker = self.worker
        ranks = [
            RankReading(
                found.usage.get(rank.number),
                found.waiting.get(rank.number),
                _hash_of(found.work_done[rank.number]) if rank.number in found.work_done else None,
                max(known_blocks, rank.state.load.known_active_blocks),
            )
            for rank, known_blocks in zip(worker.ranks, active_blocks, strict=True)
        ]
        start_time = found.start_time if worker.facts.has_one_front_end else None
        return Reading(worker.id, self._digest, start_time, ranks)

    def _take_shared(self, sender: str, reading: Reading) -> None:
        worker, now = self.worker, time.monotonic()
        is_alike = reading.digest == self._digest and reading.start_time in (None, self._engine_start_time)
        if not (is_alike and reading.ranks and len(reading.ranks) == len(worker.ranks)):
            if sender == worker.prober:
                self._stop_following(has_failed=reading.ranks is None)
        elif self._sharing.follow(sender, now) and not (self._is_probing or self._has_doubt()):
            self._apply_reading(reading, now)
            worker.warn(WorkerWarning.USAGE_UNKNOWN, None)
            worker.scrapes.skip(self._start_scrape)
            self._probes.readings_taken += 1
            self._readings_taken += 1
            if self._readings_taken % _READINGS_PER_DIAGNOSIS == 0:
                diagnose(worker, self._store, now)

    def _stop_following(self, has_failed: bool) -> None:
        self._sharing.stop_following(ProbeReason.PROBER_FAILED if has_failed else ProbeReason.WORKER_CHANGED)
        if not has_failed:
            self._checks_until_discovery = 0
        # Two probes that fail in one moment must not count as two in a row.
        if not (self._is_probing or self.worker.failed_probes):
            self._probe_wanted.set()

    def _apply_reading(self, reading: Reading, asked_at: float) -> None:
        worker, start_time, now = self.worker, reading.start_time, time.monotonic()
        restarted = start_time is not None and self._engine_start_time not in (None, start_time)
        if restarted:
            self._checks_until_discovery = 0
        self._engine_start_time = start_time or self._engine_start_time
        valid_s = _CHECKS_UNTIL_USAGE_EXPIRES * self._interval_s + self._probes.fallback_delay_s(now)
        # Rates are taken between two readings of a queue, and ours may come just after a shared one.
        if is_queue_due := now > self._queue_read_at + self._interval_s / 2:
            self._queue_read_at = now
        for rank, found in zip(worker.ranks, reading.ranks or (), strict=True):
            state = rank.state
            if found.work_done is not None:
                rank.work_done = found.work_done
            if is_queue_due:
                rank.note_queue(found.waiting, now)
            if rank.subscriber:
                rank.subscriber.engine_answered(start_time, asked_at)
            # Without a start time, a worker that was down may have restarted.
            if restarted or (start_time is None and not worker.healthy):
                state.index.forget_sent()
            if found.usage is not None and state.index.capacity_tokens:
                used_tokens = found.usage * state.index.capacity_tokens
                state.load.note_usage(used_tokens, found.known_blocks, now + valid_s)

    def _probe_passed(self) -> None:
        worker = self.worker
        if worker.failed_probes and worker.healthy:
            worker.recovered_at = time.monotonic()
        worker.failed_probes, worker.is_dead = 0, False
        self._set_suspect(False)
        is_retrying_discovery = self._discovery_backoff < _CHECKS_PER_DISCOVERY
        if is_retrying_discovery and not worker.healthy and (missing := _missing_fact(worker)):
            self._set_probe_warning(WorkerWarning.UNHEALTHY, missing)
            return
        self._set_probe_warning(None, None)
        diagnose(worker, self._store, time.monotonic())
        self._set_healthy(True)

    def _probe_failed(self, error: ProbeError) -> None:
        worker, now = self.worker, time.monotonic()
        if error.reason == WorkerWarning.OUT_OF_SOCKETS:
            # The router is at fault, so the worker keeps its state.
            self._set_probe_warning(error.reason, str(error))
            worker.scrapes.failed(error)
            return
        for rank in worker.ranks:
            rank.observe_counters(now)
        if not worker.failed_probes:
            self._failing_since = now
        worker.failed_probes += 1
        # A worker that refuses connections or our key, or is asleep, can take no new request.
        refuses_requests = error.certain and error.reason != WorkerWarning.UNHEALTHY
        if worker.healthy and not refuses_requests and worker.failed_probes < _FAILURES_TO_GO_DOWN:
            return
        progress_at = max([rank.progress.progress_at for rank in worker.ranks], default=0.0)
        is_working = progress_at > max(self._failing_since, now - self._recent_progress_s)
        # A canary route that times out makes the engine call itself unhealthy, which proves nothing new.
        canary_route = worker.engine.canary_route(worker.facts, worker.spec.role)
        is_from_canary = canary_route is not None and any(rank.is_suspect for rank in worker.ranks)
        if refuses_requests or not worker.healthy or (error.certain and not (is_working or is_from_canary)):
            worker.is_dead = error.certain and not refuses_requests and worker.engine.unhealthy_means_dead
            self.mark_down(error)
        elif is_working:
            self._set_probe_warning(error.reason, str(error))
            self._set_suspect(False)
        else:
            self.mark_suspect(error)

    def _set_probe_warning(self, reason: WorkerWarning | None, message: str | None) -> None:
        """Replaces the warning of the previous probe."""
        if self._probe_warning and self._probe_warning != reason:
            self.worker.warn(self._probe_warning, None)
        self._probe_warning = reason
        if reason:
            self.worker.warn(reason, message)

    def _set_suspect(self, is_suspect: bool) -> None:
        if self.worker.is_suspect != is_suspect:
            self.worker.is_suspect = is_suspect
            self._on_change()

    def _set_healthy(self, healthy: bool) -> None:
        if self.worker.healthy != healthy:
            self.worker.healthy = healthy
            log.info("worker is up" if healthy else "worker is down", extra={"worker": self.worker.id})
            self._on_change()


def _hash_of(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return xxh3_64_intdigest(repr(value).encode())


def _missing_fact(worker: Worker) -> str | None:
    """Why to keep a worker down while discovery is retried. After the retries, defaults are used."""
    if worker.guesses_bootstrap_port:  # A hand-off to the wrong port fails.
        return "/server_info has not yet told its bootstrap port"
    if worker.facts.is_role_unread:  # A request can kill an engine that was given the wrong role.
        return "it has not yet shown its role, since a route that describes it fails"
    return None
