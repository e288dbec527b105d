"""Keeps one rank's event socket open, and feeds its stream."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial

import zmq

from kvrouter.events.reasons import ResetReason, SkipReason
from kvrouter.events.replay import replay
from kvrouter.events.sockets import (
    DEFAULT_FRAME_BYTES,
    DEFAULT_HEARTBEAT,
    Attach,
    Context,
    EventSource,
    Heartbeat,
    LiveFeed,
)
from kvrouter.events.stream import Batch, EventSink, OrderedStream
from kvrouter.events.time_slicer import TimeSlicer

log = logging.getLogger(__name__)

_RETRY_S = 1.0
# If the last batch before an idle period is lost, no later one shows the gap. So we then ask for replay.
_IDLE_S = 2.0
# Live batches wait while replay is asked, so a failing replay socket is retried less often.
_REPLAY_RETRY_S = 10.0
# Batches that wait together are applied as one, which costs less. They are decoded without a pause.
_BATCHES_PER_STEP = 32
_BYTES_PER_STEP = 128 * 1024


class Subscriber:
    def __init__(
        self,
        context: Context,
        slicer: TimeSlicer,
        source: EventSource,
        sink: EventSink,
        ask_for_probe: Callable[[], None],
        max_batch_bytes: int = DEFAULT_FRAME_BYTES,
        replay_timeout_s: float = 2.0,
        heartbeat: Heartbeat = DEFAULT_HEARTBEAT,
    ) -> None:
        self.source = source
        replayer = partial(replay, context, source.replay, replay_timeout_s) if source.replay else None
        self.stream = OrderedStream(source.endpoint, sink, replayer, slicer, max_batch_bytes)
        self.status = self.stream.status
        self._context = context
        self._heartbeat = heartbeat
        self._slicer = slicer
        self._sink = sink
        self._ask_for_probe = ask_for_probe
        self._wake = asyncio.Event()
        self._replay_due_at: float | None = None
        self._bind_again = False
        self._reconnect_at: float | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def resync(self) -> None:
        """Forget the rank's blocks and read whatever the engine can replay."""
        self.stream.resync_wanted = True
        self._wake.set()

    def engine_answered(self, start_time: float | None, asked_at: float) -> None:
        self.stream.restart_detector.probed(start_time, asked_at, self.status.linked, self._can_replay)
        # In a rolling restart, the old router may have held the address that the engine connects to.
        never_linked = not (self.status.joined or self.status.linked or self.status.bound)
        is_overdue = asked_at > self.status.unlinked_since + _RETRY_S
        self._bind_again = never_linked and is_overdue and self.source.attach is Attach.EITHER
        if self._bind_again or self.stream.restart_detector.pending_reset:
            self._wake.set()

    @property
    def _can_replay(self) -> bool:
        return self.source.replay is not None and self.status.replay_error is None

    async def run(self) -> None:
        """Follow the stream until cancelled."""
        feed = LiveFeed(self._context, self._wake, self._slicer.poll_ticker, self._heartbeat)
        try:
            await self._attach(feed)
            while True:
                self._wake.clear()
                async with self.stream.lock:
                    is_busy = await self._guarded_step(feed)
                if not is_busy:
                    self._set_alarm()
                    await self._wake.wait()
                await self._slicer.pause()
        finally:
            if self._alarm:
                self._alarm.cancel()
            self._set_linked(False)
            feed.close()

    async def _attach(self, feed: LiveFeed) -> None:
        while True:
            try:
                await feed.attach(self.source)
            except (zmq.ZMQError, OSError) as error:
                self.status.socket_error = str(error)
                await asyncio.sleep(_RETRY_S)
            else:
                self.status.socket_error, self.status.bound = None, feed.bound
                return

    def _set_alarm(self) -> None:
        """Each batch puts replay off. It is cheaper to wake too early now and then than to move the timer."""
        due_at = self._replay_due_at or self._reconnect_at
        if due_at and due_at < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = due_at
            self._alarm = asyncio.get_running_loop().call_later(due_at - time.monotonic(), self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        self._wake.set()

    async def _guarded_step(self, feed: LiveFeed) -> bool:
        try:
            return await self._step(feed)
        except Exception:
            # A bug of ours must not end the stream, or leave half a batch applied.
            log.exception("applying events failed", extra={"endpoint": self.source.endpoint})
            await self.stream.reset(ResetReason.INTERNAL_ERROR)
            await asyncio.sleep(_RETRY_S)
            return True

    async def _step(self, feed: LiveFeed) -> bool:
        """Do the most urgent piece of work. False if there is no more."""
        stream = self.stream
        if (linked := feed.link_change()) is not None:
            await (self._link_made() if linked else self._link_lost(feed))
        elif stream.resync_wanted:
            stream.resync_wanted = False
            await stream.reset(ResetReason.RESYNC)
            await stream.catch_up()
        elif await self._receive_some(feed):
            pass
        elif stream.restart_detector.pending_reset:
            await stream.reset(stream.restart_detector.pending_reset)
            await stream.catch_up()
        elif self._replay_due_at is not None and self._replay_due_at <= time.monotonic():
            self._replay_due_at = None
            await stream.catch_up()
        elif self._reconnect_at is not None and self._reconnect_at <= time.monotonic():
            self._reconnect_at = None
            feed.reconnect()
        elif self._bind_again:
            self._bind_again = False
            self.status.bound = await feed.bind_instead()
        else:
            return False
        if self.status.replay_error and self.status.linked and self._replay_due_at is None:
            self._replay_due_at = time.monotonic() + _REPLAY_RETRY_S
        return True

    def _set_linked(self, linked: bool) -> None:
        self._bind_again, self._reconnect_at = False, None
        if self.status.linked and not linked:
            self.status.unlinked_since = time.monotonic()
            self._reconnect_at = None if self.status.bound else time.monotonic() + _RETRY_S
        self.status.linked = linked
        self._sink.link_changed(linked)

    async def _link_made(self) -> None:
        self._set_linked(True)
        self.stream.restart_detector.may_have_changed(time.monotonic())
        self._ask_for_probe()
        await self.stream.join()

    async def _link_lost(self, feed: LiveFeed) -> None:
        self._set_linked(False)
        # Apply the old link's batches now. After a restart's reset, they would bring stale blocks back.
        while await self._receive_some(feed):
            await self._slicer.pause()
        self._replay_due_at = None
        self.stream.sequence.was_restored = False
        self.stream.restart_detector.link_lost(time.monotonic())

    async def _receive_some(self, feed: LiveFeed) -> bool:
        """True if more may be waiting."""
        batches: list[Batch] = []
        size = 0
        for _ in range(_BATCHES_PER_STEP):
            if (frames := feed.take()) is None:
                break
            if len(frames) != 3 or len(frames[1]) != 8:
                self.status.skipped[SkipReason.MALFORMED_FRAMES] += 1
                continue
            batches.append((int.from_bytes(frames[1]), frames[2]))
            if (size := size + len(frames[2])) > _BYTES_PER_STEP:
                break
        self._slicer.poll_ticker.batches += len(batches)
        await self.stream.receive(batches)
        if batches and self.source.replay:
            self._replay_due_at = time.monotonic() + (_IDLE_S if self._can_replay else _REPLAY_RETRY_S)
        return frames is not None
