"""Decides whether an interrupted stream can go on elsewhere, and tries the ways of doing so in turn."""

import time
from collections.abc import Awaitable, Callable

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.config.settings import Settings
from kvrouter.router.errors import ApiError, drop_tracebacks
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.pipeline.body_budget import BodyBudget
from kvrouter.router.pipeline.failover import Failover
from kvrouter.router.pipeline.placer import Placer
from kvrouter.router.pipeline.relay import Relay
from kvrouter.router.pipeline.reply import Reply
from kvrouter.router.pipeline.resume.continuations import ContinuationPlanner
from kvrouter.router.pipeline.resume.holdback import MALFORMED
from kvrouter.router.pipeline.resume.resumption import Resumption
from kvrouter.router.pipeline.resume.splice import Continuation
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.tokenize.reader import PromptReader

Start = Callable[[Request, RequestShape, Failover, Reply], Awaitable[Relay]]


class Resumer:
    def __init__(
        self,
        settings: Settings,
        placer: Placer,
        prompts: PromptReader,
        budget: BodyBudget,
        stats: TrafficStats,
    ) -> None:
        self._is_on = settings.resume == "auto"
        self._placer = placer
        self._prompts = prompts
        self._budget = budget
        self._outcomes = stats.resumed_streams
        self._slicer = TimeSlicer()

    def follow(self, request: Request, shape: RequestShape) -> Resumption | None:
        """None for a request that is no stream, or if resuming is turned off."""
        if self._is_on and request.api.client_stream and request.body.get("stream") is True:
            return Resumption(request, shape, self._budget, self._can_move)
        return None

    async def resume(self, old: Relay, cause: LegError, reply: Reply, start: Start) -> Relay:
        """Returns the relay to go on with. If that is `old`, it runs on where it is, or ends in its error.

        The old leg stays open until the new one has output to add, so a failed move costs only a pause.
        """
        resumption = reply.resumption
        assert resumption is not None
        try:
            new = await self._start_elsewhere(resumption, cause, reply, start)
        except NotResumableError as refusal:
            self._outcomes[ResumeOutcome.NOT_MOVED if old.is_running else refusal.outcome] += 1
            old.stay()
            drop_tracebacks(refusal)
            return old
        finally:
            resumption.continuation = resumption.failover = None
        if cause.fault is not Fault.DRAINED:
            cause.rank.worker.faults[cause.fault] += 1
        old.close(cause)
        return new

    async def _start_elsewhere(
        self, resumption: Resumption, cause: LegError, reply: Reply, start: Start
    ) -> Relay:
        continuations = await self._plan(resumption)
        failover = self._failover_for(resumption)
        if failover.failed(cause, None, time.monotonic()):
            raise NotResumableError(ResumeOutcome.NO_WORKER)
        outcome = None
        while continuations:
            continuation = resumption.continuation = continuations.pop(0)
            try:
                relay = await start(continuation.request, continuation.shape, failover, reply)
            except NotResumableError as refusal:
                outcome = outcome or refusal.outcome
                if refusal.outcome is ResumeOutcome.PROMPT_MISMATCH:
                    continuations = [each for each in continuations if not each.cut.token_ids]
            except ApiError as error:
                if not (isinstance(error, LegError) and error.fault is Fault.BAD_REQUEST):
                    raise NotResumableError(ResumeOutcome.NO_WORKER) from None
                outcome = outcome or ResumeOutcome.UNSUPPORTED
                continuations = [each for each in continuations if not each.cut.token_ids]
            else:
                is_continued = bool(continuation.cut.token_ids)
                self._outcomes[ResumeOutcome.CONTINUED if is_continued else ResumeOutcome.REGENERATED] += 1
                continuation.request.body.release()
                return relay
        raise NotResumableError(outcome or ResumeOutcome.UNSUPPORTED)

    async def _plan(self, resumption: Resumption) -> list[Continuation]:
        await resumption.catch_up(self._slicer)
        try:
            return await ContinuationPlanner(resumption, self._prompts, self._slicer).plan()
        except MALFORMED:  # The old engine accepted a request that we cannot read.
            raise NotResumableError(ResumeOutcome.UNSUPPORTED) from None

    def _failover_for(self, resumption: Resumption) -> Failover:
        resumption.failover = resumption.failover or self._placer.failover_for_break(
            resumption.worker.facts.kind
        )
        return resumption.failover

    def _can_move(self, resumption: Resumption) -> bool:
        if resumption.refusal:
            return False
        return self._placer.can_move(
            resumption.request.body, resumption.shape, self._failover_for(resumption)
        )
