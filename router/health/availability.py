"""Which models can be served. The admin API, the dashboard, `kvrouter status` and the metrics use this."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from kvrouter.router.health.fleet import Fleet


@dataclass
class ModelStatus:
    name: str
    state: Literal["ready", "down", "removed"]
    """A model whose last worker has left is `removed` for as long as its clients get a 503."""
    workers: dict[str, int]
    """By role and state, as in `decode down`."""


def model_statuses(fleet: Fleet) -> list[ModelStatus]:
    """Of the base models. A worker that has never answered belongs to none."""
    workers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    listed: set[str] = set()
    for worker in fleet.workers:
        if worker.facts.models:
            workers[worker.facts.base_model][f"{worker.spec.role} {worker.state}"] += 1
            listed.update(worker.model_names())
    serves = fleet.catalog.serves
    return [
        *(
            ModelStatus(name, "ready" if serves(name) else "down", dict(each))
            for name, each in workers.items()
        ),
        *(ModelStatus(name, "removed", {}) for name in fleet.awaited_models if name not in listed),
    ]
