"""Receives the ZMQ message with which an LMCache prefill worker announces the end of a transfer.

A worker sends all its notices to one address. The replica there forwards the others' notices through Redis.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum, auto

import msgspec
import zmq
from msgspec import Struct

from kvrouter.events.addresses import needs_ipv6
from kvrouter.events.sockets import Inbox, new_context
from kvrouter.events.time_slicer import end_tasks, wait_at_most
from kvrouter.router.config.values import ConfigError
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker
from kvrouter.state.store import Store

log = logging.getLogger(__name__)

_ID_PREFIX = "kvrouter-"
_MAX_NOTICE_BYTES = 4096
# The wait when no notice can reach us. A transfer has usually ended by the time that prefill replies.
_SHORT_TIMEOUT_S = 0.25
_BIND_RETRY_S = 1.0


class NoticeOutcome(StrEnum):
    """The labels of `lmcache_notices_total`."""

    RECEIVED = auto()
    LATE = auto()
    PASSED_ON = auto()
    UNKNOWN = auto()
    MALFORMED = auto()


class _Notice(Struct):
    req_id: str


@dataclass(slots=True)
class Transfer:
    id: str
    missing: int
    """Notices still to come. Each tensor-parallel rank sends one."""
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Notices:
    def __init__(self, store: Store, endpoint: str | None, timeout_s: float) -> None:
        self.counts: Counter[str] = Counter()
        self._store = store
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._own_prefix = f"{_ID_PREFIX}{secrets.token_hex(4)}-"
        self._awaited: dict[str, Transfer] = {}
        self._bind_error: str | None = None
        self._listening: asyncio.Task[None] | None = None
        store.on_notice = self._take_passed_on

    def listen(self) -> None:
        """With Redis, another replica may have bound the address. We then keep trying until it is free."""
        if self._endpoint is None:
            return
        self._context, self._wake = new_context(), asyncio.Event()
        self._inbox = Inbox(self._context, zmq.PULL, self._wake.set)
        self._inbox.socket.set(zmq.MAXMSGSIZE, _MAX_NOTICE_BYTES)
        self._inbox.socket.set(zmq.IPV6, needs_ipv6(self._endpoint))
        self._listening = asyncio.create_task(self._read(self._endpoint))
        self._bind(self._endpoint)
        if self._bind_error and self._store.status().kind == "memory":
            raise ConfigError(f"lmcache_notify: {self._bind_error}")
        if self._bind_error:
            log.warning(f"{self._bind_error}; notices must come through another replica until we can")

    async def close(self) -> None:
        if self._listening is not None:
            await end_tasks(self._listening)
            self._inbox.close()
            self._context.destroy()

    @contextmanager
    def expecting(self, count: int) -> Iterator[Transfer]:
        """Enter this before sending the prefill leg, since notices can arrive before its reply."""
        transfer = Transfer(self._own_prefix + secrets.token_hex(8), count)
        self._awaited[transfer.id] = transfer
        try:
            yield transfer
        finally:
            del self._awaited[transfer.id]

    async def wait(self, transfer: Transfer, sender: Worker) -> HandoffFallback | None:
        """Wait for all of the transfer's notices. Returns None if they came, and otherwise why not."""
        timeout_s, fallback = self._timeout_s, HandoffFallback.NOTICE_TIMEOUT
        advice = "check that its pd_proxy_host and pd_proxy_port lead to --lmcache-notify"
        if self._store.is_down:
            timeout_s, fallback = min(timeout_s, _SHORT_TIMEOUT_S), HandoffFallback.NOTICE_STORE_DOWN
            advice = "they cannot pass between replicas while Redis is down"
        elif self._endpoint is None and not self._store.has_peers:
            timeout_s, fallback = min(timeout_s, _SHORT_TIMEOUT_S), HandoffFallback.NOTICE_UNHEARD
            advice = "give --lmcache-notify"
        await wait_at_most(transfer.arrived, timeout_s)
        if transfer.arrived.is_set():
            sender.warn(WorkerWarning.NOTICES, None)
            return None
        sender.warn(
            WorkerWarning.NOTICES, f"its transfer notices did not arrive, so decode may recompute; {advice}"
        )
        return fallback

    def _bind(self, endpoint: str) -> None:
        try:
            self._inbox.socket.bind(endpoint)
            self._bind_error = None
        except zmq.ZMQError as error:
            self._bind_error = f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}"

    async def _read(self, endpoint: str) -> None:
        while self._bind_error:
            await asyncio.sleep(_BIND_RETRY_S)
            self._bind(endpoint)
        while True:
            self._wake.clear()
            if (frames := self._inbox.take()) is None:
                await self._wake.wait()
            else:
                self.counts[self._take_frame(frames[-1])] += 1
                await self._store.slicer.pause()

    def _take_frame(self, frame: bytes) -> NoticeOutcome:
        try:
            transfer_id = msgspec.msgpack.decode(frame, type=_Notice).req_id
        except UNREADABLE:
            return NoticeOutcome.MALFORMED
        if transfer_id.startswith(self._own_prefix):
            return self._take(transfer_id)
        is_for_a_replica = transfer_id.startswith(_ID_PREFIX) and self._store.pass_on_notice(transfer_id)
        return NoticeOutcome.PASSED_ON if is_for_a_replica else NoticeOutcome.UNKNOWN

    def _take_passed_on(self, transfer_id: str) -> None:
        if transfer_id.startswith(self._own_prefix):
            self.counts[self._take(transfer_id)] += 1

    def _take(self, transfer_id: str) -> NoticeOutcome:
        transfer = self._awaited.get(transfer_id)
        if transfer is None:
            return NoticeOutcome.LATE
        transfer.missing -= 1
        if transfer.missing <= 0:
            transfer.arrived.set()
        return NoticeOutcome.RECEIVED
