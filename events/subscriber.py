"""Follows one rank's events: each batch reaches the sink once and in order, or the sink is reset."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Protocol

import zmq

from events.replay import ReplayError, replay
from events.sequence import Arrival, LifeWatch, SequenceTracker
from events.sockets import Context, EventSource, LiveFeed
from events.types import EngineKind, Event
from events.wire import CorruptBatchError, decode_batch

log = logging.getLogger(__name__)

_TIME_SLICE_S = 0.002
_ATTACH_RETRY_S = 1.0
_REPLAY_ROUNDS = 16
# If the last batch before a lull is dropped, no later one shows the gap. So ask once after each lull.
_LULL_S = 2.0


class EventSink(Protocol):
    """Both methods work in short steps, and are done when their result has been iterated."""

    hears_events: bool

    def apply(self, events: list[Event], now: float) -> Iterator[None]: ...

    def reset(self, new_life: bool) -> Iterator[None]: ...


@dataclass
class StreamStatus:
    linked: bool = False
    unlinked_since: float = field(default_factory=time.monotonic)
    joined: bool = False
    """It has linked once, and read what history there was."""
    bound: bool = False
    batches: int = 0
    replayed_batches: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    """By outcome: `filled` or `lost`."""
    resets: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    socket_error: str | None = None
    replay_error: str | None = None


class Subscriber:
    def __init__(
        self,
        context: Context,
        source: EventSource,
        engine: EngineKind,
        sink: EventSink,
        replay_patience_s: float = 2.0,
    ) -> None:
        self.source = source
        self.status = StreamStatus()
        self.sequence = SequenceTracker()
        self._context = context
        self._engine = engine
        self._sink = sink
        self._replay_patience_s = replay_patience_s
        self._life = LifeWatch()
        self._wake = asyncio.Event()
        self._resync_wanted = False
        self._replay_due_at: float | None = None
        self._slice_ends_at = 0.0

    def resync(self) -> None:
        """Forget the rank's blocks and read whatever the engine can replay."""
        self._resync_wanted = True
        self._wake.set()

    def engine_answered(self, start_time: float | None, asked_at: float) -> None:
        can_replay = self.source.replay is not None and self.status.replay_error is None
        self._life.probed(start_time, asked_at, self.status.linked, can_replay)
        self._wake.set()

    async def run(self) -> None:
        """Follow the stream until cancelled."""
        feed = LiveFeed(self._context, self._wake)
        try:
            await self._attach(feed)
            while True:
                try:
                    await self._step(feed)
                except Exception:
                    # A fault of ours must not end the stream, nor leave half a batch trusted.
                    log.exception("applying events failed", extra={"endpoint": self.source.endpoint})
                    await self._reset("internal_error")
                    await asyncio.sleep(_ATTACH_RETRY_S)
        finally:
            self._set_linked(False)
            feed.close()

    async def _attach(self, feed: LiveFeed) -> None:
        while True:
            try:
                await feed.attach(self.source)
            except (zmq.ZMQError, OSError) as error:
                self.status.socket_error = str(error)
                await asyncio.sleep(_ATTACH_RETRY_S)
            else:
                self.status.socket_error, self.status.bound = None, feed.bound
                return

    async def _step(self, feed: LiveFeed) -> None:
        self._wake.clear()
        if (linked := feed.link_change()) is not None:
            await self._link_changed(feed, linked)
        elif self._resync_wanted:
            self._resync_wanted = False
            await self._reset("resync")
            await self._catch_up()
        elif (frames := feed.take()) is not None:
            await self._receive(frames)
            await self._share_the_loop()
        elif self._life.verdict:
            await self._reset(self._life.verdict)
            await self._catch_up()
        elif self._replay_due_at is None:
            await self._wake.wait()
        elif (delay := self._replay_due_at - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._wake.wait()
        else:
            await self._catch_up()

    def _set_linked(self, linked: bool) -> None:
        if self.status.linked and not linked:
            self.status.unlinked_since = time.monotonic()
        self.status.linked = self._sink.hears_events = linked

    async def _link_changed(self, feed: LiveFeed, linked: bool) -> None:
        self._set_linked(linked)
        if linked:
            await self._catch_up()
            self.status.joined = True
            return
        # Finish with the old link's batches now. After a restart they would bring dead blocks back.
        while (frames := feed.take()) is not None:
            await self._receive(frames)
        self._replay_due_at = None
        self._life.link_lost(time.monotonic())

    async def _receive(self, frames: list[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8:
            self.status.skipped["malformed_frames"] += 1
            return
        seq, payload = int.from_bytes(frames[1]), frames[2]
        arrival = self.sequence.classify(seq, payload)
        if arrival is Arrival.NEW_LIFE:
            await self._reset("restart")
            arrival = self.sequence.classify(seq, payload)
        if arrival is Arrival.AFTER_GAP:
            arrival = await self._fill_gap(seq, payload)
        if arrival is not Arrival.DUPLICATE and not await self._apply(seq, payload):
            resets = self.status.resets.total()
            await self._catch_up()  # The engine's own copy may be sound.
            if self.sequence.last is None or self.sequence.last < seq:
                await self._pass_over_corrupt(seq, payload)
            elif resets == self.status.resets.total():
                self.status.gaps["filled"] += 1
        if self.source.replay and self.status.replay_error is None:
            self._replay_due_at = time.monotonic() + _LULL_S

    async def _fill_gap(self, seq: int, payload: bytes) -> Arrival:
        had_history, resets = self.sequence.last is not None, self.status.resets.total()
        await self._catch_up()
        arrival = self.sequence.classify(seq, payload)
        if arrival is Arrival.AFTER_GAP:
            await self._give_up_gap()
        elif arrival is Arrival.NEW_LIFE:
            return Arrival.DUPLICATE  # The replay has moved on to a later life than this batch's.
        elif had_history and resets == self.status.resets.total():
            self.status.gaps["filled"] += 1
        return arrival

    async def _give_up_gap(self) -> None:
        """The missing batches may have held removals, so nothing indexed before them can be trusted."""
        if self.sequence.last is not None:
            self.status.gaps["lost"] += 1
            await self._reset("gap")

    async def _catch_up(self) -> None:
        self._replay_due_at = None
        if self.source.replay is None:
            return
        for _ in range(_REPLAY_ROUNDS):
            replayed = self.status.replayed_batches
            try:
                finished = await self._replay_round(self.source.replay)
            except ReplayError as error:
                self.status.replay_error = str(error)
                # A long replay can lose its tail, so ask again for as long as that makes progress.
                finished = replayed == self.status.replayed_batches
            else:
                self.status.replay_error = None
            if finished:
                return

    async def _replay_round(self, endpoint: str) -> bool:
        """Ask from the last batch that we have: getting it back unchanged proves the same life."""
        first = True
        start = self.sequence.last or 0
        async with aclosing(replay(self._context, endpoint, start, self._replay_patience_s)) as batches:
            async for seq, payload in batches:
                arrival = self.sequence.classify(seq, payload)
                if arrival is Arrival.NEW_LIFE:
                    await self._reset("restart")
                    return False
                if arrival is Arrival.AFTER_GAP:
                    if not first:
                        return False
                    await self._give_up_gap()
                first = False
                if arrival is Arrival.DUPLICATE:
                    self._life.proven()
                    continue
                self.status.replayed_batches += 1
                if not await self._apply(seq, payload):
                    await self._pass_over_corrupt(seq, payload)
                await self._share_the_loop()
        if first and self._life.in_doubt:
            await self._reset("restart")  # It has not even reached our last number.
            return False
        return True

    async def _apply(self, seq: int, payload: bytes) -> bool:
        """False if the batch is corrupt. It then has had no effect."""
        try:
            events = decode_batch(payload, self._engine, self.status.skipped)
        except CorruptBatchError:
            return False
        now = time.monotonic()
        for _ in self._sink.apply(events, now):
            await self._share_the_loop()
        self.sequence.advance(seq, payload)
        self._life.batch_applied(now)
        self.status.batches += 1
        return True

    async def _pass_over_corrupt(self, seq: int, payload: bytes) -> None:
        self.status.skipped["corrupt_batch"] += 1
        await self._reset("corrupt_batch")
        self.sequence.advance(seq, payload)

    async def _reset(self, reason: str) -> None:
        self.status.resets[reason] += 1
        if self.status.resets[reason].bit_count() == 1:  # Ever more rarely, so a bad feed cannot flood.
            extra = {"endpoint": self.source.endpoint, "reason": reason, "times": self.status.resets[reason]}
            log.warning("cleared a rank's blocks", extra=extra)
        self.sequence.forget()
        self._life.cleared()
        for _ in self._sink.reset(new_life=reason == "restart"):
            await self._share_the_loop()

    async def _share_the_loop(self) -> None:
        if time.monotonic() > self._slice_ends_at:
            await asyncio.sleep(0)
            self._slice_ends_at = time.monotonic() + _TIME_SLICE_S
