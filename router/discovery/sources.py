"""Merges the configured workers with the discovered pods, and hands the result to the reconciler."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from kvrouter.events.time_slicer import TimeSlicer, end_tasks
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.discovery.credentials import CredentialSource
from kvrouter.router.discovery.pod_watcher import PodWatcher, pod_api
from kvrouter.router.discovery.pods import read_pod
from kvrouter.router.discovery.pool_watcher import PoolWatcher
from kvrouter.router.discovery.pools import Pool
from kvrouter.router.discovery.reconciler import Definition, WorkerReconciler
from kvrouter.router.discovery.reloader import ConfigReloader
from kvrouter.router.discovery.selection import select
from kvrouter.router.discovery.status import (
    DiscoveryStatus,
    PodSkipReason,
    SkippedPod,
    SourceError,
    SourceStatus,
)

log = logging.getLogger(__name__)

_FIRST_LIST_TIMEOUT_S = 10.0
_DEBOUNCE_S = 0.05


def pod_namespace(settings: Settings) -> str | None:
    """The namespace to watch, if any. Raises ConfigError for unusable credentials.

    It blocks, so it is for start-up only. An exec plug-in is not run yet: it may be slow, or fail for a time.
    """
    if not settings.discovers_pods:
        return None
    try:
        with ThreadPoolExecutor(1) as thread:  # Reading a kubeconfig runs an event loop of its own.
            credentials = thread.submit(CredentialSource(settings.kubeconfig, run_plugin=False).read).result()
    except SourceError as error:
        raise ConfigError(str(error)) from None
    return settings.namespace or credentials.namespace


class Discovery:
    """Runs a watcher for each selector and for the pool, and a reloader for the config file."""

    def __init__(
        self,
        settings: Settings,
        namespace: str | None,
        reconciler: WorkerReconciler,
        slicer: TimeSlicer,
        on_reload: Callable[[Settings], None],
    ) -> None:
        self.is_starting = namespace is not None
        self._namespace = namespace
        self._on_reload = on_reload
        self._reconciler = reconciler
        self._configured = settings.workers
        self._skipped: list[SkippedPod] = []
        self._pods_changed = asyncio.Event()
        self._watchers: dict[Role, PodWatcher] = {}
        self._pool: PoolWatcher | None = None
        self._published_pool: Pool | None = None
        self._chosen: list[Definition] = []
        self._outgoing: list[Definition] = []
        """The workers from before an edit of the pool, until those that follow them have been probed."""
        self._reloader: ConfigReloader | None = None
        self._tasks: list[asyncio.Task[None]] = []
        if namespace:
            credentials, on_change = CredentialSource(settings.kubeconfig), self._pods_changed.set
            for role, selector in settings.selectors.items():
                api, read = pod_api(credentials, namespace, selector), partial(read_pod, role=role)
                status = SourceStatus(f"{role}_selector", selector)
                self._watchers[role] = PodWatcher(api, read, status, slicer, on_change)
            if settings.inference_pool:
                self._pool = PoolWatcher(credentials, namespace, settings.inference_pool, slicer, on_change)
            for watcher in self._pod_sources:
                self._tasks.append(asyncio.create_task(watcher.run(settings.relist_interval)))
            self._tasks.append(asyncio.create_task(self._publish_pod_changes()))
        # A pipe, as in `--config <(command)`, can be read only once.
        if settings.origin and settings.origin.path.is_file():
            self._reloader = ConfigReloader(settings, settings.origin, self._reconfigure)
            self._tasks.append(asyncio.create_task(self._reloader.run()))

    @property
    def _pod_sources(self) -> list[PodWatcher | PoolWatcher]:
        return [*self._watchers.values(), *filter(None, [self._pool])]

    def status(self) -> DiscoveryStatus:
        sources = [each.status for each in (*self._pod_sources, self._reloader) if each]
        needs_restart = self._reloader.needs_restart if self._reloader else []
        return DiscoveryStatus(self._namespace, sources, self._skipped, needs_restart)

    def reload(self) -> None:
        if self._reloader:
            self._reloader.reload_now()
        else:
            log.warning("there is no config file to reload")

    async def close(self) -> None:
        await end_tasks(*self._tasks)

    async def _publish_pod_changes(self) -> None:
        # Wait for every first list: only then does a pod that matches two selectors show.
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LIST_TIMEOUT_S):
                for watcher in self._pod_sources:
                    await watcher.has_listed.wait()
        while True:
            self._pods_changed.clear()
            try:
                await self._follow_pool_edit()
                self._publish()
            except Exception:
                log.exception("applying the pods failed")
            self.is_starting = False
            await asyncio.sleep(_DEBOUNCE_S)
            await self._pods_changed.wait()

    async def _follow_pool_edit(self) -> None:
        """The old workers serve until the new ones can, so that a change of selector refuses no request."""
        before, self._published_pool = self._published_pool, self._pool.pods_of if self._pool else None
        if before and self._published_pool not in (before, None):
            self._outgoing = self._chosen
            try:
                self._publish()
                await self._reconciler.until_probed([each.spec for each in self._chosen if each.is_ready])
            finally:
                self._outgoing = []

    async def _reconfigure(self, settings: Settings) -> None:
        self._on_reload(settings)
        specs = settings.workers
        # The old workers serve until the new ones can, so that replacing them all refuses no request.
        taken = {claim for spec in specs for claim in spec.claims}
        self._configured = (*specs, *(old for old in self._configured if taken.isdisjoint(old.claims)))
        self._publish()
        await self._reconciler.until_probed(specs)
        self._configured = specs
        self._publish()

    def _publish(self) -> None:
        matched = {role: watcher.pods.values() for role, watcher in self._watchers.items()}
        self._chosen, skipped = select(
            matched, self._configured, self._pool.pods.values() if self._pool else ()
        )
        for each in set(skipped).difference(self._skipped):
            level = logging.INFO if each.reason is PodSkipReason.NO_ADDRESS else logging.WARNING
            log.log(
                level, "skipped a pod", extra={"pod": each.pod, "reason": each.reason, "cause": each.detail}
            )
        self._skipped = skipped
        definitions = [*map(Definition, self._configured), *self._chosen]
        if self._outgoing:
            taken = {claim for each in definitions for claim in each.spec.claims}
            definitions += [each for each in self._outgoing if taken.isdisjoint(each.spec.claims)]
        self._reconciler.define(definitions)
