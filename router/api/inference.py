"""The front door of every inference request: its key, limits, body, deadline and outcome."""

import asyncio
import logging
import re
import secrets
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from router.api import attempts
from router.api.access import check_client, header
from router.api.incoming import ClientLeftError, read_json
from router.api.reply import Reply
from router.core import Router
from router.errors import ApiError
from router.handoff.exchange import Request
from router.handoff.leg import LegError
from router.proxy.apis import APIS, RESPONSES
from router.proxy.body import Body
from router.proxy.headers import REQUEST_ID, bearer, for_engine
from router.proxy.open_requests import end_now

log = logging.getLogger(__name__)

_USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_LAST_WORDS_S = 5.0
# These refer to, or leave behind, a response that only one worker would know of.
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background")


class InferenceEndpoint:
    """Plain ASGI, so that no framework code runs for each streamed chunk."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._credentials = bearer(router.settings.worker_key) if router.services.uses_our_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = header(scope, REQUEST_ID)
        if not _USABLE_REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16).encode()
        reply = Reply(send, APIS[scope["path"]], [(REQUEST_ID, request_id)])
        try:
            await self._serve_while_wanted(scope, receive, request_id, reply)
            outcome = "engine_error" if reply.has_error_event else "ok"
        except ClientLeftError:
            outcome = "client_left"
        except Exception as error:  # noqa: BLE001 - whatever happened, the client gets an answer
            failure = _as_api_error(error)
            outcome = "engine_error" if isinstance(failure, LegError) and failure.answer else failure.code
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
        router, api = self._router, APIS[scope["path"]]
        settings = router.settings
        check_client(scope, settings)
        watcher, deadline = None, asyncio.timeout(settings.request_timeout)
        try:
            async with deadline:
                router.open_requests.enter(deadline)
                body = await read_json(scope, receive, settings)
                watcher = asyncio.create_task(_end_when_client_leaves(receive, deadline))
                if api is RESPONSES:
                    _check_stateless(body)
                headers = for_engine(scope["headers"], self._credentials)
                await attempts.serve(router, Request(api, headers, body, request_id), reply)
        except TimeoutError:
            if watcher is not None and watcher.done():
                raise ClientLeftError from None
            if router.open_requests.were_cut:
                raise ApiError(503, "shutting_down", "The router shut down before the reply ended.") from None
            message = f"No complete answer within {settings.request_timeout:g} s."
            raise ApiError(504, "timeout", message) from None
        finally:
            router.open_requests.leave(deadline)
            if watcher is not None:
                watcher.cancel()


def _check_stateless(body: Body) -> None:
    for name in _STATEFUL_FIELDS:
        if body.get(name):
            message = f"{name} is not supported: no responses are kept. Send the whole history as input."
            raise ApiError(400, "stateful_request", message, name)


async def _end_when_client_leaves(receive: Receive, deadline: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    end_now(deadline)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("a request failed inside the router", exc_info=error)
    return ApiError(500, "internal_error", "The router failed; its log has the cause.")


async def _tell(reply: Reply, error: ApiError) -> None:
    with suppress(TimeoutError):  # The client has stopped reading.
        async with asyncio.timeout(_LAST_WORDS_S):
            await reply.fail(error)
