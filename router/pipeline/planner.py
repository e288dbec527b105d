"""Turns a request into the shape that the scheduler needs, and finds the ranks that could serve it."""

from dataclasses import replace

from kvrouter.router.config.settings import Settings
from kvrouter.router.config.tenants import Tenant
from kvrouter.router.errors import ApiError
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.handoff.splitting import has_several_outputs, why_whole
from kvrouter.router.health.fleet import Fleet
from kvrouter.router.health.model_lookup import ModelLookup
from kvrouter.router.http.headers import Headers, bearer, for_engine
from kvrouter.router.pipeline.accounts import Tab
from kvrouter.router.pipeline.aliases import conversation_hash
from kvrouter.router.pipeline.entitlements import ENGINE_ID_FIELDS, check_models, lower_priority
from kvrouter.router.pipeline.fitting import fitting_pool
from kvrouter.router.pipeline.offering import offering
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.outcomes import RequestRecord
from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.request_types import types_of
from kvrouter.router.protocol.salts import salt_body
from kvrouter.router.protocol.sequences import output_limit, prompts_in, samples_of
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.conversations.hints import session_hash, session_of
from kvrouter.router.scheduling.priority import priority_of
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.tokenize.reader import PromptReader
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.sides import sides_of

_MAX_CHOICES = 4096
# Engines also take these for true, in any letter case.
_TRUE = ("1", "1.0", "true", "t", "yes", "y", "on")


class Planner:
    def __init__(
        self,
        settings: Settings,
        tenants: Tenants,
        open_requests: OpenRequests,
        fleet: Fleet,
        model_lookup: ModelLookup,
        prompts: PromptReader,
        stats: TrafficStats,
    ) -> None:
        self._worker_key = bearer(settings.worker_key)
        self._tenants = tenants
        self._open_requests = open_requests
        self._fleet = fleet
        self._model_lookup = model_lookup
        self._prompts = prompts
        self._stats = stats

    def parse(self, record: RequestRecord, body: Body) -> Request:
        """The request as engines will get it. Raises ApiError if it needs state that we do not keep."""
        record.entry.asks_for(body.text("model"))
        if record.tenant and record.tenant.models is not None:
            check_models(record.tenant, body, self._fleet.catalog)
        for name in record.api.stateful_fields:
            if body.get(name):
                message = f"{name} is not supported. Use previous_response_id, or send the whole history."
                raise ApiError(400, "stateful_request", message, name)
        if not record.api.takes_form and type(stream := body.get("stream")) in (int, float, str):
            body.amend({"stream": str(stream).lower() in _TRUE})
        for kind in types_of(body):
            self._stats.request_types[kind] += 1
        # With no key of our own, the client's passes through to the engines.
        credentials = self._worker_key if self._worker_key or self._tenants.needs_key else None
        headers = for_engine(record.call.headers, credentials, body.content_type)
        return Request(record.api, headers, body, record.id, record.arrived_at, record.span)

    async def plan(self, request: Request, tab: Tab) -> RequestShape:
        span = request.span and request.span.child("tokenize")
        try:
            shape = await self.shape_of(request.api, request.body, request.headers, tab.tenant)
        finally:
            if span:
                span.end()
        if self._tenants.are_listed:
            tenant, body = tab.tenant, request.body
            pool = self._fleet.catalog.pool(body.text("model"))
            tab.account.lowered_priorities += lower_priority(tenant, request, pool)
            body.drop(ENGINE_ID_FIELDS)
            if self._tenants.are_several:
                shape.bill = Bill(tenant.name, tenant.share, self._open_requests.part_of_room(len(body.raw)))
        request.is_one_sequence = not has_several_outputs(request.api, request.body)
        request.body.drop_decoded()
        return shape

    async def replan(self, request: Request, shape: RequestShape, model: str) -> RequestShape:
        """For another model of the request's alias. The body has its salt already."""
        body = request.body
        body.amend({"model": model})
        fresh = await self.shape_of(request.api, body, request.headers)
        body.drop_decoded()
        return replace(fresh, priority=shape.priority, session=shape.session, bill=shape.bill)

    async def shape_of(
        self, api: Api, body: Body, headers: Headers, tenant: Tenant | None = None
    ) -> RequestShape:
        """Salts and tokenizes the prompt. Raises ApiError if the fleet cannot serve the request."""
        session = session_of(headers, body)
        if tenant and self._tenants.are_listed:
            session = session and session_hash(f"{tenant.name} {session}".encode())
        pool = await self.prepare(api, body, tenant)
        obstacle = why_whole(api, body, pool)
        if obstacle and pool.must_split:
            message = f"A hand-off cannot carry {obstacle.what}, and this model's workers do not serve alone."
            raise ApiError(400, "cannot_split", message, obstacle.param)
        priority, highest = priority_of(headers, body, pool), tenant.max_priority if tenant else None
        samples = max(samples_of(api, body), samples_of(api, body, "best_of"))
        return RequestShape(
            prompts=await self._prompts.read(body, api, pool),
            is_streamed=bool(body.get("stream")),
            can_split=obstacle is None,
            choices=min(samples * prompts_in(api, body), _MAX_CHOICES),
            max_tokens=output_limit(api, body),
            kinds=pool.kinds,
            priority=priority if highest is None else min(priority, highest),
            session=session,
            conversation=conversation_hash(api, body, headers) if pool.cached(sides_of) else 0,
        )

    async def prepare(self, api: Api, body: Body, tenant: Tenant | None) -> ModelPool:
        """Salts the body. Returns the model's workers that have the route, or raises ApiError."""
        if tenant and self._tenants.are_listed:
            salt_body(api, body, tenant.name if tenant.cache == "private" else None)
        model = body.text("model")
        if model and not self._fleet.catalog.serves(model):
            await self._model_lookup.refresh()
        return offering(api, body, self._fleet.catalog.pool(model))

    def pool_for(self, shape: RequestShape, body: Body) -> ModelPool:
        """The ranks that fit the request, on its conversation's side. Raises ApiError if none is up."""
        pool = fitting_pool(self._fleet.catalog.pool(body.text("model")), shape, body)
        sides = pool.cached(sides_of)
        return sides.narrow(pool, shape.conversation, shape.can_split) if sides else pool
