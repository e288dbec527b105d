"""The flags of `kvrouter bench`, some of which `plan` shares. Most are generated from their parameters."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from kvrouter.router.config import values
from kvrouter.router.http.address import Address
from kvrouter.router.scheduling.policies import POLICIES
from kvrouter.simulator.loadgen.bodies import PATHS
from kvrouter.simulator.loadgen.client import ClientOptions
from kvrouter.simulator.loadgen.results import Method
from kvrouter.simulator.workloads.fleet import FleetShape
from kvrouter.simulator.workloads.parameters import Rule, rules
from kvrouter.simulator.workloads.plan import SHIPPED, WORKLOADS
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.values import coerced

PARAMETERS = {
    name: rule for part in (*WORKLOADS.values(), Stage, FleetShape) for name, rule in rules(part).items()
}
_ONLY_URL = "With --url"
_ONLY_VIRTUAL = "In virtual time, by default on 8 prefill and 8 decode engines"
_METAVARS = {int: "N", float: "X"}


class Flag(click.Option):
    def __init__(self, section: str, names: str, about: str, metavar: str | None = None, **more: Any) -> None:
        super().__init__(names.split(), help=about, metavar=metavar, **more)
        self.section = section


class SectionedCommand(click.Command):
    """Groups the flags in --help under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [each for each in self.params if isinstance(each, Flag)]
        for section in dict.fromkeys(each.section for each in flags):
            records = (each.get_help_record(ctx) for each in flags if each.section == section)
            with formatter.section(section):
                formatter.write_dl([record for record in records if record])


def refuse_flags_of_other_mode(ctx: click.Context, has_url: bool) -> None:
    for each in ctx.command.params:
        is_typed = ctx.get_parameter_source(each.name or "") is click.core.ParameterSource.COMMANDLINE
        if is_typed and getattr(each, "section", None) == (_ONLY_VIRTUAL if has_url else _ONLY_URL):
            reason = "is for virtual time, so it cannot go with --url" if has_url else "needs --url"
            raise click.UsageError(f"{each.opts[0]} {reason}")


def flags() -> list[click.Parameter]:
    return [*workload_flags(), *_url_flags(), *_virtual_flags(), *_result_flags()]


def workload_flags() -> Iterator[Flag]:
    section = "Workload (a flag overrides the stages file)"
    kinds = click.Choice(list(WORKLOADS), case_sensitive=False)
    yield Flag(
        section, "--workload", "The default is rag, agents with --agents, or trace with --trace.", type=kinds
    )
    yield Flag(section, "--stages", f"A stages file, or one of: {', '.join(sorted(SHIPPED))}.", "FILE")
    yield Flag(section, "--duration", "Stop sending after so long.", "SECONDS", type=parsed(values.seconds))
    yield Flag(section, "--seed", "Another seed gives other prompts.", "N", default=0, show_default=True)
    for name in PARAMETERS:
        if name not in rules(FleetShape):
            yield parameter_flag(section, name)


def _url_flags() -> Iterator[Flag]:
    yield Flag(
        _ONLY_URL, "--url urls", "A server to drive; repeat it to compare.", "URL", multiple=True, type=_url
    )
    yield Flag(_ONLY_URL, "--model", "The default is the first in /v1/models.", "NAME")
    yield Flag(
        _ONLY_URL,
        "--api-key",
        "A bearer token.",
        "KEY",
        type=parsed(values.secret),
        envvar="KVROUTER_API_KEY",
        show_envvar=True,
    )
    yield Flag(
        _ONLY_URL,
        "--prompt-format",
        "Token ids, or words for servers that need them.",
        type=click.Choice(list(PATHS), case_sensitive=False),
        default=ClientOptions.prompt_format,
        show_default=True,
    )
    yield Flag(_ONLY_URL, "--extra-body", "Fields to add; null drops one.", "JSON", type=_json_object)
    yield Flag(
        _ONLY_URL, "--session-header", "Agents send their conversation's id in it.", "NAME", type=_header_name
    )
    yield time_flag(
        _ONLY_URL, "--request-timeout", "Time limit for one request.", ClientOptions.request_timeout_s
    )


