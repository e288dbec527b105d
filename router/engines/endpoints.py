"""Turns the KV event endpoints that an engine reports, or the operator gives, into ones to connect to."""

from dataclasses import replace

from kvrouter.events.sockets import Attach, EventSource
from kvrouter.router.config.worker_spec import BIND_PREFIX, EVENTS_OFF, WorkerSpec
from kvrouter.router.http.address import bracketed, is_loopback

WILDCARDS = ("*", "::", "0.0.0.0")


def reported_source(
    endpoint: str, replay: str | None, worker_host: str, binds: bool | None = None
) -> EventSource | None:
    """`binds` says whether the publisher binds or connects. If it is None, the endpoint is the only hint."""
    if not endpoint.startswith(("tcp://", "ipc://")):
        return None
    surely_binds = binds or endpoint.startswith("ipc://") or "*" in endpoint or "::" in endpoint
    usable_replay = replay if replay and replay.startswith(("tcp://", "ipc://")) else None
    return EventSource(
        _as_seen_from_router(endpoint, worker_host),
        usable_replay and _as_seen_from_router(usable_replay, worker_host),
        Attach.CONNECT if surely_binds else Attach.EITHER,
    )


def event_host(spec: WorkerSpec) -> str:
    """The host at which to reach an engine's tcp://*:PORT, which listens on IPv4 only."""
    return spec.ipv4_host or ("127.0.0.1" if spec.address.host == "::1" else spec.address.host)


def on_node(source: EventSource, host: str | None) -> EventSource | None:
    """Moves a source, as a server's first node reports it, to the `host` of the node that runs the rank."""

    def moved(endpoint: str | None) -> str | None:
        return _at_host(endpoint, host) if host and endpoint and _host_of(endpoint) else None

    # A publisher that connects out dials the same address from any node. Replay always binds.
    endpoint = moved(source.endpoint) if source.attach is Attach.CONNECT else source.endpoint
    return EventSource(endpoint, moved(source.replay), source.attach) if endpoint else None


def configured_source(
    spec: WorkerSpec, position: int, reported: EventSource | None, node_host: str | None = None
) -> EventSource | None:
    """The source for a worker's rank at `position`. The SPEC overrides what the engine reported."""
    host = node_host or spec.ipv4_host or spec.address.host
    if spec.events == EVENTS_OFF:
        return None
    source, reported_replay = reported, reported.replay if reported else None
    if spec.events is not None:
        endpoint = for_rank(spec.events.removeprefix(BIND_PREFIX), position)
        if spec.events.startswith(BIND_PREFIX):
            source = EventSource(endpoint, reported_replay, Attach.BIND)
        elif reported is None or endpoint != reported.endpoint:
            source = EventSource(_without_wildcard(endpoint, host), reported_replay)
    if source is None or spec.replay is None:
        return source
    if spec.replay == EVENTS_OFF:
        return replace(source, replay=None)
    return replace(source, replay=_without_wildcard(for_rank(spec.replay, position), host))


def for_rank(endpoint: str, rank: int) -> str:
    """The endpoint of a data-parallel rank, given that of rank 0."""
    if rank == 0:
        return endpoint
    base, _, port = endpoint.rpartition(":")
    return f"{base}:{int(port) + rank}" if port.isdigit() else f"{endpoint}_dp{rank}"


def _host_of(endpoint: str) -> str | None:
    if not endpoint.startswith("tcp://"):
        return None
    return endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")


def _at_host(endpoint: str, host: str) -> str:
    return f"tcp://{bracketed(host)}:{endpoint.rpartition(':')[2]}"


def _without_wildcard(endpoint: str, worker_host: str) -> str:
    if (host := _host_of(endpoint)) is None:
        return endpoint
    # ZMQ takes an IPv6 address with or without brackets, and URLs only with them.
    return _at_host(endpoint, worker_host if host in WILDCARDS else host)


def _as_seen_from_router(endpoint: str, worker_host: str) -> str:
    # A remote engine's loopback address would lead to this machine, where another engine may publish.
    if is_loopback(_host_of(endpoint) or "") and not is_loopback(worker_host):
        return _at_host(endpoint, worker_host)
    return _without_wildcard(endpoint, worker_host)
