"""Which replica's series count a rank's evictions: the one that writes their batch to Redis. No I/O here."""

import math
from collections import deque
from dataclasses import dataclass

from kvrouter.state.ages.tally import RankTallies, Tally

_MAX_PARCELS = 32


@dataclass
class _Parcel:
    """The evictions of the batches after `after`, up to `last`."""

    after: int
    last: int
    evictions: Tally


class Exports:
    def __init__(self, books: RankTallies) -> None:
        books.is_shared = True
        self._books = books
        self._parcels: deque[_Parcel] = deque()
        self._sealed = self._written = -1

    def seal(self, last_seq: int | None) -> None:
        after, self._sealed = self._sealed, -1 if last_seq is None else last_seq
        if (evictions := self._books.take_unsettled()) is None:
            return
        if len(self._parcels) < _MAX_PARCELS:
            self._parcels.append(_Parcel(after, self._sealed, evictions))
        else:
            self._parcels[-1].last = self._sealed
            self._parcels[-1].evictions.merge(evictions)

    def we_wrote(self, seq: int) -> None:
        self._written = seq
        self.claim(seq)

    def claim(self, up_to: float = math.inf) -> None:
        while self._parcels and self._parcels[0].last <= up_to:
            self._books.also_exported.merge(self._parcels.popleft().evictions)

    def found_stored(self, seq: int) -> None:
        """Seen without the lease. What another has written in part is better lost than doubled."""
        self.claim(self._written)
        while seq != self._written and self._parcels and self._parcels[0].after < seq:
            self._parcels.popleft()

    def forget(self) -> None:
        """The numbers may start again."""
        self._parcels.clear()
        self._sealed = self._written = -1
