"""kvrouter serve"""

import asyncio
import gc
import logging
import os
import resource
import signal
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
import msgspec

from kvrouter.router.app.run import run_router
from kvrouter.router.cli.logs import configure_logs
from kvrouter.router.cli.running import SettingsError, run_until_signalled
from kvrouter.router.config import values
from kvrouter.router.config.load import load_settings, stray_variables
from kvrouter.router.config.settings import SCALARS, Settings

log = logging.getLogger(__name__)


def setting_options() -> list[click.Parameter]:
    roles = {"prefill": "A prefill worker.", "decode": "A decode worker.", "worker": "An unsplit worker."}
    options: list[click.Parameter] = [
        *(
            click.Option([f"--{role}"], metavar="SPEC", multiple=True, help=about)
            for role, about in roles.items()
        ),
        click.Option(["--config"], metavar="FILE", help="A YAML file with any of these settings."),
        click.Option(["--tokenizer"], metavar="NAME_OR_PATH", help="Instead of the one that workers report."),
    ]
    for name, setting in SCALARS.items():
        about = setting.metadata["about"] + (
            "" if setting.default is None else f" [default: {setting.default}]"
        )
        flag, metavar = "--" + name.replace("_", "-"), setting.metadata["metavar"]
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if setting.type is bool else {}
        options.append(click.Option([flag], metavar=metavar, help=about, **bare))
    return options


@click.command(params=setting_options())
@click.option("--check", is_flag=True, help="Print the settings as understood, and exit.")
def serve(check: bool, **flags: Any) -> None:
    """Route OpenAI requests to a fleet.

    SPEC is URL[,key=value]... and a bare URL is enough. Repeat a flag for more workers. Each flag is also
    a KVROUTER_* variable and a key in the config file.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is a router to reload.
    try:
        settings = load_settings(flags, os.environ)
    except values.ConfigError as error:
        raise SettingsError(str(error)) from None
    configure_logs(settings.log_level)
    for warning in stray_variables(os.environ):
        log.warning(warning)
    if not (settings.workers or settings.selectors):
        log.warning("no workers yet; give --prefill and --decode, or --worker, or POST /admin/workers")
    if check:
        click.echo(describe(settings))
        return

    raise_file_limit()
    gc.freeze()  # Keeps full collections short: they then skip everything that was imported.
    gc.set_threshold(10_000)  # Most of a request's objects are gone before the collector looks.

    async def main(stop: asyncio.Event) -> None:
        async with run_router(settings) as running:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, running.router.discovery.reload)
            await stop.wait()
            # Load balancers go on sending until they have seen /ready fail.
            running.router.is_stopping = True
            await asyncio.sleep(settings.shutdown_delay)

    run_until_signalled(main)


def raise_file_limit() -> None:
    # Each request in flight takes two sockets, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def describe(settings: Settings) -> bytes:
    shown = {**asdict(settings), "redis": settings.redis and str(settings.redis)}
    del shown["origin"]  # It holds the keys as they were written.
    for name, setting in SCALARS.items():
        if not setting.repr and shown[name]:
            shown[name] = "(set)"
    shown["workers"] = [
        {"id": spec.id, "url": spec.address.url}
        | {
            key: value
            for key, value in asdict(spec).items()
            if value and key not in ("address", "defined_in")
        }
        for spec in settings.workers
    ]
    return msgspec.json.format(msgspec.json.encode(shown))
