"""Where a worker listens."""

import ipaddress
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_API_SUFFIX = re.compile(r"(/v1(/(chat/completions|completions|models))?)?/*$", re.IGNORECASE)


@lru_cache(4096)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bracketed(host: str) -> str:
    """The host as it is written in a URL."""
    return f"[{host}]" if ":" in host else host


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    base_path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Accepts a URL with or without its scheme, a trailing slash or `/v1`."""
        if "@" in text or "?" in text:
            raise ValueError("a worker's URL takes no credentials or query; use worker_key")
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            host, port = parts.hostname or "", parts.port
        except ValueError:
            raise ValueError(f"'{text}' has an invalid host or port") from None
        if parts.scheme not in _DEFAULT_PORTS:
            raise ValueError(f"'{text}' must start with http:// or https://")
        if host.isdigit():
            raise ValueError(f"'{text}' is a port without a host; write http://HOST:{host}")
        valid_host = (
            re.fullmatch(r"(\w[\w-]{0,62}(\.|$))+|[0-9a-f:.]*:[0-9a-f:.]*", host, re.A)
            and host not in _DEFAULT_PORTS
        )
        if not valid_host or port == 0 or not re.fullmatch(r"[!-~]*", parts.path):
            raise ValueError(f"'{text}' is not a URL, such as http://host:8000")
        return cls(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], _API_SUFFIX.sub("", parts.path))

    @cached_property
    def authority(self) -> str:
        is_default = self.port == _DEFAULT_PORTS[self.scheme]
        return bracketed(self.host) + ("" if is_default else f":{self.port}")

    @cached_property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.base_path}"
