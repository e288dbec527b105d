"""Tracks the pods of one label selector."""

from collections.abc import Callable

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.config.worker_spec import MAX_WORKERS
from kvrouter.router.discovery.credentials import CredentialSource
from kvrouter.router.discovery.kube_api import KubeApi, Resource
from kvrouter.router.discovery.pods import Pod, PodObject
from kvrouter.router.discovery.status import ErrorReason, SourceError, SourceStatus
from kvrouter.router.discovery.watcher import Watcher

_PODS = Resource("/api/v1", "pods", "Pod", PodObject)
_MAX_PODS = 4 * MAX_WORKERS


def pod_api(credentials: CredentialSource, namespace: str, selector: str) -> KubeApi[PodObject]:
    return KubeApi(credentials, _PODS, namespace, labelSelector=selector)


class PodWatcher(Watcher[PodObject]):
    def __init__(
        self,
        api: KubeApi[PodObject],
        read: Callable[[PodObject], Pod | None],
        status: SourceStatus,
        slicer: TimeSlicer,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(api, status)
        self.pods: dict[str, Pod] = {}
        """By UID. While the API server fails, the last known pods stay."""
        self._read = read
        self._slicer = slicer
        self._on_change = on_change

    async def _list(self) -> str:
        pods: dict[str, Pod] = {}
        async for page in self._api.pages():
            for pod_object in page.items or ():
                self._update(pods, pod_object, exists=True)
                await self._slicer.pause()
        if pods != self.pods or not self.has_listed.is_set():
            self.pods = pods
            self._on_change()
        self.status.record_read(len(pods))
        return page.metadata.resource_version

    async def _apply(self, changed: PodObject, exists: bool) -> None:
        if self._update(self.pods, changed, exists):
            self.status.found = len(self.pods)
            self._on_change()
        await self._slicer.pause()

    def _update(self, pods: dict[str, Pod], pod_object: PodObject, exists: bool) -> bool:
        """Adds, replaces or removes the pod. Returns whether anything that we use has changed."""
        before = pods.pop(pod_object.metadata.uid, None)
        pod = self._read(pod_object) if exists else None
        if pod:
            if len(pods) >= _MAX_PODS:
                raise SourceError(
                    ErrorReason.TOO_MANY_PODS, f"more than {_MAX_PODS} pods match; narrow the selector"
                )
            pods[pod.uid] = pod
        return pod != before
