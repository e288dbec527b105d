"""The load generator: sends the stages' requests on time, and warns if it fell behind."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from kvrouter.simulator.loadgen.client import Client
from kvrouter.simulator.loadgen.outcome import Outcome
from kvrouter.simulator.loadgen.summary import spread
from kvrouter.simulator.workloads.feed import Arrival, Feed
from kvrouter.simulator.workloads.stage import Stage

_LATE_S = 0.025
_BUSY_CORE_SHARE = 0.8
_GIVE_UP_AFTER_FAILURES = 10
_TIMER_RESOLUTION_S = 0.001


class LoadGenerator:
    """One run. `outcomes` grows as requests end, so it is there however the run ends."""

    def __init__(
        self, client: Client, stages: Sequence[Stage], seed: int, duration_s: float | None = None
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.lateness_s: list[float] = []
        """For each request, how long after it was due it was sent."""
        self.core_share = 0.0
        self._client = client
        self._feed = Feed(stages, seed, duration_s)
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._began = self._unblocked_s = 0.0
        self._sent = self._first_failures = self._short_replies = 0
        self._stopped_because: str | None = None

    async def run(
        self, on_progress: Callable[[Outcome], None] | None = None, stop: asyncio.Event | None = None
    ) -> list[Outcome]:
        """Setting `stop` cuts off the requests that are running, and leaves them out."""
        self._began, cpu_s = time.perf_counter(), time.process_time()
        async with asyncio.TaskGroup() as group:
            if stop:
                self._tasks.add(group.create_task(self._stop_when_set(stop)))
            while not (self._feed.done or self._stopped_because):
                if arrival := self._feed.take(self._now()):
                    due_s = max(arrival.arrival_s, self._unblocked_s)
                    task = group.create_task(self._send(arrival, due_s, on_progress))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
                    await asyncio.sleep(0)
                elif not self._feed.done:
                    await self._wait()
            for task in self._tasks:
                task.cancel()
        self.core_share = (time.process_time() - cpu_s) / self._now()
        return self.outcomes

    def warnings(self) -> Iterator[str]:
        if self._stopped_because:
            yield (
                f"The run ended early, because {self._stopped_because}. "
                f"Requests left out as unfinished: {self._sent - len(self.outcomes):,}."
            )
        if (lateness := spread(self.lateness_s)) and lateness.p99 > _LATE_S:
            late = sum(each > _LATE_S for each in self.lateness_s)
            yield (
                f"The load generator fell behind its schedule: {late:,} of {self._sent:,} requests went out "
                f"late, by up to {lateness.max * 1000:,.0f} ms. Lower the rate or give it a core of its own."
            )
        if self.core_share > _BUSY_CORE_SHARE:
            yield f"The load generator used {self.core_share:.0%} of a core, which adds to the times."
        if self._short_replies:
            yield (
                f"Replies shorter than asked for: {self._short_replies:,}. The server may lack ignore_eos, "
                "or may report no usage."
            )

    async def _stop_when_set(self, stop: asyncio.Event) -> None:
        await stop.wait()
        self._stop("it was interrupted")

    def _stop(self, because: str) -> None:
        self._stopped_because = self._stopped_because or because
        self._changed.set()

    def _now(self) -> float:
        return time.perf_counter() - self._began

    async def _wait(self) -> None:
        wake_s = self._feed.wake_s
        self._changed.clear()
        with suppress(TimeoutError):
            delay_s = None if wake_s is None else max(_TIMER_RESOLUTION_S, wake_s - self._now())
            async with asyncio.timeout(delay_s):
                await self._changed.wait()

    async def _send(
        self, arrival: Arrival, due_s: float, on_progress: Callable[[Outcome], None] | None
    ) -> None:
        request, number = arrival.request, self._sent
        self._sent += 1
        payload = self._client.body(request)
        outcome = Outcome(
            arrival_s=arrival.arrival_s,
            sent_s=self._now(),
            prompt_tokens=request.prompt_tokens,
            status=None,
            stage=arrival.stage,
            agent=arrival.agent,
        )
        self.lateness_s.append(outcome.sent_s - due_s)
        await self._client.send(payload, outcome, self._now, request.session)
        self.outcomes.append(outcome)
        self._short_replies += outcome.completed and outcome.output_tokens < request.output_tokens
        self._first_failures += number < _GIVE_UP_AFTER_FAILURES and outcome.error is not None
        if self._first_failures == _GIVE_UP_AFTER_FAILURES:
            self._stop(f"its first {_GIVE_UP_AFTER_FAILURES} requests all failed")
        if was_blocked := self._feed.wake_s is None:
            self._unblocked_s = self._now()
        self._feed.release(arrival, self._now(), outcome.completed)
        if was_blocked or arrival.agent is not None:
            self._changed.set()
        if on_progress:
            on_progress(outcome)
