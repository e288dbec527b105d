"""One request's load on its ranks, from the moment that they are chosen until it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.state.ages.cache_ages import ReuseHistory
from kvrouter.state.index.keys import Prompt
from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.ledger import Entry
from kvrouter.state.load.rank_load import PrefillWork

_TOKENS_TO_LEARN_FROM = 8


@dataclass(slots=True)
class RequestShape:
    """What the scheduler needs to know of a request."""

    prompts: dict[str, Prompt]
    is_streamed: bool = True
    can_split: bool = True
    choices: int = 1
    max_tokens: int | None = None
    priority: int = 0
    """Higher goes first."""
    reuse_history: ReuseHistory = field(default_factory=ReuseHistory)


@dataclass(slots=True)
class Decision:
    prefill: Candidate
    decode: Candidate
    """The same as `prefill` if one rank serves the request whole."""
    candidates: Sequence[Candidate] = ()


class Booking:
    def __init__(
        self,
        shape: RequestShape,
        decision: Decision,
        speed: SpeedModel,
        now: float,
        on_release: Callable[["Booking"], None],
    ) -> None:
        self.prefill = prefill = decision.prefill
        self.decode = decode = decision.decode
        self.is_whole = prefill is decode
        self._job = shape
        self._speed = speed
        self._on_release = on_release
        self._generated = 0
        self._decoding_since: float | None = None
        self._answered = False
        speed.watch(prefill.rank, now)
        self.estimate_s = speed.scale_of(prefill.rank) * prefill.reference_s
        """How long its prefill should take. A rank that is silent for less is not hung."""
        work = prefill.prompt.length - prefill.cached_tokens, self.estimate_s
        self._first = self._book(prefill, work, now)
        if pending := self._first.prefill:
            pending.reference_s = prefill.reference_s
            pending.may_end_unseen = self.is_whole and not shape.is_streamed
        self._last = self._first if self.is_whole else self._book(decode, None, now)

    def prefill_ended(self, now: float) -> None:
        """The prefill leg has replied, or a rank that serves the request whole has sent its first token."""
        state = self.prefill.rank.state
        if self._first.prefill is not None:
            state.load.end_prefill(self._first, PrefillEnd.SEEN, now)
            self._decoding_since = now
        state.load.prefilled(self._first, now)
        if not self.is_whole:
            state.load.release(self._first, now)

    def streamed(self, tokens: int, now: float) -> None:
        if not self._answered:
            self._answered, self._decoding_since = True, now
            self.prefill_ended(now)
            self.decode.rank.state.load.prefilled(self._last, now)
        self._grow(tokens)

    def completed(self, tokens: int | None, now: float) -> None:
        """The reply has ended well. `tokens` is its length, if it was not streamed and says so."""
        self.prefill.rank.state.load.prefilled(self._first, now)  # A prefill leg's own reply may come later.
        self.decode.rank.state.load.prefilled(self._last, now)
        per_choice = (self._generated if self._job.is_streamed else tokens or 0) / self._job.choices
        saw_start = self._first.prefill_end is PrefillEnd.SEEN
        if per_choice >= _TOKENS_TO_LEARN_FROM:
            self._speed.reply_tokens.observe(per_choice, 1)
            if saw_start and self._decoding_since is not None:
                self._speed.token_gap_s.observe(now - self._decoding_since, per_choice)

    def refused(self, now: float) -> None:
        """The engine found the request invalid, so it has done none of the work that we booked."""
        self.prefill.rank.state.load.end_prefill(self._first, PrefillEnd.REFUSED, now)

    def estimate_progress(self, now: float) -> None:
        """A reply that is not streamed shows nothing until its end, so move it on by the clock."""
        pending = self._first.prefill
        if self.is_whole and pending is not None and now >= pending.due_at:
            self._decoding_since = pending.due_at
            self.prefill.rank.state.load.end_prefill(self._first, PrefillEnd.UNSEEN, now)
        if self._decoding_since is not None:
            tokens = int((now - self._decoding_since) / self._speed.token_gap_s.value)
            room = (self.decode.rank.worker.facts.max_model_len or 2**20) - self.decode.prompt.length
            tokens = min(tokens, self._job.max_tokens or room, room) * self._job.choices
            self._grow(max(0, tokens - self._generated))

    def release(self, now: float) -> None:
        """Safe to repeat."""
        if self._first.prefill and not self._first.is_prefilled:
            self._first.prefill.may_end_unseen = False  # The engine drops it unfinished.
        self.prefill.rank.state.load.release(self._first, now)
        self.decode.rank.state.load.release(self._last, now)
        self._on_release(self)
        if self.is_whole:
            self.prefill.rank.state.load.backlog.on_relief()

    def _book(self, candidate: Candidate, work: PrefillWork | None, now: float) -> Entry:
        state, history = candidate.rank.state, self._job.reuse_history
        depths = history.hit_depths(state.ages, candidate.prompt, is_first_leg=work is not None)
        entry = state.book(candidate.prompt, now, work, depths)
        history.remember(state.ages, entry)
        return entry

    def _grow(self, tokens: int) -> None:
        self._generated += tokens
        self.decode.rank.state.load.ledger.grow(self._last, tokens)
