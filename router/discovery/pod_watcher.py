"""Tracks the pods of one selector: it lists them, watches for changes, and lists again at intervals."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.config.worker_spec import MAX_WORKERS, Role
from kvrouter.router.discovery.pod_api import PodApi
from kvrouter.router.discovery.pods import Pod, PodObject, read_pod
from kvrouter.router.discovery.status import ErrorReason, SourceError, SourceStatus

log = logging.getLogger(__name__)

_MAX_PODS = 4 * MAX_WORKERS
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 10.0


class PodWatcher:
    def __init__(
        self, api: PodApi, role: Role, status: SourceStatus, slicer: TimeSlicer, on_change: Callable[[], None]
    ) -> None:
        self.pods: dict[str, Pod] = {}
        """By UID. While the API server fails, the last known pods stay."""
        self.status = status
        self.has_listed = asyncio.Event()
        self._api = api
        self._role = role
        self._slicer = slicer
        self._on_change = on_change

    async def run(self, relist_interval_s: float) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while True:
            began_at = time.monotonic()
            if await self._list_and_watch(relist_interval_s):
                backoff_s = _FIRST_BACKOFF_S
                continue
            if time.monotonic() - began_at > 2 * _MAX_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            # Jitter, so that replicas which lost their watches together do not all retry at once.
            await asyncio.sleep(backoff_s * random.uniform(0.5, 1))
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    async def _list_and_watch(self, seconds: float) -> bool:
        """Whether the watch lasted until the next list was due."""
        try:
            return await self._watch(await self._list(), seconds)
        except SourceError as error:
            if error.reason is ErrorReason.EXPIRED and self.has_listed.is_set():
                self.status.count_error(error.reason)  # Routine: the next list gives a new version.
            else:
                self.status.mark_failing(error)
        except Exception:
            log.exception("watching pods failed")
            self.status.mark_failing(SourceError(ErrorReason.INTERNAL_ERROR, "see the router's log"))
        return False

    async def _list(self) -> str:
        """Replaces the known pods, and returns the resource version to watch from."""
        pods: dict[str, Pod] = {}
        async for page in self._api.pages():
            for pod_object in page.items or ():
                self._update(pods, pod_object, exists=True)
                await self._slicer.pause()
        if pods != self.pods:
            self.pods = pods
            self._on_change()
        self.status.record_read(len(pods))
        self.has_listed.set()
        return page.metadata.resource_version

    async def _watch(self, version: str, seconds: float) -> bool:
        async with self._api.watch(version, seconds) as changes:
            self.status.mark_ok()
            try:
                async with asyncio.timeout(seconds):
                    async for exists, pod_object in changes:
                        if self._update(self.pods, pod_object, exists):
                            self.status.found = len(self.pods)
                            self._on_change()
                        await self._slicer.pause()
            except TimeoutError:
                return True
        self.status.count_error(ErrorReason.WATCH_ENDED)
        return False

    def _update(self, pods: dict[str, Pod], pod_object: PodObject, exists: bool) -> bool:
        """Adds, replaces or removes the pod. Returns whether anything that we use has changed."""
        before = pods.pop(pod_object.metadata.uid, None)
        pod = read_pod(pod_object, self._role) if exists else None
        if pod:
            if len(pods) >= _MAX_PODS:
                raise SourceError(
                    ErrorReason.TOO_MANY_PODS, f"more than {_MAX_PODS} pods match; narrow the selector"
                )
            pods[pod.uid] = pod
        return pod != before
