"""kvrouter doctor"""

import asyncio
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import click
from rich.console import Console

from kvrouter.router.cli.logs import configure_logs
from kvrouter.router.cli.running import SettingsError, raise_file_limit, run_until_signalled
from kvrouter.router.cli.settings_flags import describe, settings_flags, settings_from
from kvrouter.router.config import values
from kvrouter.router.config.load import stray_variables
from kvrouter.router.config.settings import Settings
from kvrouter.router.doctor import bundle
from kvrouter.router.doctor.examination import Examination, Options
from kvrouter.router.doctor.logs import EngineLog
from kvrouter.router.doctor.redaction import Redactor
from kvrouter.router.doctor.report import Report
from kvrouter.router.doctor.verdicts import judge

_DEFAULT = Options()
# The other flags of `serve` are accepted but hidden, so that one command line fits both commands.
_SHOWN_IN_HELP = (
    *("prefill", "decode", "worker", "config", "tokenizer", "worker_key"),
    *("lmcache_notify", "lmcache_timeout", "hang_timeout"),
    *("prefill_selector", "decode_selector", "worker_selector", "inference_pool", "namespace", "kubeconfig"),
)


def _flags_of_serve() -> list[click.Parameter]:
    flags = settings_flags()
    for flag in flags:
        flag.hidden = flag.name not in _SHOWN_IN_HELP
    return [*flags]


@click.command(params=_flags_of_serve())
@click.option("--model", metavar="NAME", help="The model that every worker must serve.")
@click.option("--log", "logs", metavar="[WORKER=]FILE", multiple=True, help="An engine's log to read.")
@click.option(
    "--timeout",
    type=values.seconds,
    default=f"{_DEFAULT.timeout_s:g}",
    metavar="SECONDS",
    show_default=True,
    help="For all the checks. One request gets a quarter of it, or more while its engine shows progress.",
)
@click.option(
    "--prompt-tokens",
    type=click.IntRange(128, 2**17),
    default=_DEFAULT.prompt_tokens,
    metavar="N",
    show_default=True,
    help="Length of the test prompts.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
@click.option("--verbose", "-v", is_flag=True, help="List every check, however large the fleet.")
@click.option(
    "--bundle",
    "bundle_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.tar.gz",
    help="Also write all that a bug report needs, without secrets.",
)
def doctor(
    model: str | None,
    logs: tuple[str, ...],
    timeout: float,
    prompt_tokens: int,
    as_json: bool,
    verbose: bool,
    bundle_path: Path | None,
    **flags: Any,
) -> None:
    """Find out why a fleet is not working.

    It checks each worker, sends two prompts through every rank, and names the fix for each failure. It takes
    all the flags, variables and config of serve, and may be run while a router serves the same workers.
    It exits with 1 if a check fails, or if no request was served.
    """
    settings = settings_from(flags)
    for warning in stray_variables(os.environ):
        click.echo(warning, err=True)
    engine_logs = [_engine_log(each, settings) for each in logs]
    options = Options(timeout, prompt_tokens, model, engine_logs, keeps_documents=bundle_path is not None)
    reports: list[Report] = []
    with ExitStack() as stack:
        bundle_file = stack.enter_context(_create_bundle_file(bundle_path)) if bundle_path else None
        # The router's warnings are reported as checks, so they are not logged as well.
        configure_logs("debug" if settings.log_level == "debug" else "error")
        raise_file_limit()

        async def main(stop: asyncio.Event) -> None:
            reports.append(await examine(settings, options, stop, bundle_file))

        if not as_json and (progress := Console(stderr=True)).is_terminal:
            stack.enter_context(progress.status("Checking the fleet. Ctrl-C prints what is known so far."))
        run_until_signalled(main)

    if as_json:
        click.echo(json.dumps(reports[0].as_json(), indent=2))
    else:
        screen = Console()
        width = min(screen.width, 140) if screen.is_terminal else 1000
        click.echo(reports[0].as_text(width, verbose, has_colour=screen.color_system is not None), nl=False)
    if bundle_path:
        click.echo(f"Wrote {bundle_path}.", err=True)
    click.get_current_context().exit(int(reports[0].has_failed))


async def examine(
    settings: Settings, options: Options, stop: asyncio.Event, bundle_file: IO[bytes] | None
) -> Report:
    examination = Examination(settings, options)
    try:
        await examination.run(stop)
        checks = judge(examination)
        files = bundle.gather(examination, json.loads(describe(settings))) if bundle_file else {}
        redactor = Redactor(settings, os.environ)
        redactor.learn([list(files.values()), [check.detail for check in checks]])
        report = Report.of(checks, examination.workers, redactor)
    finally:
        await examination.router.close()
    if bundle_file:
        try:
            bundle.write(bundle_file, files, report, redactor)
        except OSError as error:
            raise values.ConfigError(f"--bundle: cannot write it: {error.strerror}") from None
    return report


def _engine_log(given: str, settings: Settings) -> EngineLog:
    """Parses one `--log [WORKER=]FILE`."""
    name, _, path = given.partition("=")
    if os.path.exists(given) or not path:
        name, path = "", given
    ids = {
        each: spec.id
        for spec in settings.workers
        for each in (spec.id, spec.address.url, spec.address.authority)
    }
    if name and name not in ids and not settings.discovers_pods:
        raise SettingsError(f"--log: '{name}' is not a worker; {values.suggest(name, set(ids.values()))}")
    file = Path(os.path.expanduser(path))
    try:
        if not file.exists() or file.is_dir():
            raise SettingsError(f"--log: {path} is not a file")
    except OSError as error:
        raise SettingsError(f"--log: cannot read {path}: {error.strerror}") from None
    return EngineLog(file, ids.get(name, name))


def _create_bundle_file(path: Path) -> IO[bytes]:
    """Called before the checks, so that a wrong path does not waste a run."""
    try:
        return open(path, "wb", buffering=0, opener=lambda name, mode: os.open(name, mode, 0o600))
    except OSError as error:
        raise SettingsError(f"--bundle: cannot write {path}: {error.strerror}") from None
