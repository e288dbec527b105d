"""The registry of workers."""

import asyncio

from events.sockets import new_context
from router.config.settings import Settings
from router.config.worker_spec import MAX_WORKERS, WorkerSpec
from router.errors import ApiError
from router.proxy.address import Address
from router.proxy.headers import bearer
from router.proxy.pool import Pool
from router.workers.catalog import Catalog
from router.workers.client import ProbeError, WorkerClient
from router.workers.monitor import Monitor
from router.workers.worker import Worker
from state.store import Store


class Fleet:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store = store
        self.monitors: dict[str, Monitor] = {}
        self._credentials = bearer(settings.worker_key)
        self._settings = settings
        self._pool = Pool()
        self._zmq_context = new_context(settings.max_event_bytes)
        self._catalog: Catalog | None = None
        self._owners: dict[str | Address, WorkerSpec] = {}
        """By id and by address. A worker that is being removed still holds both."""

    @property
    def workers(self) -> list[Worker]:
        return [monitor.worker for monitor in self.monitors.values()]

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._catalog = Catalog(self.workers)
        return self._catalog

    @property
    def has_settled(self) -> bool:
        return not self.store.is_starting and all(each.has_settled for each in self.monitors.values())

    def _changed(self) -> None:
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
        client = WorkerClient(self._pool, spec.address, self._credentials)
        monitor = Monitor(Worker(spec), client, self.store, self._zmq_context, self._settings, self._changed)
        self.monitors[spec.id] = monitor
        self._owners |= dict.fromkeys(spec.claims, spec)
        self._changed()
        return monitor

    async def remove(self, worker_id: str, forget: bool = True) -> None:
        """Requests that the worker is serving run to their end."""
        monitor = self.monitors.pop(worker_id)
        self._changed()
        try:
            await monitor.stop(forget)
        finally:
            for claim in monitor.worker.spec.claims:
                del self._owners[claim]

    def set_draining(self, worker: Worker, draining: bool) -> None:
        if worker.draining != draining:
            worker.draining = draining
            self._changed()

    def set_pod_state(self, worker: Worker, is_ready: bool, is_terminating: bool) -> None:
        is_unready = not is_ready
        is_unexpected = is_unready and not is_terminating
        worker.warn("pod_not_ready", "Kubernetes does not count its pod as ready" if is_unexpected else None)
        if worker.is_unready_pod != is_unready:
            worker.is_unready_pod = is_unready
            self._changed()

    def report_unreachable(self, worker: Worker, cause: str) -> None:
        """A request could not connect. The worker stays down until its next good probe."""
        monitor = self.monitors.get(worker.id)
        if monitor is not None and monitor.worker is worker:
            monitor.went_down(ProbeError("unreachable", cause))

    def set_hung(self, worker: Worker, finding: str | None) -> None:
        worker.is_hung = finding is not None
        worker.warn("hung", finding)
        self._changed()

    def blame(self, worker: Worker, now: float) -> None:
        """It broke off a stream, or failed a request that another worker then served."""
        if worker.standing.blame(now):
            worker.warn("failing", "it breaks streams, or fails what others serve, so it is avoided")
            self._changed()

    def tick(self, now: float) -> None:
        self._pool.expire_idle(now)
        for monitor in self.monitors.values():
            standing = monitor.worker.standing
            if standing.shunned_until is not None and now > standing.shunned_until:
                standing.shunned_until = None
                monitor.worker.warn("failing", None)
                self._changed()
            for rank in monitor.worker.ranks:
                rank.state.tick(now)

    async def close(self) -> None:
        await asyncio.gather(*(self.remove(worker_id, forget=False) for worker_id in list(self.monitors)))
        self._pool.close()
        self._zmq_context.destroy()
