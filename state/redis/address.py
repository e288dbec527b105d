"""A Redis URL: one server or a Sentinel group, with or without TLS."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from redis.asyncio import Connection, ConnectionPool, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

_URL = re.compile(r"(?:([\w+]+)://)?(?:(.*)@)?([^@/?]*)([^@?]*)(?:\?(.*))?", re.DOTALL)
_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?", re.ASCII)
_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "unix")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = (
    "db",
    *_TLS_FILES,
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "sentinel_username",
    "sentinel_password",
)
_SENTINEL_TIMEOUT_S = 0.5


@dataclass(frozen=True)
class RedisAddress:
    scheme: str
    hosts: tuple[tuple[str, int], ...]
    path: str
    """A Sentinel group's name, or a socket's path."""
    db: int
    options: dict[str, Any] = field(repr=False)
    """These include the passwords."""

    @classmethod
    def parse(cls, text: str) -> "RedisAddress":
        """Raises ValueError, whose message never quotes the URL: it may hold a password."""
        found = _URL.fullmatch(text)
        scheme = (found[1] or "redis").lower() if found else ""
        if not found or scheme not in _SCHEMES:
            raise ValueError(f"the URL must start with one of {', '.join(f'{each}://' for each in _SCHEMES)}")
        options = _options(found[5] or "", uses_tls=scheme.startswith("rediss"))
        if found[2]:
            if any(f"{mark}{option}=" in found[2] for option in _OPTIONS for mark in "?&"):
                raise ValueError("write an @ in the URL's options as %40")
            username, colon, password = found[2].partition(":")
            username, password = (username, password) if colon else ("", username)
            options |= {"username": unquote(username) or None, "password": unquote(password)}

        is_sentinel = scheme.endswith("sentinel")
        segments = [unquote(each) for each in found[4].split("/") if each]
        path, segments = (found[4], []) if scheme == "unix" else ("", segments)
        if is_sentinel:
            if not segments:
                raise ValueError(
                    "a Sentinel URL names its group: redis+sentinel://HOST:26379,HOST:26379/NAME"
                )
            path = segments.pop(0)
        db = "/".join(segments) or options.get("db", "0")
        options.pop("db", None)
        if not (db.isascii() and db.isdigit()):
            raise ValueError("the database in the URL must be a number, as in redis://HOST:6379/0")
        return cls(scheme, () if scheme == "unix" else _hosts(found[3], is_sentinel), path, int(db), options)

    def __str__(self) -> str:
        hosts = ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.hosts)
        if self.scheme == "unix":
            return f"unix://{self.path}?db={self.db}"
        return "/".join(filter(None, [f"{self.scheme}://{hosts}", self.path, str(self.db)]))

    def new_pool(self) -> ConnectionPool:
        # The link has its own deadline and its own retries.
        common = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": None}
        options = {key: value for key, value in self.options.items() if not key.startswith("sentinel_")}
        options |= common | {"db": self.db}
        uses_tls = self.scheme.startswith("rediss")
        if self.scheme == "unix":
            return ConnectionPool(connection_class=UnixDomainSocketConnection, path=self.path, **options)
        if not self.scheme.endswith("sentinel"):
            [(host, port)] = self.hosts
            kind = SSLConnection if uses_tls else Connection
            return ConnectionPool(connection_class=kind, host=host, port=port, **options)
        for_sentinels = {
            key.removeprefix("sentinel_"): value
            for key, value in self.options.items()
            if key.startswith(("sentinel_", "ssl_"))
        }
        patience = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_TIMEOUT_S)
        for_sentinels |= common | patience | {"ssl": uses_tls}
        sentinel = Sentinel(self.hosts, sentinel_kwargs=for_sentinels)
        options["ssl"] = uses_tls
        return SentinelConnectionPool(self.path, sentinel, **options)  # type: ignore[no-untyped-call]


def _hosts(text: str, is_sentinel: bool) -> tuple[tuple[str, int], ...]:
    hosts = []
    for each in text.split(",") if is_sentinel else [text]:
        found = _HOST.fullmatch(each.strip())
        port = int(found[2] or (26379 if is_sentinel else 6379)) if found else 0
        if not found or not 0 < port < 65536:
            raise ValueError("the URL has an invalid host or port")
        hosts.append((found[1].strip("[]"), port))
    return tuple(hosts)


def _options(query: str, uses_tls: bool) -> dict[str, Any]:
    options: dict[str, Any] = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    if not options.keys() <= set(_OPTIONS):
        raise ValueError(f"the URL has an unknown option; it takes {', '.join(_OPTIONS)}")
    if not uses_tls and any(key.startswith("ssl_") for key in options):
        raise ValueError("TLS options need a URL that starts with rediss")
    for key in _TLS_FILES:
        if key in options and not Path(options[key]).is_file():
            raise ValueError(f"{key}: {options[key]} does not exist")
    if options.get("ssl_cert_reqs", "none") not in ("none", "required"):
        raise ValueError("ssl_cert_reqs must be 'required' or 'none'")
    if uses_tls:
        checks_name = options.get("ssl_check_hostname", "true").lower() not in ("false", "0", "no")
        options["ssl_check_hostname"] = checks_name and options.get("ssl_cert_reqs") != "none"
    return options
