"""How each request ends: the client's error reply, and the counters, span and log line that record it."""

import logging
import re
import time
from typing import NamedTuple, Self

from kvrouter.router.config.tenants import Tenant
from kvrouter.router.errors import ApiError, drop_tracebacks, internal_error
from kvrouter.router.handoff.exchange import new_id
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.http.headers import REQUEST_ID
from kvrouter.router.pipeline.access_log import AccessLog
from kvrouter.router.pipeline.call import Call, ClientLeftError
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.request_entry import ABANDONED, OPEN, Blame, RequestEntry, safe_cause
from kvrouter.router.pipeline.traffic_stats import CLIENT_LEFT, TrafficStats
from kvrouter.router.protocol.apis import Api
from kvrouter.router.stats.failure_log import FailureLog
from kvrouter.router.stats.spans import Attributes, Span
from kvrouter.router.workers.catalog import NotServedError

log = logging.getLogger(__name__)

USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
REFUSED_BY_ENGINE = "refused_by_engine"
# A 429 with any other outcome says that the client is past its own limit.
_FLEET_IS_BUSY = ("overloaded", "too_many_requests", "engine_error", "worker_failed")
_MAX_CAUSE_CHARACTERS = 500


class Ending(NamedTuple):
    outcome: str
    status: int
    """The status of its error, if it has one, even when the client had already been sent a 200."""
    cause: str = ""
    """Safe to log."""
    failed_worker: str | None = None

    @property
    def blame(self) -> Blame | None:
        if self.outcome in ("ok", "client_left"):
            return None
        is_ours = self.outcome in _FLEET_IS_BUSY or (self.status >= 500 and self.outcome != REFUSED_BY_ENGINE)
        return "fleet" if is_ours else "client"


_OK = Ending("ok", 200)


class Outcomes:
    def __init__(self, stats: TrafficStats, access_log: AccessLog | None) -> None:
        self._stats = stats
        self._access_log = access_log
        self._failures = FailureLog()

    def record(self, call: Call, api: Api) -> "RequestRecord":
        tracer = self._stats.tracer
        record = RequestRecord(self, call, api, tracer.begin(api.path, call.headers) if tracer else None)
        self._stats.history.begin(record.entry)
        return record

    def add(self, record: "RequestRecord", ending: Ending) -> None:
        stats, entry = self._stats, record.entry
        _complete(record, ending)
        stats.history.end(entry)
        stats.outcomes[ending.outcome] += 1
        stats.http_requests[entry.route, ending.status] += 1
        if self._access_log:
            self._access_log.add(entry)
        if span := record.span:
            span.note(_span_attributes(entry))
            span.end(None if ending is _OK else ending.outcome)
        if entry.blame == "fleet":
            stats.fleet_failures[ending.outcome] += 1
            if ending.status >= 500:
                self._failures.add(ending.outcome, _failure_facts(entry, ending), time.monotonic())


class RequestRecord:
    """Encloses one request. An error that leaves the block is answered and counted, and goes no further."""

    __slots__ = ("_outcomes", "_tenant", "api", "arrived_at", "call", "entry", "id", "reply", "span")

    def __init__(self, outcomes: Outcomes, call: Call, api: Api, span: Span | None) -> None:
        given_id = call.header(REQUEST_ID)
        self.id = given_id if given_id and USABLE_REQUEST_ID.fullmatch(given_id) else new_id(16)
        self.arrived_at = time.monotonic()
        self.api = api
        self.call = call
        self.span = span
        self._tenant: Tenant | None = None
        self.entry = RequestEntry(self.id.decode(), time.time(), api.path)
        self.reply = Reply(call, api, [(REQUEST_ID, self.id)], self.entry)
        self._outcomes = outcomes

    @property
    def tenant(self) -> Tenant | None:
        """None until the client's key has been accepted."""
        return self._tenant

    @tenant.setter
    def tenant(self, tenant: Tenant) -> None:
        self._tenant, self.entry.tenant = tenant, tenant.name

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
        else:  # The server is cancelling the task.
            self._outcomes.add(self, Ending("shutting_down", 503, "The router stopped."))
            return False
        drop_tracebacks(error)
        self._outcomes.add(self, ending)
        return True

    def _fail(self, error: ApiError) -> Ending:
        if isinstance(error, NotServedError) and self._tenant:
            error = error.listing_only(self._tenant.may_use)
        self.reply.fail(error)
        if not isinstance(error, LegError):
            return Ending(error.code, error.status, str(error))
        worker = error.rank.worker.id
        if self.reply.has_error_event:
            return Ending("engine_error", 502, "the engine ended its stream with an error event", worker)
        status = error.answer[0].status if error.answer else error.status
        if status == 501 or (400 <= status < 500 and status != 429):
            outcome = REFUSED_BY_ENGINE
        else:
            outcome = "engine_error" if error.answer else error.code
        return Ending(outcome, status, safe_cause(error), worker)


def _complete(record: RequestRecord, ending: Ending) -> None:
    entry, timings = record.entry, record.entry.timings
    entry.status, entry.outcome = ending.status, ending.outcome
    if ending is not _OK:
        entry.blame, entry.cause = ending.blame, ending.cause[:_MAX_CAUSE_CHARACTERS] or None
    timings.total_seconds = total_s = time.monotonic() - record.arrived_at
    if timings.first_token_seconds is not None:
        timings.decode_seconds = total_s - timings.first_token_seconds
    if attempt := entry.final_attempt:
        if attempt.outcome in (OPEN, ABANDONED):
            attempt.outcome = ending.outcome
    elif timings.prepare_seconds is not None:  # It ended in the queue.
        timings.queue_seconds = total_s - timings.prepare_seconds


def _span_attributes(entry: RequestEntry) -> Attributes:
    known = {
        "http.response.status_code": entry.status,
        "kvrouter.request_id": entry.id,
        "kvrouter.tenant": entry.tenant,
        "gen_ai.request.model": entry.model,
        "gen_ai.usage.input_tokens": entry.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": entry.cached_tokens,
        "gen_ai.usage.output_tokens": entry.completion_tokens,
    }
    return {name: value for name, value in known.items() if value is not None}


def _failure_facts(entry: RequestEntry, ending: Ending) -> dict[str, object]:
    facts: dict[str, object] = {"request_id": entry.id, "path": entry.route, "status": ending.status}
    if attempt := entry.final_attempt:
        facts |= {"prefill": attempt.prefill.id, "decode": (attempt.decode or attempt.prefill).id}
    return facts | {"failed_worker": ending.failed_worker, "cause": ending.cause}


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("a request failed inside the router", exc_info=error)
    return internal_error()
