"""The rows and remarks that the terminal and the HTML report both show."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvrouter.simulator.loadgen.agent_summary import AgentSummary
from kvrouter.simulator.loadgen.outcome import TIERS
from kvrouter.simulator.loadgen.results import Run, is_sweep, titles
from kvrouter.simulator.loadgen.summary import Spread, Summary

UNKNOWN = "-"
_NOTICEABLE_DELAY_S = 0.025


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    sections: list[list[tuple[str, list[str]]]]
    """Each row is a name and a cell per column."""


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{figure(value * 1000)} ms" if value < 0.9995 else f"{figure(value)} s"


def figure(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    return (
        f"{value:,.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2 if value >= 1 else 3}f}"
    )


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def tables(runs: Sequence[Run]) -> Iterator[Table]:
    """The agents' figures. Then, except in a sweep, the runs side by side: whole, and stage by stage."""
    if any(run.agent_summaries for run in runs):
        yield _agents_table(runs)
        if is_sweep(runs):
            return
    named = list(zip(titles(runs), runs, strict=True))
    yield _table("Whole run", [(title, run.summary) for title, run in named])
    for number in range(max(len(run.stage_summaries) for run in runs)):
        staged = [(title, run) for title, run in named if number < len(run.stage_summaries)]
        yield _table(f"Stage {number + 1}", [(title, run.stage_summaries[number]) for title, run in staged])


def notes(runs: Sequence[Run]) -> list[str]:
    return _shared_once(runs, lambda run: _notes(run, is_sweep(runs)))


def warnings(runs: Sequence[Run]) -> list[str]:
    found = _shared_once(runs, lambda run: run.warnings)
    if any(
        _stages_apart_from_agents(run) != _stages_apart_from_agents(runs[0]) or run.method != runs[0].method
        for run in runs
    ):
        found.append("These runs differ in their stages, seed, duration, targets or warm-up share.")
    return found


def _stages_apart_from_agents(run: Run) -> list[object]:
    return [(stage["type"], stage["workload_params"] | {"agents": None}) for stage in run.stages]


def _notes(run: Run, in_sweep: bool) -> Iterator[str]:
    method = run.method
    if run.virtual:
        yield "Simulated in virtual time, on a model of an engine and not on a GPU."
    if run.agent_summaries:
        yield (
            f"Turns count if they end after the first {method.warm_up_share:.0%} of the time and before the "
            "last is sent. Least served: the turns of the agent that got the fewest, over the mean."
        )
    if not in_sweep:
        yield (
            f"In target: TTFT within {seconds(method.ttft_target_s)} and a mean token gap within "
            f"{seconds(method.gap_target_s)}. The first {method.warm_up_share:.0%} of requests are left out."
        )
    yield from (each.description() for each in run.warm_up)
    if _was_held(run.summary):
        yield (
            "Requests were held before sending, at max_concurrent_requests or by a late load generator. "
            "TTFT counts from the sending."
        )
    if run.summary.hit_rate_is_predicted:
        yield "The hit rate rests on the router's predictions, where the engines reported no cached tokens."
    if run.summary.completed and run.summary.hit_rate is None:
        yield (
            "The server reported no cached tokens. vLLM needs --enable-prompt-tokens-details for that, "
            "and SGLang --enable-cache-report."
        )


def _was_held(summary: Summary) -> bool:
    return summary.send_delay_s is not None and summary.send_delay_s.max > _NOTICEABLE_DELAY_S


def _shared_once(runs: Sequence[Run], remarks: Callable[[Run], Iterable[str]]) -> list[str]:
    """A remark common to all runs appears once. Any other is prefixed with its run's label."""
    made = [list(remarks(run)) for run in runs]
    lines = (
        line if all(line in other for other in made) else f"{title}: {line}"
        for title, own in zip(titles(runs), made, strict=True)
        for line in own
    )
    return list(dict.fromkeys(lines))


def _table(title: str, columns: list[tuple[str, Summary]]) -> Table:
    sections = []
    for section in (_counts, _times, _caches):
        cells = [section(summary) for _, summary in columns]
        rows = [(name, [each[name] for each in cells]) for name in cells[0]]
        sections.append([(name, [each or UNKNOWN for each in row]) for name, row in rows if any(row)])
    return Table(title, [label for label, _ in columns], sections)


def _agents_table(runs: Sequence[Run]) -> Table:
    """A row for each run, since a sweep has too many for columns."""
    rows = [(run.label, _agent_cells(each)) for run in runs for each in run.agent_summaries]
    columns = [name for name in rows[0][1] if any(cells[name] for _, cells in rows)]
    sections: dict[str, list[tuple[str, list[str]]]] = {}
    for label, cells in rows:
        sections.setdefault(label, []).append((label, [cells[name] or UNKNOWN for name in columns]))
    return Table("Closed loop", columns, list(sections.values()))


def _agent_cells(summary: AgentSummary) -> dict[str, str]:
    return {
        "Agents": f"{summary.agents:,}",
        "Turns/s": figure(summary.turns_per_s),
        "Hit rate": percent(summary.hit_rate),
        "Mean turn": seconds(summary.mean_turn_s),
        "Worst wait": seconds(summary.worst_wait_s),
        "Least served": UNKNOWN if summary.least_served is None else f"{summary.least_served:.2f}",
        "Chat in target": "" if summary.chat_in_target is None else percent(summary.chat_in_target),
        "Failed": f"{summary.failed:,}",
    }


# A row is left out if all its cells are empty.


def _counts(summary: Summary) -> dict[str, str]:
    return {
        "Requests measured": f"{summary.requests:,}",
        "Failed": f"{sum(summary.errors.values()):,}",
        "Shed": f"{summary.shed:,}",
        "In target": percent(summary.in_target),
        "Sent, req/s": figure(summary.request_rate),
        "Goodput, req/s": figure(summary.goodput),
        "Output, tokens/s": figure(summary.output_tokens_per_s),
    }


def _times(summary: Summary) -> dict[str, str]:
    worst_wait, delay = seconds(summary.worst_wait_s), summary.send_delay_s
    if summary.worst_wait_s is None and summary.ttft_s:
        worst_wait = f"<= {seconds(summary.ttft_s.max)}"
    return {
        **_spread("TTFT", summary.ttft_s, ("mean", "p50", "p90", "p99", "max")),
        **_spread("Token gap", summary.token_gap_s, ("p50", "p90", "p99")),
        "Worst wait": worst_wait,
        "Held before sending, max": seconds(delay.max) if delay and _was_held(summary) else "",
    }


def _spread(name: str, spread: Spread | None, points: tuple[str, ...]) -> dict[str, str]:
    return {f"{name} {point}": seconds(getattr(spread, point, None)) for point in points}


def _caches(summary: Summary) -> dict[str, str]:
    by_tier = summary.hit_rate_by_tier
    return {
        "Hit rate": percent(summary.hit_rate),
        **{f"Hit rate, {tier}": percent(by_tier[tier]) if tier in by_tier else "" for tier in TIERS},
        "Prefill balance, max/mean": figure(summary.prefill_balance),
        "Decode balance, max/mean": figure(summary.decode_balance),
    }
