"""The label values with which counters start at 0. `rate()` misses a first increment otherwise."""

from itertools import product

from kvrouter.events.reasons import GapOutcome, ResetReason
from kvrouter.router.handoff.leg import Fault
from kvrouter.router.protocol.apis import APIS
from kvrouter.router.protocol.resume.outcomes import ResumeOutcome
from kvrouter.router.scheduling.shedding import ShedReason
from kvrouter.router.stats.certificate_reloads import CertificateReload
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.tokenize.counters import TokenSource
from kvrouter.state.responses import StoreOutcome

GAP_OUTCOMES = tuple(GapOutcome)
RESET_REASONS = tuple(ResetReason)
FAULTS = tuple(fault.value for fault in Fault if fault is not Fault.BAD_REQUEST)
WORKER_FAULTS = tuple(fault for fault in FAULTS if fault != Fault.DRAINED)
RESUME_OUTCOMES = tuple(ResumeOutcome)
TOKEN_SOURCES = tuple(TokenSource)
SHED_REASONS = tuple(ShedReason)
FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "abort", "error", "other")
HANDOFF_FALLBACKS = tuple(HandoffFallback)
STORE_OUTCOMES = tuple(StoreOutcome)
CERTIFICATE_RELOADS = tuple(CertificateReload)
REQUEST_OUTCOMES = (
    *("ok", "engine_error", "client_left", "worker_failed", "no_worker", "timeout", "internal_error"),
    *("overloaded", "too_many_requests", "out_of_sockets", "shutting_down", "invalid_api_key"),
    *("invalid_http", "invalid_json", "invalid_request", "too_many_fields", "stateful_request"),
    *("body_too_large", "headers_too_large", "upload_stalled", "invalid_priority", "cross_origin"),
    *("rate_limit_exceeded", "prompt_over_limit", "model_not_allowed", "invalid_salt"),
    *("model_not_found", "model_required", "cannot_split", "refused_by_engine"),
    *("route_not_served", "invalid_form"),
    *("invalid_encoding", "unsupported_encoding", "previous_response_not_found", "response_store_down"),
)
_STATUSES = (200, 400, 401, 403, 404, 408, 413, 429, 499, 500, 502, 503, 504)
ROUTES_AND_STATUSES = tuple(product(APIS, map(str, _STATUSES)))
