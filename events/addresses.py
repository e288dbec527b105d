"""Which IP version a ZMQ endpoint needs. A ZMQ socket uses only IPv4 unless its IPV6 option is set."""

import asyncio
import socket
from ipaddress import ip_address

_LOOKUP_S = 5.0


def needs_ipv6(endpoint: str) -> bool:
    """For an endpoint without a host name. With IPv6 on, ZMQ listens on `*` in both versions."""
    return endpoint.startswith(("tcp://[", "tcp://*"))


async def resolve_host(endpoint: str) -> str:
    """The endpoint with an IP address in place of a host name. Raises OSError if the name is unknown.

    IPv4 is preferred, since that is all that an engine's `tcp://*:PORT` listens on.
    """
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or needs_ipv6(endpoint) or _is_ip(host):
        return endpoint
    async with asyncio.timeout(_LOOKUP_S):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return f"tcp://{address[0]}:{port}" if family == socket.AF_INET else f"tcp://[{address[0]}]:{port}"


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
