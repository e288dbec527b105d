"""Runs a router as several processes: opens the ports, replaces a process that dies, and stops them all."""

import asyncio
import fcntl
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from kvrouter.events.time_slicer import end_tasks, wait_at_most
from kvrouter.router.app.certificate import load_certificate
from kvrouter.router.app.process import Assignment
from kvrouter.router.app.roster import BEAT_S, Row, open_roster
from kvrouter.router.app.run import open_ports, url_of
from kvrouter.router.config.settings import SCALARS, Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.discovery.reloader import ConfigReloader
from kvrouter.router.discovery.sources import pod_namespace
from kvrouter.state.redis.store import new_replica_name
from kvrouter.state.responses import MemoryResponses
from kvrouter.state.shared_responses import serve_responses

log = logging.getLogger(__name__)

# A new interpreter, as in uvicorn. A fork would copy our threads' locks and every random generator's state.
_COMMAND = (sys.executable, "-P", "-m", "kvrouter.router.cli.supervised")
_HUNG_AFTER_LOOKS = 60
_LOOK_S = 1.0
_ENDED_WELL = "exited with status 0"
_SHORT_LIFE_S = 60.0
_RESTART_DELAYS_S = (0.0, 0.5, 1.0, 2.0)
"""After each of several short lives in a row. One more ends the router."""


class CrashLoopError(Exception):
    pass


async def supervise(settings: Settings, stop: asyncio.Event) -> None:
    """Returns once every process has ended. Raises ConfigError and CrashLoopError."""
    # Here, so that a mistake is told once, and not by every process in a crash loop.
    pod_namespace(settings)
    load_certificate(settings)
    with ExitStack() as stack:
        listeners = open_ports(settings, stack)
        try:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="kvrouter-")))
            stack.callback(os.close, held := os.open(folder, os.O_RDONLY))
            fcntl.flock(held, fcntl.LOCK_SH)  # Or systemd would clean it away after some days.
        except OSError as error:
            raise ConfigError(f"processes: they need a folder to write in; set TMPDIR ({error})") from None
        await _Supervisor(settings, listeners, folder, stop).run()


