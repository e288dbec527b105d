"""Tracks an InferencePool and its pods. While the pool cannot be read, its last known version is followed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kvrouter.events.time_slicer import TimeSlicer, end_tasks
from kvrouter.router.discovery.credentials import CredentialSource
from kvrouter.router.discovery.kube_api import KubeApi, Resource
from kvrouter.router.discovery.pod_watcher import PodWatcher, pod_api
from kvrouter.router.discovery.pods import Pod
from kvrouter.router.discovery.pools import Pool, PoolObject, read_pool
from kvrouter.router.discovery.status import ErrorReason, SourceError, SourceStatus
from kvrouter.router.discovery.watcher import Watcher

log = logging.getLogger(__name__)

_POOLS = Resource("/apis/inference.networking.k8s.io/v1", "inferencepools", "InferencePool", PoolObject)
_SOURCE = "inference_pool"


class _SpecWatcher(Watcher[PoolObject]):
    """Tracks the pool itself."""

    def __init__(self, credentials: CredentialSource, namespace: str, name: str) -> None:
        # A list by name, unlike a get, tells a missing pool from a missing CRD.
        api = KubeApi(credentials, _POOLS, namespace, fieldSelector=f"metadata.name={name}")
        super().__init__(api, SourceStatus(_SOURCE, name))
        self.pool: Pool | None = None
        """The last usable version. None while the API server says that there is no such pool."""
        self.changed = asyncio.Event()
        self._missing = f"namespace {namespace} has no InferencePool named {name}"
        self._problem: SourceError | None = None

    async def _list(self) -> str:
        found: list[PoolObject] = []
        async for page in self._api.pages():
            found += page.items or ()
        self._take(found[0] if found else None)
        return page.metadata.resource_version

    async def _apply(self, changed: PoolObject, exists: bool) -> None:
        self._take(changed if exists else None)
        self._report()

    def _watch_began(self) -> None:
        self._report()

    def _take(self, pool_object: PoolObject | None) -> None:
        self._problem = None if pool_object else SourceError(ErrorReason.POOL_MISSING, self._missing)
        try:
            pool = read_pool(pool_object) if pool_object else None
        except SourceError as error:
            pool, self._problem = self.pool, error
        if pool != self.pool or not self.has_listed.is_set():
            self.pool = pool
            self.changed.set()

    def _report(self) -> None:
        if self._problem:
            self.status.mark_failing(self._problem)
        else:
            self.status.mark_ok()


class PoolWatcher:
    def __init__(
        self,
        credentials: CredentialSource,
        namespace: str,
        name: str,
        slicer: TimeSlicer,
        on_change: Callable[[], None],
    ) -> None:
        self.pods: dict[str, Pod] = {}
        """By UID. After an edit of the pool, they stay until its new pods have been listed."""
        self.pods_of: Pool | None = None
        """The version of the pool that `pods` belong to."""
        self.has_listed = asyncio.Event()
        self._spec = _SpecWatcher(credentials, namespace, name)
        self._pods_status = SourceStatus(_SOURCE, name)
        self._credentials = credentials
        self._namespace = namespace
        self._slicer = slicer
        self._on_change = on_change

    @property
    def status(self) -> SourceStatus:
        """The two watches as one source. It tells of one that is failing, or else of the later error."""
        spec, pods = self._spec.status, self._pods_status
        worse = max(spec, pods, key=lambda each: (each.state == "failing", each.last_error_at or 0))
        return replace(
            pods,
            state=worse.state if worse.state != "ok" or spec.state == pods.state else "connecting",
            last_error=worse.last_error,
            last_error_at=worse.last_error_at,
            errors=dict(Counter(spec.errors) + Counter(pods.errors)),
        )

    async def run(self, relist_interval_s: float) -> None:
        watching = asyncio.create_task(self._spec.run(relist_interval_s))
        try:
            await self._spec.changed.wait()
            while True:
                self._spec.changed.clear()
                following = asyncio.create_task(self._follow_pods(self._spec.pool, relist_interval_s))
                try:
                    await self._spec.changed.wait()
                finally:
                    await end_tasks(following)
        finally:
            await end_tasks(watching)

    async def _follow_pods(self, pool: Pool | None, relist_interval_s: float) -> None:
        if pool is None:
            self._pods_status.state, self._pods_status.found = "connecting", 0
            self._publish(pool, {})
            return
        log.info("following the pool's pods", extra={"selector": pool.selector, "ports": pool.ports})
        watcher: PodWatcher = PodWatcher(
            pod_api(self._credentials, self._namespace, pool.selector),
            pool.read_pod,
            self._pods_status,
            self._slicer,
            lambda: self._publish(pool, watcher.pods),
        )
        await watcher.run(relist_interval_s)

    def _publish(self, pool: Pool | None, pods: dict[str, Pod]) -> None:
        self.pods_of, self.pods = pool, pods
        self.has_listed.set()
        self._on_change()
