"""Reloads the config file. Polling its content catches an edit, a rename and a swapped link alike."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.router.config.load import changed_keys, reload_settings
from kvrouter.router.config.settings import Origin, Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.yaml_file import read_file
from kvrouter.router.discovery.status import ErrorReason, SourceError, SourceStatus

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0


class ConfigReloader:
    def __init__(
        self, settings: Settings, origin: Origin, apply: Callable[[Settings], Awaitable[None]]
    ) -> None:
        self.status = SourceStatus("config", str(origin.path), "ok")
        self.status.record_read(len(settings.workers))
        self.needs_restart: list[str] = []
        self._started_with = settings
        self._origin = origin
        self._lists_tenants = settings.tenants is not None
        self._key_files = _key_files(settings)
        self._apply = apply
        self._reload_requested = asyncio.Event()

    def reload_now(self) -> None:
        self._reload_requested.set()

    async def run(self) -> None:
        files: list[bytes | str] = [self._origin.content, *(await asyncio.to_thread(self._read_all))[1:]]
        last_tried = files
        while True:
            await wait_at_most(self._reload_requested, _POLL_INTERVAL_S)
            is_requested = self._reload_requested.is_set()
            self._reload_requested.clear()
            previous, files = files, await asyncio.to_thread(self._read_all)
            # Wait for two reads that agree, because a file that is still changing is half written.
            if is_requested or (files == previous and files != last_tried):
                last_tried = files
                try:
                    await self._reload(files[0])
                except SourceError as error:
                    await self._reload_keys()
                    self.status.mark_failing(error)
                except Exception:
                    log.exception("reloading the config file failed")
                    self.status.mark_failing(SourceError(ErrorReason.INTERNAL_ERROR, "see the router's log"))

    async def _reload_keys(self) -> None:
        """A mistake in the config file must not keep a revoked key alive."""
        if self._key_files:
            with suppress(ConfigError):
                await self._apply(
                    await asyncio.to_thread(reload_settings, self._origin, self._origin.content)
                )

    def _read_all(self) -> list[bytes | str]:
        """The config file, and then the files of its tenants' keys."""
        return list(map(_read, [self._origin.path, *self._key_files]))

    async def _reload(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise SourceError(ErrorReason.UNREADABLE, content)
        try:
            settings = await asyncio.to_thread(reload_settings, self._origin, content)
        except ConfigError as error:
            raise SourceError(ErrorReason.INVALID, str(error)) from None
        assert settings.origin
        if sign := sign_of_truncation(self._origin, settings.origin):
            raise SourceError(ErrorReason.INCOMPLETE, f"{self._origin.path} {sign}")
        if self._lists_tenants and settings.tenants is None:  # That could open the router to all.
            cause = "no longer lists tenants; to remove them all, write 'tenants: []'"
            raise SourceError(ErrorReason.INCOMPLETE, f"{self._origin.path} {cause}")
        self._origin, self._key_files = settings.origin, _key_files(settings)
        self._lists_tenants = settings.tenants is not None
        # Before the workers change, so that whoever sees them change also sees a status that agrees.
        self.needs_restart = changed_keys(self._started_with, settings)
        self.status.record_read(len(settings.workers))
        if settings.key_error:
            self.status.mark_failing(SourceError(ErrorReason.UNREADABLE, settings.key_error))
        else:
            self.status.mark_ok()
        await self._apply(settings)
        log.info("reloaded the config file", extra={"workers": len(settings.workers)})
        if self.needs_restart:
            log.warning("some changed settings need a restart", extra={"settings": self.needs_restart})


def _key_files(settings: Settings) -> list[Path]:
    return [path for tenant in settings.tenants or () for path in tenant.key_files]


def _read(path: Path) -> bytes | str:
    """The file's bytes, or an error message."""
    try:
        return read_file(path)
    except ConfigError as error:
        return str(error)


def sign_of_truncation(old: Origin, new: Origin) -> str | None:
    """Why the new file looks cut off, if it does. Parsing cannot tell: half a YAML file is often valid."""
    if old.content.strip() and not new.content.strip():
        return "is empty; to remove all of its workers, write 'workers: []'"
    if old.lists_workers and not new.lists_workers:
        return "no longer lists workers; to remove them all, write 'workers: []'"
    old_lines = {line.strip() for line in old.content.splitlines()}
    partial_line = new.content.rpartition(b"\n")[2].strip()
    if (
        partial_line
        and partial_line not in old_lines
        and any(line.startswith(partial_line) for line in old_lines)
    ):
        return "stops in the middle of a line; if that is meant, end it with a newline"
    if _ends_without_value(new.content) and not _ends_without_value(old.content):
        return "ends with a key or a dash that has no value; an empty list is written '[]'"
    return None


def _ends_without_value(content: bytes) -> bool:
    last_line = content.rstrip().rpartition(b"\n")[2].partition(b"#")[0].strip()
    return last_line == b"-" or last_line.endswith(b":")
