"""What is kept of one request. It holds no text of a prompt or a reply, and its field names are public."""

import math
import time
from typing import Literal

from msgspec import Struct, field

from kvrouter.router.handoff.leg import Fault, LegError
from kvrouter.router.pipeline.choices import Choice, choices_of
from kvrouter.router.scheduling.booking import Decision
from kvrouter.router.workers.worker import Rank

OPEN = "open"
ABANDONED = "abandoned"
_MAX_ATTEMPTS = 16
_MAX_MODEL_CHARACTERS = 200
# With any other fault, the cause may be the engine's own words, which can quote the prompt.
_FAULTS_IN_OUR_WORDS = (Fault.UNREACHABLE, Fault.NO_REPLY, Fault.BROKEN, Fault.HUNG, Fault.DRAINED)

Blame = Literal["client", "fleet"]


class Timings(Struct, gc=False):
    """A phase that the request did not reach, or that its kind of reply does not show, is None."""

    prepare_seconds: float | None = None
    """Reading, parsing and tokenizing."""
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    handoff_seconds: float | None = None
    decode_seconds: float | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None


class Attempt(Struct, gc=False):
    number: int
    kind: Literal["first", "retry", "resumption"]
    time: float
    model: str
    """The base model of its workers."""
    prompt_tokens: int
    """The router's own count."""
    queue_seconds: float
    prefill: Choice
    decode: Choice | None
    """None if one rank serves the request whole."""
    outcome: str = OPEN
    """`ok`, the fault that ended it, or else how the request ended."""
    seconds: float | None = None
    failed_worker: str | None = None
    cause: str | None = None

    def end(self, error: BaseException | None) -> None:
        """Safe to repeat."""
        if self.seconds is None:
            self.seconds = max(0.0, time.time() - self.time)
            if isinstance(error, LegError):
                self.outcome, self.failed_worker = error.fault.value, error.rank.worker.id
                self.cause = safe_cause(error)
            elif error is not None:
                self.outcome = ABANDONED


class RequestEntry(Struct, gc=False):
    id: str
    time: float
    """Of its arrival, in Unix seconds."""
    route: str
    tenant: str | None = None
    model: str | None = None
    status: int | None = None
    outcome: str = OPEN
    blame: Blame | None = None
    """Whose fault it is that the request was not served."""
    cause: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    timings: Timings = field(default_factory=Timings)
    attempts: list[Attempt] = field(default_factory=list)
    not_resumed: str | None = None
    """Why a broken stream could not go on elsewhere."""
    replica: str | None = None

    @property
    def final_attempt(self) -> Attempt | None:
        """The one that ended last, which is not the newest after a move that failed."""
        if len(self.attempts) < 2:
            return self.attempts[0] if self.attempts else None
        return max(
            self.attempts, key=lambda each: math.inf if each.seconds is None else each.time + each.seconds
        )

    def asks_for(self, model: str | None) -> None:
        self.model = model and model[:_MAX_MODEL_CHARACTERS]

    def queued(self, since_arrival_s: float) -> None:
        if not self.attempts:
            self.timings.prepare_seconds = since_arrival_s

    def placed(self, decision: Decision, home: Rank | None, queue_s: float, is_resumption: bool) -> None:
        attempts = self.attempts
        model, number = decision.prefill.rank.worker.facts.base_model, attempts[-1].number if attempts else 0
        if not attempts:
            self.model, self.timings.queue_seconds = self.model or model, queue_s
        elif len(attempts) == _MAX_ATTEMPTS:
            del attempts[1]
        attempts.append(
            Attempt(
                number + 1,
                "resumption" if is_resumption else "retry" if attempts else "first",
                time.time(),
                model,
                decision.prefill.prompt.length,
                queue_s,
                *choices_of(decision, home),
            )
        )


def safe_cause(error: LegError) -> str:
    if error.answer:
        return f"the engine answered {error.answer[0].status}"
    return error.cause if error.fault in _FAULTS_IN_OUR_WORDS else "the engine sent an error event"