def _virtual_flags() -> Iterator[Flag]:
    yield Flag(
        _ONLY_VIRTUAL,
        "--policy policies",
        f"Repeat it to compare. The default is all: {', '.join(POLICIES)}.",
        "NAME",
        multiple=True,
        type=parsed(values.one_of(*POLICIES)),
    )
    yield Flag(_ONLY_VIRTUAL, "--shed", "Refuse requests that cannot meet the target.", is_flag=True)
    for name in rules(FleetShape):
        yield parameter_flag(_ONLY_VIRTUAL, name)


def _result_flags() -> Iterator[Flag]:
    section = "Results"
    yield time_flag(section, "--ttft-target", "Time to first token to meet.", Method.ttft_target_s)
    yield time_flag(section, "--gap-target", "Mean time between tokens to meet.", Method.gap_target_s)
    yield Flag(
        section,
        "--warm-up-share",
        "The first requests, left out of the figures.",
        "X",
        type=checked_by(Rule(float, "", most=0.99)),
        default=Method.warm_up_share,
        show_default=True,
    )
    file = click.Path(dir_okay=False, readable=False, path_type=Path)
    yield Flag(
        section, "--json json_file", "Write every figure and request; - is standard output.", type=file
    )
    yield Flag(section, "--html html_file", "Write a report with plots.", type=file)
    yield Flag(section, "--beside", "Show the runs of an earlier --json file too.", type=file, multiple=True)
    yield Flag(section, "--label labels", "A name for each run, in order.", "NAME", multiple=True)


def time_flag(section: str, name: str, about: str, default: float) -> Flag:
    parse = parsed(values.seconds)
    return Flag(section, name, about, "SECONDS", type=parse, default=f"{default:g}", show_default=True)


def parameter_flag(section: str, name: str) -> Flag:
    rule, flag = PARAMETERS[name], name.replace("_", "-")
    workloads_by_default: dict[Any, list[str]] = {}
    for workload, part in (*WORKLOADS.items(), ("default", Stage), ("default", FleetShape)):
        if name in rules(part):
            workloads_by_default.setdefault(getattr(part, name), []).append(workload)
    defaults = [
        ", ".join(workloads) + ("" if default in (None, "") else f": {default}")
        for default, workloads in workloads_by_default.items()
        if (default, workloads) != (None, ["default"])
    ]
    about = rule.help + " -1 is no limit." * rule.is_limit + f"  [{'; '.join(defaults)}]" * bool(defaults)
    if rule.kind is bool:
        return Flag(section, f"--{flag}/--no-{flag}", about, default=None)
    if name == "agents":
        return Flag(section, "--agents", about, "N,...", type=_list_of(checked_by(rule)), multiple=True)
    metavar = _METAVARS.get(rule.kind) or "|".join(rule.choices) or "NAME|" * (name == "profile") + "FILE"
    return Flag(section, f"--{flag}", about, metavar, type=checked_by(rule))


def parsed(parse: Callable[[str], object]) -> Callable[[object], object]:
    return lambda given: parse(str(given).strip())


def checked_by(rule: Rule) -> Callable[[object], object]:
    def parse(given: object) -> object:
        if not rule.allows(value := coerced(given, rule)):
            raise ValueError(f"must be {rule.expected}, not '{given}'")
        return value

    return parse


def _list_of(parse: Callable[[object], object]) -> Callable[[object], object]:
    def parse_all(given: object) -> object:
        return [parse(each) for each in str(given).replace(",", " ").split() or [str(given)]]

    return parse_all


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", text):
        raise ValueError(f"must be a header's name, such as x-session-id, not '{text}'")
    return text


def _url(text: str) -> Address:
    if "@" in text or "?" in text:
        raise ValueError("a URL takes no credentials or query; use --api-key")
    return Address.parse(text.strip())


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError('must be a JSON object, such as {"ignore_eos": null}')
    return fields
