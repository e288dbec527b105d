"""ZMQ sockets under asyncio, without a future per message.

A socket that receives data must never send ZMQ's heartbeats. libzmq stops reading a link whose queue is
full, and aborts the process if a heartbeat then times out or meets a reset (its issues 3937 and 4767).
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import count

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvrouter.events.addresses import needs_ipv6, resolve_host
from kvrouter.events.poll_ticker import PollTicker

DEFAULT_FRAME_BYTES = 64 * 2**20
_MAX_SOCKETS = 32_768
# Beyond these, batches wait in the publisher's queue, which holds 100,000 by default.
_QUEUED_BATCHES = 1000
_TCP_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 4,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
_POLLIN, _NOBLOCK = int(zmq.POLLIN), int(zmq.NOBLOCK)
_HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_monitor_numbers = count()

Context = zmq.Context[zmq.Socket[bytes]]


class Attach(Enum):
    CONNECT = auto()
    BIND = auto()
    EITHER = auto()
    """vLLM does not report whether it binds its endpoint. If we can bind it, vLLM must be connecting."""


@dataclass(frozen=True)
class EventSource:
    endpoint: str
    replay: str | None = None
    attach: Attach = Attach.CONNECT


@dataclass(frozen=True)
class Heartbeat:
    """Engines send nothing while idle, so only ZMQ's heartbeats can reveal a dead link."""

    interval_s: float = 2.0
    timeout_s: float = 6.0


DEFAULT_HEARTBEAT = Heartbeat()


def new_context(max_frame_bytes: int = DEFAULT_FRAME_BYTES) -> Context:
    """A frame over the limit is read, counted and skipped. Over twice the limit, ZMQ drops the link."""
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.MAXMSGSIZE, 2 * max_frame_bytes)
    for option, value in _TCP_KEEPALIVE.items():
        context.setsockopt(option, value)
    return context


class Inbox:
    """Owns one socket, and calls `wake` whenever a message may be waiting on it."""

    def __init__(self, context: Context, kind: int, wake: Callable[[], None]) -> None:
        self.socket = context.socket(kind)
        self._wake = wake
        self._fd = self.socket.fileno()
        self._is_armed = False
        asyncio.get_running_loop().add_reader(self._fd, self._signalled)

    def _signalled(self) -> None:
        if self.is_readable():
            self._wake()

    def is_readable(self) -> bool:
        # Reading EVENTS also re-arms the descriptor; without it the loop would spin.
        self._is_armed = not int(self.socket.get(zmq.EVENTS)) & _POLLIN
        return not self._is_armed

    def was_signalled(self) -> bool:
        """Like `is_readable`, as of the loop's last turn. It needs no system call while nothing comes."""
        return not self._is_armed and self.is_readable()

    def take(self) -> list[bytes] | None:
        """None if no message waits. The descriptor is then armed again."""
        try:
            frame = self.socket.recv(_NOBLOCK, copy=False)
        except zmq.Again:
            return None
        frames = [frame.bytes]
        while frame.more:  # Much quicker than asking the socket, as recv_multipart does.
            frame = self.socket.recv(copy=False)
            frames.append(frame.bytes)
        return frames

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        self.socket.close()


def _monitor_of(sub: zmq.Socket[bytes], events: int, wake: Callable[[], None]) -> Inbox:
    address = f"inproc://monitor-{next(_monitor_numbers)}"
    monitor = Inbox(sub.context, zmq.PAIR, wake)
    sub.monitor(address, events)
    monitor.socket.connect(address)
    return monitor


class HeartbeatLink:
    """A second link to a publisher, which subscribes to nothing and so can carry the heartbeats.

    TCP keep-alive detects a host that has gone. Heartbeats also detect a proxy that has stopped forwarding.
    """

    def __init__(self, context: Context, heartbeat: Heartbeat, wake: Callable[[], None]) -> None:
        self._socket = sub = context.socket(zmq.SUB)
        sub.set(zmq.CONFLATE, 1)  # Its queue cannot fill, even if the peer sends what nobody asked for.
        sub.set(zmq.HEARTBEAT_IVL, round(heartbeat.interval_s * 1000))
        sub.set(zmq.HEARTBEAT_TIMEOUT, round(heartbeat.timeout_s * 1000))
        sub.set(zmq.HANDSHAKE_IVL, round(heartbeat.timeout_s * 1000))
        self._losses = _monitor_of(sub, zmq.EVENT_DISCONNECTED, wake)
        self._endpoint: str | None = None

    @property
    def is_lost(self) -> bool:
        return self._endpoint is not None and self._losses.was_signalled()

    def connect(self, endpoint: str, is_ipv6: bool) -> None:
        while self._losses.is_readable():
            self._losses.take()  # Discard the disconnects of an earlier link.
        self._socket.set(zmq.IPV6, is_ipv6)
        self._socket.connect(endpoint)
        self._endpoint = endpoint

    def disconnect(self) -> None:
        if self._endpoint is not None:
            with suppress(zmq.ZMQError):
                self._socket.disconnect(self._endpoint)
            self._endpoint = None

    def close(self) -> None:
        self._socket.disable_monitor()
        self._losses.close()
        self._socket.close()


