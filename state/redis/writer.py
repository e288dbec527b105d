"""Writes a rank's checkpoints and changes to Redis in the background, while this replica holds its lease."""

import secrets
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from kvrouter.events.stream import KnownBatch, OrderedStream
from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.state.rank import RankState
from kvrouter.state.redis.archive import Head, LeaseLostError, RankArchive, entry_place, part_place
from kvrouter.state.redis.checkpoint import dump
from kvrouter.state.redis.records import encode_record

_STORED_DIGESTS = 1024
_ENTRY_BYTES = 30_000
_MAX_PENDING_BYTES = 32 * 2**20
# A checkpoint takes about 18 bytes a block. A new one is due when it and its changes together pass this.
_BYTES_PER_BLOCK = 32
_LEAST_CHANGE_BYTES = 64 * 1024
_LEAST_CHANGE_SHARE = 0.3
_ENTRY_OVERHEAD_BYTES = 40
_MAX_ENTRIES = 10_000

_encode = msgspec.msgpack.Encoder().encode


class _Packed(NamedTuple):
    """Batches that were applied as one. The last has all their changes, so they go into one entry."""

    last: KnownBatch
    batches: list[Raw]
    size: int


class RankWriter:
    def __init__(
        self,
        archive: RankArchive,
        state: RankState,
        stream: OrderedStream,
        slicer: TimeSlicer,
        identity: Callable[[], str],
    ) -> None:
        self.head: Head | None = None
        """The stored copy that the journal continues. None if a checkpoint has to come first."""
        self.checkpoints = 0
        self.last_generation: str | None = None
        self._archive = archive
        self._state = state
        self._stream = stream
        self._slicer = slicer
        self._identity = identity
        self._pending: deque[_Packed] = deque()
        self._pending_bytes = 0

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def is_due_for_checkpoint(self) -> bool:
        head = self.head
        if head is None or head.identity != self._identity() or head.entries >= _MAX_ENTRIES:
            return True
        changes = head.entry_bytes + head.entries * _ENTRY_OVERHEAD_BYTES
        is_worth_it = changes > max(_LEAST_CHANGE_BYTES, _LEAST_CHANGE_SHARE * head.part_bytes)
        return is_worth_it and head.part_bytes + changes > _BYTES_PER_BLOCK * len(self._state.index.blocks)

    def batches_applied(self, batches: list[KnownBatch]) -> None:
        if (journal := self._state.index.journal) is not None:
            packed = [Raw(_encode((*each, journal if each is batches[-1] else ()))) for each in batches]
            journal.clear()
            self._pending.append(_Packed(batches[-1], packed, size := sum(map(len, packed))))
            self._pending_bytes += size
            if self._pending_bytes > _MAX_PENDING_BYTES:
                self.stop()

    def stop(self) -> None:
        """The stored copy cannot be continued from here."""
        self.head = self._state.index.journal = None
        self._pending.clear()
        self._pending_bytes = 0

    async def flush(self) -> None:
        """Write the batches that are pending now, and the engine's start time once that is known."""
        goal = self._pending[-1].last[0] if self._pending else -1
        while (old := self.head) is not None:
            new = replace(old, start_time=self._stream.restart_detector.start_time or old.start_time)
            entry = None
            if self._pending and self._pending[0].last[0] <= goal:
                new, entry = self._next_entry(new)
            if new == old:
                return
            await self._archive.extend(old, new, entry)
            if self.head is old:
                self.head = new

    def _next_entry(self, head: Head) -> tuple[Head, bytes]:
        batches: list[Raw] = []
        size = 0
        while self._pending and (not batches or size + self._pending[0].size <= _ENTRY_BYTES):
            packed = self._pending.popleft()
            batches += packed.batches
            size += packed.size
        seq, digest = packed.last
        self._pending_bytes -= size
        entry = encode_record(batches, entry_place(head.generation, head.entries + 1))
        since, entry_bytes = self._stream.sequence.since, head.entry_bytes + len(entry)
        return replace(
            head, seq=seq, digest=digest, since=since, entries=head.entries + 1, entry_bytes=entry_bytes
        ), entry

    async def checkpoint(self) -> None:
        """Events wait only while the parts are packed, never for Redis."""
        stream, state = self._stream, self._state
        generation, parts = secrets.token_hex(8), list[bytes]()
        async with self._archive.renewing_lease(), stream.lock:
            if self._archive.lease_id is None or not stream.is_settled:
                raise LeaseLostError
            sequence, identity, start_time = (
                stream.sequence,
                self._identity(),
                stream.restart_detector.start_time,
            )
            digests = sequence.digests[-_STORED_DIGESTS:].tolist()
            self.stop()
            state.index.is_being_copied = True
            try:
                for part in dump(state, sequence.last, digests):
                    if part:
                        parts.append(encode_record(part, part_place(generation, len(parts))))
                    await self._slicer.pause()
            finally:
                state.index.is_being_copied = False
            last = (sequence.last, digests[-1] if digests else None, sequence.since)
            head = Head(generation, identity, start_time, *last, len(parts), sum(map(len, parts)))
            journal = state.index.journal = []
        await self._archive.replace(head, parts)
        self.checkpoints, self.last_generation = self.checkpoints + 1, generation
        if state.index.journal is journal:
            self.head = head
