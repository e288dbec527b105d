"""A whole run, from a stages file or from flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.fleet import DEFAULT_TIERS, CacheTier, FleetShape
from kvrouter.simulator.workloads.parameters import Rule, WorkloadError, rules
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.text_file import is_path, read_json
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.simulator.workloads.values import Pairs, inside, is_list, known_name, members, parameters
from kvrouter.simulator.workloads.workload import Workload
from kvrouter.simulator.workloads.zipf import ZipfWorkload

WORKLOADS: dict[str, type[Workload]] = {
    "rag": RAGWorkload,
    "zipf": ZipfWorkload,
    "chat": ChatWorkload,
    "trace": TraceWorkload,
    "agents": AgentWorkload,
}
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.json"))}
_TYPES = {kind.__name__: kind for kind in WORKLOADS.values()}
_COUNTS = ("prefill", "decode", "workers")
_PACES = ("request_rate", "speedup")


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    fleet: FleetShape = field(default_factory=FleetShape)
    kvc_tiers: tuple[CacheTier, ...] = ()

    def with_agents(self, agents: int) -> "Plan":
        stages = (
            replace(each, workload=replace(each.workload, agents=agents))
            if isinstance(each.workload, AgentWorkload)
            else each
            for each in self.stages
        )
        return replace(self, stages=tuple(stages))


def stage_rules(kind: type[Workload]) -> dict[str, Rule]:
    found = rules(kind) | rules(Stage)
    if kind is AgentWorkload:
        del found["max_concurrent_requests"]  # The number of agents is the limit.
    return found


def stage_as_json(stage: Stage) -> dict[str, Any]:
    """The stage as a stages file would give it, with every default filled in."""
    given = {name: getattr(part, name) for part in (stage.workload, stage) for name in rules(part)}
    kind = type(stage.workload)
    return {"type": kind.__name__, "workload_params": _only(given, stage_rules(kind))}


def plan_from_flags(workload: str, flags: Mapping[str, Any]) -> Plan:
    stage = _stage(WORKLOADS[workload], {}, flags)
    return _reject_unused_flags(flags, Plan((stage,), _fleet({}, flags)))


def read_plan(source: str, flags: Mapping[str, Any]) -> Plan:
    """`source` is a path or a shipped name. A flag overrides its parameter in each stage that has it."""
    path = _locate(source)
    document = read_json(path)
    with inside(source):
        top = members(document, ("workload", "fleet", "kvc_tiers", "description"), required=["workload"])
        with inside("workload"):
            entries = members(top["workload"], ["stages"], required=["stages"])["stages"]
            if not (is_list(entries) and entries):
                raise WorkloadError("stages must be a list of at least one stage")
        stages = []
        for number, entry in enumerate(entries, 1):
            with inside(f"stage {number}"):
                stages.append(_read_stage(entry, path.parent, flags))
        with inside("fleet"):
            given = parameters(top.get("fleet") or Pairs(), rules(FleetShape))
            if is_path(str(given.get("profile"))):
                _resolve_path(given, "profile", path.parent)
            fleet = _fleet(given, flags)
        with inside("kvc_tiers"):
            tiers = _read_tiers(top.get("kvc_tiers"))
    return _reject_unused_flags(flags, Plan(tuple(stages), fleet, tiers))


def _locate(source: str) -> Path:
    if is_path(source):
        return Path(source)
    return SHIPPED[known_name(source, SHIPPED, "file or shipped configuration")]


def _read_stage(entry: Any, folder: Path, flags: Mapping[str, Any]) -> Stage:
    found = members(entry, ("type", "workload_params", "description"), required=["type"])
    kind = WORKLOADS.get(str(found["type"]).lower()) or _TYPES[known_name(found["type"], _TYPES, "type")]
    given = parameters(found.get("workload_params") or Pairs(), stage_rules(kind))
    _resolve_path(given, "trace", folder)
    return _stage(kind, given, flags)


def _resolve_path(given: dict[str, Any], name: str, folder: Path) -> None:
    if isinstance(path := given.get(name), str) and path and not path.startswith("~"):
        given[name] = str(folder / path)


def _stage(kind: type[Workload], given: Mapping[str, Any], flags: Mapping[str, Any]) -> Stage:
    values = _overridden(given, _only(flags, stage_rules(kind)), alternatives=_PACES)
    return Stage(kind(**_only(values, rules(kind))), **_only(values, rules(Stage)))


def _fleet(given: Mapping[str, Any], flags: Mapping[str, Any]) -> FleetShape:
    return FleetShape(**_overridden(given, _only(flags, rules(FleetShape)), alternatives=_COUNTS))


def _overridden(
    given: Mapping[str, Any], flags: Mapping[str, Any], alternatives: tuple[str, ...]
) -> dict[str, Any]:
    """Flags override the file. A flag for one of the `alternatives` drops the file's values for all."""
    dropped = alternatives if any(name in flags for name in alternatives) else ()
    return {name: value for name, value in given.items() if name not in dropped} | dict(flags)


def _only(values: Mapping[str, Any], names: Mapping[str, Rule]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _reject_unused_flags(flags: Mapping[str, Any], plan: Plan) -> Plan:
    kinds = {type(stage.workload) for stage in plan.stages}
    for name in flags:
        owners = {short: kind for short, kind in WORKLOADS.items() if name in stage_rules(kind)}
        if owners and kinds.isdisjoint(owners.values()):
            article = "an" if next(iter(owners)) == "agents" else "a"
            raise WorkloadError(f"--{name.replace('_', '-')} needs {article} {' or '.join(owners)} workload")
    return plan


def _read_tiers(entries: Any) -> tuple[CacheTier, ...]:
    if entries is None or str(entries).lower() == "none":
        return ()
    tiers = {}
    for entry in entries if is_list(entries) else [entries]:
        allowed = {"type": Rule(str, "")} | rules(CacheTier)
        given = {"type": entry} if isinstance(entry, str) else parameters(entry, allowed)
        name = known_name(given.pop("type", ""), DEFAULT_TIERS, "type")
        if name in tiers:
            raise WorkloadError(f"{name} is given twice")
        with inside(name):
            tiers[name] = replace(DEFAULT_TIERS[name], **given)
    if "DistributedFS" in tiers and "CPUMemory" not in tiers:
        raise WorkloadError("DistributedFS needs CPUMemory: engines reach storage through host memory")
    return tuple(tiers[name] for name in DEFAULT_TIERS if name in tiers)