class LiveFeed:
    """The SUB socket of one rank, and the state of its link."""

    def __init__(
        self, context: Context, wake: asyncio.Event, ticker: PollTicker, heartbeat: Heartbeat
    ) -> None:
        self._batches = Inbox(context, zmq.SUB, partial(ticker.wake, wake))
        self._socket = sub = self._batches.socket
        self._heartbeats = HeartbeatLink(context, heartbeat, wake.set)
        self._wake = wake
        self._handshake_failed = False
        self._endpoint = ""
        self.take = self._batches.take
        self.bound = False

        sub.set(zmq.RCVHWM, _QUEUED_BATCHES)
        # A proxy that has stopped forwarding may still accept a connection, and ZMQ would wait 30 s on it.
        sub.set(zmq.HANDSHAKE_IVL, round(heartbeat.timeout_s * 1000))
        sub.subscribe(b"")  # Every topic: a wrong one would silently give no events.
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        self._monitor = _monitor_of(sub, events, wake.set)

    async def attach(self, source: EventSource) -> None:
        """Raises ZMQError or OSError if the address cannot be used."""
        self._endpoint = source.endpoint
        if source.attach is Attach.BIND:
            await self._bind()
        elif source.attach is Attach.CONNECT or not await self._try_to_bind():
            # ZMQ keeps the name, and looks it up again for each new link.
            self._socket.set(zmq.IPV6, needs_ipv6(await resolve_host(source.endpoint)))
            self._socket.connect(source.endpoint)

    def reconnect(self) -> None:
        """ZMQ reconnects by itself, except after it has dropped a link for a frame's size."""
        with suppress(zmq.ZMQError):
            self._socket.disconnect(self._endpoint)
        self._socket.connect(self._endpoint)

    async def bind_instead(self) -> bool:
        """Bind the address that we have been trying to connect to, if it is free now."""
        self._socket.disconnect(self._endpoint)
        if not await self._try_to_bind():
            self._socket.connect(self._endpoint)
        return self.bound

    async def _try_to_bind(self) -> bool:
        with suppress(zmq.ZMQError, OSError):
            await self._bind()
        return self.bound

    async def _bind(self) -> None:
        endpoint = await resolve_host(self._endpoint)  # ZMQ does not bind host names.
        self._socket.set(zmq.IPV6, needs_ipv6(endpoint))
        self._socket.bind(endpoint)
        self.bound = True

    def link_change(self) -> bool | None:
        """True when a publisher has joined, False when it has gone, None when nothing has changed."""
        linked = self._reported_change()
        # Reconnecting discards the socket's queue, so wait until that has been read.
        if linked is None and self._heartbeats.is_lost:
            if self._batches.is_readable():
                self._wake.set()
            else:
                self.reconnect()
                linked = False
        if linked is not None:
            self._heartbeats.disconnect()
        if linked and not self.bound:
            self._heartbeats.connect(self._endpoint, bool(self._socket.get(zmq.IPV6)))
        return linked

    def _reported_change(self) -> bool | None:
        while self._monitor.was_signalled() and (frames := self._monitor.take()):
            event = parse_monitor_message(frames)["event"]
            was_failed_handshake, self._handshake_failed = (
                self._handshake_failed,
                bool(event & _HANDSHAKE_FAILED),
            )
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return True
            if event == zmq.EVENT_DISCONNECTED and not was_failed_handshake:
                return False
        return None

    def close(self) -> None:
        self._heartbeats.close()
        self._socket.disable_monitor()
        self._monitor.close()
        self._batches.close()
