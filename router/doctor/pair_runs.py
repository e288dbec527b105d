"""Sends the two sample requests through each pair of ranks, and records their counters and KV events."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from kvrouter.router.config.settings import Settings
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.doctor import attempt
from kvrouter.router.doctor.attempt import Attempt
from kvrouter.router.doctor.counters import Counters
from kvrouter.router.doctor.pairs import RankPair
from kvrouter.router.doctor.samples import SampleRequest, ShapeOf, min_cached_tokens, sample_requests
from kvrouter.router.engines.client import ProbeError
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Services
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.protocol.apis import EMBEDDINGS
from kvrouter.router.protocol.other_apis import POOLING, V1_RERANK
from kvrouter.router.workers.model_pool import can_serve_whole
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.changes import Change

EVENTS_TIMEOUT_S = 5.0
NO_COMPLETIONS = (404, 405, 501)
_COUNTERS_TIMEOUT_S = 2.0
_POLL_S = 0.1
_CONCURRENCY = 64
_MAX_CHANGES = 500


@dataclass
class PairRun:
    """What happened on one pair. `cold` is the first prompt, and `warm` the one that shares its prefix."""

    pair: RankPair
    cold: Attempt | None = None
    warm: Attempt | None = None
    alone: Attempt | None = None
    """A request to decode alone, sent if decode failed in the hand-off."""
    embeds: bool = False
    """The worker serves no completions, but answered an embedding request."""
    obstacle: str | None = None
    """Why nothing was sent."""
    decode_counters: tuple[Counters, Counters] | None = None
    """Decode's metrics before and after `cold`."""
    prefill_counters: tuple[Counters, Counters] | None = None
    """Prefill's metrics before and after `warm`."""
    announced: dict[Rank, int] = field(default_factory=dict)
    """How many of the prompt's tokens each rank's KV events announced."""
    changes: dict[Rank, list[Change]] = field(default_factory=dict)

    @property
    def attempts(self) -> list[Attempt]:
        return [each for each in (self.cold, self.warm, self.alone) if each]

    @property
    def failure(self) -> Attempt | None:
        return next((each for each in (self.cold, self.warm) if each and (each.error or each.silent)), None)


