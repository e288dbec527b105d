"""The rows and remarks that the terminal and the HTML report both show."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvrouter.simulator.loadgen.outcome import TIERS
from kvrouter.simulator.loadgen.results import Run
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
    """The whole runs side by side, then each stage if there are several."""
    yield _table("Whole run", [(run.label, run.summary) for run in runs])
    for number in range(max(len(run.stage_summaries) for run in runs)):
        staged = [run for run in runs if number < len(run.stage_summaries)]
        yield _table(f"Stage {number + 1}", [(run.label, run.stage_summaries[number]) for run in staged])


def notes(runs: Sequence[Run]) -> list[str]:
    return _shared_once(runs, _notes)


def warnings(runs: Sequence[Run]) -> list[str]:
    found = _shared_once(runs, lambda run: run.warnings)
    if any(run.stages != runs[0].stages or run.method != runs[0].method for run in runs):
        found.append("These runs differ in their stages, seed, duration, targets or warm-up share.")
    return found


def _notes(run: Run) -> Iterator[str]:
    method = run.method
    if run.virtual:
        yield "Simulated in virtual time, with an engine model that was never fitted to a GPU."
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
        line if all(line in other for other in made) else f"{run.label}: {line}"
        for run, own in zip(runs, made, strict=True)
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
