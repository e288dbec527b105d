"""The router's workers, each with its monitor, and the catalog that is derived from their states."""

import asyncio
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from kvrouter.events.sockets import new_context
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.worker_spec import MAX_WORKERS, Role, WorkerSpec
from kvrouter.router.engines.client import ProbeError, WorkerClient
from kvrouter.router.engines.connector_traits import ConnectorTable
from kvrouter.router.engines.registry import profiles
from kvrouter.router.errors import ApiError
from kvrouter.router.health.monitor import Monitor
from kvrouter.router.health.sharing import Probes
from kvrouter.router.http.address import Address
from kvrouter.router.http.errors import DrainedError
from kvrouter.router.http.headers import bearer
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.store import Store

# For this long after its last worker is removed, a model gets 503 and not 404: a rollout may be under way.
_MODEL_AWAITED_S = 3600.0
_MAX_AWAITED_MODELS = 4096
# A larger fleet's workers take turns at the ticks, so that each has one of so many.
_WORKERS_PER_TICK = 16
_MOST_TICKS_PER_ROUND = 5


class Fleet:
    def __init__(self, store: Store, settings: Settings, connectors: ConnectorTable) -> None:
        profiles()  # Import the engine profiles now, so that doing so never stalls a request.
        self.store = store
        self.monitors: dict[str, Monitor] = {}
        self.probes = Probes(store.readings, settings.probe_interval)
        self._credentials = bearer(settings.worker_key)
        self._settings = settings
        self._connectors = connectors
        self._connections = ConnectionPool()
        self.descriptors = self._connections.descriptors
        self._zmq_context = new_context(settings.max_event_bytes)
        self._catalog: Catalog | None = None
        self._awaited_models: dict[str, float] = {}
        """The model names that removed workers served, each with its expiry time. Oldest first."""
        self._owners: dict[str | Address, WorkerSpec] = {}
        """Which worker has each id and each address. A worker that is being removed still has both."""
        self._ticks = 0
        self._expiring: list[Worker] = []
        """Workers with blocks that time out. They have every tick, since one removes only so many."""

    @property
    def workers(self) -> list[Worker]:
        return [monitor.worker for monitor in self.monitors.values()]

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._catalog = Catalog(self.workers, self._awaited_models.keys())
        return self._catalog

    @property
    def awaited_models(self) -> Collection[str]:
        return self._awaited_models.keys()

    @property
    def has_settled(self) -> bool:
        return not self.store.is_starting and all(each.has_settled for each in self.monitors.values())

    def _invalidate_catalog(self) -> None:
        self._catalog = None

    def monitor(self, worker_id: str) -> Monitor:
        if worker_id not in self.monitors:
            raise ApiError(404, "worker_not_found", f"There is no worker '{worker_id}'.")
        return self.monitors[worker_id]

    def add(self, spec: WorkerSpec) -> Monitor:
        if other := self._owners.get(spec.address):
            raise ApiError(409, "address_taken", f"{spec.address.url} is already worker '{other.id}'.", "url")
        if other := self._owners.get(spec.id):
            raise ApiError(409, "name_taken", f"'{spec.id}' already names {other.address.url}.", "name")
        if len(self.monitors) >= MAX_WORKERS:
            raise ApiError(409, "fleet_full", f"A fleet holds at most {MAX_WORKERS} workers.")
        client = WorkerClient(self._connections, spec.address, self._credentials)
        monitor = Monitor(
            Worker(spec),
            client,
            self.store,
            self.probes,
            self._zmq_context,
            self.descriptors,
            self._settings,
            self._connectors,
            self._invalidate_catalog,
        )
        self.monitors[spec.id] = monitor
        self._owners |= dict.fromkeys(spec.claims, spec)
        self._invalidate_catalog()
        return monitor

    async def remove(self, worker_id: str, forget: bool = True) -> None:
        """Requests that the worker is serving run to their end."""
        monitor = self.monitors.pop(worker_id)
        for name in monitor.worker.model_names():
            self._awaited_models.pop(name, None)
            self._awaited_models[name] = time.monotonic() + _MODEL_AWAITED_S
        self._invalidate_catalog()
        try:
            await monitor.stop(forget)
        finally:
            for claim in monitor.worker.spec.claims:
                del self._owners[claim]

    def set_weight(self, worker: Worker, weight: float | None) -> None:
        if worker.spec.weight != weight:
            worker.spec = replace(worker.spec, weight=weight)
            self._invalidate_catalog()

    def set_draining(self, worker: Worker, draining: bool) -> None:
        if worker.draining != draining:
            worker.draining = draining
            self._invalidate_catalog()

    def move_requests(self, worker: Worker) -> None:
        """Moves the requests of a worker that takes no new ones. Those that cannot move yet keep running."""
        if worker.is_up:
            return
        for rank in worker.ranks:
            for reply in rank.progress.waiting:
                # Unless it is awaited, output may have come that the request's task has yet to see.
                if reply.response.is_awaited and reply.can_move():
                    reply.response.fail(DrainedError("it is being drained"))
            for reply in rank.progress.streaming:
                if reply.move:
                    reply.move(DrainedError("it is being drained"))

    def set_pod_state(self, worker: Worker, is_ready: bool, is_terminating: bool) -> None:
        is_unready = not is_ready
        is_unexpected = is_unready and not is_terminating
        worker.warn(
            WorkerWarning.POD_NOT_READY,
            "Kubernetes does not count its pod as ready" if is_unexpected else None,
        )
        if worker.is_unready_pod != is_unready:
            worker.is_unready_pod = is_unready
            self._invalidate_catalog()

    def report_unreachable(self, worker: Worker, cause: str, is_certain: bool) -> None:
        """A request could not connect. The worker is down, or else suspect, until its next good probe."""
        monitor = self.monitors.get(worker.id)
        if monitor is not None and monitor.worker is worker:
            mark = monitor.mark_down if is_certain else monitor.mark_suspect
            mark(ProbeError(WorkerWarning.UNREACHABLE, cause))

    def set_suspicion(self, rank: Rank, is_suspect: bool, is_hung: bool) -> None:
        if is_suspect != rank.is_suspect:
            rank.is_suspect = is_suspect
            self._invalidate_catalog()
        if is_hung != rank.is_hung:
            rank.is_hung = is_hung
            hung = next((each for each in rank.worker.ranks if each.is_hung), None)
            advice = "restart the engine, or raise --hang-timeout if its steps or KV transfers are that slow"
            timeout_s = self._settings.hang_timeout
            finding = f"rank {hung.number} made no progress for {timeout_s:g} s; {advice}" if hung else None
            rank.worker.warn(WorkerWarning.HUNG, finding)

    def count_failure(self, worker: Worker, now: float) -> None:
        """Count towards ejection: the worker broke off a stream, or failed a request that another served."""
        if worker.outliers.count_failure(now):
            worker.warn(
                WorkerWarning.FAILING, "it breaks streams, or fails what others serve, so it is avoided"
            )
            self._invalidate_catalog()

    def limit_if_on_probation(self, worker: Worker, now: float) -> None:
        """Called when a worker gets or fails a request. One on probation gets about a request a second."""
        if worker.outliers.is_on_probation:
            was_paused = worker.outliers.paused_until is not None
            worker.outliers.pause(now)
            if not was_paused:
                self._invalidate_catalog()

    def tick(self, now: float) -> None:
        self._connections.expire_idle(now)
        awaited = self._awaited_models
        while awaited and (len(awaited) > _MAX_AWAITED_MODELS or next(iter(awaited.values())) < now):
            del awaited[next(iter(awaited))]
        self._ticks += 1
        step = min(1 + len(self.monitors) // _WORKERS_PER_TICK, _MOST_TICKS_PER_ROUND)
        in_turn = islice(self.monitors.values(), self._ticks % step, None, step)
        workers = dict.fromkeys([*(monitor.worker for monitor in in_turn), *self._expiring])
        self._mark_shown_down(workers, now)
        self._expiring = []
        for worker in workers:
            outliers = worker.outliers
            if (outliers.ejected_until or outliers.paused_until) and outliers.expire(now):
                if outliers.ejected_until is None:
                    worker.warn(WorkerWarning.FAILING, None)
                self._invalidate_catalog()
            for rank in worker.ranks:
                rank.state.tick(now)
                if rank.state.index.blocks.has_timed_blocks:
                    self._expiring.append(worker)

    def _mark_shown_down(self, workers: Iterable[Worker], now: float) -> None:
        """Report a suspect or hung worker as down if a peer of its model and role has stayed sound.

        So the last worker of a role is never shown as down, nor are workers that pause and resume together.
        """
        sound: set[tuple[str, Role]] | None = None
        for worker in workers:
            if not (worker.is_suspect or (worker.ranks and all(rank.is_hung for rank in worker.ranks))):
                worker.is_shown_down = False
                continue
            if sound is None:
                since = now - self._settings.hang_timeout / 4
                sound = {
                    (each.facts.base_model, each.spec.role)
                    for each in self.workers
                    if each.is_trusted and not each.failed_probes and each.recovered_at < since
                }
            worker.is_shown_down = (worker.facts.base_model, worker.spec.role) in sound

    async def close(self) -> None:
        await asyncio.gather(*(self.remove(worker_id, forget=False) for worker_id in list(self.monitors)))
        self._connections.close()
        self._zmq_context.destroy()
