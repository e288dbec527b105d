"""Sends the two prompts along each route, and watches the counters and events meanwhile."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from kvrouter.router.app.router import Router
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import attempt
from kvrouter.router.doctor.attempt import Attempt
from kvrouter.router.doctor.counters import PROMPT_TOKENS, Counters
from kvrouter.router.doctor.prompts import Question, enough, questions
from kvrouter.router.doctor.routes import Route
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.protocol.apis import EMBEDDINGS
from kvrouter.router.workers.model_pool import can_serve_whole
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.changes import Change

EVENTS_TIMEOUT_S = 5.0
NO_COMPLETIONS = (404, 405, 501)
_COUNTERS_TIMEOUT_S = 2.0
_POLL_S = 0.1
_AT_ONCE = 64
_MAX_CHANGES = 500


@dataclass
class Visit:
    route: Route
    cold: Attempt | None = None
    warm: Attempt | None = None
    alone: Attempt | None = None
    """After decode has failed in a hand-off, a prompt of its own."""
    embeds: bool = False
    """It has no completions, but answered an embedding request."""
    obstacle: str | None = None
    """Why nothing was sent."""
    around_cold: tuple[Counters, Counters] | None = None
    """Decode's metrics."""
    around_warm: tuple[Counters, Counters] | None = None
    """Prefill's metrics."""
    announced: dict[Rank, int] = field(default_factory=dict)
    """How many of the prompt's tokens each rank's events came to hold."""
    changes: dict[Rank, list[Change]] = field(default_factory=dict)

    @property
    def attempts(self) -> list[Attempt]:
        return [each for each in (self.cold, self.warm, self.alone) if each]

    @property
    def failure(self) -> Attempt | None:
        return next((each for each in (self.cold, self.warm) if each and (each.error or each.silent)), None)


class Visitor:
    def __init__(self, router: Router, tokens: int, timeout_s: float, overheard: Collection[Rank]) -> None:
        """Another process has the live events of the `overheard` ranks, so we ask their replay."""
        self.visits: list[Visit] = []
        self._router = router
        self._tokens = tokens
        self._timeout_s = timeout_s
        self._overheard = overheard
        self._turns: dict[Rank, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._mute: set[Rank] = set()
        self._hung: set[Rank] = set()

    async def visit_all(self, routes: list[Route]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for route in routes:
                self.visits.append(Visit(route))
                tasks.create_task(self._visit(self.visits[-1]))

    async def _visit(self, visit: Visit) -> None:
        """A rank has one of our requests at a time, which keeps the load low and its counters legible."""
        ranks = visit.route.ranks
        async with AsyncExitStack() as stack:
            for lock in (*(self._turns[rank] for rank in ranks), self._room):
                await stack.enter_async_context(lock)
            if lost := [rank for rank in ranks if rank in self._hung or rank.worker.state != "ready"]:
                visit.obstacle = f"{lost[0].worker.id} is not taking requests"
                return
            for rank in ranks:
                rank.state.index.journal = []
                stack.callback(_take_journal, rank, visit)
            try:
                await self._converse(visit)
            except ApiError as error:
                visit.obstacle = f"the router would refuse the request: {error}"

    async def _converse(self, visit: Visit) -> None:
        route = visit.route
        first, second = await questions(self._router, route.model, route.ranks, self._tokens)
        cold = visit.cold = Attempt(first.prompt)
        visit.around_cold = await self._counted(cold, first, route, route.decode)
        if cold.is_served:
            visit.warm = Attempt(second.prompt)
            visit.around_warm = await self._counted(visit.warm, second, route, route.prefill)
        leg = cold.leg_to(route.decode)
        if leg and leg.status in NO_COMPLETIONS and route.decode.worker.spec.role is Role.WORKER:
            visit.embeds = await self._embeds(route)
        if (failure := visit.failure) and not route.is_whole:
            await self._try_decode_alone(visit, failure)
        if cold.is_served:
            await asyncio.gather(*(self._await_events(visit, rank) for rank in route.ranks))
        elif visit.alone and visit.alone.is_served:
            await self._await_events(visit, route.decode)

    async def _embeds(self, route: Route) -> bool:
        client = self._router.fleet.monitor(route.decode.worker.id).client
        body = {"input": "Hello", **({"model": route.model} if route.model else {})}
        with suppress(ProbeError):
            return await client.call(EMBEDDINGS.path, body, self._timeout_s) is not None
        return False

    async def _try_decode_alone(self, visit: Visit, failure: Attempt) -> None:
        """That tells a broken decode worker from a broken transfer."""
        model, decode = visit.route.model, visit.route.decode
        blamed = [failure.error.rank] if isinstance(failure.error, LegError) else failure.silent
        if blamed == [decode] and can_serve_whole(decode.worker):
            question, _ = await questions(self._router, model, [decode], self._tokens)
            visit.alone = Attempt(question.prompt)
            await attempt.run(visit.alone, self._router, question, decode, decode, self._timeout_s)
            blamed = visit.alone.silent
        if failure.silent and len(blamed) == 1:
            self._hung.update(blamed)

    async def _counted(
        self, record: Attempt, question: Question, route: Route, watched: Rank
    ) -> tuple[Counters, Counters] | None:
        """Makes an attempt, and returns a rank's metrics from before it and from when they include it."""
        client = self._router.fleet.monitor(watched.worker.id).client
        before = after = (await Counters.of(client)).trimmed()
        await attempt.run(record, self._router, question, route.prefill, route.decode, self._timeout_s)

        async def includes_it() -> bool:
            nonlocal after
            after = (await Counters.of(client)).trimmed()
            return (after.gain(before, watched, *PROMPT_TOKENS) or 0) >= record.length

        has_counters = record.is_served and bool(before.text)
        return (before, after) if has_counters and await _until(includes_it, _COUNTERS_TIMEOUT_S) else None

    async def _await_events(self, visit: Visit, rank: Rank) -> None:
        served = [each for each in visit.attempts if each.is_served]
        subscriber = rank.subscriber
        asks_replay = subscriber and subscriber.source.replay and rank in self._overheard
        if not (subscriber and (subscriber.status.linked or asks_replay)):
            return

        def announced() -> int:
            return max(rank.state.index.match(each.prompt).tokens for each in served)

        async def has_arrived() -> bool:
            if asks_replay:
                await catch_up(rank)
            return announced() >= enough(served[0].length, rank)

        if not await _until(has_arrived, 0 if rank in self._mute else EVENTS_TIMEOUT_S):
            self._mute.add(rank)
        visit.announced[rank] = announced()


async def catch_up(rank: Rank) -> None:
    if rank.subscriber:
        async with rank.subscriber.stream.lock:
            await rank.subscriber.stream.catch_up()


def _take_journal(rank: Rank, visit: Visit) -> None:
    visit.changes[rank], rank.state.index.journal = (rank.state.index.journal or [])[:_MAX_CHANGES], None


async def _until(condition: Callable[[], Awaitable[bool]], timeout_s: float) -> bool:
    give_up_at = time.monotonic() + timeout_s
    while True:
        is_last = time.monotonic() >= give_up_at
        if (holds := await condition()) or is_last:
            return holds
        await asyncio.sleep(_POLL_S)
