"""One attempt at a request, as a hand-off sees it."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from router.proxy.body import Body
from router.proxy.connection import Headers, Response, UpstreamError
from router.proxy.headers import RANK, REQUEST_ID
from router.proxy.pool import Pool
from router.scheduling.booking import Booking
from router.workers.worker import Rank


class LegError(Exception):
    def __init__(self, rank: Rank, cause: UpstreamError) -> None:
        super().__init__(f"Worker '{rank.worker.id}' failed: {cause}.")
        self.rank = rank
        self.cause = cause


@dataclass(slots=True)
class Exchange:
    pool: Pool
    path: str
    headers: Headers
    body: Body
    request_id: bytes
    booking: Booking
    is_retry: bool
    fallbacks: Counter[str]

    async def send(self, rank: Rank, body: bytes, request_id: bytes) -> Response:
        headers = [*self.headers, (REQUEST_ID, request_id)]
        if rank.pin is not None:
            headers.append((RANK, b"%d" % rank.pin))
        try:
            return await self.pool.request(
                rank.worker.spec.address, "POST", self.path, headers, body, self.is_retry
            )
        except UpstreamError as error:
            raise LegError(rank, error) from None


Handoff = Callable[[Exchange], Awaitable[Response]]
"""Runs the legs, and returns the response that the client is to get. The caller closes it."""


async def serve_whole(exchange: Exchange) -> Response:
    return await exchange.send(exchange.booking.decode.rank, exchange.body.raw, exchange.request_id)
