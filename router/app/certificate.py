"""The router's TLS certificate, which is read again when its files change."""

import asyncio
import logging
import ssl
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.config.settings import Settings
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.yaml_file import read_file
from kvrouter.router.stats.certificate_reloads import CertificateReload

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 1.0


class Certificate:
    def __init__(self, chain: str, key: str | None) -> None:
        """Without `key`, the chain's file must hold it. Raises ConfigError if the files are of no use."""
        self._chain = Path(chain).expanduser()
        self._key = Path(key or chain).expanduser()
        self._last_tried = self._read()
        self.context = self._load()
        """For the connections that are accepted from now on."""

    @asynccontextmanager
    async def renewing(self, reloads: Counter[CertificateReload]) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow_files(reloads))
        try:
            yield
        finally:
            await end_tasks(task)

    async def _follow_files(self, reloads: Counter[CertificateReload]) -> None:
        content = self._last_tried
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            previous, content = content, await asyncio.to_thread(self._read)
            # Wait for two reads that agree, because a renewal writes one file after the other.
            if content == previous and content != self._last_tried:
                self._last_tried = content
                try:
                    self.context = await asyncio.to_thread(self._load)
                except ConfigError as error:
                    reloads[CertificateReload.REFUSED] += 1
                    log.warning("the old TLS certificate stays in use", extra={"cause": str(error)})
                else:
                    reloads[CertificateReload.LOADED] += 1
                    log.info("loaded a new TLS certificate")

    def _read(self) -> tuple[bytes, bytes] | str:
        """Both files' bytes, or an error message."""
        try:
            return _read_file("tls_cert", self._chain), _read_file("tls_key", self._key)
        except ConfigError as error:
            return str(error)

    def _load(self) -> ssl.SSLContext:
        if isinstance(self._last_tried, str):
            raise ConfigError(self._last_tried)
        # OpenSSL's own error does not say which file it means.
        chain, key = self._last_tried
        if b"CERTIFICATE-----" not in chain:
            raise ConfigError(f"tls_cert: {self._chain} holds no certificate in PEM form")
        if b"PRIVATE KEY-----" not in key:
            raise ConfigError(f"tls_key: {self._key} holds no private key in PEM form; name the key's file")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self._chain, self._key, self._refuse_password)
        except OSError as error:
            reason = getattr(error, "reason", None) or "one of them is damaged"
            if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                reason = "the key does not belong to the first certificate"
            raise ConfigError(f"tls_cert: cannot use {self._chain} with {self._key}: {reason}") from None
        return context

    def _refuse_password(self) -> NoReturn:
        """Otherwise OpenSSL would ask for it on the terminal."""
        raise ConfigError(f"tls_key: {self._key} is encrypted; give a key that needs no password")


def load_certificate(settings: Settings) -> Certificate | None:
    """None without TLS. Raises ConfigError."""
    return Certificate(settings.tls_cert, settings.tls_key) if settings.tls_cert else None


def _read_file(setting: str, path: Path) -> bytes:
    try:
        return read_file(path)
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error}") from None
