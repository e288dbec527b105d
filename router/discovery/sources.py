"""Joins the configured workers and the pods, and hands them to the roster."""

import asyncio
import logging
from contextlib import suppress

from kvrouter.events.time_slicer import TimeSlicer, end_tasks
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.discovery.credentials import read_credentials
from kvrouter.router.discovery.follower import Follower
from kvrouter.router.discovery.pod_api import PodApi
from kvrouter.router.discovery.reconciler import Definition, WorkerReconciler
from kvrouter.router.discovery.reloader import Reloader
from kvrouter.router.discovery.selection import NO_ADDRESS, select
from kvrouter.router.discovery.status import DiscoveryStatus, SkippedPod, SourceError, SourceStatus

log = logging.getLogger(__name__)

_FIRST_LIST_TIMEOUT_S = 10.0
_GATHER_S = 0.05


def pod_namespace(settings: Settings) -> str | None:
    """None without a selector. Raises ConfigError if there are no credentials to start with."""
    if not settings.selectors:
        return None
    try:
        credentials = read_credentials(settings.kubeconfig)
    except SourceError as error:
        raise ConfigError(str(error)) from None
    return settings.namespace or credentials.namespace


class Discovery:
    def __init__(
        self, settings: Settings, namespace: str | None, reconciler: WorkerReconciler, slicer: TimeSlicer
    ) -> None:
        self.is_starting = namespace is not None
        self._namespace = namespace
        self._reconciler = reconciler
        self._configured = settings.workers
        self._skipped: list[SkippedPod] = []
        self._has_news = asyncio.Event()
        self._followers: dict[Role, Follower] = {}
        self._reloader: Reloader | None = None
        self._tasks: list[asyncio.Task[None]] = []
        if namespace:
            for role, selector in settings.selectors.items():
                api, status = (
                    PodApi(settings.kubeconfig, namespace, selector),
                    SourceStatus(f"{role}_selector", selector),
                )
                self._followers[role] = follower = Follower(api, role, status, slicer, self._has_news.set)
                self._tasks.append(asyncio.create_task(follower.run(settings.relist_interval)))
            self._tasks.append(asyncio.create_task(self._follow_pods()))
        # A pipe, as in `--config <(command)`, can be read only once.
        if settings.origin and settings.origin.path.is_file():
            self._reloader = Reloader(settings, settings.origin, self._reconfigure)
            self._tasks.append(asyncio.create_task(self._reloader.run()))

    def status(self) -> DiscoveryStatus:
        sources = [each.status for each in (*self._followers.values(), self._reloader) if each]
        needs_restart = self._reloader.needs_restart if self._reloader else []
        return DiscoveryStatus(self._namespace, sources, self._skipped, needs_restart)

    def reload(self) -> None:
        if self._reloader:
            self._reloader.reload_now()
        else:
            log.warning("there is no config file to reload")

    async def close(self) -> None:
        await end_tasks(*self._tasks)

    async def _follow_pods(self) -> None:
        # A clash between two selectors shows only once both have been listed.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LIST_TIMEOUT_S):
                for follower in self._followers.values():
                    await follower.has_listed.wait()
        while True:
            self._has_news.clear()
            try:
                self._publish()
            except Exception:
                log.exception("applying the pods failed")
            self.is_starting = False
            await asyncio.sleep(_GATHER_S)
            await self._has_news.wait()

    async def _reconfigure(self, specs: tuple[WorkerSpec, ...]) -> None:
        # The old workers serve until the new ones can, so that replacing them all refuses no request.
        taken = {claim for spec in specs for claim in spec.claims}
        self._configured = (*specs, *(old for old in self._configured if taken.isdisjoint(old.claims)))
        self._publish()
        await self._reconciler.until_probed(specs)
        self._configured = specs
        self._publish()

    def _publish(self) -> None:
        matched = {role: follower.pods.values() for role, follower in self._followers.items()}
        chosen, skipped = select(matched, self._configured)
        for each in set(skipped).difference(self._skipped):
            level = logging.INFO if each.reason == NO_ADDRESS else logging.WARNING
            log.log(
                level, "skipped a pod", extra={"pod": each.pod, "reason": each.reason, "cause": each.detail}
            )
        self._skipped = skipped
        self._reconciler.define([*map(Definition, self._configured), *chosen])
