"""Compares the role and connector in a worker's SPEC with those that its engine shows.

The wrong request can crash an engine: a plain request, which has no hand-off data, on some connectors'
prefill workers, or a prefill leg on a decode engine. So a worker gets only what is known to be safe.
"""

from dataclasses import replace

from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.connector_traits import ConnectorTraits
from kvrouter.router.engines.facts import EngineFacts, KvTransfer
from kvrouter.router.engines.registry import profile_of

_NOTHING_SHOWN = KvTransfer()


def connector_name(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """The one in the SPEC, else the one that the engine shows, else the engine's default if it has any."""
    return spec.connector or next(iter(_transfer(facts).connectors or facts.supported_connectors), None)


def role_problem(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """Why the worker must be sent no request of any kind."""
    if facts.reported_role in (None, spec.role):
        finding = _conflict_with_kv_role(spec, facts)
    else:
        finding = (
            f"the engine runs as '{facts.reported_role}'; "
            f"give it as --{facts.reported_role}, or change its {profile_of(facts.kind).role_flag}"
        )
    return finding and f"given as --{spec.role}, but {finding}"


def with_settled_role(spec: WorkerSpec, facts: EngineFacts) -> WorkerSpec:
    """A worker that may be unsplit is taken for that if its engine could serve in no other way."""
    if not spec.may_be_unsplit:
        return spec
    given, unsplit = spec.as_given, replace(spec, role=Role.WORKER)
    return unsplit if role_problem(given, facts) and not role_problem(unsplit, facts) else given


def _conflict_with_kv_role(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    transfer = _transfer(facts)
    if spec.role is Role.PREFILL:
        if transfer.role == Role.DECODE:
            return "the engine runs as 'decode'; give it as --decode, or start it as kv_producer"
        if transfer.may_only_load and (own := _traits(spec, facts)) and own.prefill_leg_kills_consumer:
            return (
                f"its metrics are those of a kv_consumer, which {own.display_name}'s prefill leg would kill; "
                "give it as --decode, or start it as kv_producer and not as kv_both"
            )
    elif transfer.role == Role.PREFILL:
        if spec.role is Role.DECODE:
            return "the engine runs as 'prefill'; give it as --prefill, or start it as kv_consumer"
        if not _is_known_to_serve_alone(spec, facts):
            connectors = facts.supported_connectors.values()
            fragile = " or ".join(each.display_name for each in connectors if not each.prefill_serves_alone)
            return (
                f"the engine runs as 'prefill', and a plain request can kill one that sends through {fragile}"
                "; give it as --prefill with its connector=, or start it as kv_both and not as a sender"
            )
    elif spec.role is Role.DECODE and transfer.loads is False:
        return (
            "its metrics show that it loads no KV, so it is a kv_producer or has no connector; "
            "give it as --prefill or --worker, or start it as kv_consumer"
        )
    return None


def connector_problem(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """Why the worker cannot be paired."""
    if spec.role is Role.WORKER:
        return None
    name, transfer, supported = connector_name(spec, facts), _transfer(facts), facts.supported_connectors
    if name is None or name not in supported:
        return f"{facts.kind} has no connector {name or 'that the router knows'}"
    shown_as = supported[name].shown_as or name
    if shown_as not in transfer.connectors:
        # A cache tier proves nothing: the connector beside it may have no series.
        if other := next((each for each in transfer.connectors if not supported[each].may_be_cache_tier), ""):
            return f"it is given as {name}, but the engine runs {other}; correct connector= in its SPEC"
        if shown_as in transfer.absent:
            _, *others = (each for each, traits in supported.items() if not traits.shown_as)
            return (
                f"it is {'given as' if spec.connector else 'taken for'} {name}, but the engine shows no such "
                f"connector; add connector={' or connector='.join(sorted(others))} if it runs that, "
                "or check its --kv-transfer-config"
            )
    return supported[name].spec_problem(spec)


def serves_whole(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """Whether an unsplit or decode worker may be sent a plain request, and answers it in full."""
    if spec.role is Role.PREFILL or role_problem(spec, facts):
        return False
    return spec.role is Role.WORKER or (own := _traits(spec, facts)) is None or own.decode_serves_alone


def prefill_serves_whole(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """The same for a prefill worker, which serves alone when decode workers are down or out of room."""
    is_prefill = spec.role is Role.PREFILL and not role_problem(spec, facts)
    return is_prefill and _is_known_to_serve_alone(spec, facts)


def takes_plain_requests(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """Whether a worker in any role may be sent a plain request, such as a canary."""
    return serves_whole(spec, facts) or prefill_serves_whole(spec, facts)


def _is_known_to_serve_alone(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """The SPEC's connector counts only where the engine has not contradicted it. A default never counts."""
    transfer, supported = _transfer(facts), facts.supported_connectors
    running = [supported[name] for name in transfer.connectors]
    if spec.connector:
        if (given := supported.get(spec.connector)) is None:
            return False
        if (given.shown_as or spec.connector) not in transfer.absent:
            running.append(given)
    return bool(running) and all(each.prefill_serves_alone for each in running)


def _traits(spec: WorkerSpec, facts: EngineFacts) -> ConnectorTraits | None:
    """If the SPEC names another engine's connector, the worker still behaves as its own engine's default."""
    supported = facts.supported_connectors
    return supported.get(connector_name(spec, facts) or "") or next(iter(supported.values()), None)


def _transfer(facts: EngineFacts) -> KvTransfer:
    return facts.transfer or _NOTHING_SHOWN
