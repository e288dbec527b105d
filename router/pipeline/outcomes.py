"""How each request ends: the client's error reply, and the counters, span and log line that record it."""

import logging
import re
import time
from typing import NamedTuple, Self

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.errors import ApiError, drop_tracebacks, internal_error
from kvrouter.router.handoff.exchange import new_id
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.http.headers import REQUEST_ID
from kvrouter.router.pipeline.call import Call, ClientLeftError
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.traffic_stats import CLIENT_LEFT, TrafficStats
from kvrouter.router.protocol.apis import Api
from kvrouter.router.stats.failure_log import FailureLog
from kvrouter.router.stats.spans import Span

log = logging.getLogger(__name__)

_USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_WORKER_HEADERS = {b"x-kvrouter-prefill": "prefill", b"x-kvrouter-decode": "decode"}
# With any other fault, the cause may be the engine's own words, which can quote the prompt.
_FAULTS_IN_OUR_WORDS = (Fault.UNREACHABLE, Fault.NO_REPLY, Fault.BROKEN, Fault.HUNG, Fault.DRAINED)


class Ending(NamedTuple):
    outcome: str
    status: int
    """The status of its error, if it has one, even when the client had already been sent a 200."""
    cause: str = ""
    """Safe to log."""
    failed_worker: str | None = None


_OK = Ending("ok", 200)


class Outcomes:
    def __init__(self, stats: TrafficStats) -> None:
        self._stats = stats
        self._failures = FailureLog()

    def record(self, call: Call, api: Api) -> "RequestRecord":
        tracer = self._stats.tracer
        return RequestRecord(self, call, api, tracer.begin(api.path, call.headers) if tracer else None)

    def add(self, record: "RequestRecord", ending: Ending) -> None:
        path, headers = record.api.path, record.reply.headers
        self._stats.outcomes[ending.outcome] += 1
        self._stats.http_requests[path, ending.status] += 1
        if span := record.span:
            span.note({"http.response.status_code": ending.status, "kvrouter.request_id": record.id.decode()})
            span.end(None if ending is _OK else ending.outcome)
        if ending.status >= 500:
            workers = {
                _WORKER_HEADERS[name]: value.decode() for name, value in headers if name in _WORKER_HEADERS
            }
            failure = {"request_id": record.id.decode(), "path": path, "status": ending.status, **workers}
            failure |= {"failed_worker": ending.failed_worker, "cause": ending.cause}
            self._failures.add(ending.outcome, failure, time.monotonic())
        if log.isEnabledFor(logging.DEBUG):
            facts = {name.decode(): value.decode() for name, value in headers}
            log.debug(
                "request", extra={"path": path, "status": ending.status, "outcome": ending.outcome, **facts}
            )


class RequestRecord:
    """Encloses one request. An error that leaves the block is answered and counted, and goes no further."""

    __slots__ = ("_outcomes", "api", "arrived_at", "call", "id", "reply", "span", "tenant")

    def __init__(self, outcomes: Outcomes, call: Call, api: Api, span: Span | None) -> None:
        given_id = call.header(REQUEST_ID)
        self.id = given_id if given_id and _USABLE_REQUEST_ID.fullmatch(given_id) else new_id(16)
        self.arrived_at = time.monotonic()
        self.api = api
        self.call = call
        self.span = span
        self.tenant: Tenant | None = None
        """None until the client's key has been accepted."""
        self.reply = Reply(call, api, [(REQUEST_ID, self.id)])
        self._outcomes = outcomes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.reply.close()
        if error is None:
            ending = _OK
        elif isinstance(error, ClientLeftError):
            ending = Ending("client_left", 200 if self.reply.has_output else CLIENT_LEFT)
        elif isinstance(error, Exception):
            ending = self._fail(as_api_error(error))
        else:
            return False
        drop_tracebacks(error)
        self._outcomes.add(self, ending)
        return True

    def _fail(self, error: ApiError) -> Ending:
        self.reply.fail(error)
        if not isinstance(error, LegError):
            return Ending(error.code, error.status, str(error))
        worker = error.rank.worker.id
        if self.reply.has_error_event:
            return Ending("engine_error", 502, "the engine ended its stream with an error event", worker)
        if error.answer:
            status = error.answer[0].status
            return Ending("engine_error", status, f"the engine answered {status}", worker)
        cause = error.cause if error.fault in _FAULTS_IN_OUR_WORDS else "the engine sent an error event"
        return Ending(error.code, error.status, cause, worker)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("a request failed inside the router", exc_info=error)
    return internal_error()
