"""Where a batch stands in a publisher's stream, and whether the publisher is still the same process."""

from array import array
from enum import Enum, auto

from xxhash import xxh32_intdigest

# More than the engines' replay buffer, so that any batch which arrives twice is recognised.
_REMEMBERED_BATCHES = 12_000
LINK_DOWN_LIMIT_S = 10.0


class Arrival(Enum):
    NEXT = auto()
    DUPLICATE = auto()
    AFTER_GAP = auto()
    NEW_LIFE = auto()


class SequenceTracker:
    """Engines send no boot id. A known number with other bytes is what gives a restart away."""

    def __init__(self) -> None:
        self.last: int | None = None
        self._digests = array("I")

    def classify(self, seq: int, payload: bytes) -> Arrival:
        expected = 0 if self.last is None else self.last + 1
        if seq >= expected:
            return Arrival.NEXT if seq == expected else Arrival.AFTER_GAP
        age = expected - seq
        if age <= len(self._digests) and self._digests[-age] == xxh32_intdigest(payload):
            return Arrival.DUPLICATE
        return Arrival.NEW_LIFE

    def advance(self, seq: int, payload: bytes) -> None:
        if self.last != seq - 1:
            self.forget()
        self.last = seq
        self._digests.append(xxh32_intdigest(payload))
        if len(self._digests) > _REMEMBERED_BATCHES + 1000:
            del self._digests[:-_REMEMBERED_BATCHES]

    def forget(self) -> None:
        self.last = None
        del self._digests[:]


class LifeWatch:
    """Finds the restarts that sequence numbers miss: the engine is idle, or has passed its old number.

    The stream and the health probe often notice the same restart. This decides whether what is indexed
    predates it, so that a rank is cleared once per life.
    """

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._answered_at = 0.0
        self._indexed_since: float | None = None
        self._link_lost_at: float | None = None
        self._link_ever_lost = False
        self.verdict: str | None = None
        """Why the rank must be cleared, once the batches already received are applied."""

    @property
    def in_doubt(self) -> bool:
        return self._link_lost_at is not None

    def batch_applied(self, now: float) -> None:
        if self._indexed_since is None:
            self._indexed_since = now
        self.proven()

    def proven(self) -> None:
        self._link_lost_at = None

    def cleared(self) -> None:
        self._indexed_since = self._link_lost_at = self.verdict = None
        self._link_ever_lost = False

    def link_lost(self, now: float) -> None:
        if self._indexed_since is not None and self._link_lost_at is None:
            self._link_lost_at, self._link_ever_lost = now, True

    def probed(self, start_time: float | None, asked_at: float, linked: bool, can_replay: bool) -> None:
        """The engine answered an HTTP probe sent at `asked_at`, with its start time if it tells it."""
        if start_time is not None and self._start_time not in (None, start_time):
            since = self._indexed_since
            if since is not None and (since < self._answered_at or self._link_ever_lost):
                self.verdict = "restart"
        elif self._link_lost_at is not None and asked_at > self._link_lost_at:
            if start_time is not None and linked:
                self.proven()
            elif (start_time is None and not can_replay) or asked_at > self._link_lost_at + LINK_DOWN_LIMIT_S:
                self.verdict = "link_lost"
        if start_time is not None:
            self._start_time, self._answered_at = start_time, asked_at
