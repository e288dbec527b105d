"""One request's load on its ranks, from the moment that they are chosen until it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.decode_timer import DecodeTotals
from kvrouter.router.scheduling.load import has_kv_room
from kvrouter.router.scheduling.meter import Meter
from kvrouter.router.scheduling.shares import Bill
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank
from kvrouter.state.ages.cache_ages import ReuseHistory
from kvrouter.state.index.keys import Prompt
from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.ledger import Entry
from kvrouter.state.load.rank_load import PrefillWork

# A shorter reply says little about the decode speed or the usual length of replies.
_MIN_TOKENS_TO_LEARN_FROM = 8
# A stream's gaps are learnt from once in so many tokens.
_TOKENS_PER_SAMPLE = 64
_ASSUMED_MAX_MODEL_LEN = 2**20


@dataclass(slots=True)
class RequestShape:
    """All that the scheduler needs to know of a request."""

    prompts: dict[str, Prompt]
    """By engine kind, since each kind tokenizes a chat in its own way."""
    is_streamed: bool = True
    can_split: bool = True
    """Whether prefill and decode may run on different workers."""
    choices: int = 1
    """Over all its prompts."""
    max_tokens: int | None = None
    priority: int = 0
    """Higher goes first."""
    reuse_history: ReuseHistory = field(default_factory=ReuseHistory)
    """Where earlier attempts went, so that a retry counts no cache hit twice."""
    session: int = 0
    """A hash of the client's own name for the conversation, or 0."""
    conversation: int = 0
    """A hash that all its turns share, which decides its side. It is set only if workers have weights."""
    arrived_at: float | None = None
    """When it was submitted to the dispatcher."""
    home: Rank | None = None
    """The rank that the request's conversation has been admitted to."""
    kinds: frozenset[str] | None = None
    """The kinds of engine that have the request's route, if not all do."""
    bill: Bill | None = None
    """None unless several tenants share the fleet."""

    @property
    def prompt_tokens(self) -> int:
        return max([each.length for each in self.prompts.values()], default=0)

    @property
    def is_owed(self) -> bool:
        """Its tenant has had less than its share of GPU time."""
        return self.bill is not None and self.bill.is_owed


@dataclass(slots=True)
class Decision:
    prefill: Candidate
    decode: Candidate
    """The same as `prefill` if one rank serves the request whole."""
    candidates: Sequence[Candidate] = ()
    """Filled in only for /admin/explain."""
    prefill_rivals: Sequence[Candidate] = ()
    decode_rivals: Sequence[Candidate] = ()
    """The candidates that were priced for each side, for the request's history."""


