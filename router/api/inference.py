"""The one path of every inference request: authenticate, parse, tokenize, schedule, hand off, relay."""

import asyncio
import logging
import re
import secrets
import time
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from router.api.access import check_client, header
from router.api.incoming import ClientLeftError, read_body
from router.core import Router
from router.errors import ApiError
from router.handoff import HANDOFFS
from router.handoff.exchange import Exchange, LegError, serve_whole
from router.proxy.body import Body
from router.proxy.connection import Headers, NoReplyError, UnreachableError, UpstreamError
from router.proxy.headers import REQUEST_ID, bearer, for_engine
from router.proxy.relay import Reply
from router.scheduling.booking import Booking
from router.workers.catalog import protocol_of

log = logging.getLogger(__name__)

PATHS = ("/v1/chat/completions", "/v1/completions")

_USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_LAST_WORDS_S = 5.0


class InferenceEndpoint:
    """Plain ASGI, so that no framework code runs for each streamed chunk."""

    def __init__(self, router: Router) -> None:
        self._router = router
        settings = router.settings
        self._credentials = bearer(settings.worker_key) if settings.worker_key or settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = header(scope, REQUEST_ID)
        if not _USABLE_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16).encode()
        reply = Reply(send, [(REQUEST_ID, request_id)])
        try:
            await self._serve_while_wanted(scope, receive, request_id, reply)
            outcome = "ok" if reply.status == 200 else "engine_error"
        except ClientLeftError:
            outcome = "client_left"
        except Exception as error:  # noqa: BLE001 - whatever happened, the client gets an answer
            failure = _as_api_error(error)
            outcome = failure.code
            await _tell(reply, failure)
        self._router.outcomes[outcome] += 1
        if log.isEnabledFor(logging.DEBUG):
            facts = {name.decode(): value.decode() for name, value in reply.headers}
            log.debug(
                "request", extra={"path": scope["path"], "status": reply.status, "outcome": outcome, **facts}
            )

    async def _serve_while_wanted(
        self, scope: Scope, receive: Receive, request_id: bytes, reply: Reply
    ) -> None:
        settings = self._router.settings
        check_client(scope, settings)
        watcher = None
        try:
            async with asyncio.timeout(settings.request_timeout) as deadline:
                body = Body(await read_body(scope, receive, settings.max_body_bytes))
                watcher = asyncio.create_task(_end_when_client_leaves(receive, deadline))
                await self._serve(scope, body, request_id, reply)
        except TimeoutError:
            if watcher is not None and watcher.done():
                raise ClientLeftError from None
            raise ApiError(
                504, "timeout", f"No complete answer within {settings.request_timeout:g} s."
            ) from None
        finally:
            if watcher is not None:
                watcher.cancel()

    async def _serve(self, scope: Scope, body: Body, request_id: bytes, reply: Reply) -> None:
        router, path = self._router, scope["path"]
        job = await router.job_for(body, is_chat=path == "/v1/chat/completions")
        headers = for_engine(scope["headers"], self._credentials)
        for is_retry in (False, True):
            # The fleet may have changed while we waited for tokens or for the first attempt.
            booking = router.scheduler.book(
                job, router.fleet.catalog.offer(body.text("model")), time.monotonic()
            )
            reply.headers = [(REQUEST_ID, request_id), *_routing_headers(booking)]
            exchange = Exchange(
                router.pool, path, headers, body, request_id, booking, is_retry, router.handoff_fallbacks
            )
            try:
                await _attempt(exchange, reply)
                return
            except LegError as error:
                if isinstance(error.cause, UnreachableError):
                    router.fleet.report_unreachable(error.rank.worker, str(error.cause))
                if is_retry or not isinstance(error.cause, UnreachableError | NoReplyError):
                    raise
                router.retries["no_reply" if isinstance(error.cause, NoReplyError) else "unreachable"] += 1
            finally:
                booking.release(time.monotonic())


async def _attempt(exchange: Exchange, reply: Reply) -> None:
    booking = exchange.booking
    handoff = serve_whole if booking.is_whole else HANDOFFS[protocol_of(booking.prefill.rank.worker)]
    response = await handoff(exchange)
    try:
        await reply.relay(response, booking)
    except UpstreamError as error:
        raise LegError(booking.decode.rank, error) from None
    finally:
        response.close()


def _routing_headers(booking: Booking) -> Headers:
    return [
        (b"x-kvrouter-prefill", booking.prefill.rank.worker.id.encode()),
        (b"x-kvrouter-decode", booking.decode.rank.worker.id.encode()),
        (b"x-kvrouter-cached-tokens", b"%d" % booking.prefill.cached_tokens),
    ]


async def _end_when_client_leaves(receive: Receive, deadline: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not deadline.expired():
        deadline.reschedule(0)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, LegError):
        return ApiError(502, "worker_failed", str(error))
    log.error("a request failed inside the router", exc_info=error)
    return ApiError(500, "internal_error", "The router failed; its log has the cause.")


async def _tell(reply: Reply, error: ApiError) -> None:
    with suppress(TimeoutError):  # The client has stopped reading.
        async with asyncio.timeout(_LAST_WORDS_S):
            await reply.fail(error)
