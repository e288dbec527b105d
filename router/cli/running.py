"""What the long-running commands share."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import click
import uvloop

from kvrouter.router.config.values import ConfigError


class SettingsError(click.ClickException):
    exit_code = 2


def run_until_signalled(main: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
    """Run `main` with an event that SIGINT or SIGTERM sets. A second signal ends the process at once."""

    async def run() -> None:
        stop = asyncio.Event()

        def on_signal(number: int) -> None:
            if stop.is_set():
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        await main(stop)

    try:
        uvloop.run(run())
    except ConfigError as error:
        raise SettingsError(str(error)) from None
