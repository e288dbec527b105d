"""Checks each batch's sequence number for gaps, duplicates and engine restarts."""

from array import array
from collections.abc import Iterable
from enum import Enum, auto

from xxhash import xxh32_intdigest

from kvrouter.events.event_clock import EventClock

# More than the engines' replay buffer, so that any batch which arrives twice is recognised.
_REMEMBERED_BATCHES = 12_000


class BatchOrder(Enum):
    NEXT = auto()
    DUPLICATE = auto()
    AFTER_GAP = auto()
    NEW_INCARNATION = auto()


def digest_of(payload: bytes) -> int:
    """A payload holds a timestamp, so two incarnations of an engine never send the same one."""
    return xxh32_intdigest(payload)


class SequenceTracker:
    """Engines send no boot id. A restart shows as a known sequence number with a different payload."""

    def __init__(
        self, last: int | None = None, since: int | None = None, digests: Iterable[int] = ()
    ) -> None:
        self.last = last
        self.since = since
        """No batch has been missed from this one on. 0 means that we have the whole history."""
        self.digests = array("I", digests)
        """The digests of the most recent batches, ending with that of `last`."""
        self.was_restored = last is not None
        """After a restore, the socket may still hold batches that are older than all of `digests`."""
        self.event_clock = EventClock()

    def digest_at(self, seq: int) -> int | None:
        age = 0 if self.last is None else self.last + 1 - seq
        return self.digests[-age] if 0 < age <= len(self.digests) else None

    def classify(self, seq: int, payload: bytes) -> BatchOrder:
        expected = 0 if self.last is None else self.last + 1
        if seq >= expected:
            return BatchOrder.NEXT if seq == expected else BatchOrder.AFTER_GAP
        known = self.digest_at(seq)
        is_duplicate = self.was_restored if known is None else known == digest_of(payload)
        return BatchOrder.DUPLICATE if is_duplicate else BatchOrder.NEW_INCARNATION

    def advance(self, seq: int, digest: int) -> None:
        if self.last != seq - 1:
            self.since = seq
            del self.digests[:]
        self.last = seq
        self.digests.append(digest)
        if len(self.digests) > _REMEMBERED_BATCHES + 1000:
            del self.digests[:-_REMEMBERED_BATCHES]