class PairRunner:
    def __init__(
        self,
        fleet: Fleet,
        services: Services,
        shape_of: ShapeOf,
        settings: Settings,
        tokens: int,
        timeout_s: float,
        events_taken: Collection[Rank],
    ) -> None:
        """Another process receives the live events of the ranks in `events_taken`, so we use their replay."""
        self.runs: list[PairRun] = []
        self._fleet = fleet
        self._services = services
        self._shape_of = shape_of
        self._settings = settings
        self._tokens = tokens
        self._timeout_s = timeout_s
        self._overheard = events_taken
        self._rank_locks: dict[Rank, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._without_events: set[Rank] = set()
        self._hung: set[Rank] = set()

    async def run_all(self, pairs: list[RankPair]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for pair in pairs:
                self.runs.append(PairRun(pair))
                tasks.create_task(self._run(self.runs[-1]))

    async def _run(self, run: PairRun) -> None:
        """One request per rank at a time keeps the load low, and lets us attribute changes in counters."""
        ranks = run.pair.ranks
        async with AsyncExitStack() as stack:
            for lock in (*(self._rank_locks[rank] for rank in ranks), self._slots):
                await stack.enter_async_context(lock)
            if lost := [rank for rank in ranks if rank in self._hung or rank.worker.state != "ready"]:
                run.obstacle = f"{lost[0].worker.id} is not taking requests"
                return
            for rank in ranks:
                rank.state.index.journal = []
                stack.callback(_take_journal, rank, run)
            try:
                await self._send_samples(run)
            except ApiError as error:
                run.obstacle = f"the router would refuse the request: {error}"

    async def _send_samples(self, run: PairRun) -> None:
        pair = run.pair
        first, second = await sample_requests(self._shape_of, pair.model, pair.ranks, self._tokens)
        cold = run.cold = Attempt(first.prompt, timeout_s=self._timeout_s)
        run.decode_counters = await self._attempt_with_counters(cold, first, pair, pair.decode)
        if cold.is_served:
            run.warm = Attempt(second.prompt, timeout_s=self._timeout_s)
            run.prefill_counters = await self._attempt_with_counters(run.warm, second, pair, pair.prefill)
        leg = cold.leg_to(pair.decode)
        if leg and leg.status in NO_COMPLETIONS and pair.decode.worker.spec.role is Role.WORKER:
            run.embeds = await self._embeds(pair)
        if (failure := run.failure) and not pair.is_whole:
            await self._try_decode_alone(run, failure)
        if cold.is_served:
            await asyncio.gather(*(self._await_events(run, rank) for rank in pair.ranks))
        elif run.alone and run.alone.is_served:
            await self._await_events(run, pair.decode)

    async def _embeds(self, pair: RankPair) -> bool:
        client = self._fleet.monitor(pair.decode.worker.id).client
        model = {"model": pair.model} if pair.model else {}
        for api in (EMBEDDINGS, POOLING, V1_RERANK):
            with suppress(ProbeError):
                if await client.call(api.path, api.example | model, self._timeout_s) is not None:
                    return True
        return False

    async def _try_decode_alone(self, run: PairRun, failure: Attempt) -> None:
        """If decode works alone, it is the transfer that is broken and not the worker."""
        model, decode = run.pair.model, run.pair.decode
        failed = [failure.error.rank] if isinstance(failure.error, LegError) else failure.silent
        if failed == [decode] and can_serve_whole(decode.worker):
            sample, _ = await sample_requests(self._shape_of, model, [decode], self._tokens)
            run.alone = Attempt(sample.prompt, timeout_s=self._timeout_s)
            await attempt.send(
                run.alone, sample, RankPair(model, decode, decode), self._services, self._settings
            )
            failed = run.alone.silent
        if failure.silent and len(failed) == 1:
            self._hung.update(failed)

    async def _attempt_with_counters(
        self, record: Attempt, sample: SampleRequest, pair: RankPair, watched: Rank
    ) -> tuple[Counters, Counters] | None:
        """Make the attempt. Returns `watched`'s metrics from before it, and from once they count it."""
        client = self._fleet.monitor(watched.worker.id).client
        prompt_tokens = watched.worker.engine.cache_series.prompt_tokens
        before = after = (await Counters.of(client)).trimmed()
        await attempt.send(record, sample, pair, self._services, self._settings)

        async def counts_attempt() -> bool:
            nonlocal after
            after = (await Counters.of(client)).trimmed()
            return (after.gain(before, watched, prompt_tokens) or 0) >= record.length

        has_counters = record.is_served and bool(before.text)
        return (before, after) if has_counters and await _until(counts_attempt, _COUNTERS_TIMEOUT_S) else None

    async def _await_events(self, run: PairRun, rank: Rank) -> None:
        served = [each for each in run.attempts if each.is_served]
        subscriber = rank.subscriber
        asks_replay = subscriber and subscriber.source.replay and rank in self._overheard
        if not (subscriber and (subscriber.status.linked or asks_replay)):
            return

        def announced() -> int:
            return max(rank.state.index.match(each.prompt).tokens for each in served)

        async def has_arrived() -> bool:
            if asks_replay:
                await catch_up(rank)
            return announced() >= min_cached_tokens(served[0].length, rank)

        if not await _until(has_arrived, 0 if rank in self._without_events else EVENTS_TIMEOUT_S):
            self._without_events.add(rank)
        run.announced[rank] = announced()


async def catch_up(rank: Rank) -> None:
    """Fetch the rank's latest events from its replay endpoint."""
    if rank.subscriber:
        async with rank.subscriber.stream.lock:
            await rank.subscriber.stream.catch_up()


def _take_journal(rank: Rank, run: PairRun) -> None:
    run.changes[rank], rank.state.index.journal = (rank.state.index.journal or [])[:_MAX_CHANGES], None


async def _until(condition: Callable[[], Awaitable[bool]], timeout_s: float) -> bool:
    give_up_at = time.monotonic() + timeout_s
    while True:
        is_last = time.monotonic() >= give_up_at
        if (holds := await condition()) or is_last:
            return holds
        await asyncio.sleep(_POLL_S)
