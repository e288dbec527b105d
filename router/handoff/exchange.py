"""One attempt at a request, as a hand-off sees it."""

import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from router.handoff.errands import Errands
from router.handoff.hits import Hits
from router.handoff.leg import Leg, LegError
from router.handoff.notices import Notices
from router.proxy.apis import Api
from router.proxy.body import Body
from router.proxy.connection import Headers, UpstreamError
from router.proxy.headers import RANK, REQUEST_ID
from router.proxy.pool import Pool
from router.scheduling.booking import Booking
from router.workers.watchdog import Watchdog
from router.workers.worker import Rank

_IDS = random.Random()  # Seeded by the system. Ids need only be unique, and this saves a system call.


def new_id(size: int) -> bytes:
    return _IDS.randbytes(size).hex().encode()


@dataclass(slots=True)
class Services:
    """What all attempts share."""

    pool: Pool
    watchdog: Watchdog
    notices: Notices
    uses_our_key: bool
    errands: Errands = field(default_factory=Errands)
    fallbacks: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class Request:
    api: Api
    headers: Headers
    body: Body
    id: bytes


class Exchange:
    __slots__ = (
        "booking",
        "decode",
        "hits",
        "id",
        "is_retry",
        "last_reached",
        "prefill",
        "request",
        "services",
    )

    def __init__(self, services: Services, request: Request, booking: Booking, is_retry: bool) -> None:
        self.services = services
        self.request = request
        self.booking = booking
        self.is_retry = is_retry
        self.prefill = booking.prefill.rank
        self.decode = booking.decode.rank
        self.hits = Hits(booking.prefill, services.fallbacks)
        self.last_reached: Rank | None = None
        self.id = request.id
        if not booking.is_whole:
            # Clients may repeat an id, and so does a retry. A transfer needs one of its own.
            self.id += b"-" + new_id(6)

    async def send(self, rank: Rank, body: bytes) -> Leg:
        """Returns at the leg's first output, or raises LegError. The caller must close the leg."""
        services, api = self.services, self.request.api
        headers = [*self.request.headers, (REQUEST_ID, self.id)]
        if rank.pin is not None:
            headers.append((RANK, b"%d" % rank.pin))
        try:
            # A retry takes a new connection, since the idle ones may all be as dead as the last.
            response = await services.pool.send(
                rank.worker.spec.address, "POST", api.path, headers, body, self.is_retry
            )
        except UpstreamError as error:
            raise LegError.of(rank, error) from None
        self.last_reached = rank
        pulse = services.watchdog.pulse_of(rank)
        pulse.opened(response, api, self.booking.estimate_s, time.monotonic())
        leg = Leg(rank, response, pulse)
        try:
            await leg.begin(services.uses_our_key)
        except BaseException:
            leg.close()
            raise
        return leg

    async def decode_alone(self, reason: str) -> Leg:
        """Prefill has left nothing to fetch, so decode computes the prompt itself."""
        self.services.fallbacks[reason] += 1
        self.hits = Hits(self.booking.decode, self.services.fallbacks)
        return await self.send(self.decode, self.request.body.raw)


Handoff = Callable[[Exchange], Awaitable[Leg]]
"""Runs the legs, and returns the one that the client is to get. If it raises, it has closed them all."""


async def serve_whole(exchange: Exchange) -> Leg:
    return await exchange.send(exchange.decode, exchange.request.body.raw)
