"""Decides whether an interrupted stream can go on elsewhere, and tries the ways of doing so in turn."""

import logging
import time
from collections.abc import Awaitable, Callable
from itertools import takewhile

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
from kvrouter.router.pipeline.resume.resumption import Resumption
from kvrouter.router.pipeline.traffic_stats import TrafficStats
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.tokenize.reader import PromptReader

log = logging.getLogger(__name__)

Start = Callable[[Request, RequestShape, Failover, Reply], Awaitable[Relay]]

SHORT_RUN = 32
"""This many pieces of output take about a second."""
# After these, another cut would be refused in the same way.
_NO_CUT_WORKS = (ResumeOutcome.PROMPT_MISMATCH, ResumeOutcome.UNSUPPORTED)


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
            await resumption.catch_up(self._slicer)
            new = await self._start_elsewhere(resumption, cause, reply, start)
        except NotResumableError as refusal:
            self._outcomes[ResumeOutcome.NOT_MOVED if old.is_running else refusal.outcome] += 1
            reply.entry.not_resumed = None if old.is_running else refusal.outcome.value
            old.stay(may_move_later=refusal.outcome is ResumeOutcome.NO_WORKER)
            drop_tracebacks(refusal)
            return old
        finally:
            resumption.continuation = None
        if cause.fault is not Fault.DRAINED:
            cause.rank.worker.faults[cause.fault] += 1
        old.close(cause)
        return new

    async def _start_elsewhere(
        self, resumption: Resumption, cause: LegError, reply: Reply, start: Start
    ) -> Relay:
        planner, delivered = (
            ContinuationPlanner(resumption, self._prompts, self._slicer),
            len(resumption.stream.pieces),
        )
        cuts = await planner.plan()
        if cause.fault is Fault.DRAINED:  # The old worker is sound, so move only if that is quick and sure.
            if not resumption.stream.takes_any_chat_call:
                cuts = [cut for cut in cuts if not cut.token_ids]
            cuts = list(takewhile(lambda cut: cut.token_ids or delivered < SHORT_RUN, cuts))
        failover, outcome = self._failover_after(cause, resumption, delivered), None
        while cuts:
            cut = cuts.pop(0)
            try:
                continuation = resumption.continuation = await planner.continuation_from(cut)
                relay = await start(continuation.request, continuation.shape, failover, reply)
            except NotResumableError as refusal:
                reason = refusal.outcome
            except ApiError as error:
                if not (isinstance(error, LegError) and error.fault is Fault.BAD_REQUEST):
                    raise NotResumableError(ResumeOutcome.NO_WORKER) from None
                reason = ResumeOutcome.UNSUPPORTED
            else:
                self._outcomes[ResumeOutcome.CONTINUED if cut.token_ids else ResumeOutcome.REGENERATED] += 1
                resumption.resumed(failover, delivered)
                continuation.request.body.release()
                return relay
            tried = {"request_id": resumption.request.id.decode(), "path": resumption.request.api.path}
            log.debug(
                "a continuation failed", extra={**tried, "kept_tokens": len(cut.token_ids), "reason": reason}
            )
            outcome = outcome or reason
            if reason in _NO_CUT_WORKS:
                cuts = [each for each in cuts if not each.token_ids]
        raise NotResumableError(outcome or ResumeOutcome.UNSUPPORTED)

    def _failover_after(self, cause: LegError, resumption: Resumption, delivered: int) -> Failover:
        """A request that crashes each engine soon after it resumes gets no more attempts than any other."""
        is_relapse = resumption.failovers and delivered < resumption.delivered_at_break + SHORT_RUN
        if is_relapse and cause.fault is not Fault.DRAINED:
            failover = resumption.failovers[-1]
        else:
            failover = self._placer.failover_for_break(resumption.worker.facts.kind)
        if failover.failed(cause, None, time.monotonic()):
            raise NotResumableError(ResumeOutcome.TOO_MANY_BREAKS if is_relapse else ResumeOutcome.NO_WORKER)
        return failover

    def _can_move(self, resumption: Resumption) -> bool:
        failover = self._placer.failover_for_break(resumption.worker.facts.kind)
        return not resumption.refusal and self._placer.can_move(
            resumption.request.body, resumption.shape, failover
        )