class _Supervisor:
    def __init__(
        self, settings: Settings, listeners: Sequence[socket.socket], folder: Path, stop: asyncio.Event
    ) -> None:
        self._listeners = listeners
        self._stop = stop
        self._rows = open_roster(folder, settings.processes)
        self._responses = MemoryResponses(settings.response_ttl, settings.response_store_bytes)
        self._failure: str | None = None
        self._reloader = None
        if settings.origin and settings.origin.path.is_file():
            self._reloader = ConfigReloader(settings, settings.origin, self._take_reloaded)
        else:  # In another process, the path of a pipe would name something else.
            settings = replace(settings, origin=None)
        descriptors = tuple(each.fileno() for each in listeners)
        self._assignment = Assignment(settings, 0, new_replica_name(), folder, descriptors, time.time_ns())

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload)
        keepers = [asyncio.create_task(self._keep(number, row)) for number, row in enumerate(self._rows)]
        chores = [asyncio.create_task(self._announce())]
        if self._reloader:
            chores.append(asyncio.create_task(self._reloader.run()))
        try:
            for keeper in keepers:  # One ends early only when the router cannot go on.
                keeper.add_done_callback(lambda _: self._stop.set())
            await self._stop.wait()
            for row in self._rows:
                row.must_stop = True
            for listener in self._listeners:
                listener.close()  # So that the ports close with the last process that serves them.
            await asyncio.gather(*keepers)
        finally:
            await end_tasks(*chores, *keepers)
        if self._failure:
            raise CrashLoopError(self._failure)

    async def _announce(self) -> None:
        settings = self._assignment.settings
        urls = url_of(settings, self._listeners[0]), url_of(settings, self._listeners[-1])
        while not all(row.beat_at for row in self._rows):  # noqa: ASYNC110
            await asyncio.sleep(BEAT_S / 4)
        pids = [row.pid for row in self._rows]
        log.info("listening", extra={"url": urls[0], "admin_url": urls[1], "pids": pids})

    def _reload(self) -> None:
        if self._reloader is None:
            log.warning("there is no config file to reload")
            return
        self._reloader.reload_now()
        for row in self._rows:
            row.reloads += 1

    async def _take_reloaded(self, settings: Settings) -> None:
        """A replacement must start as the others now run, even if the file is invalid by then."""
        first = self._assignment.settings
        fixed = {key: getattr(first, key) for key in (*SCALARS, "tokenizers")}
        self._assignment = replace(self._assignment, settings=replace(settings, **fixed))

    async def _keep(self, number: int, row: Row) -> None:
        short_lives = 0
        while not self._stop.is_set():
            began_at = time.monotonic()
            try:
                ending = await self._live(number, row)
            except OSError as error:
                ending = f"could not be started ({error.strerror})"
            finally:
                row.vacate()
            if self._stop.is_set():
                if ending != _ENDED_WELL:
                    log.error(f"process {number} {ending} while the router was stopping")
                return
            short_lives = short_lives + 1 if time.monotonic() < began_at + _SHORT_LIFE_S else 1
            if short_lives > len(_RESTART_DELAYS_S):
                self._failure = f"process {number} has died {short_lives} times in a row, and last {ending}"
                log.error(f"{self._failure}, so the router stops")
                return
            log.error(f"process {number} {ending}, and is being replaced")
            row.restarts += 1
            await wait_at_most(self._stop, _RESTART_DELAYS_S[short_lives - 1])

    async def _live(self, number: int, row: Row) -> str:
        """Run one process, and say how it ended."""
        our_end, its_end = socket.socketpair()
        serving = asyncio.create_task(serve_responses(self._responses, our_end))
        try:
            with its_end:
                return await self._run(
                    replace(self._assignment, number=number, responses=its_end.fileno()), row
                )
        finally:
            await end_tasks(serving)

    async def _run(self, assignment: Assignment, row: Row) -> str:
        process = await asyncio.create_subprocess_exec(
            *_COMMAND,
            stdin=asyncio.subprocess.PIPE,
            env=_environ_of(assignment.number),
            pass_fds=(*assignment.listeners, assignment.responses),
            start_new_session=True,  # A terminal's signals are for us alone.
        )
        assert process.stdin
        row.pid = process.pid
        exiting = asyncio.create_task(process.wait())
        try:
            if not process.stdin.is_closing():
                process.stdin.write(pickle.dumps(assignment))
            has_hung = await _until_done_or_hung(exiting, row)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            status = await exiting
        if has_hung:
            return f"was killed after {_HUNG_AFTER_LOOKS * _LOOK_S:g} s without a sign of life"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def _until_done_or_hung(exiting: asyncio.Task[int], row: Row) -> bool:
    """True if it hung. Looks are counted, and not seconds, so that a paused machine kills nothing."""
    beat_at, beat_look = 0.0, 0
    for look in count(1):
        if (await asyncio.wait([exiting], timeout=_LOOK_S))[0]:
            return False
        if beat_at != row.beat_at:
            beat_at, beat_look = row.beat_at, look
        if look >= beat_look + _HUNG_AFTER_LOOKS:
            break
    return True


def _environ_of(number: int) -> dict[str, str]:
    """To a collector the processes are one instance, whose metrics the first of them pushes."""
    instance = f"service.instance.id={socket.gethostname()}-{os.getpid()}"
    attributes = ",".join(filter(None, [instance, os.environ.get("OTEL_RESOURCE_ATTRIBUTES")]))
    exporter = {"OTEL_METRICS_EXPORTER": "none"} if number else {}
    return {**os.environ, "OTEL_RESOURCE_ATTRIBUTES": attributes, **exporter}
