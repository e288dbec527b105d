"""What is kept of one streamed request, so that it can be resumed."""

from collections.abc import Callable

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.engines.resume_rules import ASK_FOR_IDS
from kvrouter.router.handoff.exchange import Exchange, Request
from kvrouter.router.pipeline.body_budget import BodyBudget, Kept
from kvrouter.router.pipeline.failover import Failover
from kvrouter.router.pipeline.resume.holdback import MALFORMED
from kvrouter.router.pipeline.resume.obstacles import why_never
from kvrouter.router.pipeline.resume.splice import Continuation, Splice
from kvrouter.router.pipeline.resume.taps import Recorder, Tap
from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.workers.worker import Worker

MAX_BREAKS = 8


class Resumption:
    worker: Worker
    """The one that began the stream. Only its kind of engine can go on with it."""
    stream: ClientStream
    recorder: Recorder | None = None
    tap: Tap | None = None
    """That of the leg that the client is being sent."""

    def __init__(
        self,
        request: Request,
        shape: RequestShape,
        budget: BodyBudget,
        can_move: Callable[["Resumption"], bool],
    ) -> None:
        self.refusal = why_never(request.body, request.is_one_sequence)
        """Why the stream can no longer be resumed."""
        self.request = request if self.refusal else request.with_body(request.body.amended({}))
        self.shape = shape
        self.delivered_at_break = 0
        """The pieces that the client had when the stream was last resumed."""
        self._breaks = 0
        self.continuation: Continuation | None = None
        """The one that is being tried."""
        self.failovers: list[Failover] = []
        """Those of the breaks so far. Their workers are blamed only once the reply has ended well."""
        self.kept = Kept(budget)
        self.can_move = can_move
        self._has_ids = False

    def prepare(self, exchange: Exchange) -> None:
        """Call it before an attempt's legs are sent. The attempt gets a body of its own."""
        if self.refusal and not self.continuation:
            return
        request, worker = exchange.request, exchange.decode.worker
        asks = worker.engine.resume_rules.streams_ids(request.api, worker.facts.version)
        self._has_ids = asks or request.body.get("return_token_ids") is True
        exchange.request = request.with_body(request.body.amended(ASK_FOR_IDS if asks else {}))

    def new_tap(self, exchange: Exchange) -> Tap | None:
        """Call it at the attempt's first output."""
        worker, source = exchange.decode.worker, exchange.request.api.client_stream
        rules = worker.engine.resume_rules
        if self.continuation:
            return Splice(self.continuation, self.stream, rules, self._has_ids, self.kept)
        if self.refusal or source is None:
            return None
        self.worker, self.stream = worker, source(rules.habits)
        self.tap = self.recorder = Recorder(rules, self._has_ids, source, self.kept)
        return self.tap

    def keep(self) -> None:
        """Call it once the first tap has the prompt's ids."""
        size = len(self.request.body.raw) + (len(self.recorder.prompt_ids) if self.recorder else 0)
        self.kept.hold(size, self._give_up)

    async def catch_up(self, slicer: TimeSlicer) -> None:
        """Call it at a break, to read what the client has. Raises NotResumableError if that is of no use."""
        if (tap := self.tap) and not self.refusal:
            if self._breaks >= MAX_BREAKS:
                self._give_up(ResumeOutcome.TOO_MANY_BREAKS)
            elif tap.misfit or tap.holdback.has_given_up:
                self._give_up(tap.misfit or ResumeOutcome.UNSUPPORTED)
            try:
                await slicer.run(tap.catch_up(self.stream))
            except (NotResumableError, *MALFORMED):
                self._give_up(ResumeOutcome.UNSUPPORTED)
        if self.refusal:
            raise NotResumableError(self.refusal)

    def resumed(self, failover: Failover, delivered: int) -> None:
        self._breaks, self.delivered_at_break = self._breaks + 1, delivered
        if failover not in self.failovers:
            self.failovers.append(failover)

    def _give_up(self, reason: ResumeOutcome = ResumeOutcome.MEMORY) -> None:
        self.refusal = reason
        self.kept.release()
        self.request.body.release()
        self.stream.forget()
        for tap in filter(None, (self.recorder, self.tap)):
            tap.forget()
