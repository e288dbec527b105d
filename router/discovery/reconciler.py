"""Keeps the fleet equal to the desired workers: those of the settings, the pods and the admin API.

The admin API's additions, drains and resyncs are entries in the store's registry, which all replicas share.
"""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.config.worker_spec import MAX_WORKERS, WorkerSpec, parse_spec
from kvrouter.router.errors import ApiError
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.monitor import Monitor
from kvrouter.router.workers.worker import Worker

log = logging.getLogger(__name__)

# A registry entry's name is one of these prefixes and a worker's id.
_WORKER, _DRAIN, _DEADLINE, _RESYNC = "worker:", "drain:", "deadline:", "resync:"
_MOVE_EVERY_S = 0.1
_FIRST_PROBE_TIMEOUT_S = 2.0


class Definition(NamedTuple):
    """A worker that comes from a flag, a variable, the config file or a pod, and not from the admin API."""

    spec: WorkerSpec
    is_ready: bool = True
    drain_deadline: float | None = None
    """A terminating pod has one."""


class _StoredDeadline(msgspec.Struct):
    """An entry of its own, since a replica of an earlier release knows only a drain's plain value."""

    at: float
    drain_time: int
    """The time of the drain's entry. That replica can undo or repeat the drain, and leave this behind."""


class WorkerReconciler:
    def __init__(self, fleet: Fleet, configured: Iterable[WorkerSpec]) -> None:
        self.skipped: dict[str, str] = {}
        """Stored workers that this replica cannot add, with the reason."""
        self._fleet = fleet
        self._defined = {spec.id: Definition(spec) for spec in configured}
        for definition in self._defined.values():
            fleet.add(definition.spec)
        self._registry = fleet.store.registry
        self._registry.on_merge = self._on_registry_merge
        self._started_at = time.time() * 1000
        self._lock = asyncio.Lock()
        self._needs_reconcile = asyncio.Event()
        self._tasks = [asyncio.create_task(each) for each in (self._run(), self._move_overdue_requests())]

    @property
    def is_busy(self) -> bool:
        return self._needs_reconcile.is_set() or self._lock.locked()

    async def close(self) -> None:
        async with self._lock:
            await end_tasks(*self._tasks)

    def define(self, definitions: Iterable[Definition]) -> None:
        """Replaces all definitions. Departing workers start to drain at once; the rest happens in a task."""
        before, self._defined = self._defined, {each.spec.id: each for each in definitions}
        for worker_id, monitor in self._fleet.monitors.items():
            definition = self._defined.get(worker_id)
            if definition != before.get(worker_id):
                if definition and monitor.worker.spec.defined_in:  # A new weight does not make a new worker.
                    self._fleet.set_weight(monitor.worker, definition.spec.weight)
                self._apply_flags(monitor, acts_on_resync=False)
            if definition and monitor.worker.spec.defined_in and definition.spec == monitor.worker.spec:
                monitor.worker.spec = definition.spec  # `defined_in` may name another line now.
        self._needs_reconcile.set()

    async def until_probed(self, specs: Iterable[WorkerSpec]) -> None:
        """Wait briefly until these workers have joined the fleet, and have had their first probe."""
        await asyncio.shield(self._reconcile_now())  # A removal must not be left half done.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_PROBE_TIMEOUT_S):
                for monitor in filter(None, (self._fleet.monitors.get(spec.id) for spec in specs)):
                    await monitor.first_probe_done.wait()

    async def add(self, keys: Mapping[str, str]) -> Monitor:
        try:
            spec = parse_spec(keys, None, None)
        except ValueError as error:
            raise ApiError(400, "invalid_worker", str(error)) from None
        async with self._lock:
            monitor = self._fleet.add(spec)
            self._clear_entries(spec.id)
            self._registry.set(_WORKER + spec.id, dict(keys))
            self._apply_flags(monitor, acts_on_resync=False)
        await self._fleet.store.save_registry()
        return monitor

    async def remove(self, worker_id: str) -> None:
        async with self._lock:
            if worker_id in self.skipped:
                self._registry.set(_WORKER + worker_id, None)
                del self.skipped[worker_id]
            elif defined_in := self._fleet.monitor(worker_id).worker.spec.defined_in:
                message = f"Worker '{worker_id}' is defined in {defined_in}. Remove it there, or drain it."
                raise ApiError(409, "worker_is_configured", message)
            else:
                self._clear_entries(worker_id)
                await self._drop(self._fleet.monitor(worker_id).worker)
        self._needs_reconcile.set()  # A skipped worker may have been waiting for its name or address.
        await self._fleet.store.save_registry()

    async def set_draining(self, worker_id: str, draining: bool, within_s: float | None = None) -> Worker:
        """After `within_s`, the worker's running requests move to others."""
        monitor, registry = self._fleet.monitor(worker_id), self._registry
        registry.set(_DRAIN + worker_id, _flag_value(monitor.worker.spec) if draining else None)
        if within_s is None:
            self._clear_entries(worker_id, _DEADLINE)
        else:
            deadline = _StoredDeadline(round(time.time() + within_s, 3), registry.set_at(_DRAIN + worker_id))
            registry.set(_DEADLINE + worker_id, msgspec.to_builtins(deadline))
        return await self._apply_and_save(monitor)

    async def resync(self, worker_id: str) -> Worker:
        monitor = self._fleet.monitor(worker_id)
        self._registry.set(_RESYNC + worker_id, _flag_value(monitor.worker.spec))
        return await self._apply_and_save(monitor)

    async def _apply_and_save(self, monitor: Monitor) -> Worker:
        self._apply_flags(monitor, acts_on_resync=True)
        await self._fleet.store.save_registry()
        return monitor.worker

    def _clear_entries(self, worker_id: str, *prefixes: str) -> None:
        for prefix in prefixes or (_WORKER, _DRAIN, _DEADLINE, _RESYNC):
            if self._registry.value(prefix + worker_id) is not None:
                self._registry.set(prefix + worker_id, None)

    def _on_registry_merge(self, is_first: bool) -> None:
        for monitor in self._fleet.monitors.values():
            # Ignore a resync from before this replica started: its index is newer than that request.
            is_recent = self._registry.set_at(_RESYNC + monitor.worker.id) > self._started_at
            self._apply_flags(monitor, acts_on_resync=is_recent or not is_first)
        self._needs_reconcile.set()

    def _apply_flags(self, monitor: Monitor, acts_on_resync: bool) -> None:
        """Gives a worker its pod's readiness, and its drain and resync from the registry."""
        worker, registry = monitor.worker, self._registry
        if worker.spec.defined_in is None and not worker.added_at:
            worker.added_at = registry.set_at(_WORKER + worker.id)
        self._apply_drain(worker)
        resynced_at = registry.set_at(_RESYNC + worker.id)
        if acts_on_resync and resynced_at > worker.resynced_at:
            monitor.resync()
        worker.resynced_at = resynced_at

    def _apply_drain(self, worker: Worker) -> None:
        pod_deadline = None
        if worker.spec.defined_in:
            definition = self._defined.get(worker.id)
            if not (definition and definition.spec == worker.spec.as_given):
                self._fleet.set_draining(worker, True)
                return
            pod_deadline = definition.drain_deadline
            self._fleet.set_pod_state(worker, definition.is_ready, is_terminating=pod_deadline is not None)
        elif self._registry.value(_WORKER + worker.id) is None:
            return  # Another replica has removed it. It keeps its drain until it leaves this fleet too.
        is_drained = self._registry.value(_DRAIN + worker.id) == _flag_value(worker.spec)
        deadlines = (pod_deadline, self._stored_deadline(worker.id) if is_drained else None)
        worker.drain_deadline = min((each for each in deadlines if each is not None), default=None)
        self._fleet.set_draining(worker, is_drained or pod_deadline is not None)

    def _stored_deadline(self, worker_id: str) -> float | None:
        try:
            stored = msgspec.convert(self._registry.value(_DEADLINE + worker_id), _StoredDeadline)
        except msgspec.ValidationError:
            return None
        return stored.at if stored.drain_time == self._registry.set_at(_DRAIN + worker_id) else None

    async def _move_overdue_requests(self) -> None:
        """Again and again, since a request stays until another worker can take it."""
        while True:
            await asyncio.sleep(_MOVE_EVERY_S)
            for worker in self._fleet.workers:
                if worker.drain_deadline is not None and worker.drain_deadline <= time.time():
                    self._fleet.move_requests(worker)

    async def _run(self) -> None:
        while True:
            await self._needs_reconcile.wait()
            await self._reconcile_now()

    async def _reconcile_now(self) -> None:
        async with self._lock:
            self._needs_reconcile.clear()
            try:
                await self._reconcile()
            except Exception:
                log.exception("updating the workers failed")

    async def _reconcile(self) -> None:
        desired, skipped = self._desired_workers()
        workers = self._fleet.workers
        gone = [each for each in workers if desired.get(each.id) != (each.spec.as_given, each.added_at)]
        # Concurrently, since each removal may wait for an unresponsive Redis.
        await asyncio.gather(*map(self._remove_from_fleet, gone))
        for worker_id, (spec, _) in desired.items():
            is_still_desired = spec.defined_in or self._registry.value(_WORKER + worker_id) is not None
            if is_still_desired and worker_id not in self._fleet.monitors:
                try:
                    self._apply_flags(self._fleet.add(spec), acts_on_resync=False)
                except ApiError as error:
                    skipped[worker_id] = str(error)
                else:
                    log.info("worker joined", extra={"worker": worker_id, "url": spec.address.url})
                await self._fleet.store.slicer.pause()
        for worker_id in skipped.keys() - self.skipped.keys():
            log.warning("skipped a stored worker", extra={"worker": worker_id, "reason": skipped[worker_id]})
        self.skipped = skipped

    async def _remove_from_fleet(self, worker: Worker) -> None:
        await self._fleet.store.slicer.pause()
        uid, successor = worker.spec.pod_uid, self._defined.get(worker.id)
        if uid and not (successor and successor.spec.pod_uid == uid):
            # Clear a departed pod's drain and resync, or the registry would grow with every pod.
            if self._registry.value(_DRAIN + worker.id) in (uid, None):
                self._clear_entries(worker.id, _DRAIN, _DEADLINE)
            if self._registry.value(_RESYNC + worker.id) == uid:
                self._clear_entries(worker.id, _RESYNC)
        log.info("worker left", extra={"worker": worker.id, "url": worker.spec.address.url})
        await self._drop(worker)

    async def _drop(self, worker: Worker) -> None:
        if worker.drain_deadline is not None:  # Once it has left the fleet, nothing would move them.
            self._fleet.move_requests(worker)
        await self._fleet.remove(worker.id)

    def _desired_workers(self) -> tuple[dict[str, tuple[WorkerSpec, int]], dict[str, str]]:
        """Each worker's spec and time of addition, and the reasons why stored workers are skipped.

        In a clash a defined worker wins, and then the earliest added, so that all replicas agree.
        """
        desired = {worker_id: (each.spec, 0) for worker_id, each in self._defined.items()}
        owners = {claim: spec.id for spec, _ in desired.values() for claim in spec.claims}
        skipped = {}
        stored = sorted((each.time, name, each.value) for name, each in self._registry.settings.items())
        for added_at, name, keys in stored:
            if not name.startswith(_WORKER) or keys is None:
                continue
            try:
                spec = parse_spec(msgspec.convert(keys, dict[str, str]), None, None)
                if name != _WORKER + spec.id:
                    raise ValueError("it is stored under another name")
                if owner := owners.get(spec.id) or owners.get(spec.address):
                    raise ValueError(f"worker '{owner}' has its name or address")
                if len(desired) >= MAX_WORKERS:
                    raise ValueError(f"a fleet holds at most {MAX_WORKERS} workers")
            except ValueError as error:
                skipped[name.removeprefix(_WORKER)] = str(error)
            else:
                desired[spec.id] = spec, added_at
                owners[spec.address] = spec.id
        return desired, skipped


def _flag_value(spec: WorkerSpec) -> str | bool:
    """What a drain or resync entry holds. A pod's is its UID, so a later pod of that name is unaffected."""
    return spec.pod_uid or True
