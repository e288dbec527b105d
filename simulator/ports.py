"""The ports of each rank's event and replay sockets."""

import errno
import random
from collections.abc import Sequence
from typing import Any

import zmq

from kvrouter.simulator.config import EngineConfig, split_endpoint

# Below the ports that the kernel hands out. Up there, each closed connection keeps its port for a minute,
# so a busy machine has no run of free ones.
_FIRST_PORTS = range(20_000, 30_000)
_BIND_ATTEMPTS = 50


def connect_each(sockets: Sequence["zmq.Socket[Any]"], first_endpoint: str) -> list[str]:
    host, port = split_endpoint(first_endpoint)
    endpoints = [f"tcp://{host}:{port + rank}" for rank in range(len(sockets))]
    for socket, endpoint in zip(sockets, endpoints, strict=True):
        socket.connect(endpoint)
    return endpoints


def bind_each(sockets: Sequence["zmq.Socket[Any]"], config: EngineConfig, earlier: list[str]) -> list[str]:
    """Bind one socket per rank: to the `earlier` endpoints after a restart, or else to free ports."""
    if earlier:
        return [_bind(socket, endpoint) for socket, endpoint in zip(sockets, earlier, strict=True)]
    host = "127.0.0.1" if config.host == "localhost" else config.bracketed_host
    if config.kind == "vllm":
        return [_bind(socket, f"tcp://{host}:*") for socket in sockets]
    # SGLang announces only the first port, so the others must follow it. The draw has no seed, because
    # engines in two processes must not try the same ports.
    for first_port in random.SystemRandom().sample(_FIRST_PORTS, _BIND_ATTEMPTS):
        if endpoints := _bind_from(first_port, sockets, host):
            return endpoints
    raise OSError(f"found no {len(sockets)} consecutive free ports on {host}")


def _bind_from(first_port: int, sockets: Sequence["zmq.Socket[Any]"], host: str) -> list[str]:
    """Bind every socket, or none if one of the ports is taken."""
    endpoints: list[str] = []
    try:
        for port, socket in enumerate(sockets, start=first_port):
            endpoints.append(_bind(socket, f"tcp://{host}:{port}"))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        for socket, endpoint in zip(sockets, endpoints, strict=False):
            socket.unbind(endpoint)
        return []
    return endpoints


def _bind(socket: "zmq.Socket[Any]", endpoint: str) -> str:
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        raise OSError(error.errno, f"cannot bind {endpoint}: {error.strerror}") from error
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
