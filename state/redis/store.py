"""The in-process store, mirrored in Redis and joined to the other replicas. No request waits for it."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import end_tasks
from kvrouter.state.load.ledger import Entry
from kvrouter.state.questions import replica_of
from kvrouter.state.rank import RankState
from kvrouter.state.reasons import StoreProblem, StoreState
from kvrouter.state.redis.address import RedisAddress
from kvrouter.state.redis.archive import RankArchive
from kvrouter.state.redis.bookings import Bookings
from kvrouter.state.redis.bus import Bus
from kvrouter.state.redis.context import Hint, HintKind, StoreContext, key_prefix
from kvrouter.state.redis.link import READ_ONLY, RedisLink, StoreError
from kvrouter.state.redis.questions import RedisQuestions
from kvrouter.state.redis.readings import RedisReadings
from kvrouter.state.redis.registry_sync import RegistrySync
from kvrouter.state.redis.replicator import RankReplicator
from kvrouter.state.store import MemoryStore, RankId, StoredRank, StoreStatus

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 3.0
_CLOSE_TIMEOUT_S = 1.0
_WATCH_EVERY_S = 0.25
_MAX_HINTS = 8192
_REGISTRY_TOPIC = "registry"


def new_replica_name() -> str:
    return f"{socket.gethostname()[:63]}-{secrets.token_hex(3)}"


class RedisStore(MemoryStore):
    def __init__(self, address: RedisAddress, fleet: str, process_name: str | None = None) -> None:
        super().__init__()
        self._address = address
        self._fleet = fleet
        self._started_at = time.monotonic()
        self._replicators: dict[RankId, RankReplicator] = {}
        self._notice_numbers = count()
        replica = process_name or new_replica_name()
        prefix = key_prefix(fleet)
        self._bookings = Bookings(replica, self.ranks, self.waiting, self.tenants)
        self.context = StoreContext(
            RedisLink(address, prefix),
            prefix,
            replica,
            self.registry,
            self.slicer,
            has_peers=lambda: self.has_peers,
            hint=self._send_hint,
            ranks=self._replicators,
        )
        self.context.link.on_read_only = lambda: self.context.report(StoreProblem.READ_ONLY, cause=READ_ONLY)
        self.context.link.on_outage = self._poll_all
        self._reader = RedisLink(address, prefix)
        self.readings = self._readings = RedisReadings(self.context, lambda: self._bus.is_current)
        self._bus: Bus = Bus(
            self.context, self._reader, self._bookings, self._take_hint, self._readings.flush
        )
        self.tenants.on_post = self._bus.wake_if_pending
        self._registry_sync = RegistrySync(self.context)
        self.questions = self._questions = RedisQuestions(self.context, self._bookings.peers)
        self.questions.answerers[_REGISTRY_TOPIC] = lambda _: self._registry_sync.save()
        jobs = (self._bus.keep_reading, self._bus.keep_sending, self._registry_sync.run, self._log_outages)
        self._tasks = [asyncio.create_task(self._keep_running(job)) for job in jobs]

    @property
    def is_starting(self) -> bool:
        age, context = time.monotonic() - self._started_at, self.context
        if age >= _START_TIMEOUT_S or context.refusal:
            return False
        awaited = {context.registry_key: self.registry.has_merged, context.bus_key: self._bus.has_announced}
        return not all(has_come or context.link.error_at(key) for key, has_come in awaited.items())

    @property
    def has_peers(self) -> bool:
        return bool(self._bookings.peers)

    @property
    def processes(self) -> int:
        return len(self._bookings.peers) + 1

    @property
    def is_checkpointing(self) -> bool:
        return self.context.checkpointing.locked()

    @property
    def _error(self) -> str | None:
        return self.context.error or self._reader.error

    @property
    def is_down(self) -> bool:
        """Other parts of a cluster may be down without that, since only the bus joins the replicas."""
        return self._bus.is_down

    def pass_on_notice(self, transfer_id: str) -> bool:
        if self.is_down or len(self._bookings.hints) >= _MAX_HINTS:
            return False
        # Equal hints merge, and each TP rank sends the same notice.
        self._send_hint((HintKind.TRANSFER_NOTICE, None, f"{next(self._notice_numbers)} {transfer_id}"))
        return True

    def status(self) -> StoreStatus:
        context, replicators = self.context, self._replicators.values()
        processes = sorted([context.replica, *self._bookings.peers])
        shortage = context.pressure.cause(time.monotonic())
        if self._error:
            state = StoreState.DOWN
        elif shortage:
            state = StoreState.FULL
        elif not self.registry.has_merged:
            state = StoreState.CONNECTING
        else:
            state = (
                StoreState.REFILLING
                if any(replicator.is_missing for replicator in replicators)
                else StoreState.OK
            )
        return StoreStatus(
            kind="redis",
            state=state,
            address=str(self._address),
            fleet=self._fleet,
            error=self._error or shortage,
            lag_seconds=max((replicator.lag_seconds for replicator in replicators), default=0.0),
            replica=replica_of(context.replica),
            replicas=sorted(set(map(replica_of, processes))),
            processes=processes,
            problems=dict(context.problems),
        )

    def rank_status(self, rank_id: RankId) -> StoredRank | None:
        return self._replicators[rank_id].status() if rank_id in self._replicators else None

    def open(self, rank_id: RankId, state: RankState) -> None:
        def on_entry_change(entry: Entry) -> None:
            self._bookings.entry_changed(rank_id, state, entry)
            self._bus.wake_if_pending()

        super().open(rank_id, state)
        state.load.on_entry_change = on_entry_change
        # We ignored the other replicas' bookings on this rank until now.
        self._bookings.wants_resend = True
        self._bus.wake_if_pending()

    async def follow(self, rank_id: RankId, subscriber: Subscriber, identity: Callable[[], str]) -> None:
        replicator = RankReplicator(self.context, rank_id, self.ranks[rank_id], subscriber.stream, identity)
        self._replicators[rank_id] = subscriber.stream.archive = replicator
        replicating = asyncio.create_task(replicator.run())
        try:
            await subscriber.run()
        finally:
            del self._replicators[rank_id]
            await end_tasks(replicating)

    async def close_rank(self, rank_id: RankId, forget: bool) -> None:
        await super().close_rank(rank_id, forget)
        if forget:
            # If this fails, the keys expire by themselves. Until then their identity matches no worker.
            with suppress(StoreError):
                await RankArchive(
                    self.context.link, self.context.prefix, rank_id, self.context.replica
                ).delete()

    async def save_registry(self) -> None:
        await self._registry_sync.save()
        # The client's next call may reach another of our processes, and must find the change there.
        await self._questions.ask_processes(_REGISTRY_TOPIC, "", type(None))

    async def close(self) -> None:
        await end_tasks(*self._tasks)
        await self._questions.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._bus.send(is_leaving=True)
        await self.context.link.close()
        await self._reader.close()
        await super().close()

    def _poll_all(self) -> None:
        """A rank that rested through an outage would take the keys that it cost for evicted ones."""
        for replicator in self._replicators.values():
            replicator.poll_now()

    def _send_hint(self, hint: Hint) -> None:
        self._bookings.hints[hint] = None
        self._bus.wake_if_pending()

    def _take_hint(self, hint: Hint) -> None:
        kind, rank_id, detail = hint
        replicator = self._replicators.get(rank_id) if rank_id else None
        if kind == HintKind.REGISTRY_CHANGED:
            self._registry_sync.poll_now()
        elif kind == HintKind.TRANSFER_NOTICE:
            self.on_notice(detail.partition(" ")[2])
        elif kind == HintKind.READINGS:
            self._readings.take(detail)
        elif kind == HintKind.QUESTION:
            self._questions.take_question(detail)
        elif kind == HintKind.ANSWER:
            self._questions.take_answer(detail)
        elif replicator and kind == HintKind.LEASE_FREE:
            replicator.poll_now()
        elif replicator and kind == HintKind.COPY_UNREADABLE:
            replicator.found_unreadable(detail)

    async def _log_outages(self) -> None:
        was_down = False
        while True:
            await asyncio.sleep(_WATCH_EVERY_S)
            error = self._error
            if error and not was_down:
                self.context.problems[StoreProblem.OUTAGE] += 1
                log.warning("Redis is down; routing goes on from memory", extra={"cause": error})
            elif was_down and not error:
                log.info("Redis is back")
            was_down = error is not None

    async def _keep_running(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await job()
            except Exception:
                log.exception("a task of the Redis store failed")
                self.context.report(StoreProblem.INTERNAL_ERROR)
                await asyncio.sleep(1)
