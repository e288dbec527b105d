"""kvrouter bench"""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kvrouter.router.cli.bench_flags import PARAMETERS, SectionedCommand, flags, refuse_flags_of_other_mode
from kvrouter.router.cli.bench_runs import against_urls, in_virtual_time
from kvrouter.router.cli.outputs import STANDARD_OUTPUT, check_outputs, write_outputs
from kvrouter.router.cli.running import as_settings_error
from kvrouter.router.scheduling.policies import POLICIES
from kvrouter.simulator.loadgen import terminal
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.report import as_html
from kvrouter.simulator.loadgen.results import Method, Run, as_json, read_runs, with_distinct_labels
from kvrouter.simulator.workloads.feed import require_an_end
from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.plan import Plan, plan_from_flags, read_plan
from kvrouter.simulator.workloads.warm_up import planned_requests, warm_ups

_INTERRUPTED = 130


@click.command(cls=SectionedCommand, params=flags())
@click.pass_context
def bench(ctx: click.Context, /, **given: Any) -> None:
    """Measure an OpenAI-compatible server, or without --url compare policies in virtual time.

    \b
    kvrouter bench --workload zipf --request-rate 15 --total-requests 1000
    kvrouter bench --stages rag-hbm --html report.html
    kvrouter bench --url localhost:8080 --workload chat --duration 60
    """
    refuse_flags_of_other_mode(ctx, has_url=bool(given["urls"]))
    method = Method(
        given["seed"], given["duration"], given["ttft_target"], given["gap_target"], given["warm_up_share"]
    )
    check_outputs(given["json_file"], given["html_file"])
    with as_settings_error(WorkloadError):
        earlier = [run for path in given["beside"] for run in read_runs(path)]
        plans = _plans(given)
        require_an_end(plans[0].stages, method.duration_s)

    runs, interrupted = (_measure_servers if given["urls"] else _compare_policies)(given, plans, method)
    if runs:
        _report([*earlier, *runs], given["json_file"], given["html_file"])
    if interrupted:
        ctx.exit(_INTERRUPTED)
    if not all(any(outcome.completed for outcome in run.outcomes) for run in runs):
        raise click.ClickException("a run completed no request")


def _plans(given: dict[str, Any]) -> list[Plan]:
    """One for each number of agents."""
    parameters = {name: given[name] for name in PARAMETERS if given[name] is not None}
    if not (counts := sorted(set().union(*parameters.pop("agents")))):
        return [plan_of(given, parameters)]
    plan = plan_of(given, parameters | {"agents": counts[0]})
    return [plan.with_agents(count) for count in counts]


def plan_of(given: dict[str, Any], parameters: dict[str, Any]) -> Plan:
    if given["stages"] is None:
        implied = next(filter(parameters.__contains__, ("agents", "trace")), "rag")
        return plan_from_flags(given["workload"] or implied, parameters)
    if given["workload"]:
        raise click.UsageError("give --workload or --stages, not both")
    return read_plan(given["stages"], parameters)


def _measure_servers(given: dict[str, Any], plans: list[Plan], method: Method) -> tuple[list[Run], bool]:
    labels = _labels(given["labels"], [address.authority + address.base_path for address in given["urls"]])
    # A run against servers can take hours, so warn now and not only in the report.
    for warm_up in warm_ups(plans[0].stages, planned_requests(plans[0].stages, method.duration_s)):
        if warm_up.is_too_short:
            terminal.console(stderr=True).print(
                f"Warning: {warm_up.warning()}", style="yellow", soft_wrap=True
            )
    options = ClientOptions(
        given["model"],
        given["api_key"],
        given["prompt_format"],
        given["extra_body"] or {},
        given["request_timeout"],
        given["session_header"],
    )
    return against_urls(list(zip(labels, given["urls"], strict=True)), options, plans, method)


def _compare_policies(given: dict[str, Any], plans: list[Plan], method: Method) -> tuple[list[Run], bool]:
    policies = given["policies"] or POLICIES
    labelled = list(zip(_labels(given["labels"], policies), policies, strict=True))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return in_virtual_time(labelled, given["shed"], plans, method)
    finally:
        signal.signal(signal.SIGTERM, before)


def _labels(chosen: Sequence[str], defaults: Sequence[str]) -> Sequence[str]:
    if chosen and len(chosen) != len(defaults):
        raise click.UsageError(f"--label: give one for each of these runs: {', '.join(defaults)}")
    return chosen or defaults


def _report(runs: list[Run], json_file: Path | None, html_file: Path | None) -> None:
    runs = with_distinct_labels(runs)
    output = terminal.console(stderr=STANDARD_OUTPUT in (json_file, html_file))
    terminal.show(runs, output)
    write_outputs(output, (json_file, lambda: as_json(runs)), (html_file, lambda: as_html(runs)))
