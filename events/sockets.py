"""ZMQ sockets under asyncio, without a future per message."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import parse_monitor_message

from events.beat import Beat

DEFAULT_FRAME_BYTES = 64 * 2**20
_MAX_SOCKETS = 16_384
_QUEUED_BATCHES = 10_000
_POLLIN = int(zmq.POLLIN)
_HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL

Context = zmq.Context[zmq.Socket[bytes]]


class Attach(Enum):
    CONNECT = auto()
    BIND = auto()
    EITHER = auto()
    """vLLM reports a bound address and one that it dials alike. If we can bind it, the engine has not."""


@dataclass(frozen=True)
class EventSource:
    endpoint: str
    replay: str | None = None
    attach: Attach = Attach.CONNECT


@dataclass(frozen=True)
class Heartbeat:
    """Engines send nothing while idle, so only the transport can tell a dead link."""

    interval_s: float = 2.0
    timeout_s: float = 6.0


DEFAULT_HEARTBEAT = Heartbeat()


def new_context(max_frame_bytes: int = DEFAULT_FRAME_BYTES) -> Context:
    """A frame that is too large is read and counted. At twice the size, the link is dropped instead."""
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.MAXMSGSIZE, 2 * max_frame_bytes)
    return context


class Inbox:
    """Owns one socket, and calls `wake` whenever a message may be waiting on it."""

    def __init__(self, context: Context, kind: int, wake: Callable[[], None]) -> None:
        self.socket = context.socket(kind)
        self._wake = wake
        self._fd = self.socket.fileno()
        asyncio.get_running_loop().add_reader(self._fd, self._signalled)

    def _signalled(self) -> None:
        if self._readable():
            self._wake()

    def _readable(self) -> bool:
        # Reading EVENTS also re-arms the descriptor; without it the loop would spin.
        return bool(int(self.socket.get(zmq.EVENTS)) & _POLLIN)

    def take(self) -> list[bytes] | None:
        return self.socket.recv_multipart(zmq.NOBLOCK) if self._readable() else None

    def connect(self, endpoint: str) -> None:
        self.socket.set(zmq.IPV6, "[" in endpoint)
        self.socket.connect(endpoint)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        self.socket.close()


class LiveFeed:
    """The SUB socket of one rank, and the state of its link."""

    def __init__(self, context: Context, wake: asyncio.Event, beat: Beat, heartbeat: Heartbeat) -> None:
        self._batches = Inbox(context, zmq.SUB, partial(beat.wake, wake))
        self._monitor = Inbox(context, zmq.PAIR, wake.set)
        self._handshake_failed = False
        self.take = self._batches.take
        self.bound = False

        sub = self._batches.socket
        sub.set(zmq.RCVHWM, _QUEUED_BATCHES)
        sub.set(zmq.HEARTBEAT_IVL, round(heartbeat.interval_s * 1000))
        sub.set(zmq.HEARTBEAT_TIMEOUT, round(heartbeat.timeout_s * 1000))
        # A relay that has stopped forwarding may still accept the next link, which ZMQ would give 30 s.
        sub.set(zmq.HANDSHAKE_IVL, round(heartbeat.timeout_s * 1000))
        sub.subscribe(b"")  # Every topic: a wrong one would silently give no events.
        address = f"inproc://link-{id(self)}-{sub.underlying}"
        sub.monitor(address, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED)
        self._monitor.socket.connect(address)

    async def attach(self, source: EventSource) -> None:
        """Raises ZMQError or OSError if the address cannot be used."""
        if source.attach is Attach.BIND:
            await self._bind(source.endpoint)
        elif source.attach is Attach.CONNECT or not await self._try_to_bind(source.endpoint):
            self._batches.connect(source.endpoint)

    def dial_again(self, endpoint: str) -> None:
        """ZMQ reconnects by itself, except after it has dropped a link for a frame's size."""
        with suppress(zmq.ZMQError):
            self._batches.socket.disconnect(endpoint)
        self._batches.connect(endpoint)

    async def bind_instead(self, endpoint: str) -> bool:
        """Listen at an address that we have been dialling, if it is free now."""
        self._batches.socket.disconnect(endpoint)
        if not await self._try_to_bind(endpoint):
            self._batches.connect(endpoint)
        return self.bound

    async def _try_to_bind(self, endpoint: str) -> bool:
        with suppress(zmq.ZMQError, OSError):
            await self._bind(endpoint)
        return self.bound

    async def _bind(self, endpoint: str) -> None:
        address = urlsplit(endpoint)
        if address.scheme == "tcp" and address.hostname != "*" and "[" not in endpoint:
            # ZMQ binds addresses and interface names, but not host names.
            lookup = asyncio.get_running_loop().getaddrinfo(address.hostname, None, family=socket.AF_INET)
            async with asyncio.timeout(5):
                endpoint = f"tcp://{(await lookup)[0][4][0]}:{address.port}"
        self._batches.socket.set(zmq.IPV6, "[" in endpoint)
        self._batches.socket.bind(endpoint)
        self.bound = True

    def link_change(self) -> bool | None:
        """True when a publisher has joined, False when it has gone, None when nothing has changed."""
        while (frames := self._monitor.take()) is not None:
            event = parse_monitor_message(frames)["event"]
            was_stray, self._handshake_failed = self._handshake_failed, bool(event & _HANDSHAKE_FAILED)
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return True
            if event == zmq.EVENT_DISCONNECTED and not was_stray:
                return False
        return None

    def close(self) -> None:
        self._batches.socket.disable_monitor()
        self._monitor.close()
        self._batches.close()
