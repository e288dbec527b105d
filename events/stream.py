"""One rank's batches: each reaches the sink once and in order, or the sink is reset.

A gap is filled from the engine's replay, else from the archive. Only then is the rank cleared.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from kvrouter.events.dialect import EventDialect
from kvrouter.events.reasons import GapOutcome, ResetReason, SkipReason
from kvrouter.events.replay import ReplayError
from kvrouter.events.restart_detector import RestartDetector
from kvrouter.events.sequence import BatchOrder, SequenceTracker, digest_of
from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import Event
from kvrouter.events.wire import CorruptBatchError, decode_batch

log = logging.getLogger(__name__)

_REPLAY_ROUNDS = 16

Replay = Callable[[int], AsyncGenerator[tuple[int, bytes]]]
Witness = tuple[int, int]
"""The number and digest of a batch that the engine has sent in its present life."""


class EventSink(Protocol):
    """Both methods work in short steps, and are done when their result has been iterated."""

    dialect: EventDialect

    def link_changed(self, is_linked: bool) -> None: ...

    def apply(self, events: list[Event], now: float, late_s: float) -> Iterator[None]:
        """`late_s` is how long ago the engine sent them, and infinite if we cannot tell."""

    def reset(self, new_incarnation: bool) -> Iterator[None]: ...


class Archive(Protocol):
    """A copy of the sink that outlives this process. The stream holds its lock during each call."""

    def batch_applied(self, seq: int, digest: int) -> None: ...

    def cleared(self, reason: ResetReason) -> None: ...

    async def recover(self, needed: int | None, witness: Witness | None) -> bool:
        """Bring the sink and the stream to batch `needed` or beyond, or as far as possible if it is None."""


@dataclass
class StreamStatus:
    linked: bool = False
    unlinked_since: float = field(default_factory=time.monotonic)
    joined: bool = False
    """It has linked once, and read what history there was."""
    bound: bool = False
    batches: int = 0
    replayed_batches: int = 0
    gaps: Counter[GapOutcome] = field(default_factory=Counter)
    resets: Counter[ResetReason] = field(default_factory=Counter)
    skipped: Counter[SkipReason] = field(default_factory=Counter)
    socket_error: str | None = None
    replay_error: str | None = None


class OrderedStream:
    def __init__(
        self, name: str, sink: EventSink, replay: Replay | None, slicer: TimeSlicer, max_batch_bytes: int
    ) -> None:
        self.status = StreamStatus()
        self.sequence = SequenceTracker()
        self.restart_detector = RestartDetector()
        self.lock = asyncio.Lock()
        """Held by whoever changes the sink or copies it."""
        self.archive: Archive | None = None
        self.resync_wanted = False
        self._name = name
        self._sink = sink
        self._replay = replay
        self._slicer = slicer
        self._max_batch_bytes = max_batch_bytes
        self._repairs = 0

    @property
    def is_settled(self) -> bool:
        """Nothing suggests that the sink is about to be cleared or caught up."""
        life = self.restart_detector
        unsettled = self._repairs or self.resync_wanted or life.verdict or life.in_doubt
        return self.status.linked and self.status.joined and not unsettled

    async def join(self) -> None:
        """The publisher has linked: read what we have missed."""
        with self._repairing():
            if self.archive and self.sequence.last is None:
                await self.archive.recover(None, None)
            await self.catch_up()
        self.status.joined = True

    async def receive(self, seq: int, payload: bytes) -> None:
        """Take a live batch."""
        arrival = self.sequence.classify(seq, payload)
        if arrival is BatchOrder.DUPLICATE:
            return
        self.sequence.is_ahead_of_feed = False
        if arrival is BatchOrder.NEXT and await self._apply(seq, payload):
            return
        with self._repairing():
            await self._repair(arrival, seq, payload)

    @contextmanager
    def _repairing(self) -> Iterator[None]:
        self._repairs += 1
        try:
            yield
        finally:
            self._repairs -= 1

    async def _repair(self, arrival: BatchOrder, seq: int, payload: bytes) -> None:
        """The batch is out of place or corrupt. In the second case, the engine's own copy may be sound."""
        if arrival is BatchOrder.NEW_INCARNATION:
            await self.reset(ResetReason.RESTART)
        had_history, mishaps = self.sequence.last is not None, self._mishaps()
        if arrival is not BatchOrder.NEW_INCARNATION or seq > 0:
            await self.catch_up()
        if self.sequence.classify(seq, payload) is BatchOrder.AFTER_GAP:
            await self._bridge_gap(seq, payload)
        if self.sequence.last is None or self.sequence.last < seq:
            await self._apply_or_pass_over(seq, payload)
        if had_history and mishaps == self._mishaps():
            self.status.gaps[GapOutcome.FILLED] += 1

    def _mishaps(self) -> int:
        return self.status.resets.total() + self.status.gaps.total()

    async def _bridge_gap(self, seq: int, payload: bytes) -> None:
        """The batches before this one are beyond replay."""
        had_history = self.sequence.last is not None
        if self.archive and await self.archive.recover(seq - 1, (seq, digest_of(payload))):
            if had_history:
                self.status.gaps[GapOutcome.RELOADED] += 1
        elif had_history:
            # They may have held removals, so nothing indexed before them can be trusted.
            self.status.gaps[GapOutcome.LOST] += 1
            await self.reset(ResetReason.GAP)

    async def catch_up(self) -> None:
        if self._replay is None:
            return
        for _ in range(_REPLAY_ROUNDS):
            replayed = self.status.replayed_batches
            try:
                finished = await self._replay_round(self._replay)
            except ReplayError as error:
                self.status.replay_error = str(error)
                # A long replay can lose its tail, so ask again for as long as that makes progress.
                finished = replayed == self.status.replayed_batches
            else:
                self.status.replay_error = None
            if finished:
                return

    async def _replay_round(self, replay: Replay) -> bool:
        """Ask from the last batch that we have: getting it back unchanged proves the same life."""
        first = True
        async with aclosing(replay(self.sequence.last or 0)) as batches:
            async for seq, payload in batches:
                if self.sequence.classify(seq, payload) is BatchOrder.AFTER_GAP:
                    if not first:
                        return False
                    await self._bridge_gap(seq, payload)
                first = False
                arrival = self.sequence.classify(seq, payload)
                if arrival is BatchOrder.NEW_INCARNATION:
                    await self.reset(ResetReason.RESTART)
                    return False
                if arrival is BatchOrder.DUPLICATE:
                    self.restart_detector.proven()
                else:
                    self.status.replayed_batches += 1
                    await self._apply_or_pass_over(seq, payload, is_live=False)
                await self._slicer.pause()
        if first and self.restart_detector.in_doubt:
            await self.reset(ResetReason.RESTART)  # It has not even reached our last number.
            return False
        return True

    async def replay_agrees(self, seq: int, digest: int) -> bool | None:
        """Whether the engine's batch of this number has this digest. None if replay cannot tell."""
        if self._replay is None:
            return None
        try:
            async with aclosing(self._replay(seq)) as batches:
                async for number, payload in batches:
                    return digest_of(payload) == digest if number == seq else None
        except ReplayError:
            return None
        return False

    async def _apply(self, seq: int, payload: bytes, is_live: bool = True) -> bool:
        """False if the batch is corrupt or too large. It then has had no effect."""
        if len(payload) > self._max_batch_bytes:
            return False
        try:
            events = decode_batch(payload, self._sink.dialect, self.status.skipped)
        except CorruptBatchError:
            return False
        now, digest = time.monotonic(), digest_of(payload)
        if is_live:
            self.sequence.event_clock.note_live(payload, now)
        late_s = 0.0 if is_live else self.sequence.event_clock.late_s(payload, now)
        await self._slicer.run(self._sink.apply(events, now, late_s))
        self.sequence.advance(seq, digest)
        self.restart_detector.batch_applied(now)
        self.status.batches += 1
        if self.archive:
            self.archive.batch_applied(seq, digest)
        return True

    async def _apply_or_pass_over(self, seq: int, payload: bytes, is_live: bool = True) -> None:
        if await self._apply(seq, payload, is_live):
            return
        self.status.skipped[
            SkipReason.OVERSIZED_BATCH if len(payload) > self._max_batch_bytes else SkipReason.CORRUPT_BATCH
        ] += 1
        if self.archive and await self.archive.recover(seq, None):
            self.status.gaps[GapOutcome.RELOADED] += 1
            return
        # The numbers still hold. Without them, batches that are queued twice would look like a restart.
        sequence = self.sequence
        await self.reset(ResetReason.CORRUPT_BATCH)
        self.sequence = sequence
        sequence.advance(seq, digest_of(payload))
        sequence.since = seq + 1

    async def reset(self, reason: ResetReason) -> None:
        self.status.resets[reason] += 1
        if self.status.resets[reason].bit_count() == 1:  # Ever more rarely, so a bad feed cannot flood.
            extra = {"endpoint": self._name, "reason": reason, "times": self.status.resets[reason]}
            log.warning("cleared a rank's blocks", extra=extra)
        self.sequence = SequenceTracker()
        self.restart_detector.cleared()
        if reason == ResetReason.RESTART:
            self.restart_detector.may_have_changed(time.monotonic())
        if self.archive:
            self.archive.cleared(reason)
        await self._slicer.run(
            self._sink.reset(new_incarnation=reason in (ResetReason.RESTART, ResetReason.LINK_LOST))
        )
