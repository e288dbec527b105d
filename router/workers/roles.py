"""Compares the role and connector that a worker was given with those that its engine shows."""

from events.types import EngineKind
from router.config.worker_spec import Role, WorkerSpec
from router.workers.facts import EngineFacts


def connector_of(spec: WorkerSpec, facts: EngineFacts) -> str:
    return spec.connector or ("sglang" if facts.kind is EngineKind.SGLANG else "nixl")


def role_problem(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """Why the worker must be sent no request of any kind."""
    if facts.reported_role in (None, spec.role):
        return None
    return f"given as --{spec.role}, but the engine runs as '{facts.reported_role}'"


def connector_problem(spec: WorkerSpec, facts: EngineFacts) -> str | None:
    """Why the worker cannot be paired."""
    if spec.role is Role.WORKER:
        return None
    connector = connector_of(spec, facts)
    if (connector == "sglang") != (facts.kind is EngineKind.SGLANG):
        return f"{facts.kind} has no connector {connector}"
    is_receiver = connector == "lmcache" and spec.role is Role.DECODE
    if is_receiver and not 0 < len(spec.init_port) == len(spec.alloc_port):
        return "LMCache needs its init_port and alloc_port, each with one port per TP rank"
    return None


def serves_whole(spec: WorkerSpec, facts: EngineFacts) -> bool:
    """Whether a request without hand-off data is safe to send, and is answered in full."""
    if role_problem(spec, facts):
        return False
    # SGLang's halves refuse a request that has no room.
    return spec.role is Role.WORKER or (spec.role is Role.DECODE and facts.kind is EngineKind.VLLM)
