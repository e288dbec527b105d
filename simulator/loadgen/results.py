"""Finished runs, and the JSON file that keeps them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from kvrouter.simulator.loadgen.agent_summary import AgentSummary, summarize_agents
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.summary import GAP_TARGET_S, WARM_UP_SHARE, Summary, summarize
from kvrouter.simulator.workloads.agents import AgentWorkload
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.plan import stage_as_json
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.text_file import read_text
from kvrouter.simulator.workloads.warm_up import WarmUp, warm_ups


@dataclass(frozen=True)
class Method:
    seed: int = 0
    duration_s: float | None = None
    ttft_target_s: float = 5.0
    gap_target_s: float = GAP_TARGET_S
    warm_up_share: float = WARM_UP_SHARE


@dataclass(frozen=True)
class Run:
    label: str
    virtual: bool
    subject: dict[str, Any]
    """What was measured: a URL, or a policy and its fleet."""
    method: Method
    stages: list[dict[str, Any]]
    warm_up: list[WarmUp]
    warnings: list[str]
    summary: Summary
    stage_summaries: list[Summary]
    outcomes: list[Outcome]
    agent_summaries: list[AgentSummary] = field(default_factory=list)
    """One for each stage of agents."""

    @property
    def agent_counts(self) -> tuple[int, ...]:
        return tuple(
            each["workload_params"]["agents"] for each in self.stages if "agents" in each["workload_params"]
        )


@dataclass(frozen=True)
class _File:
    format: Literal[1]
    runs: list[Run]


def finished_run(
    label: str,
    subject: dict[str, Any],
    method: Method,
    stages: Sequence[Stage],
    outcomes: list[Outcome],
    *,
    warnings: Sequence[str] = (),
    fleet_counts: tuple[int, int, int] | None = None,
) -> Run:
    """`fleet_counts` is the prefill, decode and unsplit engines of a run in virtual time."""
    prefill, decode, unsplit = fleet_counts or (0, 0, 0)
    figures = partial(
        summarize,
        ttft_target_s=method.ttft_target_s,
        gap_target_s=method.gap_target_s,
        warm_up_share=method.warm_up_share,
        prefill_workers=prefill + unsplit,
        decode_workers=decode + unsplit,
    )
    by_stage = [[each for each in outcomes if each.stage == number] for number in range(len(stages))]
    warm_up = warm_ups(stages, [len(each) for each in by_stage])
    warnings = [*warnings, *(each.warning() for each in warm_up if each.is_too_short)]
    agent_summaries = []
    for stage, own in zip(stages, by_stage, strict=True):
        if isinstance(stage.workload, AgentWorkload) and (
            found := summarize_agents(own, method.ttft_target_s, method.warm_up_share)
        ):
            agent_summaries.append(found)
            if found.warm_up_s < stage.workload.ramp_s:
                warnings.append(
                    "Agents were still starting when the warm-up ended: run for longer, or shorten ramp_sec."
                )
    failures = Counter(each.error for each in outcomes if each.error).most_common()
    warnings += [f"{count:,} of all {len(outcomes):,} requests failed: {cause}" for cause, count in failures]
    return Run(
        label=label,
        virtual=fleet_counts is not None,
        subject=subject,
        method=method,
        stages=[stage_as_json(stage) for stage in stages],
        warm_up=warm_up,
        warnings=warnings,
        summary=figures(outcomes),
        stage_summaries=[figures(each) for each in by_stage] if len(stages) > 1 else [],
        outcomes=sorted(outcomes, key=lambda each: each.arrival_s),
        agent_summaries=agent_summaries,
    )


def with_distinct_labels(runs: Sequence[Run]) -> list[Run]:
    """Runs that differ in their number of agents may share a label, and are then one line of a plot."""
    labels: list[tuple[str, tuple[int, ...]]] = []
    for run in runs:
        label, number = run.label, 1
        while (label, run.agent_counts) in labels:
            number += 1
            label = f"{run.label} ({number})"
        labels.append((label, run.agent_counts))
    return [replace(run, label=label) for run, (label, _) in zip(runs, labels, strict=True)]


def is_sweep(runs: Sequence[Run]) -> bool:
    """Whether these are all runs of agents, and differ in how many."""
    counts = {run.agent_counts for run in runs}
    return len(counts) > 1 and all(counts)


def titles(runs: Sequence[Run]) -> list[str]:
    """The labels, with the number of agents where they would otherwise repeat."""
    labels = Counter(run.label for run in runs)
    return [
        f"{run.label}, {run.agent_counts[0]:,} agents"
        if run.agent_counts and labels[run.label] > 1
        else run.label
        for run in runs
    ]


def as_json(runs: Sequence[Run]) -> bytes:
    return msgspec.json.encode(_File(1, list(runs))) + b"\n"


def read_runs(path: Path) -> list[Run]:
    try:
        return msgspec.json.decode(read_text(path), type=_File).runs
    except (msgspec.DecodeError, RecursionError) as error:
        raise WorkloadError(f"{path} is not what `kvrouter bench --json` writes: {error}") from None
