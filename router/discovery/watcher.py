"""Follows objects of the API server: it lists them, watches for changes, and lists again at intervals."""

import asyncio
import logging
import random
import time
from abc import ABC, abstractmethod
from typing import Generic

from kvrouter.router.discovery.kube_api import KubeApi, Shape
from kvrouter.router.discovery.status import ErrorReason, SourceError, SourceStatus

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 10.0


class Watcher(ABC, Generic[Shape]):
    def __init__(self, api: KubeApi[Shape], status: SourceStatus) -> None:
        self.status = status
        self.has_listed = asyncio.Event()
        self._api = api

    @abstractmethod
    async def _list(self) -> str:
        """Replaces what is known, and returns the resource version to watch from."""

    @abstractmethod
    async def _apply(self, changed: Shape, exists: bool) -> None: ...

    def _watch_began(self) -> None:
        self.status.mark_ok()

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
            version = await self._list()
            self.has_listed.set()
            return await self._watch(version, seconds)
        except SourceError as error:
            if error.reason is ErrorReason.EXPIRED and self.has_listed.is_set():
                self.status.count_error(error.reason)  # Routine: the next list gives a new version.
            else:
                self.status.mark_failing(error)
        except Exception:
            log.exception("watching the API server failed")
            self.status.mark_failing(SourceError(ErrorReason.INTERNAL_ERROR, "see the router's log"))
        return False

    async def _watch(self, version: str, seconds: float) -> bool:
        async with self._api.watch(version, seconds) as changes:
            self._watch_began()
            try:
                async with asyncio.timeout(seconds):
                    async for exists, changed in changes:
                        await self._apply(changed, exists)
            except TimeoutError:
                return True
        self.status.count_error(ErrorReason.WATCH_ENDED)
        return False
