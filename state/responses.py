"""Stored responses of the Responses API, and the store that keeps them in this process.

A response points to its turn, which has the items that it added and points to the turn before. So a chain
takes linear memory. A turn lasts while its response or a later turn needs it.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple, Protocol

from kvrouter.events.time_slicer import TimeSlicer

OVERHEAD_BYTES = 400
"""Charged for each response and each turn, besides its JSON."""
MAX_DROPS_PER_CALL = 1000
"""This bounds the time that a sweep takes."""


class StoreOutcome(StrEnum):
    """What became of a response that was to be stored. The values are metric labels."""

    STORED = auto()
    TOO_LARGE = auto()
    HISTORY_GONE = auto()
    """The response that it continues was deleted or evicted while it ran."""
    OPEN_BYTES = auto()
    """Its input had to make way for the bodies of other requests."""
    REDIS_FULL = auto()
    REDIS_FAILED = auto()


class Chain(NamedTuple):
    """A turn, with the totals of all turns up to it."""

    turn: str = ""
    turns: int = 0
    size: int = 0


class NewResponse(NamedTuple):
    tenant: str
    id: str
    json: bytes
    chain: Chain
    """It ends in this response's own turn."""
    parent: str
    """The turn before, if any."""
    input: bytes
    output: bytes
    """Like `input`, it is a JSON array without its brackets."""


class ResponseStore(Protocol):
    """Every response belongs to a tenant, and does not exist for any other."""

    size: int
    evictions: int

    async def put(self, new: NewResponse) -> StoreOutcome:
        """Past the limit, the tenant that holds most loses its oldest responses."""

    async def get(self, tenant: str, response_id: str) -> bytes | None: ...

    async def chain(self, tenant: str, response_id: str, renews: bool) -> Chain | None:
        """With `renews`, the response's lifetime begins again."""

    async def items(self, chain: Chain) -> list[bytes] | None:
        """Each turn's input and then its output, oldest first."""

    async def delete(self, tenant: str, response_id: str) -> bool: ...

    async def sweep(self) -> None:
        """Call it periodically, to free what has expired."""

    async def close(self) -> None: ...


@dataclass(slots=True)
class _Turn:
    parent: str
    input: bytes
    output: bytes
    users: int = 1

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + len(self.input) + len(self.output)


@dataclass(slots=True)
class _Response:
    json: bytes
    chain: Chain
    expires_at: float


class MemoryResponses:
    def __init__(self, lifetime_s: float, limit: int) -> None:
        self.size = self.evictions = 0
        self._lifetime_s = lifetime_s
        self._limit = limit
        self._turns: dict[str, _Turn] = {}
        self._responses: dict[str, OrderedDict[str, _Response]] = {}
        """By tenant and id. The first expires first."""
        self._sizes: Counter[str] = Counter()
        self._slicer = TimeSlicer()

    async def put(self, new: NewResponse) -> StoreOutcome:
        if new.chain.size + len(new.json) > self._limit // 2:
            return StoreOutcome.TOO_LARGE
        if new.parent:
            if new.parent not in self._turns:
                return StoreOutcome.HISTORY_GONE
            self._turns[new.parent].users += 1
        if new.id in self._responses.get(new.tenant, ()):  # Engines let a client choose the id.
            self._drop(new.tenant, new.id)
        turn = self._turns[new.chain.turn] = _Turn(new.parent, new.input, new.output)
        response = _Response(new.json, new.chain, time.monotonic() + self._lifetime_s)
        self._responses.setdefault(new.tenant, OrderedDict())[new.id] = response
        self._charge(new.tenant, turn.size + OVERHEAD_BYTES + len(new.json))
        await self._slicer.run(self._evict())
        return StoreOutcome.STORED

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        found = self._find(tenant, response_id)
        return found.json if found else None

    async def chain(self, tenant: str, response_id: str, renews: bool) -> Chain | None:
        found = self._find(tenant, response_id)
        if found and renews:
            found.expires_at = time.monotonic() + self._lifetime_s
            self._responses[tenant].move_to_end(response_id)
        return found.chain if found else None

    async def items(self, chain: Chain) -> list[bytes] | None:
        found: list[bytes] = []
        turn = self._turns.get(chain.turn)
        while turn:
            found += turn.output, turn.input
            turn = self._turns.get(turn.parent)
        return found[::-1] or None

    async def delete(self, tenant: str, response_id: str) -> bool:
        if found := self._find(tenant, response_id):
            self._drop(tenant, response_id)
        return found is not None

    async def sweep(self) -> None:
        now, drops_left = time.monotonic(), MAX_DROPS_PER_CALL
        for tenant, responses in list(self._responses.items()):
            while drops_left and responses and next(iter(responses.values())).expires_at <= now:
                self._drop(tenant, next(iter(responses)))
                drops_left -= 1

    async def close(self) -> None:
        """There is nothing to close."""

    def _find(self, tenant: str, response_id: str) -> _Response | None:
        found = self._responses[tenant].get(response_id) if tenant in self._responses else None
        return found if found and time.monotonic() < found.expires_at else None

    def _evict(self) -> Iterator[None]:
        """In steps, since one large response can take the room of many thousands."""
        while self.size > self._limit:
            tenant = max(self._sizes, key=self._sizes.__getitem__)
            self._drop(tenant, next(iter(self._responses[tenant])))
            self.evictions += 1
            yield

    def _drop(self, tenant: str, response_id: str) -> None:
        response = self._responses[tenant].pop(response_id)
        freed, key = OVERHEAD_BYTES + len(response.json), response.chain.turn
        while turn := self._turns.get(key):
            turn.users -= 1
            if turn.users:
                break
            del self._turns[key]
            freed, key = freed + turn.size, turn.parent
        self._charge(tenant, -freed)
        if not self._responses[tenant]:
            del self._responses[tenant], self._sizes[tenant]

    def _charge(self, tenant: str, size: int) -> None:
        self.size += size
        self._sizes[tenant] += size
