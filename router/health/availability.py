"""Which models can be served. The admin API, the dashboard, `kvrouter status` and the metrics use this."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from kvrouter.router.config.aliases import AliasTable
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.worker import Worker


@dataclass
class ModelStatus:
    name: str
    state: Literal["ready", "down", "removed"]
    """A model whose last worker has left is `removed` for as long as its clients get a 503. So is an alias
    while no worker has any of its models."""
    workers: dict[str, int]
    """By role and state, as in `decode down`."""
    alias_for: list[str] = field(default_factory=list)


def model_statuses(fleet: Fleet, aliases: AliasTable) -> list[ModelStatus]:
    """Of base models and aliases. An adapter is listed only while it is down and its base model is not."""
    catalog = fleet.catalog
    workers: defaultdict[str, list[Worker]] = defaultdict(list)
    for worker in fleet.workers:
        if worker.facts.models:  # One that has never answered belongs to no model.
            workers[worker.facts.base_model].append(worker)
    for name, pool in catalog.pools.items():
        if pool and not pool.serves() and catalog.serves(pool.members[0].facts.base_model):
            workers.setdefault(name, list(pool.members))
    found = {
        name: ModelStatus(name, "removed", {}) for name in fleet.awaited_models if name not in catalog.pools
    }
    for name, each in workers.items():
        found[name] = ModelStatus(name, "ready" if catalog.serves(name) else "down", _tally(each))
    found |= {name: _of_alias(name, list(models), catalog) for name, models in aliases.items()}
    return list(found.values())


def _of_alias(name: str, models: list[str], catalog: Catalog) -> ModelStatus:
    pools = filter(None, map(catalog.pools.get, models))
    workers = _tally({worker.id: worker for pool in pools for worker in pool.members}.values())
    if any(map(catalog.serves, models)):
        return ModelStatus(name, "ready", workers, models)
    return ModelStatus(name, "down" if workers else "removed", workers, models)


def _tally(workers: Iterable[Worker]) -> dict[str, int]:
    return dict(Counter(f"{worker.spec.role} {worker.state}" for worker in workers))
