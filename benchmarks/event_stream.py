"""One rank's KV events, field for field as vLLM 0.32 sends them: a batch for each step of the engine."""

import random
from collections import deque
from dataclasses import dataclass, field

import msgspec

BLOCK_SIZE = 16
PROMPT_BLOCKS = (32, 512)
GENERATED_BLOCKS = 16
RUNNING_REQUESTS = 32

_EVICTED_KEPT = 4
_VOCABULARY = 150_000
_TEXT = random.Random(0).choices(range(_VOCABULARY), k=100_000)
_PLACE = {"medium": "GPU", "group_idx": 0}
_LAYOUT = {
    "block_size": BLOCK_SIZE,
    "lora_id": None,
    "lora_name": None,
    "kv_cache_spec_kind": "full_attention",
}


@dataclass
class Request:
    prompt: list[int]
    hashes: list[int] = field(default_factory=list)
    blocks_to_generate: int = 0


class EventStream:
    """A prompt's blocks come in one event, and each generated block in an event of its own.

    Once the cache is full, each new block evicts one of the oldest request's, last first, one to an event.
    With `decodes`, 32 requests run at once, so two of them fill a block in each step.
    """

    def __init__(self, capacity, seed, decodes, second_token=None):
        self._second_token = second_token
        self.cached_blocks = 0
        self.finished = deque()
        self.evicted = deque(maxlen=_EVICTED_KEPT)
        self._capacity, self._decodes = capacity, decodes
        self._chance = random.Random(seed)
        self._running = deque()
        self._steps = 0

    def batches(self, blocks):
        """The next payloads, each with the number of blocks that it stores, until there are so many."""
        while blocks > 0:
            events = self._step()
            stored = sum(len(event["block_hashes"]) for event in events if event["type"] == "BlockStored")
            blocks, self._steps = blocks - stored, self._steps + 1
            yield stored, msgspec.msgpack.encode([float(self._steps), events, 0])

    def _step(self):
        events = []
        if len(self._running) == RUNNING_REQUESTS:
            for _ in range(RUNNING_REQUESTS // BLOCK_SIZE):
                request = self._running.popleft()
                request.blocks_to_generate -= 1
                events += self._store(request, self._tokens(1))
                self._put(request)
        if len(self._running) < RUNNING_REQUESTS:
            request = Request(self._tokens(self._chance.randint(*PROMPT_BLOCKS)))
            request.prompt[1] = self._second_token or request.prompt[1]
            if self._decodes:
                request.blocks_to_generate = self._chance.randint(1, 2 * GENERATED_BLOCKS - 1)
            events += self._store(request, request.prompt)
            self._put(request)
        return events

    def _put(self, request):
        (self._running if request.blocks_to_generate else self.finished).append(request)

    def _tokens(self, blocks):
        start = self._chance.randrange(len(_TEXT) - blocks * BLOCK_SIZE)
        return [self._chance.randrange(_VOCABULARY), *_TEXT[start : start + blocks * BLOCK_SIZE - 1]]

    def _store(self, request, token_ids):
        count, events = len(token_ids) // BLOCK_SIZE, []
        self.cached_blocks += count
        while self.cached_blocks > self._capacity and self.finished:
            self.cached_blocks -= 1
            events.append({"type": "BlockRemoved", "block_hashes": [self.finished[0].hashes.pop()], **_PLACE})
            if not self.finished[0].hashes:
                self.evicted.append(self.finished.popleft())
        hashes = [self._chance.getrandbits(64) for _ in range(count)]
        chain = {"block_hashes": hashes, "parent_block_hash": request.hashes[-1] if request.hashes else None}
        request.hashes += hashes
        content = {"token_ids": token_ids, "extra_keys": [None] * count}
        return [*events, {"type": "BlockStored", **chain, **content, **_LAYOUT, **_PLACE}]
