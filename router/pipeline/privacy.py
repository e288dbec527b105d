"""Warns of the workers on which tenants' caches are not private, although they should be."""

from collections.abc import Iterable

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.handoff.salting import is_salted, unsalted_apis
from kvrouter.router.protocol.apis import Api
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker


def check_workers(workers: Iterable[Worker], tenants: Iterable[Tenant]) -> None:
    """Only for the main routes. Most workers ignore salts on some other that nobody uses."""
    caches = [tenant.cache for tenant in tenants]
    is_wanted = len(caches) > 1 and "private" in caches
    for worker in workers:
        apis = unsalted_apis(worker) if is_wanted and worker.ranks else []
        paths = [api.path for api in apis if api.can_split]
        if paths or not (is_wanted and worker.healthy):  # What `check_use` found stands until a restart.
            worker.warn(WorkerWarning.SALT_IGNORED, _message(paths) if paths else None)


def check_use(api: Api, worker: Worker) -> None:
    """A tenant whose cache is private has used this route."""
    if WorkerWarning.SALT_IGNORED not in worker.warnings and not is_salted(api, worker):
        worker.warn(WorkerWarning.SALT_IGNORED, _message([api.path]))


def _message(paths: list[str]) -> str:
    return (
        f"it ignores cache salts on {', '.join(paths)}, so one tenant can time another's cached prompts; "
        "upgrade the engine, or turn its prefix cache off"
    )
