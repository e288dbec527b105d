"""Delivers one rank's event batches to its sink, each once and in order, or else resets the sink.

A gap is filled from the engine's replay buffer, or else from the archive in Redis. If both fail, the rank's
blocks are cleared.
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

Batch = tuple[int, bytes]
"""A sequence number and a payload."""
Replay = Callable[[int], AsyncGenerator[Batch]]
KnownBatch = tuple[int, int]
"""The sequence number and digest of a batch that is known to come from the engine's current incarnation."""


class EventSink(Protocol):
    """`apply` and `reset` return short steps, which the caller must iterate to the end."""

    dialect: EventDialect

    def link_changed(self, is_linked: bool) -> None: ...

    def apply(self, events: list[Event], now: float, late_s: float) -> Iterator[None]:
        """`late_s` is how long ago the engine sent them, and infinite if we cannot tell."""

    def reset(self, new_incarnation: bool) -> Iterator[None]: ...


class Archive(Protocol):
    """A copy of the sink that outlives this process. The stream holds its lock during each call."""

    def batches_applied(self, batches: list[KnownBatch]) -> None:
        """They were applied as one, so the sink was never in the state between two of them."""

    def cleared(self, reason: ResetReason) -> None: ...

    async def recover(self, needed: int | None, known_batch: KnownBatch | None) -> bool:
        """Bring the sink and the stream to batch `needed` or beyond, or as far as possible if it is None."""


@dataclass
class StreamStatus:
    linked: bool = False
    unlinked_since: float = field(default_factory=time.monotonic)
    joined: bool = False
    """The link has been up at least once, and the engine's history has been read."""
    bound: bool = False
    """We bind the socket, and the engine connects to it."""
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
        detector = self.restart_detector
        is_unsettled = self._repairs or self.resync_wanted or detector.pending_reset or detector.is_unverified
        return self.status.linked and self.status.joined and not is_unsettled

    async def join(self) -> None:
        """The publisher has connected: read the batches that we missed."""
        with self._repairing():
            if self.archive and self.sequence.last is None:
                await self.archive.recover(None, None)
            await self.catch_up()
        self.status.joined = True

    async def receive(self, batches: list[Batch]) -> None:
        """Take live batches."""
        while batches:
            order, taken = self.sequence.classify(*batches[0]), 0
            if order is not BatchOrder.DUPLICATE:
                self.sequence.was_restored = False
                if not (order is BatchOrder.NEXT and (taken := await self._apply(batches))):
                    with self._repairing():
                        await self._repair(order, *batches[0])
            batches = batches[taken or 1 :]

    @contextmanager
    def _repairing(self) -> Iterator[None]:
        self._repairs += 1
        try:
            yield
        finally:
            self._repairs -= 1

    async def _repair(self, order: BatchOrder, seq: int, payload: bytes) -> None:
        """Handle a batch that is out of order or corrupt. Replay may have an intact copy of a corrupt one."""
        if order is BatchOrder.NEW_INCARNATION:
            await self.reset(ResetReason.RESTART)
        had_history, incidents = self.sequence.last is not None, self._gaps_and_resets()
        if order is not BatchOrder.NEW_INCARNATION or seq > 0:
            await self.catch_up()
        if self.sequence.classify(seq, payload) is BatchOrder.AFTER_GAP:
            await self._bridge_gap(seq, payload)
        if self.sequence.last is None or self.sequence.last < seq:
            await self._apply_or_skip(seq, payload)
        if had_history and incidents == self._gaps_and_resets():
            self.status.gaps[GapOutcome.FILLED] += 1

    def _gaps_and_resets(self) -> int:
        return self.status.resets.total() + self.status.gaps.total()

    async def _bridge_gap(self, seq: int, payload: bytes) -> None:
        """Replay cannot supply the batches before this one, so reload the rank or clear it."""
        had_history = self.sequence.last is not None
        if self.archive and await self.archive.recover(seq - 1, (seq, digest_of(payload))):
            if had_history:
                self.status.gaps[GapOutcome.RELOADED] += 1
        elif had_history:
            # The lost batches may have held removals, so no block indexed before them can be trusted.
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
        """True when caught up. Replay starts at our last batch: if that is unchanged, so is the engine."""
        first = True
        async with aclosing(replay(self.sequence.last or 0)) as batches:
            async for seq, payload in batches:
                if self.sequence.classify(seq, payload) is BatchOrder.AFTER_GAP:
                    if not first:
                        return False
                    await self._bridge_gap(seq, payload)
                first = False
                order = self.sequence.classify(seq, payload)
                if order is BatchOrder.NEW_INCARNATION:
                    await self.reset(ResetReason.RESTART)
                    return False
                if order is BatchOrder.DUPLICATE:
                    self.restart_detector.mark_verified()
                else:
                    self.status.replayed_batches += 1
                    await self._apply_or_skip(seq, payload, is_live=False)
                await self._slicer.pause()
        if first and self.restart_detector.is_unverified:
            await self.reset(ResetReason.RESTART)  # The engine has not reached our last number.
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

    async def _apply(self, batches: list[Batch], is_live: bool = True) -> int:
        """Apply the leading batches as one, up to any that is out of order, corrupt or too large.

        Returns how many those were.
        """
        events: list[Event] = []
        applied: list[KnownBatch] = []
        for expected, (seq, payload) in enumerate(batches, batches[0][0]):
            if seq != expected or len(payload) > self._max_batch_bytes:
                break
            try:
                events += decode_batch(payload, self._sink.dialect, self.status.skipped)
            except CorruptBatchError:
                break
            applied.append((seq, digest_of(payload)))
        if not applied:
            return 0
        now, payload = time.monotonic(), batches[len(applied) - 1][1]
        if is_live:
            self.sequence.event_clock.note_live(payload, now)
        late_s = 0.0 if is_live else self.sequence.event_clock.late_s(payload, now)
        await self._slicer.run(self._sink.apply(events, now, late_s))
        for seq, digest in applied:
            self.sequence.advance(seq, digest)
        self.restart_detector.batch_applied(now)
        self.status.batches += len(applied)
        if self.archive:
            self.archive.batches_applied(applied)
        return len(applied)

    async def _apply_or_skip(self, seq: int, payload: bytes, is_live: bool = True) -> None:
        if await self._apply([(seq, payload)], is_live):
            return
        self.status.skipped[
            SkipReason.OVERSIZED_BATCH if len(payload) > self._max_batch_bytes else SkipReason.CORRUPT_BATCH
        ] += 1
        if self.archive and await self.archive.recover(seq, None):
            self.status.gaps[GapOutcome.RELOADED] += 1
            return
        # Keep the sequence tracker. Without it, a batch that arrives twice would look like a restart.
        sequence = self.sequence
        await self.reset(ResetReason.CORRUPT_BATCH)
        self.sequence = sequence
        sequence.advance(seq, digest_of(payload))
        sequence.since = seq + 1

    async def reset(self, reason: ResetReason) -> None:
        self.status.resets[reason] += 1
        if self.status.resets[reason].bit_count() == 1:  # At powers of two, so as not to flood the log.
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
