"""Which of a model's workers have a request's route, for the routes that not every engine has."""

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.apis import APIS, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.workers.model_pool import ModelPool


def offering(api: Api, body: Body, pool: ModelPool) -> ModelPool:
    """The part of the pool that can serve the request. Raises ApiError if none of it can now."""
    if api.path in APIS:
        return pool
    workers = {worker.facts.kind: worker for worker in pool.members}
    able = [kind for kind, worker in workers.items() if worker.engine.offers(api, worker.facts)]
    if not able:
        engines = " and ".join(sorted(worker.engine.display_name for worker in workers.values()))
        raise ApiError(404, "route_not_served", f"This model does not have {api.path} on {engines}.")
    # If none understands the body, an engine can best say what is wrong with it.
    kinds = frozenset([kind for kind in able if workers[kind].engine.understands(api, body)] or able)
    if len(kinds) == len(workers):
        return pool
    if not pool.of_kinds(kinds).serves():
        raise ApiError(503, "no_worker", f"No worker that has {api.path} is ready.")
    return pool.of_kinds(kinds)
