"""Compares the role and connector that a worker was given with those that its engine shows.

Two mistakes end a vLLM engine. An LMCache sender before 0.5.7 raises on a request that names no receiver,
and Mooncake asserts that each leg reaches an engine of its own role.
"""

from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.facts import EngineFacts, KvTransfer

_SERVE_ALONE = {"nixl", "mooncake"}
"""Connectors that stand aside, in either role, when a request has no kv_transfer_params."""


def connector_of(spec: WorkerSpec, facts: EngineFacts) -> str:
    default = "sglang" if facts.kind == "sglang" else "nixl"
    return spec.connector or next(iter(_transfer(facts).connectors), default)


def role_problem(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """Why the worker must be sent no request of any kind."""
    if facts.kind == "vllm":
        finding = _vllm_contradiction(spec, facts)
    elif facts.reported_role in (None, spec.role):
        finding = None
    else:
        finding = (
            f"the engine runs as '{facts.reported_role}'; "
            f"give it as --{facts.reported_role}, or change its --disaggregation-mode"
        )
    return finding and f"given as --{spec.role}, but {finding}"


def _vllm_contradiction(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    transfer = _transfer(facts)
    if spec.role is Role.PREFILL:
        if transfer.role == Role.DECODE:
            return "the engine runs as 'decode'; give it as --decode, or start it as kv_producer"
        if connector_of(spec, facts) == "mooncake" and transfer.may_only_load:
            return (
                "its metrics are those of a kv_consumer, which Mooncake's prefill leg would kill; "
                "give it as --decode, or start it as kv_producer and not as kv_both"
            )
    elif transfer.role == Role.PREFILL:
        if spec.role is Role.DECODE:
            return "the engine runs as 'prefill'; give it as --prefill, or start it as kv_consumer"
        if not _is_known_to_serve_alone(spec, facts):
            return (
                "the engine runs as 'prefill', and a plain request can kill one that sends through LMCache; "
                "give it as --prefill with its connector=, or start it as kv_both and not as a sender"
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
    connector, transfer = connector_of(spec, facts), _transfer(facts)
    if (connector == "sglang") != (facts.kind == "sglang"):
        return f"{facts.kind} has no connector {connector}"
    if _family(connector) not in transfer.connectors:
        # LMCache's series may be those of a cache tier, beside a connector that has none.
        if other := next((each for each in transfer.connectors if each in _SERVE_ALONE), None):
            return f"it is given as {connector}, but the engine runs {other}; correct connector= in its SPEC"
        if _family(connector) in transfer.absent:
            return (
                f"it is {'given as' if spec.connector else 'taken for'} {connector}, but the engine shows no "
                "such connector; add connector=lmcache or connector=mooncake if it runs that, "
                "or check its --kv-transfer-config"
            )
    is_receiver = connector == "lmcache" and spec.role is Role.DECODE
    if is_receiver and not 0 < len(spec.init_port) == len(spec.alloc_port):
        return "LMCache needs its init_port and alloc_port, each with one port per TP rank"
    return None


def serves_whole(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """Whether a request without hand-off data is safe to send, and is answered in full."""
    if role_problem(spec, facts):
        return False
    # SGLang's halves refuse a request that has no room.
    return spec.role is Role.WORKER or (spec.role is Role.DECODE and facts.kind == "vllm")


def prefill_serves_whole(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """The same of a prefill worker, for when no decode worker is up."""
    if spec.role is not Role.PREFILL or role_problem(spec, facts):
        return False
    return facts.kind == "vllm" and _is_known_to_serve_alone(spec, facts)


def takes_plain_requests(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """Whether a one-token completion without hand-off data is safe to send."""
    return serves_whole(spec, facts) or prefill_serves_whole(spec, facts)


def _is_known_to_serve_alone(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """We take the operator's word only where the engine has not contradicted it."""
    transfer = _transfer(facts)
    named = {*transfer.connectors}
    if spec.connector and _family(spec.connector) not in transfer.absent:
        named.add(_family(spec.connector))
    return bool(named) and named <= _SERVE_ALONE


def _family(connector: str) -> str:
    """NIXL's two modes look alike until a prefill leg is answered."""
    return connector.removesuffix("_push")


def _transfer(facts: EngineFacts) -> KvTransfer:
    return facts.transfer or KvTransfer()
