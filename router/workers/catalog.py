"""The models that the fleet serves, each with its pool, and the errors for those that it does not."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

from kvrouter.router.config.worker_spec import Role
from kvrouter.router.errors import ApiError
from kvrouter.router.workers.model_pool import ModelPool, preferred_pool
from kvrouter.router.workers.worker import Worker


class NotServedError(ApiError):
    """A model is unknown or cannot be served now. The message lists `served`, if there are any."""

    def __init__(self, status: int, cause: str, served: Collection[str] = ()) -> None:
        message = f"{cause} Served here: {', '.join(served)}." if served else cause
        code, param = ("model_not_found", "model") if status == 404 else ("no_worker", None)
        super().__init__(status, code, message, param)
        self.cause, self.served = cause, served

    def listing_only(self, may_use: Callable[[str], bool]) -> "NotServedError":
        """A tenant must not learn the names of other tenants' models and adapters."""
        return NotServedError(self.status, self.cause, list(filter(may_use, self.served)))


class Catalog:
    """A snapshot. The fleet builds a new one whenever a worker changes."""

    def __init__(self, workers: Iterable[Worker], awaited_models: Container[str] = ()) -> None:
        """`awaited_models` are those of recently removed workers, which a rollout may bring back."""
        self._workers = list(workers)
        self._awaited_models = awaited_models
        probed = [worker for worker in self._workers if worker.ranks]
        # A worker that lists no models joins every pool.
        unlisted = [worker for worker in probed if not worker.facts.models]
        serving: dict[str, list[Worker]] = {}
        self.cards: dict[str, dict[str, Any]] = {}
        for worker in probed:
            for name in worker.model_names():
                serving.setdefault(name, []).append(worker)
            for card in worker.facts.cards:
                self.cards.setdefault(card["id"], card)
        self._pools = {name: preferred_pool(name, listing + unlisted) for name, listing in serving.items()}
        self._for_any_name = preferred_pool("", unlisted) if unlisted else None
        self.base_models = {worker.facts.base_model for worker in probed}

    @property
    def can_serve(self) -> bool:
        return any(pool and pool.serves() for pool in (*self._pools.values(), self._for_any_name))

    @property
    def pools(self) -> Mapping[str, ModelPool | None]:
        """By each name that a worker lists."""
        return self._pools

    def serves(self, model: str) -> bool:
        pool = self._pools.get(model, self._for_any_name)
        return pool is not None and pool.serves()

    def pool(self, model: str | None) -> ModelPool:
        """Raises ApiError if the model is unknown or cannot be served now."""
        if not model:
            named = self.base_models - {""}
            if len(named) > 1:
                raise ApiError(400, "model_required", f"Name a model: {', '.join(self.cards)}.", "model")
            model = next(iter(named), "")
        pool = self._pools.get(model, self._for_any_name)
        if pool is None or not pool.serves():
            raise self.refusal(model)
        return pool

    def refusal(self, model: str) -> NotServedError:
        """Clients retry a 503 and give up on a 404, so it is a 404 only if no worker is about to serve it."""
        if not self.base_models:
            return NotServedError(503, f"No worker is ready: {_summarize_states(self._workers)}.")
        if pool := self._pools.get(model, self._for_any_name):
            obstacle = f"it has no unsplit worker and no usable pair ({_summarize_states(pool.members)})"
            return NotServedError(503, f"The model cannot be served now: {obstacle}.")
        if model in self._awaited_models:
            return NotServedError(503, f"The last worker of the model '{model[:200]}' has been removed.")
        if any(worker.is_starting for worker in self._workers):
            message = f"No worker serves the model '{model[:200]}' yet, but some have not come up."
            return NotServedError(503, message, self.cards)
        return self.unknown_model(model)

    def unknown_model(self, model: str) -> NotServedError:
        return NotServedError(404, f"The model '{model[:200]}' does not exist.", self.cards)


def _summarize_states(workers: list[Worker]) -> str:
    """A summary for clients, who should not learn the workers' addresses from an error."""
    counts = Counter(f"{worker.spec.role} {worker.state}{_connector_note(worker)}" for worker in workers)
    return ", ".join(f"{count} {state}" for state, count in counts.items()) or "none is configured"


def _connector_note(worker: Worker) -> str:
    if worker.spec.role is Role.WORKER or worker.state != "ready":
        return ""
    return (
        f" on {worker.connector}"
        if worker.can_pair
        else " but in another role or on an unsupported connector"
    )
