"""The front door of every inference request: its key, limits, body and outcome."""

import logging
import re
import time
from typing import NamedTuple

from kvrouter.router.api.access import check_client
from kvrouter.router.app.router import Router
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.handoff.exchange import Request, new_id
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.http.headers import REQUEST_ID, Headers, bearer, for_engine
from kvrouter.router.pipeline import attempts
from kvrouter.router.pipeline.call import Call, ClientLeftError
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.traffic_stats import CLIENT_LEFT, TrafficStats
from kvrouter.router.protocol.apis import RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.request_types import types_of
from kvrouter.router.stats.failure_log import FailureLog

log = logging.getLogger(__name__)

_USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
# These refer to, or leave behind, a response that only one worker would know of.
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background")
_WORKER_HEADERS = {b"x-kvrouter-prefill": "prefill", b"x-kvrouter-decode": "decode"}
# With any other fault, the cause may be the engine's own words, which can quote the prompt.
_FAULTS_IN_OUR_WORDS = (Fault.UNREACHABLE, Fault.NO_REPLY, Fault.BROKEN, Fault.HUNG)


class Ending(NamedTuple):
    outcome: str
    status: int
    """That of its error, if it has one, even when the client had already been sent a 200."""
    cause: str = ""
    """Safe to log."""
    worker: str | None = None
    """The one that failed, if that is known."""


_OK = Ending("ok", 200)
_ERROR_EVENT = Ending("engine_error", 502, "the engine ended its stream with an error event")


class Inference:
    def __init__(self, router: Router, stats: TrafficStats) -> None:
        self._router = router
        self._stats = stats
        self._failures = FailureLog()
        self._credentials = bearer(router.settings.worker_key) if router.services.uses_our_key else None

    async def serve(self, call: Call, api: Api) -> None:
        router, stats, arrived_at = self._router, self._stats, time.monotonic()
        request_id = call.header(REQUEST_ID)
        if not (request_id and _USABLE_REQUEST_ID.fullmatch(request_id)):
            request_id = new_id(16)
        reply = Reply(call, api, [(REQUEST_ID, request_id)])
        span = stats.tracer.begin(api.path, call.headers) if stats.tracer else None
        try:
            with call:
                check_client(call, router.settings)
                router.open_requests.enter(call)
                body = await router.open_requests.read_body(call)
                if api is RESPONSES:
                    _check_stateless(body)
                for kind in types_of(body):
                    stats.request_types[kind] += 1
                headers = for_engine(call.headers, self._credentials)
                await attempts.serve(
                    router, stats, Request(api, headers, body, request_id, arrived_at, span), reply
                )
            ending = _ERROR_EVENT if reply.has_error_event else _OK
        except ClientLeftError as error:
            ending = Ending("client_left", 200 if reply.has_output else CLIENT_LEFT)
            drop_tracebacks(error)
        except Exception as error:  # noqa: BLE001 - whatever happened, the client gets an answer
            ending = _fail(reply, _as_api_error(error))
            drop_tracebacks(error)
        finally:
            router.open_requests.leave(call, router.is_stopping)
        router.outcomes[ending.outcome] += 1
        stats.http_requests[api.path, ending.status] += 1
        if span:
            span.note(
                {"http.response.status_code": ending.status, "kvrouter.request_id": request_id.decode()}
            )
            span.end(None if ending is _OK else ending.outcome)
        self._log(api, request_id, reply.headers, ending)

    def _log(self, api: Api, request_id: bytes, headers: Headers, ending: Ending) -> None:
        if ending.status >= 500:
            failure: dict[str, object] = {
                "request_id": request_id.decode(),
                "path": api.path,
                "status": ending.status,
                **{
                    _WORKER_HEADERS[name]: value.decode()
                    for name, value in headers
                    if name in _WORKER_HEADERS
                },
                "failed_worker": ending.worker,
                "cause": ending.cause,
            }
            self._failures.add(ending.outcome, failure, time.monotonic())
        if log.isEnabledFor(logging.DEBUG):
            facts = {name.decode(): value.decode() for name, value in headers}
            log.debug(
                "request",
                extra={"path": api.path, "status": ending.status, "outcome": ending.outcome, **facts},
            )


def _fail(reply: Reply, error: ApiError) -> Ending:
    reply.fail(error)
    if not isinstance(error, LegError):
        return Ending(error.code, error.status, str(error))
    worker = error.rank.worker.id
    if reply.has_error_event:
        return _ERROR_EVENT._replace(worker=worker)
    if error.answer:
        status = error.answer[0].status
        return Ending("engine_error", status, f"the engine answered {status}", worker)
    cause = error.cause if error.fault in _FAULTS_IN_OUR_WORDS else "the engine sent an error event"
    return Ending(error.code, error.status, cause, worker)


def _check_stateless(body: Body) -> None:
    for name in _STATEFUL_FIELDS:
        if body.get(name):
            message = f"{name} is not supported: no responses are kept. Send the whole history as input."
            raise ApiError(400, "stateful_request", message, name)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("a request failed inside the router", exc_info=error)
    return ApiError(500, "internal_error", "The router failed; its log has the cause.")
