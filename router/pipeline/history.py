"""This replica's open requests and its latest ended ones."""

import heapq
import time
from collections import deque
from collections.abc import Iterable, Iterator
from operator import attrgetter

import msgspec
from msgspec import Struct

from kvrouter.router.pipeline.request_entry import RequestEntry

KEPT = 10_000
KEPT_FAILURES = 2_000
"""These are what an operator looks up, so they are not pushed out by requests that went well."""
LISTED = 50
TOPIC = "requests"
"""Of the question with which one replica asks the others for an id."""

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(RequestEntry).decode


class _Ended(Struct, gc=False, eq=False):
    """Packed, an entry is one object and not dozens. The other fields are those that searches need."""

    id: str
    time: float
    placed_at: float
    has_error: bool
    packed: bytes


class History:
    def __init__(self) -> None:
        self._open: dict[int, RequestEntry] = {}
        self._ended: deque[_Ended] = deque(maxlen=KEPT)
        self._failures: deque[_Ended] = deque(maxlen=KEPT_FAILURES)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def begin(self, entry: RequestEntry) -> None:
        self._open[id(entry)] = entry

    def end(self, entry: RequestEntry) -> None:
        del self._open[id(entry)]
        ended = _Ended(entry.id, entry.time, _placed_at(entry), entry.blame is not None, _pack(entry))
        self._ended.append(ended)
        if entry.blame == "fleet":
            self._failures.append(ended)

    def with_id(self, request_id: str) -> list[RequestEntry]:
        """Newest first. Clients choose ids, so one can repeat."""
        still_open = [each for each in self._open.values() if each.id == request_id]
        return _newest(still_open, {each for each in self._kept() if each.id == request_id})

    async def answer(self, request_id: str) -> list[RequestEntry]:
        return self.with_id(request_id)

    def latest(self, only_errors: bool) -> list[RequestEntry]:
        if only_errors:
            return _newest([], {each for each in self._kept() if each.has_error})
        return _newest(self._open.values(), self._ended)

    def latest_placed(self) -> list[RequestEntry]:
        """The requests that the latest `LISTED` attempts belong to, and perhaps some more."""
        still_open = heapq.nlargest(LISTED, reversed(self._open.values()), _placed_at)
        ended = heapq.nlargest(LISTED, reversed(self._ended), attrgetter("placed_at"))
        return still_open + [_unpack(each.packed) for each in ended]

    def _kept(self) -> Iterator[_Ended]:
        """A recent failure comes twice."""
        yield from self._ended
        yield from self._failures


def _placed_at(entry: RequestEntry) -> float:
    return entry.attempts[-1].time if entry.attempts else 0.0


def _newest(still_open: Iterable[RequestEntry], ended: Iterable[_Ended]) -> list[RequestEntry]:
    found: list[RequestEntry | _Ended] = [*ended, *still_open]
    found.sort(key=attrgetter("time"))
    return [
        _unpack(each.packed) if isinstance(each, _Ended) else _so_far(each)
        for each in found[: -LISTED - 1 : -1]
    ]


def _so_far(entry: RequestEntry) -> RequestEntry:
    copy = _unpack(_pack(entry))
    copy.timings.total_seconds = max(0.0, time.time() - entry.time)
    return copy
