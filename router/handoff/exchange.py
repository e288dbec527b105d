"""One attempt at a request: the ranks that it was given, and how to send a leg to each."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.background_tasks import BackgroundTasks
from kvrouter.router.handoff.hits import Hits
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.handoff.notices import Notices
from kvrouter.router.health.stall_detector import StallDetector
from kvrouter.router.http.connection import Payload
from kvrouter.router.http.errors import OutOfSocketsError, SenderLostError, UpstreamError
from kvrouter.router.http.headers import REQUEST_ID, Headers
from kvrouter.router.http.pool import ConnectionPool
from kvrouter.router.protocol.apis import APIS, Api, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.scheduling.booking import Booking
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.stats.spans import Span
from kvrouter.router.workers.progress import OpenReply
from kvrouter.router.workers.worker import Rank

_NO_ROUTE = b'{"detail"'
_IDS = random.Random()  # Seeded by the system. Ids need only be unique, and this saves a system call.


def new_id(size: int) -> bytes:
    return _IDS.randbytes(size).hex().encode()


@dataclass(slots=True)
class Services:
    """The long-lived parts that every attempt uses."""

    connections: ConnectionPool
    stall_detector: StallDetector
    notices: Notices
    uses_our_key: bool
    """Workers get the router's key and not the client's, so a 401 from one is not the client's fault."""
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    fallbacks: Counter[HandoffFallback] = field(default_factory=Counter)


@dataclass(slots=True)
class Request:
    """A client's request. It stays the same over all attempts."""

    api: Api
    headers: Headers
    body: Body
    id: bytes
    arrived_at: float = 0.0
    span: Span | None = None
    is_one_sequence: bool = True

    def with_body(self, body: Body) -> "Request":
        return Request(
            self.api, self.headers, body, self.id, self.arrived_at, self.span, self.is_one_sequence
        )


class Exchange:
    """What a connector works with. `prefill` and `decode` are one rank if that serves the whole request."""

    __slots__ = (
        "booking",
        "can_move",
        "decode",
        "hits",
        "id",
        "is_retry",
        "last_reached",
        "prefill",
        "prefilled_at",
        "request",
        "services",
    )

    def __init__(
        self,
        services: Services,
        request: Request,
        booking: Booking,
        is_retry: bool,
        can_move: Callable[[], bool] = lambda: True,
    ) -> None:
        """`can_move` says whether another rank could take the request. If none can, a hang is waited out."""
        self.can_move = can_move
        self.services = services
        self.request = request
        self.booking = booking
        self.is_retry = is_retry
        self.prefill = booking.prefill.rank
        self.decode = booking.decode.rank
        is_predicted = request.is_one_sequence and request.api.prompt_form is not PromptForm.UNREAD
        self.hits = Hits(booking.prefill, services.fallbacks, is_predicted)
        self.last_reached: Rank | None = None
        """The rank to which a leg was last written."""
        self.prefilled_at: float | None = None
        """When the prefill worker of a pair replied."""
        self.id = request.id
        if not booking.is_whole:
            # Clients may repeat an id, and so does a retry. A transfer needs one of its own.
            self.id += b"-" + new_id(6)

    async def send(
        self,
        rank: Rank,
        body: Payload,
        awaits_push: bool = False,
        is_leased: bool = False,
        on_sent: Callable[[], None] = lambda: None,
    ) -> Leg:
        """Returns at the leg's first output, or raises LegError. The caller must close the leg.

        `awaits_push`: decode waits for prefill to send the KV, and would never notice if prefill died.
        `is_leased`: prefill frees the KV if this rank stops renewing its lease.
        """
        services, api = self.services, self.request.api
        headers = [*self.request.headers, (REQUEST_ID, self.id)]
        if rank.pin is not None:
            headers.append((rank.worker.engine.rank_header, b"%d" % rank.pin))
        if span := self.request.span and self._span_for(self.request.span, rank):
            headers = span.inject(headers)
        try:
            # A retry takes a new connection, since the pooled ones may be broken like the one that failed.
            response = await services.connections.send(
                rank.worker.spec.address, "POST", api.path, headers, body, self.is_retry
            )
        except (UpstreamError, asyncio.CancelledError) as error:
            if span:
                span.end(getattr(not_sent(rank, error), "fault", "not_sent"))
            raise not_sent(rank, error) from None  # A variable would make a reference cycle.
        self.last_reached = rank
        on_sent()
        reply = OpenReply(response, time.monotonic(), self.booking.estimate_s, self.can_move, is_leased)
        services.stall_detector.watch(rank).opened(reply)
        leg = Leg(rank, reply, span)
        if awaits_push:
            services.stall_detector.await_push(reply, self.prefill)
        try:
            await leg.begin(services.uses_our_key)
        except LegError as error:
            if isinstance(error.__cause__, SenderLostError):
                raise LegError(self.prefill, Fault.HUNG, str(error.__cause__)) from None
            if error.fault is Fault.NOT_FOUND and api.path not in APIS and leg.first.startswith(_NO_ROUTE):
                error.fault = Fault.BAD_REQUEST  # The engine has the route only for other kinds of model.
            raise
        finally:
            services.stall_detector.pushes.pop(reply, None)
        return leg

    def pin_fields(self, rank: Rank) -> dict[str, int]:
        """What selects the rank on a route that ignores the header."""
        if rank.pin is None:
            return {}
        name = rank.worker.engine.rank_field(self.request.api, rank.worker.facts)
        return {name: rank.pin} if name else {}

    def whole_payload(self) -> Payload:
        body, pin = self.request.body, self.pin_fields(self.decode)
        return body.edited(pin) if pin else body.payload

    def prefill_ended(self) -> None:
        self.prefilled_at = time.monotonic()
        self.booking.prefill_ended(self.prefilled_at)

    def _span_for(self, parent: Span, rank: Rank) -> Span:
        name = "generate" if self.booking.is_whole else "prefill" if rank is self.prefill else "decode"
        return parent.child(name, {"kvrouter.worker": rank.worker.id, "kvrouter.rank": rank.number}, True)


def not_sent(rank: Rank, error: BaseException) -> BaseException:
    if isinstance(error, OutOfSocketsError):
        message = f"The router cannot open another connection: {error}."
        return ApiError(503, "out_of_sockets", message, retry_after_s=1)
    return LegError.of(rank, error) if isinstance(error, UpstreamError) else error
