"""One data-parallel rank: a scheduler run against the event loop's clock."""

import asyncio
import time
from dataclasses import dataclass, field
from random import Random

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.scheduler import Sampler, Scheduler, Step
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.core.tiers import Tier
from kvrouter.simulator.publisher import Publisher

# Timers fire late. Later steps make up for this much, so that short steps keep their average pace.
_CATCH_UP_SECONDS = 0.005


@dataclass(slots=True)
class StepTotals:
    """Completed steps, as SGLang's load report sums them up."""

    prefill_steps: int = 0
    prefill_tokens: int = 0
    prefill_microseconds: int = 0
    # Of decode steps: the count, then the sums of size, time, size squared, size by time, and tokens.
    decode_moments: list[float] = field(default_factory=lambda: [0.0] * 6)

    def add(self, step: Step) -> None:
        """Call before the step is completed."""
        microseconds = round(step.seconds * 1e6)
        if prefilled := sum(tokens for sequence, tokens in step.work if not sequence.decoding):
            self.prefill_steps += 1
            self.prefill_tokens += prefilled
            self.prefill_microseconds += microseconds
        if size := sum(sequence.decoding for sequence, _ in step.work):
            gains = (1, size, microseconds, size * size, size * microseconds, size)
            self.decode_moments = [sum(pair) for pair in zip(self.decode_moments, gains, strict=True)]


class Rank:
    def __init__(
        self, config: EngineConfig, index: int, sampler: Sampler, storage: Tier | None = None
    ) -> None:
        self.index = index
        self.events_endpoint: str | None = None
        self.replay_endpoint: str | None = None
        self.paused_at: float | None = None
        self._config = config
        self._sampler = sampler
        self._storage = storage
        self._publisher: Publisher | None = None
        self._stepping: asyncio.Task[None] | None = None
        self._reset()

    @property
    def active_blocks(self) -> int:
        return self.scheduler.pool.active_blocks

    @property
    def cached_hashes(self) -> set[int]:
        return self.scheduler.pool.cached_hashes

    @property
    def host_hashes(self) -> set[int]:
        lower = self.scheduler.pool.lower
        return lower.host.cached_hashes if lower else set()

    @property
    def usage(self) -> float:
        return self.active_blocks / self.scheduler.pool.capacity

    @property
    def running(self) -> int:
        return self.scheduler.running

    @property
    def waiting(self) -> int:
        return self.scheduler.waiting + len(self.bootstrapping)

    @property
    def subscribers(self) -> int:
        return self._publisher.count_subscribers() if self._publisher else 0

    @property
    def subscribed(self) -> bool:
        return self.subscribers > 0

    def start(self, publisher: Publisher | None) -> None:
        self._reset()
        self._publisher = publisher
        self._flush()
        self._stepping = asyncio.create_task(self._step_forever())

    def halt(self) -> None:
        """Stop stepping and publishing at once, as a killed process does."""
        self._publisher = None
        if self._stepping:
            self._stepping.cancel()

    async def wait_halted(self) -> None:
        if self._stepping:
            await asyncio.wait([self._stepping])
            self._stepping = None
        self._reset()

    def pause(self) -> None:
        self.paused_at = self.paused_at or time.time()
        self._unpaused.clear()
        self._flush()

    def resume(self) -> None:
        self.paused_at = None
        self._unpaused.set()

    def submit(self, sequence: Sequence, progress: asyncio.Event) -> None:
        """Queue a sequence. `progress` is set when it gains a token or has room for its remote KV."""
        self._watchers[sequence] = progress
        self.scheduler.add(sequence)
        self._changed.set()

    def watch(self, sequence: Sequence, progress: asyncio.Event) -> None:
        """Report a queued sequence's progress to another event from now on."""
        if sequence in self._watchers:
            self._watchers[sequence] = progress

    def receive(self, sequence: Sequence, *, intact: bool, tokens: int | None = None) -> None:
        self.scheduler.receive(sequence, intact=intact, tokens=tokens)
        self._changed.set()

    def remove(self, sequence: Sequence) -> None:
        self._watchers.pop(sequence, None)
        self.scheduler.remove(sequence)
        # Otherwise the stepping task publishes, and not before a step under way has had its time.
        if not self._unpaused.is_set():
            self._flush()
        self._changed.set()

    def reset_cache(self) -> bool:
        succeeded = self.scheduler.reset_cache()
        self._flush()
        return succeeded

    def _reset(self) -> None:
        random = Random(f"{self._config.seed}/{self.index}")
        self.scheduler = Scheduler(self._config, self._sampler, random, self._storage)
        self._watchers: dict[Sequence, asyncio.Event] = {}
        self.steps = StepTotals()
        # SGLang's prefill legs that wait for their decode legs, and are not yet queued.
        self.bootstrapping: set[Sequence] = set()
        self.paused_at = None
        self.is_asleep = False
        self._changed = asyncio.Event()
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    async def _step_forever(self) -> None:
        clock = asyncio.get_running_loop().time
        due = clock()
        while True:
            await self.wait_until_resumed()
            step = self.scheduler.plan()
            self._notify(step.fetches)
            if step.work:
                due = max(due, clock() - _CATCH_UP_SECONDS) + step.seconds * self._config.time_scale
                await asyncio.sleep(max(0.0, due - clock()) if self._config.time_scale else 0)
                await self.wait_until_resumed()
                self.steps.add(step)
                self._notify(self.scheduler.complete(step))
                self._flush()
            else:
                self._flush()
                self._changed.clear()
                await self._changed.wait()
                due = clock()

    async def wait_until_resumed(self) -> None:
        # A resume that is followed at once by a pause still wakes the waiter.
        while not self._unpaused.is_set():
            await self._unpaused.wait()

    def _notify(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._watchers[sequence].set()

    def _flush(self) -> None:
        changes = self.scheduler.pool.take_changes()
        if changes and self._publisher:
            self._publisher.publish(changes)
