"""Serves the routes that run no model, such as /tokenize.

An engine's HTTP front end answers them in any role, and even while its scheduler is hung. So they wait in no
queue and book no load, and their replies count neither for a worker's health nor against it.
"""

import asyncio
from collections import Counter

from kvrouter.router.config.settings import Settings
from kvrouter.router.handoff.exchange import Request, Services, not_sent
from kvrouter.router.handoff.leg import Fault, Leg, LegError
from kvrouter.router.http.errors import UpstreamError
from kvrouter.router.http.headers import REQUEST_ID, for_client
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.workers.model_pool import ModelPool
from kvrouter.router.workers.worker import Worker


class FrontEnds:
    def __init__(self, settings: Settings, services: Services, retries: Counter[str]) -> None:
        self._timeout_s = settings.hang_timeout
        self._max_retries = settings.max_retries
        self._services = services
        self._retries = retries
        self._turn = 0

    async def answer(self, request: Request, pool: ModelPool, reply: Reply) -> None:
        """The pool must have a worker that is up. Raises the last LegError if none answers."""
        workers, retries = self._in_turn(pool), 0
        while True:
            worker = workers.pop(0)
            names = (b"x-kvrouter-prefill", b"x-kvrouter-decode")
            reply.set_routing_headers([(name, worker.id.encode()) for name in names])
            try:
                leg = await self._ask(request, worker, is_retry=retries > 0)
            except LegError as error:
                if error.fault is Fault.NO_REPLY:  # It may only have closed an idle connection.
                    workers.append(worker)
                if error.fault is Fault.BAD_REQUEST or not workers or retries >= self._max_retries:
                    raise
                self._retries[error.fault] += 1
                retries += 1
            else:
                reply.call.answer(200, for_client(leg.response.headers) + reply.headers, leg.first)
                return

    def _in_turn(self, pool: ModelPool) -> list[Worker]:
        """One kind of engine comes first every time, since the kinds' replies differ in shape."""
        self._turn += 1
        workers: list[Worker] = []
        for _, of_kind in sorted(pool.workers.items()):
            first = self._turn % len(of_kind)
            # An engine may refuse to tokenize more than its context holds.
            workers += sorted(
                of_kind[first:] + of_kind[:first], key=lambda each: -(each.facts.max_model_len or 0)
            )
        return workers

    async def _ask(self, request: Request, worker: Worker, is_retry: bool) -> Leg:
        rank, headers = worker.ranks[0], [*request.headers, (REQUEST_ID, request.id)]
        if request.span:
            headers = request.span.inject(headers)
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._services.connections.send(
                    worker.spec.address, "POST", request.api.path, headers, request.body.payload, is_retry
                )
                with Leg.unwatched(rank, response) as leg:
                    await leg.begin(self._services.uses_our_key)
                    return leg
        except TimeoutError:
            raise LegError(rank, Fault.HUNG, f"it gave no answer within {self._timeout_s:g} s", 504) from None
        except UpstreamError as error:
            raise not_sent(rank, error) from None
