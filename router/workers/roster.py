"""What operators change through the admin API. It goes through the store, and so reaches every replica."""

import asyncio
import logging
import time
from collections.abc import Mapping

import msgspec

from router.config.worker_spec import WorkerSpec, parse_spec
from router.errors import ApiError
from router.workers.fleet import Fleet
from router.workers.monitor import Monitor
from router.workers.worker import Worker

log = logging.getLogger(__name__)

_WORKER, _DRAIN, _RESYNC = "worker:", "drain:", "resync:"


class Roster:
    def __init__(self, fleet: Fleet) -> None:
        self.skipped: dict[str, str] = {}
        """Stored workers that this replica cannot add, with the reason."""
        self._fleet = fleet
        self._registry = fleet.store.registry
        self._registry.on_merge = self._merged
        self._started_at = time.time() * 1000
        self._turn = asyncio.Lock()
        self._has_news = asyncio.Event()
        self._task = asyncio.create_task(self._follow_registry())

    @property
    def is_busy(self) -> bool:
        return self._has_news.is_set() or self._turn.locked()

    async def close(self) -> None:
        async with self._turn:
            self._task.cancel()

    async def add(self, keys: Mapping[str, str]) -> Monitor:
        try:
            spec = parse_spec(keys, None, None)
        except ValueError as error:
            raise ApiError(400, "invalid_worker", str(error)) from None
        async with self._turn:
            monitor = self._fleet.add(spec)
            self._forget(spec.id)
            self._registry.set(_WORKER + spec.id, dict(keys))
            self._apply_to(monitor, acts_on_resync=False)
        await self._fleet.store.save_registry()
        return monitor

    async def remove(self, worker_id: str) -> None:
        async with self._turn:
            if worker_id in self.skipped:
                self._registry.set(_WORKER + worker_id, None)
                del self.skipped[worker_id]
            elif defined_in := self._fleet.monitor(worker_id).worker.spec.defined_in:
                message = f"Worker '{worker_id}' is defined in {defined_in}. Remove it there, or drain it."
                raise ApiError(409, "worker_is_configured", message)
            else:
                self._forget(worker_id)
                await self._fleet.remove(worker_id)
        self._has_news.set()  # It may have stood in another's way.
        await self._fleet.store.save_registry()

    async def set_draining(self, worker_id: str, draining: bool) -> Worker:
        return await self._set(_DRAIN, worker_id, draining or None)

    async def resync(self, worker_id: str) -> Worker:
        return await self._set(_RESYNC, worker_id, True)

    async def _set(self, aspect: str, worker_id: str, value: bool | None) -> Worker:
        monitor = self._fleet.monitor(worker_id)
        self._registry.set(aspect + worker_id, value)
        self._apply_to(monitor, acts_on_resync=True)
        await self._fleet.store.save_registry()
        return monitor.worker

    def _forget(self, worker_id: str) -> None:
        for aspect in (_WORKER, _DRAIN, _RESYNC):
            if self._registry.value(aspect + worker_id) is not None:
                self._registry.set(aspect + worker_id, None)

    def _merged(self, is_first: bool) -> None:
        for monitor in self._fleet.monitors.values():
            # A resync that was asked for before we started does not concern what we have read since.
            is_recent = self._registry.set_at(_RESYNC + monitor.worker.id) > self._started_at
            self._apply_to(monitor, acts_on_resync=is_recent or not is_first)
        self._has_news.set()

    def _apply_to(self, monitor: Monitor, acts_on_resync: bool) -> None:
        worker, registry = monitor.worker, self._registry
        if worker.spec.defined_in is None and not worker.added_at:
            worker.added_at = registry.set_at(_WORKER + worker.id)
        self._fleet.set_draining(worker, registry.value(_DRAIN + worker.id) is not None)
        resynced_at = registry.set_at(_RESYNC + worker.id)
        if acts_on_resync and resynced_at > worker.resynced_at:
            monitor.resync()
        worker.resynced_at = resynced_at

    async def _follow_registry(self) -> None:
        while True:
            await self._has_news.wait()
            async with self._turn:
                self._has_news.clear()
                try:
                    await self._reconcile()
                except Exception:
                    log.exception("applying the stored workers failed")

    async def _reconcile(self) -> None:
        wanted, skipped = self._wanted()
        for worker in self._fleet.workers:
            if worker.spec.defined_in is None and wanted.get(worker.id) != (worker.spec, worker.added_at):
                await self._fleet.remove(worker.id)
        for worker_id, (spec, _) in wanted.items():
            if (
                worker_id not in self._fleet.monitors
                and self._registry.value(_WORKER + worker_id) is not None
            ):
                try:
                    self._apply_to(self._fleet.add(spec), acts_on_resync=False)
                except ApiError as error:
                    skipped[worker_id] = str(error)
        for worker_id in skipped.keys() - self.skipped.keys():
            log.warning("skipped a stored worker", extra={"worker": worker_id, "reason": skipped[worker_id]})
        self.skipped = skipped

    def _wanted(self) -> tuple[dict[str, tuple[WorkerSpec, int]], dict[str, str]]:
        """Configured workers come first and then the earliest added, so all replicas settle a clash alike."""
        configured = [worker.spec for worker in self._fleet.workers if worker.spec.defined_in]
        owners = {claim: spec.id for spec in configured for claim in (spec.id, spec.address)}
        wanted, skipped = {}, {}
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
            except ValueError as error:
                skipped[name.removeprefix(_WORKER)] = str(error)
            else:
                wanted[spec.id] = spec, added_at
                owners[spec.address] = spec.id
        return wanted, skipped
