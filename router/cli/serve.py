"""kvrouter serve"""

import asyncio
import gc
import logging
import os
import signal
from functools import partial
from typing import Any

import click

from kvrouter.router.app.certificate import load_certificate
from kvrouter.router.app.process import Process
from kvrouter.router.app.run import run_router
from kvrouter.router.cli.logs import configure_logs
from kvrouter.router.cli.running import as_settings_error, raise_file_limit, run_until_signalled
from kvrouter.router.cli.settings_flags import describe, settings_flags, settings_from
from kvrouter.router.cli.supervisor import CrashLoopError, supervise
from kvrouter.router.config.load import stray_variables
from kvrouter.router.config.settings import Settings

log = logging.getLogger(__name__)


@click.command(params=[*settings_flags()])
@click.option("--check", is_flag=True, help="Print the settings as understood, and exit.")
def serve(check: bool, **flags: Any) -> None:
    """Route OpenAI requests to a fleet.

    SPEC is URL[,key=value]... and a bare URL is enough. Repeat a flag for more workers. Each flag is also
    a KVROUTER_* variable and a key in the config file.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It would end the process until the reload handler is set.
    settings = settings_from(flags)
    configure_logs(settings.log_level)
    for warning in stray_variables(os.environ):
        log.warning(warning)
    if not (settings.workers or settings.discovers_pods):
        log.warning("no workers yet; give --prefill and --decode, or --worker, or POST /admin/workers")
    if check:
        with as_settings_error():
            load_certificate(settings)
        click.echo(describe(settings))
        return

    tune_process()
    if settings.processes == 1:
        run_until_signalled(partial(serve_until, settings=settings))
        return
    log.info(
        "the processes share their load, tenants and admin changes through Redis",
        extra={"processes": settings.processes, "redis": str(settings.redis)},
    )
    try:
        run_until_signalled(partial(supervise, settings))
    except CrashLoopError as error:
        raise click.ClickException(str(error)) from None


def tune_process() -> None:
    raise_file_limit()
    gc.freeze()  # Keeps full collections short, since they then skip every object made by imports.
    gc.set_threshold(10_000)  # Collect less often: reference counting frees most of a request's objects.


async def serve_until(stop: asyncio.Event, settings: Settings, process: Process | None = None) -> None:
    async with run_router(settings, process, stop.set) as running:
        if process is None:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, running.router.discovery.reload)
        await stop.wait()
        # Load balancers go on sending until they have seen /ready fail.
        running.router.begin_stopping()
        await asyncio.sleep(settings.shutdown_delay)
