"""A whole run, from a stages file or from flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvrouter.simulator.workloads.chat import ChatWorkload
from kvrouter.simulator.workloads.fleet import DEFAULT_TIERS, CacheTier, FleetShape
from kvrouter.simulator.workloads.parameters import Rule, WorkloadError, rules
from kvrouter.simulator.workloads.rag import RAGWorkload
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.text_file import read_text
from kvrouter.simulator.workloads.trace import TraceWorkload
from kvrouter.simulator.workloads.values import Pairs, inside, is_list, known_name, members, parameters
from kvrouter.simulator.workloads.workload import Workload
from kvrouter.simulator.workloads.zipf import ZipfWorkload

WORKLOADS: dict[str, type[Workload]] = {
    "rag": RAGWorkload,
    "zipf": ZipfWorkload,
    "chat": ChatWorkload,
    "trace": TraceWorkload,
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


def stage_rules(kind: type[Workload]) -> dict[str, Rule]:
    return rules(kind) | rules(Stage)


def stage_as_json(stage: Stage) -> dict[str, Any]:
    """The stage as a stages file would give it, with every default filled in."""
    given = {name: getattr(part, name) for part in (stage.workload, stage) for name in rules(part)}
    return {"type": type(stage.workload).__name__, "workload_params": given}


def plan_from_flags(workload: str, flags: Mapping[str, Any]) -> Plan:
    stage = _stage(WORKLOADS[workload], {}, flags)
    return _reject_unused_flags(flags, Plan((stage,), _fleet({}, flags)))


def read_plan(source: str, flags: Mapping[str, Any]) -> Plan:
    """`source` is a path or a shipped name. A flag overrides its parameter in each stage that has it."""
    path = _locate(source)
    text = read_text(path)
    if not text.strip():
        raise WorkloadError(f"{source} is empty")
    try:
        document = json.loads(text, object_pairs_hook=Pairs)
    except json.JSONDecodeError as error:
        place = f"{source}, line {error.lineno}, column {error.colno}"
        hint = "JSON takes double quotes, and no comments or trailing commas"
        near = text[error.pos :][:20].partition("\n")[0]
        raise WorkloadError(f"{place}: not valid JSON at {near!r} ({error.msg}). {hint}") from None
    except (ValueError, RecursionError):
        raise WorkloadError(f"{source}: a value is too long or too deeply nested") from None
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
            fleet = _fleet(parameters(top.get("fleet") or Pairs(), rules(FleetShape)), flags)
        with inside("kvc_tiers"):
            tiers = _read_tiers(top.get("kvc_tiers"))
    return _reject_unused_flags(flags, Plan(tuple(stages), fleet, tiers))


def _locate(source: str) -> Path:
    path = Path(source)
    if path.suffix or len(path.parts) > 1 or path.is_file():
        return path
    return SHIPPED[known_name(source, SHIPPED, "file or shipped configuration")]


def _read_stage(entry: Any, folder: Path, flags: Mapping[str, Any]) -> Stage:
    found = members(entry, ("type", "workload_params", "description"), required=["type"])
    kind = WORKLOADS.get(str(found["type"]).lower()) or _TYPES[known_name(found["type"], _TYPES, "type")]
    given = parameters(found.get("workload_params") or Pairs(), stage_rules(kind))
    if isinstance(trace := given.get("trace"), str) and trace and not trace.startswith("~"):
        given["trace"] = str(folder / trace)
    return _stage(kind, given, flags)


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
            raise WorkloadError(f"--{name.replace('_', '-')} needs a {' or '.join(owners)} workload")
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
