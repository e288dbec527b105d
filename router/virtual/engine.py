"""A faster form of the simulator's vLLM scheduler, with the same block pool and timing.

It jumps over many decode steps at once, and looks at a decoding leg only when that finishes or needs another
block. A test checks that the two schedulers give the same token times.
"""

from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from random import Random

from kvrouter.router.virtual.clock import VirtualClock
from kvrouter.router.virtual.legs import VirtualLeg, placeholder_tokens
from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Change
from kvrouter.simulator.core.pool import BlockPool
from kvrouter.simulator.core.scheduler import PREFILL_CHUNK, PREFILL_CHUNK_BESIDE_DECODING
from kvrouter.simulator.core.tiers import Tier
from kvrouter.simulator.core.timing import prefill_step_seconds


class VirtualEngine:
    def __init__(
        self,
        config: EngineConfig,
        clock: VirtualClock,
        random: Random,
        publish: Callable[[list[Change]], None],
        storage: Tier | None = None,
    ) -> None:
        self.config = config
        self.pool = BlockPool(config, storage)
        self._clock = clock
        self._random = random
        self._publish = publish
        self._queue: deque[VirtualLeg] = deque()
        self._fetching = 0
        self._fetched: list[VirtualLeg] = []
        self._running: dict[VirtualLeg, None] = {}
        self._prefilling: list[VirtualLeg] = []
        self._decoding: list[tuple[int, int, VirtualLeg]] = []
        """A heap, by the step at which each leg finishes or needs another block."""
        self._needing_blocks: list[VirtualLeg] = []
        """Legs that need room for their next token before they join `_decoding`."""
        self._context_tokens = 0
        """Summed over the decoding legs."""
        self._step = 0
        self._order = count()
        self._plan_number = 0
        """The clock cannot cancel a call, so the completion of an older plan is ignored."""
        self._is_stepping = False
        self._decode_run: tuple[float, int] | None = None
        """The start time and the number of the decode-only steps that are under way."""

    @property
    def waiting(self) -> int:
        """As an engine's gauge counts them, which includes those that await their KV."""
        return len(self._queue) + self._fetching

    def add(self, leg: VirtualLeg) -> None:
        self._queue.append(leg)
        self._wake()

    def receive(self, leg: VirtualLeg) -> None:
        """The leg's remote KV has arrived."""
        self._fetched.append(leg)
        self._wake()

    def free(self, leg: VirtualLeg) -> None:
        """Frees the blocks that a finished prefill leg kept for the transfer."""
        self.pool.release(leg)
        if self._queue:
            self._wake()

    def _wake(self) -> None:
        """Plans again for new work: now if idle, or else at the end of the current step."""
        if not self._is_stepping:
            self._plan()
        elif self._decode_run:
            (began_at, steps), self._decode_run = self._decode_run, None
            elapsed = self._clock.now - began_at
            # Steps get longer as contexts grow, so this first guess at the current step is never too low.
            needed = min(steps, int(elapsed / self._decode_s(1)) + 1) if self.config.time_scale else steps
            while needed > 1 and self._decode_s(needed - 1) >= elapsed:
                needed -= 1
            if needed < steps:
                self._schedule_completion(max(self._clock.now, began_at + self._decode_s(needed)), needed, [])

    def _decode_s(self, steps: int) -> float:
        """The time of the next `steps` decode steps, in each of which every context grows by a token."""
        batch, profile = len(self._decoding), self.config.profile
        context = self._context_tokens + batch * (steps - 1) / 2
        step_s = profile.decode_step_s + profile.batch_seconds(batch, context)
        return steps * step_s * self.config.time_scale

    def _plan(self) -> None:
        self._start_fetched()
        self._make_room_to_decode()
        budget = PREFILL_CHUNK_BESIDE_DECODING if self._decoding else PREFILL_CHUNK
        work: list[tuple[VirtualLeg, int]] = []
        for leg in self._prefilling:
            budget -= self._schedule(work, leg, budget)
        continued = len(work)
        self._admit(work, budget)
        now, self._is_stepping = self._clock.now, bool(work or self._decoding)
        if work:
            profile = self.config.profile
            work_s = profile.batch_seconds(len(self._decoding), self._context_tokens)
            work_s += sum(profile.compute_seconds(tokens, leg.computed) for leg, tokens in work)
            load_s = sum(leg.load_seconds for leg, _ in work[continued:])
            step_s = load_s + prefill_step_seconds(profile, work_s, self._random)
            self._schedule_completion(now + step_s * self.config.time_scale, 1, work)
        elif self._decoding:
            steps = self._decoding[0][0] - self._step
            self._decode_run = now, steps
            self._schedule_completion(now + self._decode_s(steps), steps, work)
        else:
            self._flush()

    def _schedule_completion(self, when: float, steps: int, work: list[tuple[VirtualLeg, int]]) -> None:
        self._plan_number += 1
        self._clock.at(when, self._complete, self._plan_number, steps, work)

    def _complete(self, plan_number: int, steps: int, work: list[tuple[VirtualLeg, int]]) -> None:
        if plan_number != self._plan_number:
            return
        self._decode_run = None
        self._step += steps
        self._context_tokens += steps * len(self._decoding)
        while self._decoding and self._decoding[0][0] <= self._step:
            self._stop_decoding(leg := heappop(self._decoding)[2])
            self._after_tokens(leg, self._step - leg.synced_step)
        for leg, tokens in work:
            leg.computed += tokens
            if not leg.uncomputed:
                self._prefilling.remove(leg)
                leg.tokens = placeholder_tokens(leg.computed + 1)
                self._after_tokens(leg, 1)
        self._flush()
        self._plan()

    def _stop_decoding(self, leg: VirtualLeg) -> None:
        leg.computed += self._step - leg.synced_step
        leg.tokens = placeholder_tokens(leg.computed + 1)
        self._context_tokens -= leg.computed

    def _after_tokens(self, leg: VirtualLeg, tokens: int) -> None:
        self.pool.store(leg, leg.computed)
        if not leg.finished:
            self._needing_blocks.append(leg)
        else:
            del self._running[leg]
            if not leg.keeps_blocks:
                self.pool.release(leg)
        leg.on_tokens(leg, tokens)

    def _start_fetched(self) -> None:
        for leg in self._fetched:
            self._fetching -= 1
            self.pool.store(leg, len(leg.tokens))
            leg.computed, leg.on_reserved = len(leg.tokens) - 1, None
            self._running[leg] = None
            self._prefilling.append(leg)
        self._fetched.clear()

    def _make_room_to_decode(self) -> None:
        size = self.pool.block_size
        for leg in self._needing_blocks:
            while leg in self._running and not self.pool.grow(leg):
                self._preempt(next(reversed(self._running)))
            if leg in self._running:
                steps = min(leg.max_tokens - leg.generated, size - leg.computed % size)
                leg.synced_step = self._step
                self._context_tokens += leg.computed
                heappush(self._decoding, (self._step + steps, next(self._order), leg))
        self._needing_blocks.clear()

    def _preempt(self, leg: VirtualLeg) -> None:
        others = [each for each in self._decoding if each[2] is not leg]
        if len(others) < len(self._decoding):
            heapify(others)
            self._decoding = others
            self._stop_decoding(leg)
            leg.on_tokens(leg, self._step - leg.synced_step)
        elif leg in self._prefilling:
            self._prefilling.remove(leg)
        del self._running[leg]
        self.pool.release(leg)
        self._queue.appendleft(leg)

    def _admit(self, work: list[tuple[VirtualLeg, int]], budget: int) -> None:
        queue = self._queue
        while queue and budget and len(self._running) + self._fetching < self.config.max_running:
            if not self.pool.admit(queue[0]):
                return
            leg = queue.popleft()
            if leg.cached_tokens is None:
                leg.cached_tokens = leg.computed
            if leg.on_reserved:
                self._fetching += 1
                leg.on_reserved(leg)
            else:
                self._running[leg] = None
                self._prefilling.append(leg)
                budget -= self._schedule(work, leg, budget)

    def _schedule(self, work: list[tuple[VirtualLeg, int]], leg: VirtualLeg, budget: int) -> int:
        if tokens := min(leg.uncomputed, budget):
            work.append((leg, tokens))
            self.pool.store(leg, leg.computed + tokens)
        return tokens

    def _flush(self) -> None:
        if self.pool.changes:
            self._publish(self.pool.take_changes())
