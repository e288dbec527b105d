"""The front door of every inference request: its key, limits, body and outcome."""

import logging
import re
import time

from events.pacing import Pacer
from router.api import attempts
from router.api.access import check_client
from router.api.reply import Reply
from router.config.settings import Settings
from router.core import Router
from router.errors import ApiError
from router.handoff.exchange import Request, new_id
from router.handoff.leg import LegError
from router.proxy.apis import RESPONSES, Api
from router.proxy.body import Body
from router.proxy.headers import REQUEST_ID, bearer, for_engine
from router.server.call import Call, ClientLeftError
from router.telemetry.request_types import types_of
from router.telemetry.traffic import CLIENT_LEFT, TrafficStats

log = logging.getLogger(__name__)

_USABLE_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
# These refer to, or leave behind, a response that only one worker would know of.
_STATEFUL_FIELDS = ("previous_response_id", "conversation", "background")


class Inference:
    def __init__(self, router: Router, stats: TrafficStats) -> None:
        self._router = router
        self._stats = stats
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
                body = await read_json(call, router.settings)
                if api is RESPONSES:
                    _check_stateless(body)
                for kind in types_of(body):
                    stats.request_types[kind] += 1
                headers = for_engine(call.headers, self._credentials)
                await attempts.serve(
                    router, stats, Request(api, headers, body, request_id, arrived_at, span), reply
                )
            outcome = "engine_error" if reply.has_error_event else "ok"
        except ClientLeftError:
            outcome = "client_left"
        except Exception as error:  # noqa: BLE001 - whatever happened, the client gets an answer
            failure = _as_api_error(error)
            outcome = "engine_error" if isinstance(failure, LegError) and failure.answer else failure.code
            reply.fail(failure)
        finally:
            router.open_requests.leave(call, router.is_stopping)
        router.outcomes[outcome] += 1
        status = call.status or CLIENT_LEFT
        stats.http_requests[api.path, status] += 1
        if span:
            span.note({"http.response.status_code": status, "kvrouter.request_id": request_id.decode()})
            span.end(None if outcome == "ok" else outcome)
        if log.isEnabledFor(logging.DEBUG):
            facts = {name.decode(): value.decode() for name, value in reply.headers}
            log.debug("request", extra={"path": api.path, "status": call.status, "outcome": outcome, **facts})


async def read_json(call: Call, settings: Settings) -> Body:
    raw = await call.body(settings.max_body_bytes)
    return await Body.read(raw, settings.max_json_depth, Pacer())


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
