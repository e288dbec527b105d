"""Where a batch stands in a publisher's stream."""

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
    """A payload holds its time of sending, so no two lives of an engine send the same one."""
    return xxh32_intdigest(payload)


class SequenceTracker:
    """Engines send no boot id. A known number with other bytes is what gives a restart away."""

    def __init__(
        self, last: int | None = None, since: int | None = None, digests: Iterable[int] = ()
    ) -> None:
        self.last = last
        self.since = since
        """No batch has been missed from this one on. At 0, the history is whole."""
        self.digests = array("I", digests)
        """Of the batches up to `last`."""
        self.is_ahead_of_feed = last is not None
        """It was restored, so batches older than those it remembers may still be queued."""
        self.event_clock = EventClock()

    def digest_at(self, seq: int) -> int | None:
        age = 0 if self.last is None else self.last + 1 - seq
        return self.digests[-age] if 0 < age <= len(self.digests) else None

    def classify(self, seq: int, payload: bytes) -> BatchOrder:
        expected = 0 if self.last is None else self.last + 1
        if seq >= expected:
            return BatchOrder.NEXT if seq == expected else BatchOrder.AFTER_GAP
        known = self.digest_at(seq)
        is_duplicate = self.is_ahead_of_feed if known is None else known == digest_of(payload)
        return BatchOrder.DUPLICATE if is_duplicate else BatchOrder.NEW_INCARNATION

    def advance(self, seq: int, digest: int) -> None:
        if self.last != seq - 1:
            self.since = seq
            del self.digests[:]
        self.last = seq
        self.digests.append(digest)
        if len(self.digests) > _REMEMBERED_BATCHES + 1000:
            del self.digests[:-_REMEMBERED_BATCHES]
