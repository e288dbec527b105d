"""Carries the replicas' messages over one short Redis stream. A stream needs no channel rights in an ACL."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

import msgspec

from kvrouter.events.time_slicer import wait_at_most
from kvrouter.state.reasons import StoreProblem
from kvrouter.state.redis.bookings import Bookings, BusMessage
from kvrouter.state.redis.context import Hint, StoreContext
from kvrouter.state.redis.link import RedisLink, StoreError, StoreFullError
from kvrouter.state.redis.records import RecordError, decode_record, encode_record

# A call to Redis costs far more than a booking in it, so the sender and the reader each rest after one. News
# after a quiet moment goes at once.
_GATHER_S = 0.004
# Everybody reads every message, so the many members of a large fleet each send less often.
_MAX_MESSAGES_PER_S = 2000
_MESSAGES_PER_READ = 32
_PROGRESS_EVERY_S = 0.1
_HEARTBEAT_S = 1.0
_ECHO_TIMEOUT_S = 3.0
# A heartbeat may be sent this late, or take this long to come back, before the bus counts as slow.
_SLOW_AFTER_S = 0.75
_MAX_TIMED_MESSAGES = 1024
_RETRY_S = 0.25
# A full Redis lets a script go on writing once it has begun with a command that frees memory. Bookings
# matter more than any rank's copy, so they then trim the stream first. The script returns 1 if it did.
_SEND = """
if redis.call('TYPE', KEYS[1]).ok ~= 'stream' then redis.call('DEL', KEYS[1]) end
local is_refused = type(redis.pcall('XADD', KEYS[1], 'MAXLEN', '~', 1000, '*', 'm', ARGV[1])) == 'table'
if is_refused then
  redis.call('XTRIM', KEYS[1], 'MAXLEN', 100)
  redis.call('XADD', KEYS[1], '*', 'm', ARGV[1])
end
redis.call('PEXPIRE', KEYS[1], 60000)
return is_refused
"""
_DECODER = msgspec.msgpack.Decoder(BusMessage)


class Bus:
    def __init__(
        self,
        context: StoreContext,
        reader: RedisLink,
        bookings: Bookings,
        on_hint: Callable[[Hint], None],
        gather_hints: Callable[[], None],
    ) -> None:
        """`reader` is a link of its own, since XREAD blocks it. `gather_hints` is called every 0.1 s."""
        self.has_announced = False
        """Our first message has come back, so the others have had it too."""
        self._context = context
        self._reader = reader
        self._bookings = bookings
        self._on_hint = on_hint
        self._gather_hints = gather_hints
        self._key = context.bus_key
        self._wake = asyncio.Event()
        self._sent_at = 0.0
        self._under_way: deque[tuple[int, float]] = deque(maxlen=_MAX_TIMED_MESSAGES)
        """Our messages that have not come back, each with its number and the time of its sending."""
        self._read_up_to = -math.inf
        self._is_sending_refused = self._is_reading_refused = False

    @property
    def is_down(self) -> bool:
        is_refused = self._is_sending_refused or self._is_reading_refused
        return is_refused or any(link.error_at(self._key) for link in (self._context.link, self._reader))

    @property
    def is_current(self) -> bool:
        """What we read now is recent. Clocks differ, but it follows a message of ours, whose age we know."""
        return time.monotonic() < self._read_up_to + _HEARTBEAT_S + _SLOW_AFTER_S

    def wake_if_pending(self) -> None:
        if self._bookings.has_news:
            self._wake.set()

    async def send(self, is_leaving: bool = False) -> None:
        self._sent_at = time.monotonic()
        try:
            message = self._bookings.next_message(self._sent_at, is_leaving)
            self._under_way.append((message.number, self._sent_at))
            if await self._context.link.call("EVAL", _SEND, 1, self._key, encode_record(message, "bookings")):
                self._context.note_memory_shortage(StoreProblem.OUT_OF_MEMORY)
            self._is_sending_refused = False
        except StoreError as error:
            self._is_sending_refused = not (isinstance(error, StoreFullError) or self._context.link.error)
            self._context.failed(error)  # The others will see the gap.

    async def keep_sending(self) -> None:
        bookings, progress_at = self._bookings, 0.0
        while True:
            await wait_at_most(self._wake, _PROGRESS_EVERY_S)
            self._wake.clear()
            now = time.monotonic()
            if now >= progress_at:
                progress_at = now + _PROGRESS_EVERY_S
                bookings.expire_peers(now)
                bookings.note_progress()
                self._gather_hints()
            if bookings.has_news or now > self._sent_at + _HEARTBEAT_S:
                await self.send()
                await asyncio.sleep(max(_GATHER_S, (len(bookings.peers) + 1) / _MAX_MESSAGES_PER_S))
                self.wake_if_pending()

    async def keep_reading(self) -> None:
        while True:
            try:
                await self._read()
            except StoreError as error:
                if self._reader.error is None:
                    self._is_reading_refused = True
                    self._context.failed(error)
            await asyncio.sleep(_RETRY_S)

    async def _read(self) -> None:
        """Returns if our own heartbeat stops coming back, as when a new server's ids are lower."""
        await self._reader.check_primary()
        newest = await self._reader.call("XREVRANGE", self._key, "+", "-", "COUNT", 1)
        position = newest[0][0] if newest else b"0-0"
        self._bookings.wants_resend = True
        self.wake_if_pending()
        echoed_at = time.monotonic()
        while time.monotonic() < echoed_at + _ECHO_TIMEOUT_S:
            reply = await self._reader.call(
                "XREAD", "COUNT", _MESSAGES_PER_READ, "BLOCK", 500, "STREAMS", self._key, position
            )
            entries, self._is_reading_refused = reply[0][1] if reply else (), False
            for position, fields in entries:  # noqa: B007 - the last one is kept
                if self._take(fields[-1]):
                    echoed_at, self.has_announced = time.monotonic(), True
                await self._context.slicer.pause()
            self.wake_if_pending()
            if 0 < len(entries) < _MESSAGES_PER_READ:
                await asyncio.sleep(_GATHER_S)

    def _take(self, record: bytes) -> bool:
        """Apply one message. True if it was our own."""
        try:
            message = decode_record(record, "bookings", _DECODER)
        except RecordError as error:
            self._context.report(error.problem)
            return False
        self._bookings.receive(message, time.monotonic())
        if message.replica == self._context.replica:
            while self._under_way and self._under_way[0][0] <= message.number:
                self._read_up_to = self._under_way.popleft()[1]
            return True
        if not (message.is_leaving or message.replica in self._bookings.peers):
            self._context.report(StoreProblem.TOO_MANY_REPLICAS)
        for hint in message.hints:
            self._on_hint(hint)
        return False
