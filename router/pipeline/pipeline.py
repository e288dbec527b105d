"""One inference request, from its headers to the last byte of its reply. Start reading here."""

from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.handoff.connector import run_legs
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.pipeline.accounts import Tab
from kvrouter.router.pipeline.aliases import Aliases
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.failover import Failover
from kvrouter.router.pipeline.feedback import Feedback
from kvrouter.router.pipeline.front_ends import FrontEnds
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.outcomes import Outcomes
from kvrouter.router.pipeline.placer import Placer
from kvrouter.router.pipeline.planner import Planner
from kvrouter.router.pipeline.relay import Relay
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.resumer import Resumer
from kvrouter.router.pipeline.stored_responses import StoredResponses
from kvrouter.router.pipeline.tenants import Tenants
from kvrouter.router.protocol.apis import RESPONSES, Api
from kvrouter.router.protocol.hidden_usage import HiddenUsage
from kvrouter.router.scheduling.booking import RequestShape


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        tenants: Tenants,
        open_requests: OpenRequests,
        responses: StoredResponses,
        aliases: Aliases,
        planner: Planner,
        placer: Placer,
        feedback: Feedback,
        outcomes: Outcomes,
        resumer: Resumer,
        front_ends: FrontEnds,
    ) -> None:
        self._settings = settings
        self._tenants = tenants
        self._open_requests = open_requests
        self._responses = responses
        self._aliases = aliases
        self._planner = planner
        self._placer = placer
        self._feedback = feedback
        self._outcomes = outcomes
        self._resumer = resumer
        self._front_ends = front_ends

    async def serve(self, call: Call, api: Api) -> None:
        tab = None
        try:
            # The record turns any error into the client's reply, and counts and logs how the request ended.
            record = self._outcomes.record(call, api)
            with record, call:
                # 1. Identify the tenant, and apply the router's limits and the tenant's.
                tab = self._tenants.tab_for(record)
                self._open_requests.enter(call, tab.tenant.name if self._tenants.are_several else None)
                await tab.open()
                # 2. Parse the body, and add the history of any response that it continues.
                body = await self._open_requests.read_body(call, api)
                if api is RESPONSES:
                    body = await self._responses.begin(call, tab.tenant.name, body)
                request = self._planner.parse(record, body)
                other_models = self._aliases.resolve(api, body, request.headers)
                if api.generates_text and request.body.get("stream") is True:
                    record.reply.keep_alive(self._settings.keep_alive_interval)
                    record.reply.hidden_usage = HiddenUsage.ask(api, request.body, self._tenants.are_listed)
                if api.runs_model:
                    await self._generate(request, record.reply, tab, other_models)
                else:  # Steps 3 to 7 are about the model's work, and there is none.
                    pool = await self._planner.prepare(api, request.body, tab.tenant)
                    await self._front_ends.answer(request, pool, record.reply)
        finally:
            self._open_requests.leave(call)
            if tab:
                tab.close()
        await call.flush()

    async def _generate(self, request: Request, reply: Reply, tab: Tab, other_models: list[str]) -> None:
        # 3. Tokenize the prompt, and count it against the tenant's tokens.
        shape = await self._planner.plan(request, tab)
        await tab.reserve(shape)
        while True:  # If the model of an alias cannot serve the request, its next one is tried.
            reply.resumption = self._resumer.follow(request, shape)
            try:
                relay = await self._start(request, shape, self._placer.new_failover(), reply)
                break
            except ApiError as error:
                if not (model := self._aliases.next_model(other_models, error)):
                    raise
                drop_tracebacks(error)
            shape = await self._planner.replan(request, shape, model)
        try:
            # 6. Relay the reply. If a stream breaks or must move, steps 4 and 5 run again for the rest of it.
            while cause := await relay.run():
                relay = await self._resumer.resume(relay, cause, reply, self._start)
            self._feedback.reply_ended(relay.exchange, reply)
        except LegError as error:
            self._feedback.stream_failed(error)
            relay.close(error)
            raise
        finally:
            # 7. Release the load that was booked on the ranks.
            relay.close()

    async def _start(self, request: Request, shape: RequestShape, failover: Failover, reply: Reply) -> Relay:
        while True:  # One attempt a turn, until one has output for the client.
            # 4. Wait for admission, and place the request on a prefill and a decode rank, or on one rank.
            exchange, stopwatch = await self._placer.place(request, shape, failover, reply)
            relay = Relay(exchange, stopwatch, reply)
            try:
                # 5. Hand off: run the legs as far as decode's first output.
                await relay.begin(await run_legs(exchange))
                self._feedback.output_began(exchange, failover)
                return relay
            except BaseException as error:
                is_retried = isinstance(error, LegError) and self._feedback.leg_failed(
                    error, exchange, failover
                )
                relay.close(error)
                if not is_retried:
                    raise
                drop_tracebacks(error)
