"""Keeps the pods of one selector: a list, a watch from there, and then the next list."""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.config.worker_spec import MAX_WORKERS, Role
from kvrouter.router.discovery.pod_api import EXPIRED, PodApi
from kvrouter.router.discovery.pods import Pod, PodObject, read_pod
from kvrouter.router.discovery.status import SourceError, SourceStatus

log = logging.getLogger(__name__)

_MAX_PODS = 4 * MAX_WORKERS
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0


class Follower:
    def __init__(
        self, api: PodApi, role: Role, status: SourceStatus, slicer: TimeSlicer, on_change: Callable[[], None]
    ) -> None:
        self.pods: dict[str, Pod] = {}
        """By UID. No failure changes it."""
        self.status = status
        self.has_listed = asyncio.Event()
        self._api = api
        self._role = role
        self._slicer = slicer
        self._on_change = on_change

    async def run(self, relist_interval_s: float) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            began_at = time.monotonic()
            if await self._round(relist_interval_s):
                pause_s = _FIRST_PAUSE_S
                continue
            if time.monotonic() - began_at > 2 * _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            # Replicas lose their watches together, and should not come back together.
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _round(self, seconds: float) -> bool:
        """Whether the watch lasted until the next list was due."""
        try:
            return await self._watch(await self._list(), seconds)
        except SourceError as error:
            if error.reason == EXPIRED and self.has_listed.is_set():
                self.status.count(EXPIRED)  # This is routine, and the next list mends it.
            else:
                self.status.failed(error)
        except Exception:
            log.exception("following pods failed")
            self.status.failed(SourceError("internal_error", "see the router's log"))
        return False

    async def _list(self) -> str:
        pods: dict[str, Pod] = {}
        page = None
        while page is None or page.metadata.next_page:
            page = await self._api.page(after=page)
            for given in page.items or ():
                self._put(pods, given, is_listed=True)
                await self._slicer.pause()
        if pods != self.pods:
            self.pods = pods
            self._on_change()
        self.status.was_read(len(pods))
        self.has_listed.set()
        return page.metadata.resource_version

    async def _watch(self, version: str, seconds: float) -> bool:
        async with self._api.watch(version, seconds) as changes:
            self.status.works()
            try:
                async with asyncio.timeout(seconds):
                    async for is_listed, given in changes:
                        if self._put(self.pods, given, is_listed):
                            self.status.found = len(self.pods)
                            self._on_change()
                        await self._slicer.pause()
            except TimeoutError:
                return True
        self.status.count("watch_ended")
        return False

    def _put(self, pods: dict[str, Pod], given: PodObject, is_listed: bool) -> bool:
        """Whether it is news."""
        before = pods.pop(given.metadata.uid, None)
        pod = read_pod(given, self._role) if is_listed else None
        if pod:
            if len(pods) >= _MAX_PODS:
                raise SourceError("too_many_pods", f"more than {_MAX_PODS} pods match; narrow the selector")
            pods[pod.uid] = pod
        return pod != before