class Booking:
    """Adds the load at once, so that the next request of a burst sees it. The owner must call `release`."""

    def __init__(
        self,
        shape: RequestShape,
        decision: Decision,
        speed: SpeedModel,
        now: float,
        on_release: Callable[["Booking"], None],
    ) -> None:
        self.decision = decision
        self.prefill = prefill = decision.prefill
        self.decode = decode = decision.decode
        self.is_whole = prefill is decode
        self.generated_tokens = 0
        """Over all choices. It is an estimate until the reply has reported its length."""
        self._shape = shape
        self._speed = speed
        self._on_release = on_release
        self._prefill_load = prefill.rank.state.load
        self._decode_load = decode.rank.state.load
        self._decoding_since: float | None = None
        self._has_streamed = False
        self._timed_from: tuple[int, DecodeTotals] | None = None
        """The tokens so far and the decode rank's totals, when the current sample of token gaps began."""
        self._had_room = self.is_whole or has_kv_room(decode)
        speed.watch(prefill.rank, now)
        self._decode_timer = speed.watch(decode.rank, now)
        self.estimate_s = prefill.prefill_s(speed)
        """How long the prefill should take. A rank that is silent for less is not hung."""
        work = prefill.prompt.length - prefill.cached_tokens, self.estimate_s
        self._prefill_entry = entry = self._book(prefill, work, now)
        if pending := entry.prefill:
            pending.reloaded_tokens = prefill.cached_tokens - prefill.credit
            pending.may_end_unseen = self.is_whole and not shape.is_streamed
        self._decode_entry = entry if self.is_whole else self._book(decode, None, now)
        if self.is_whole:
            self._decode_timer.read(now)
        self.meter: Meter | None = None
        self._was_refused = False
        if shape.bill:
            self.meter = Meter(shape.bill, prefill, decode, shape.choices, speed, self._decode_timer)
            self.meter.open(shape.max_tokens, now)

    def prefill_ended(self, now: float) -> None:
        """The prefill leg has replied, or a rank that serves the request whole has sent its first token."""
        load, entry = self._prefill_load, self._prefill_entry
        if entry.prefill is not None:
            load.end_prefill(entry, PrefillEnd.SEEN, now)
            self._decoding_since = now
        load.prefilled(entry, now)
        if not self.is_whole:
            load.release(entry, now)
            if not self._shape.is_streamed and self._timed_from is None:
                self._decode_load.ledger.begin_decoding(self._decode_entry)
                self._timed_from = 0, self._decode_timer.read(now)

    def streamed(self, tokens: int, now: float) -> None:
        """This many more tokens have come from the decode rank."""
        self.generated_tokens += tokens
        self._decode_load.ledger.grow(self._decode_entry, tokens)
        if not self._has_streamed:
            self._begin_stream(now)
        elif self._timed_from and self.generated_tokens - self._timed_from[0] >= _TOKENS_PER_SAMPLE:
            self._time_steps(self.generated_tokens, now)

    def completed(self, tokens: int | None, now: float) -> None:
        """The reply has ended without error. `tokens` is the length that an unstreamed reply reports."""
        if not self._has_streamed:
            # The prefill leg's own reply may still be on its way, but its work must have been done.
            self._prefill_load.prefilled(self._prefill_entry, now)
            self._decode_load.prefilled(self._decode_entry, now)
        counted = self.generated_tokens if self._shape.is_streamed else tokens or 0
        self.generated_tokens = tokens or self.generated_tokens
        if counted >= _MIN_TOKENS_TO_LEARN_FROM * self._shape.choices:
            self._speed.reply_tokens.observe(counted / self._shape.choices, 1)
            self._time_steps(counted, now)

    def refused(self, now: float) -> None:
        """The engine did none of the booked work, such as for an invalid request."""
        self._prefill_load.end_prefill(self._prefill_entry, PrefillEnd.REFUSED, now)
        self._was_refused = True

    def estimate_progress(self, now: float) -> None:
        """An unstreamed reply shows nothing until its end, so advance it at the learnt speed."""
        pending = self._prefill_entry.prefill
        if self.is_whole and pending is not None and now >= pending.due_at:
            self._decoding_since = pending.due_at
            self._prefill_load.end_prefill(self._prefill_entry, PrefillEnd.UNSEEN, now)
            self._decode_load.ledger.begin_decoding(self._decode_entry)
            self._decode_timer.read(now)
        if self._decoding_since is not None:
            max_model_len = self.decode.rank.worker.facts.max_model_len or _ASSUMED_MAX_MODEL_LEN
            room = max_model_len - self.decode.prompt.length
            per_choice = int((now - self._decoding_since) / self._speed.step_on_s(self.decode.rank))
            per_choice = min(per_choice, self._shape.max_tokens or room, room)
            new_tokens = max(0, per_choice * self._shape.choices - self.generated_tokens)
            self.generated_tokens += new_tokens
            self._decode_load.ledger.grow(self._decode_entry, new_tokens)

    def release(self, now: float) -> None:
        """Safe to repeat."""
        if meter := self.meter:
            self.meter = None
            meter.close(self.generated_tokens, self._was_refused, now)
        entry = self._prefill_entry
        if entry.prefill and not entry.is_prefilled:
            entry.prefill.may_end_unseen = False  # The engine aborts it, so its work must not be timed.
        self._prefill_load.release(entry, now)
        if self.is_whole:
            # A long prefill may be held until this rank's replies have finished.
            self._prefill_load.backlog.on_relief()
        else:
            self._decode_load.release(self._decode_entry, now)
        self._decode_timer.read(now)
        self._on_release(self)

    def _begin_stream(self, now: float) -> None:
        decode, self._has_streamed = self.decode, True
        # If the decode rank is full or prefilling, the first token has waited for that too.
        if self._decoding_since is not None and self._had_room and not self._decode_load.backlog.prefills:
            self._speed.observe_transfer(
                decode.prompt.length - decode.credit, now - self._decoding_since, now
            )
        self.prefill_ended(now)
        self._decode_load.prefilled(self._decode_entry, now)
        self._timed_from = self.generated_tokens, self._decode_timer.read(now)

    def _time_steps(self, tokens: int, now: float) -> None:
        """Learns from the token gaps since the last sample. The reply now has `tokens`."""
        if self._timed_from is None:
            return
        earlier_tokens, before = self._timed_from
        if (steps := (tokens - earlier_tokens) / self._shape.choices) >= _MIN_TOKENS_TO_LEARN_FROM:
            after = self._decode_timer.read(now)
            self._timed_from = tokens, after
            self._speed.observe_decode(steps, before, after, now)

    def _book(self, candidate: Candidate, work: PrefillWork | None, now: float) -> Entry:
        state, history = candidate.rank.state, self._shape.reuse_history
        depths = history.hit_depths(state.ages, candidate.prompt, is_first_leg=work is not None)
        held_s = now - (self._shape.arrived_at or now)
        entry = state.book(candidate.prompt, now, work, depths, self._shape.session, held_s)
        history.remember(state.ages, entry)
        return entry
