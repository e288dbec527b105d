"""Follows the config file. It compares content, which sees an edit, a rename and a swapped link alike."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.router.config.load import changed_keys, reload_settings
from kvrouter.router.config.settings import Origin, Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.worker_spec import WorkerSpec
from kvrouter.router.config.yaml_file import read_file
from kvrouter.router.discovery.status import SourceError, SourceStatus

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0


class Reloader:
    def __init__(
        self, settings: Settings, origin: Origin, apply: Callable[[tuple[WorkerSpec, ...]], Awaitable[None]]
    ) -> None:
        self.status = SourceStatus("config", str(origin.path), "ok")
        self.status.was_read(len(settings.workers))
        self.needs_restart: list[str] = []
        self._running = settings
        self._origin = origin
        self._apply = apply
        self._is_wanted = asyncio.Event()

    def reload_now(self) -> None:
        self._is_wanted.set()

    async def run(self) -> None:
        seen: bytes | str = self._origin.content
        judged = seen
        while True:
            await wait_at_most(self._is_wanted, _LOOK_EVERY_S)
            is_wanted = self._is_wanted.is_set()
            self._is_wanted.clear()
            before, seen = seen, await asyncio.to_thread(self._look)
            # A file that is still changing is being written.
            if is_wanted or (seen == before and seen != judged):
                judged = seen
                try:
                    await self._take(seen)
                except SourceError as error:
                    self.status.failed(error)
                except Exception:
                    log.exception("reloading the config file failed")
                    self.status.failed(SourceError("internal_error", "see the router's log"))

    def _look(self) -> bytes | str:
        """The content, or why there is none."""
        try:
            return read_file(self._origin.path)
        except ConfigError as error:
            return str(error)

    async def _take(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise SourceError("unreadable", content)
        try:
            settings = await asyncio.to_thread(reload_settings, self._origin, content)
        except ConfigError as error:
            raise SourceError("invalid", str(error)) from None
        assert settings.origin
        if sign := sign_of_being_cut_off(self._origin, settings.origin):
            raise SourceError("incomplete", f"{self._origin.path} {sign}")
        self._origin = settings.origin
        await self._apply(settings.workers)
        self.needs_restart = changed_keys(self._running, settings)
        self.status.was_read(len(settings.workers))
        self.status.works()
        log.info("reloaded the config file", extra={"workers": len(settings.workers)})
        if self.needs_restart:
            log.warning("some changed settings need a restart", extra={"settings": self.needs_restart})


def sign_of_being_cut_off(old: Origin, new: Origin) -> str | None:
    """The first part of a YAML file is often valid YAML."""
    if old.content.strip() and not new.content.strip():
        return "is empty; to remove all of its workers, write 'workers: []'"
    if old.lists_workers and not new.lists_workers:
        return "no longer lists workers; to remove them all, write 'workers: []'"
    old_lines = {line.strip() for line in old.content.splitlines()}
    unended = new.content.rpartition(b"\n")[2].strip()
    if unended and unended not in old_lines and any(line.startswith(unended) for line in old_lines):
        return "stops in the middle of a line; if that is meant, end it with a newline"
    if _ends_open(new.content) and not _ends_open(old.content):
        return "ends with a key or a dash that has no value; an empty list is written '[]'"
    return None


def _ends_open(content: bytes) -> bool:
    last_line = content.rstrip().rpartition(b"\n")[2].partition(b"#")[0].strip()
    return last_line == b"-" or last_line.endswith(b":")
