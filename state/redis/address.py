"""A Redis URL. redis-py parses it; this adds lists of hosts, and errors that never quote a password."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.connection import ConnectionPool, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster", "rediss+cluster", "unix")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("db", *_TLS_OPTIONS, "sentinel_username", "sentinel_password")
_SENTINEL_TIMEOUTS = {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}
# Longer than the bus's XREAD blocks.
_CLUSTER_TIMEOUTS: dict[str, Any] = {"socket_timeout": 1.0, "socket_connect_timeout": 1.0}

Host = tuple[str, int]


@dataclass(frozen=True)
class RedisAddress:
    scheme: str
    hosts: tuple[Host, ...]
    group: str
    """The name under which the Sentinels know the primary."""
    options: dict[str, Any] = field(repr=False)
    """redis-py's connection arguments, which include the passwords."""

    @classmethod
    def parse(cls, text: str) -> "RedisAddress":
        """Raises ValueError."""
        scheme, rest = text.split("://", 1) if "://" in text else ("redis", text)
        if (scheme := scheme.lower()) not in _SCHEMES:
            raise ValueError(f"the URL must start with one of {', '.join(f'{each}://' for each in _SCHEMES)}")
        # Split the login off first. A / or ? in a password would otherwise make it part of the shown address.
        login, _, rest = rest.rpartition("@")
        if re.search(f"[?&]({'|'.join(_OPTIONS)})=", login):
            raise ValueError("write an @ in the URL's options as %40")
        location, _, query = rest.replace("+", "%2B").replace("#", "%23").partition("?")
        hosts, _, path = location.partition("/")
        server_scheme, _, kind = scheme.partition("+")
        is_sentinel = kind == "sentinel"
        group, _, path = path.partition("/") if is_sentinel else ("", "", path)
        if is_sentinel and not group:
            raise ValueError("a Sentinel URL names its group: redis+sentinel://HOST:26379,HOST:26379/NAME")
        if scheme != "unix" and not re.fullmatch("[0-9]*/?", path):
            raise ValueError("the database in the URL must be a number, as in redis://HOST:6379/0")
        _check_options(parse_qs(query, keep_blank_values=True), uses_tls=server_scheme == "rediss")
        login = quote(login if ":" in login else f":{login}", safe="%:")
        options: dict[str, Any] = {"db": 0, **parse_url(f"{server_scheme}://{login}@/{path}?{query}")}
        if kind == "cluster" and options["db"]:
            raise ValueError("a Redis Cluster has only database 0; keep fleets apart with --fleet")
        if "," in hosts and not kind:
            raise ValueError(f"a list of hosts needs {scheme}+cluster:// or {scheme}+sentinel://")
        servers = [] if scheme == "unix" else hosts.split(",")
        default_port = 26379 if is_sentinel else 6379
        return cls(scheme, tuple(_host(each, default_port) for each in servers), unquote(group), options)

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.options['path']}?db={self.options['db']}"
        hosts = ",".join(map(host_name, self.hosts))
        return "/".join(filter(None, [f"{self.scheme}://{hosts}", self.group, str(self.options["db"])]))

    @property
    def is_cluster(self) -> bool:
        return self.scheme.endswith("+cluster")

    def new_cluster_client(self) -> RedisCluster:
        options = {
            key: value
            for key, value in self.options.items()
            if key in ("username", "password", *_TLS_OPTIONS)
        }
        return RedisCluster(
            startup_nodes=[ClusterNode(*each) for each in self.hosts],
            require_full_coverage=False,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            ssl=self.scheme.startswith("rediss"),
            **options | _CLUSTER_TIMEOUTS,
        )

    def new_pool(self) -> ConnectionPool:
        # RedisLink has its own deadline and its own retries.
        common: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "socket_timeout": None}
        options = {key: value for key, value in self.options.items() if not key.startswith("sentinel_")}
        if not self.group:
            if self.hosts:
                options["host"], options["port"] = self.hosts[0]
            return ConnectionPool(**options | common)
        options.pop("connection_class", None)
        common["ssl"] = self.scheme.startswith("rediss")
        for_sentinels = {
            key.removeprefix("sentinel_"): value
            for key, value in self.options.items()
            if key.startswith(("sentinel_", "ssl_"))
        }
        sentinel = Sentinel(self.hosts, sentinel_kwargs=for_sentinels | common | _SENTINEL_TIMEOUTS)
        return SentinelConnectionPool(self.group, sentinel, **options | common)  # type: ignore[no-untyped-call]


def host_name(host: Host) -> str:
    name, port = host
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"


def _host(text: str, default_port: int) -> Host:
    try:
        url = urlsplit(f"//{text.strip()}")
        if url.hostname and re.fullmatch(r"[\w.:-]+", url.hostname) and url.port != 0:
            return url.hostname, url.port or default_port
    except ValueError:
        pass  # Its message quotes the text, which may be a misplaced password.
    raise ValueError("the URL has an invalid host or port")


def _check_options(options: dict[str, list[str]], uses_tls: bool) -> None:
    """redis-py would fail on these only when it connects."""
    if not options.keys() <= set(_OPTIONS):
        raise ValueError(f"the URL has an unknown option; it takes {', '.join(_OPTIONS)}")
    if not uses_tls and options.keys() & _TLS_OPTIONS:
        raise ValueError("TLS options need a URL that starts with rediss")
    for key in options.keys() & _TLS_FILES:
        if not Path(options[key][0]).is_file():
            raise ValueError(f"{key}: {options[key][0]} does not exist")
    if options.get("ssl_cert_reqs", ["none"])[0] not in ("none", "required"):
        raise ValueError("ssl_cert_reqs must be 'required' or 'none'")
