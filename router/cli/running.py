"""Process set-up for the long-running commands: the event loop, signals and the limit on open files."""

import asyncio
import resource
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
import uvloop

from kvrouter.router.config.values import ConfigError

_OPEN_FILES_IF_UNLIMITED = 65536


class SettingsError(click.ClickException):
    """A mistake in the flags or the config. It is printed without the usage text."""

    exit_code = 2


@contextmanager
def as_settings_error(kind: type[Exception] = ConfigError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise SettingsError(str(error)) from None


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

    with as_settings_error():
        uvloop.run(run())


def raise_file_limit() -> None:
    """Each request in flight holds sockets, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES_IF_UNLIMITED if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
