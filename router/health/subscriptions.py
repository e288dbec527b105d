"""Creates a worker's ranks, and keeps each one subscribed to its KV events."""

import asyncio
from collections.abc import Callable

from kvrouter.events.sockets import Context, EventSource
from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.http.descriptors import Descriptors
from kvrouter.router.workers.worker import Rank, Worker
from kvrouter.state.rank import RankState
from kvrouter.state.store import Store

# Seven ZMQ sockets take one each, and so do the links of events, heartbeats and replay.
_DESCRIPTORS = 10


class RankSubscriptions:
    def __init__(
        self,
        worker: Worker,
        store: Store,
        zmq_context: Context,
        descriptors: Descriptors,
        max_batch_bytes: int,
        on_change: Callable[[], None],
        request_probe: Callable[[], None],
    ) -> None:
        """A subscriber calls `request_probe` when it needs to know whether the engine has restarted."""
        self._worker = worker
        self._store = store
        self._zmq_context = zmq_context
        self._descriptors = descriptors
        self._max_batch_bytes = max_batch_bytes
        self._on_change = on_change
        self._request_probe = request_probe
        self._tasks: dict[Rank, asyncio.Task[None]] = {}

    async def update(self, facts: EngineFacts) -> None:
        """Give the worker these facts, and the ranks and subscriptions that they describe."""
        worker = self._worker
        has_other_ranks = _layout(facts) != _layout(worker.facts)
        if has_other_ranks:
            await self.close(forget=True)
        worker.facts = facts
        if has_other_ranks:
            self._open_ranks()
        self._on_change()
        for rank in worker.ranks:
            reported = facts.ranks[rank.number]
            rank.state.index.reported_block_size = reported.block_size
            rank.state.index.keeps_cache = facts.keeps_cache
            rank.state.index.capacity_tokens = reported.capacity_tokens
            await self._subscribe(rank, reported.source)

    async def close(self, forget: bool) -> None:
        """Remove all ranks. With `forget`, their blocks are deleted from the store too."""
        ranks, self._worker.ranks = self._worker.ranks, []
        self._on_change()

        async def close_rank(rank: Rank) -> None:
            await self._unsubscribe(rank)
            await self._store.close_rank(rank.id, forget)

        # Shielded, because nothing else would close a rank that is no longer in the worker's list.
        await asyncio.shield(asyncio.gather(*map(close_rank, ranks)))

    def _open_ranks(self) -> None:
        worker = self._worker
        for position, (number, reported) in enumerate(worker.facts.ranks.items()):
            state = RankState(worker.engine.event_dialect, reported.block_size, reported.capacity_tokens)
            # The rank header counts a server's own ranks from 0, whatever their numbers in a larger group.
            rank = Rank(worker, number, state, position if len(worker.facts.ranks) > 1 else None)
            worker.ranks.append(rank)
            self._store.open(rank.id, state)

    async def _subscribe(self, rank: Rank, source: EventSource | None) -> None:
        if source == (rank.subscriber.source if rank.subscriber else None):
            return
        store = self._store
        if rank.subscriber:
            # A new event address means a new engine process, with an empty cache.
            await self._unsubscribe(rank)
            await store.slicer.run(rank.state.reset(new_incarnation=True))
        if source:
            rank.subscriber = Subscriber(
                self._zmq_context,
                store.slicer,
                source,
                rank.state,
                self._request_probe,
                self._max_batch_bytes,
            )
            self._tasks[rank] = asyncio.create_task(self._follow(rank, rank.subscriber))

    async def _follow(self, rank: Rank, subscriber: Subscriber) -> None:
        def show_problem(problem: str | None) -> None:
            subscriber.status.socket_error = problem

        async with self._descriptors.reserved(_DESCRIPTORS, show_problem):
            await self._store.follow(rank.id, subscriber, self._worker.cache_identity)

    async def _unsubscribe(self, rank: Rank) -> None:
        rank.subscriber = None
        if task := self._tasks.pop(rank, None):
            await end_tasks(task)


def _layout(facts: EngineFacts) -> object:
    """If this changes, nothing that we know about the worker's ranks still holds."""
    return facts.kind, facts.base_model, list(facts.ranks)
