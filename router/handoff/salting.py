"""Where a request's salt keeps its blocks apart, given a worker's engine and connectors."""

from kvrouter.router.engines.connector_traits import ConnectorTraits
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.other_apis import ALL_APIS
from kvrouter.router.protocol.salts import SALT_FIELD
from kvrouter.router.workers.worker import Worker


def is_salted(api: Api, worker: Worker) -> bool:
    """Whether requests with different salts are sure to share no cached prefix on this worker."""
    if not api.runs_model:
        return True
    # Only the routes that can be split take kv_transfer_params.
    if _saltless_connector(worker) and not api.can_split:
        return False
    return not worker.facts.keeps_cache or worker.engine.prompt_rules.takes_salt(api, worker.facts.version)


def unsalted_apis(worker: Worker) -> list[Api]:
    """The APIs on which this worker's cache may be shared by all tenants."""
    offered = (api for api in ALL_APIS.values() if worker.engine.offers(api, worker.facts))
    return [api for api in offered if not is_salted(api, worker)]


def pass_salt_to_connector(body: Body, *workers: Worker) -> None:
    """Edits a salted body in place, if one of the workers has a connector that would ignore the salt."""
    connector = next(filter(None, map(_saltless_connector, workers)), None)
    if connector and connector.salt_params and (salt := body.text(SALT_FIELD)):
        params = body.get("kv_transfer_params") or {}  # A continuation has its prompt there.
        body.amend({"kv_transfer_params": params | connector.salt_params(salt)})


def _saltless_connector(worker: Worker) -> ConnectorTraits | None:
    facts = worker.facts
    for name in (worker.spec.connector, *(facts.transfer.connectors if facts.transfer else ())):
        if name and (traits := facts.supported_connectors.get(name)) and traits.salt_params:
            return traits
    return None
