"""Continuous batching for one rank. The caller plans a step, lets its time pass, then completes it."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Cleared
from kvrouter.simulator.core.pool import BlockPool
from kvrouter.simulator.core.radix import RadixPool
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.core.tiers import Tier
from kvrouter.simulator.core.timing import step_seconds
from kvrouter.simulator.core.window import WindowPool

PREFILL_CHUNK = 8192
PREFILL_CHUNK_BESIDE_DECODING = 2048
MAX_WAITING = 16384

Sampler = Callable[[Sequence], int]


@dataclass(slots=True)
class Step:
    """Tokens to compute for each sequence, and sequences that now have room for their remote KV."""

    work: list[tuple[Sequence, int]] = field(default_factory=list)
    fetches: list[Sequence] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0
    # The parts of `hit_tokens` that came from below the device.
    host_tokens: int = 0
    storage_tokens: int = 0
    received_tokens: int = 0
    received_blocks: int = 0
    transfers: int = 0
    preemptions: int = 0
    finished_prompt_tokens: int = 0
    finished_generated_tokens: int = 0
    # `prompt_tokens` by where their KV came from, under vLLM's names.
    by_source: Counter[str] = field(default_factory=Counter)

    @property
    def device_tokens(self) -> int:
        return self.hit_tokens - self.host_tokens - self.storage_tokens

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / max(1, self.queried_tokens)

    def count_prompt(self, sequence: Sequence) -> None:
        local = sequence.cached_by_tier["device"]
        external = sequence.host_tokens + sequence.storage_tokens + sequence.received_tokens
        self.prompt_tokens += len(sequence.tokens)
        self.by_source["local_cache_hit"] += local
        self.by_source["external_kv_transfer"] += external
        self.by_source["local_compute"] += len(sequence.tokens) - local - external


class Scheduler:
    def __init__(
        self, config: EngineConfig, sampler: Sampler, random: Random, storage: Tier | None = None
    ) -> None:
        self._config = config
        self._sampler = sampler
        self._random = random
        self._is_vllm = config.kind == "vllm"
        vllm_pool = WindowPool if config.sliding_window else BlockPool
        self.pool = (vllm_pool if self._is_vllm else RadixPool)(config, storage)
        self.totals = Totals()
        self.queue: deque[Sequence] = deque()
        # Dicts serve as sets that keep arrival order. A fetch's value is its tokens with KV, once received.
        self._running: dict[Sequence, None] = {}
        self._fetching: dict[Sequence, int | None] = {}
        self._clear_is_pending = False
        if not self._is_vllm and config.caches_prefixes:
            self.pool.changes.append(Cleared())

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self.queue) + len(self._fetching)

    def has_room_for(self, sequences: int) -> bool:
        return self.waiting + sequences <= MAX_WAITING

    def add(self, sequence: Sequence) -> None:
        self.queue.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Abort a sequence, or free the blocks that a finished one kept. Safe to repeat."""
        if sequence in self._running:
            self._retire(sequence)
        elif not sequence.blocks and sequence in self.queue:
            self.queue.remove(sequence)
        self._fetching.pop(sequence, None)
        self.pool.release(sequence)

    def receive(self, sequence: Sequence, *, intact: bool, tokens: int | None = None) -> None:
        """Note that a sequence's remote KV has arrived: for its first `tokens` tokens, or for all."""
        if sequence not in self._fetching:
            return
        covered = len(sequence.tokens) if tokens is None else max(tokens, sequence.computed)
        self._fetching[sequence] = covered
        if covered > sequence.computed:
            sequence.corrupt |= not intact
            self.totals.transfers += 1
            sequence.received_tokens = covered - sequence.computed
            self.totals.received_tokens += sequence.received_tokens
            self.totals.received_blocks += -(-covered // self.pool.block_size) - sequence.stored_blocks

    def reset_cache(self) -> bool:
        if self.pool.active_blocks or (self.queue and not self._is_vllm):
            return False
        self.pool.clear()
        if self._is_vllm:
            # vLLM publishes only from a step, so an idle engine does not announce the reset yet.
            self._clear_is_pending = True
        elif self._config.caches_prefixes:
            self.pool.changes.append(Cleared())
        return True

    def plan(self) -> Step:
        """Allocate blocks for the next step. A step with no work means that nothing can run yet."""
        if self._clear_is_pending and self.queue:
            self._clear_is_pending = False
            self.pool.changes.append(Cleared())
        step = Step()
        self._start_fetched()
        self._make_room_to_decode()
        decodes = [sequence for sequence in self._running if sequence.decoding]
        prefills = [sequence for sequence in self._running if not sequence.decoding]
        for sequence in decodes:
            self._schedule(step, sequence, 1)
        budget = PREFILL_CHUNK_BESIDE_DECODING if decodes else PREFILL_CHUNK
        for sequence in prefills:
            budget -= self._schedule(step, sequence, budget)
        self._admit(step, budget)
        if step.work:
            step.seconds += step_seconds(self._config.profile, step.work, self._random)
        return step

    def complete(self, step: Step) -> list[Sequence]:
        """Apply a planned step, and return the sequences that gained a token."""
        advanced = []
        for sequence, tokens in step.work:
            if sequence not in self._running:
                continue
            sequence.computed += tokens
            if not self._is_vllm and not sequence.generated:
                self.pool.store(sequence, sequence.computed)
            if not sequence.uncomputed:
                self._sample(sequence)
                advanced.append(sequence)
        return advanced

    def _start_fetched(self) -> None:
        for sequence, covered in list(self._fetching.items()):
            if covered is None:
                continue
            del self._fetching[sequence]
            self.pool.store(sequence, covered)
            sequence.computed = min(covered, len(sequence.tokens) - 1)
            sequence.awaits_remote_kv = False
            self._running[sequence] = None

    def _make_room_to_decode(self) -> None:
        for sequence in list(self._running):
            while sequence in self._running and not self.pool.grow(sequence):
                self._preempt(next(reversed(self._running)))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.queue.appendleft(sequence)
        self.totals.preemptions += 1

    def _admit(self, step: Step, budget: int) -> None:
        while self.queue and budget and self.running + len(self._fetching) < self._config.max_running:
            if not self.pool.admit(self.queue[0]):
                return
            sequence = self.queue.popleft()
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
                self.totals.queried_tokens += len(sequence.tokens) if sequence.reads_cache else 0
                self.totals.hit_tokens += sequence.computed
                self.totals.host_tokens += sequence.host_tokens
                self.totals.storage_tokens += sequence.storage_tokens
            if sequence.awaits_remote_kv:
                self._fetching[sequence] = None
                step.fetches.append(sequence)
            else:
                self._running[sequence] = None
                step.seconds += sequence.load_seconds
                budget -= self._schedule(step, sequence, budget)

    def _schedule(self, step: Step, sequence: Sequence, budget: int) -> int:
        tokens = min(sequence.uncomputed, budget)
        if tokens:
            step.work.append((sequence, tokens))
            if self._is_vllm:
                # vLLM caches before it computes, so a later sequence of the same step already hits.
                self.pool.store(sequence, sequence.computed + tokens)
        return tokens

    def _sample(self, sequence: Sequence) -> None:
        if not sequence.generated:
            self.totals.count_prompt(sequence)
        sequence.append(self._sampler(sequence))
        self.totals.generated_tokens += not sequence.embeds
        if sequence.finished:
            self.totals.finished_prompt_tokens += len(sequence.prompt.tokens)
            self.totals.finished_generated_tokens += 0 if sequence.embeds else sequence.generated
            self._retire(sequence)
            if not sequence.keeps_blocks:
                self.pool.release(sequence)

    def _retire(self, sequence: Sequence) -> None:
        del self._running[sequence]
        # SGLang caches generated tokens only now.
        self.pool.store(sequence, sequence.computed)
