"""kvrouter plan"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from kvrouter.router.cli import plan_report
from kvrouter.router.cli.admin_client import fetch, printable
from kvrouter.router.cli.bench import plan_of
from kvrouter.router.cli.bench_flags import (
    PARAMETERS,
    Flag,
    SectionedCommand,
    checked_by,
    parameter_flag,
    parsed,
    time_flag,
    workload_flags,
)
from kvrouter.router.cli.outputs import STANDARD_OUTPUT, check_outputs, write_outputs
from kvrouter.router.cli.plan_runs import run_search
from kvrouter.router.cli.running import SettingsError, as_settings_error
from kvrouter.router.config import values
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.planning.search import LEAST_REQUESTS, MOST_RANKS, Search
from kvrouter.router.virtual.planning.trial import Setting
from kvrouter.simulator.loadgen import terminal
from kvrouter.simulator.loadgen.results import Method
from kvrouter.simulator.profiles import TimingProfile
from kvrouter.simulator.workloads.fleet import FleetShape
from kvrouter.simulator.workloads.parameters import Rule, WorkloadError
from kvrouter.simulator.workloads.plan import Plan
from kvrouter.simulator.workloads.profile_file import profile_of
from kvrouter.simulator.workloads.values import Pairs

# The search sets the load and the length of each trial.
_NOT_FOR_PLAN = {
    "duration",
    "time_duration_sec",
    "max_concurrent_requests",
    "ramp_requests",
    "total_requests",
}
_LOADS = ("request_rate", "speedup", "agents", "trace", "stages")
_MOST_JOBS = 16
_STEADY_TRIAL_REQUESTS = 2000


def _count_flag(section: str, name: str, about: str, least: int, most: int, **more: Any) -> Flag:
    return Flag(section, name, about, "N", type=checked_by(Rule(int, "", least, most)), **more)


def _flags() -> Iterator[click.Parameter]:
    section = "Fleet"
    yield _count_flag(section, "--workers", "The workers to divide. With --url, the router's.", 1, MOST_RANKS)
    yield _count_flag(
        section, "--ranks", "Data-parallel ranks in each worker.", 1, 64, default=1, show_default=True
    )
    for name in ("profile", "block_size", "num_blocks"):
        yield parameter_flag(section, name)
    yield time_flag(section, "--ttft-target", "Time to first token to meet.", Method.ttft_target_s)
    yield time_flag(section, "--gap-target", "Mean time between tokens to meet.", Method.gap_target_s)

    section = "From a running router (a flag above overrides it)"
    yield Flag(section, "--url", "Its admin port. It gives its workers, learnt times and targets.", "URL")
    yield Flag(section, "--model", "If it serves several.", "NAME")
    yield Flag(
        section,
        "--admin-key",
        "If it has one.",
        "KEY",
        type=parsed(values.secret),
        envvar="KVROUTER_ADMIN_KEY",
    )

    for each in workload_flags():
        if each.name == "agents":
            yield _count_flag(each.section, "--agents", "Coding agents at work at once.", 1, 10_000)
        elif each.name not in _NOT_FOR_PLAN:
            yield each

    section = "Search and results"
    about = "Requests in a trial. More are slower and surer. The default is 2,000 to 8,000."
    yield _count_flag(section, "--trial-requests", about, LEAST_REQUESTS, 200_000)
    yield _count_flag(section, "--jobs", "Trials to run at once. The default is one for each core.", 1, 64)
    file = click.Path(dir_okay=False, readable=False, path_type=Path)
    yield Flag(section, "--json json_file", "Write every figure; - is standard output.", type=file)
    yield Flag(section, "--html html_file", "Write a report with a plot.", type=file)


@click.command(cls=SectionedCommand, params=list(_flags()))
@click.pass_context
def plan(ctx: click.Context, /, **given: Any) -> None:
    """Find how to split a number of workers between prefill and decode, by trials in virtual time.

    \b
    kvrouter plan --workers 8 --workload chat --arrivals poisson --html plan.html
    kvrouter plan --workers 64 --trace trace.jsonl --profile h200-8b
    kvrouter plan --url localhost:8080 --agents 48
    """
    check_outputs(given["json_file"], given["html_file"])
    if given["model"] and not given["url"]:
        raise click.UsageError("--model needs --url")
    with as_settings_error(WorkloadError):
        learnt, notes = _ask_router(ctx, given) if given["url"] else (None, [])
        search = _search(read := _read(given), learnt, given)
    if (given["trial_requests"] or _STEADY_TRIAL_REQUESTS) < _STEADY_TRIAL_REQUESTS:
        notes.append(
            "Trials this short can end before the fleet has filled, and overstate its capacity many times."
        )
    if len(read.stages) > 1:
        notes.append(f"Only the last of the {len(read.stages)} stages was used.")

    run_search(search, given["jobs"] or min(os.cpu_count() or 1, _MOST_JOBS))
    if search.best is None:
        raise click.ClickException(
            "no fleet keeps 90% of requests in target even under a light load, since too many prompts miss "
            "the caches or need nearly the whole target; raise --ttft-target, --gap-target or --num-blocks"
        )
    report = plan_report.report_of(search, any(given[name] for name in _LOADS), notes)
    console = terminal.console(stderr=STANDARD_OUTPUT in (given["json_file"], given["html_file"]))
    plan_report.show(report, console)
    write_outputs(
        console,
        (given["json_file"], lambda: plan_report.as_json(report)),
        (given["html_file"], lambda: plan_report.as_html(report)),
    )


def _read(given: dict[str, Any]) -> Plan:
    if not (given["workload"] or given["stages"] or given["trace"] or given["agents"]):
        raise click.UsageError("say what the traffic is, with --workload, --trace, --agents or --stages")
    if not (given["workers"] or given["stages"]):
        raise click.UsageError("say how many workers there are, with --workers or --url")
    return plan_of(given, {name: given[name] for name in PARAMETERS if given.get(name) is not None})


def _search(read: Plan, learnt: TimingProfile | None, given: dict[str, Any]) -> Search:
    shape = read.fleet
    engine = VirtualFleet(
        unsplit=1,
        block_size=shape.block_size,
        blocks=shape.num_blocks,
        tiers=read.kvc_tiers,
        profile=learnt or shape.timing,
    )
    setting = Setting(
        read.stages[-1].workload, engine, given["ttft_target"], given["gap_target"], given["seed"]
    )
    return Search(setting, sum(shape.counts), given["ranks"], given["trial_requests"])


def _ask_router(ctx: click.Context, given: dict[str, Any]) -> tuple[TimingProfile | None, list[str]]:
    """Puts the router's facts in place of the flags that were not typed. Gives its times, and notes."""
    if (report := printable(fetch(given["url"], given["admin_key"], "sizing", "models"))) is None:
        raise click.ClickException(
            f"{given['url']} has no /admin/sizing; is there an --admin-port, or is it older?"
        )
    advice = _advice_for(report["models"], given["model"])
    roles, notes = advice["roles"], []
    facts = {
        "workers": sum(each["workers"] for each in roles),
        "ranks": round(max(each["ranks_per_worker"] for each in roles)),
        "ttft_target": report["ttft_target_seconds"],
        "gap_target": report["gap_target_seconds"],
    }
    if caches := [each["cache_tokens"] for each in roles if each["cache_tokens"]]:
        # Small blocks would make the trials far slower, and change little unless the cache is tiny.
        facts["block_size"] = given["block_size"] or max(2, min(FleetShape.block_size, min(caches) // 256))
        facts["num_blocks"] = max(2, min(caches) // facts["block_size"])
    elif not given["num_blocks"]:
        notes.append(
            "The engines do not report the size of their caches, so the default --num-blocks was used."
        )
    for name, value in facts.items():
        if ctx.get_parameter_source(name) is click.core.ParameterSource.DEFAULT:
            given[name] = value
    if given["profile"]:
        return None, notes
    if not advice["profile"]:
        raise click.ClickException(
            f"the router has not yet learnt the times of {advice['model']}: "
            "send it streamed requests for a minute, or give --profile"
        )
    if all(each["role"] != "prefill" for each in roles):
        notes.append("This fleet is unsplit, so the time of a KV transfer is a guess.")
    return profile_of(Pairs(advice["profile"].items()), f"the times learnt for {advice['model']}"), notes


def _advice_for(models: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    found = [each for each in models if name in (None, each["model"])]
    if len(found) == 1:
        return found[0]
    if not models:
        raise click.ClickException("the router has no worker that has come up")
    served = ", ".join(each["model"] for each in models)
    raise SettingsError(f"--model must be one of those that the router serves: {served}")
