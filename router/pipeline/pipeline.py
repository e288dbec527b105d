"""One inference request, from its headers to the last byte of its reply. Start reading here."""

import time

from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import drop_tracebacks
from kvrouter.router.handoff.connector import run_legs
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.handoff.leg import LegError
from kvrouter.router.pipeline.access import check_client
from kvrouter.router.pipeline.call import Call
from kvrouter.router.pipeline.feedback import Feedback
from kvrouter.router.pipeline.open_requests import OpenRequests
from kvrouter.router.pipeline.outcomes import Outcomes
from kvrouter.router.pipeline.placer import Placer
from kvrouter.router.pipeline.planner import Planner
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.resume.resumer import Resumer
from kvrouter.router.protocol.apis import Api


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        open_requests: OpenRequests,
        planner: Planner,
        placer: Placer,
        feedback: Feedback,
        outcomes: Outcomes,
        resumer: Resumer | None = None,
    ) -> None:
        self._settings = settings
        self._open_requests = open_requests
        self._planner = planner
        self._placer = placer
        self._feedback = feedback
        self._outcomes = outcomes
        self._resumer = resumer

    async def serve(self, call: Call, api: Api) -> None:
        try:
            # The record turns any error into the client's reply, and counts and logs how the request ended.
            record = self._outcomes.record(call, api)
            with record, call:
                # 1. Identify the client, and apply the limits on open requests.
                check_client(call.headers, self._settings)
                self._open_requests.enter(call)
                # 2. Parse the body.
                request = self._planner.parse(record, await self._open_requests.read_body(call))
                if api.generates_text and request.body.get("stream") is True:
                    record.reply.keep_alive(self._settings.keep_alive_interval)
                await self._generate(request, record.reply)
        finally:
            self._open_requests.leave(call)
        await call.flush()

    async def _generate(self, request: Request, reply: Reply) -> None:
        # 3. Tokenize the prompt.
        shape = await self._planner.plan(request)
        failover = self._placer.new_failover()
        while True:  # One attempt a turn. A request is retried only until its first output.
            # 4. Wait for admission, and place the request on a prefill and a decode rank, or on one rank.
            exchange, stopwatch = await self._placer.place(request, shape, failover, reply)
            try:
                # 5. Hand off: run the legs as far as decode's first output.
                with await run_legs(exchange) as leg:
                    self._feedback.output_began(exchange, failover)
                    # 6. Relay the reply.
                    await reply.relay(leg, exchange, stopwatch)
                self._feedback.reply_ended(exchange, reply.was_aborted)
                return
            except LegError as error:
                if not self._feedback.leg_failed(error, exchange, failover, reply.has_output):
                    raise
                drop_tracebacks(error)
            finally:
                # 7. Release the load that was booked on the ranks.
                exchange.booking.release(time.monotonic())
