"""Which of one model's conversations are resident on which rank, as the bookings of all replicas show."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kvrouter.router.scheduling.conversations.due_times import MARGIN
from kvrouter.router.scheduling.conversations.homes import Homes, homes_among
from kvrouter.router.scheduling.conversations.pauses import Pauses
from kvrouter.router.scheduling.conversations.stakes import Stakes
from kvrouter.router.scheduling.conversations.table import Conversation, ConversationTable
from kvrouter.router.scheduling.conversations.working_set import WorkingSet
from kvrouter.router.scheduling.speed import SpeedModel
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.keys import Prompt, stride_of
from kvrouter.state.load.ledger import Entry

# A prompt that takes less of a rank's cache than this is not followed as a conversation.
_SMALLEST_SHARE = 1 / 256
SHORT_SHARE = 0.2
"""A request is short if it adds less than this share of a context. A context that lacks less is cached."""


class Recognised(NamedTuple):
    conversation: Conversation
    """It has no anchors if it is new."""
    prompt: Prompt
    keys: list[int]


class Residency:
    def __init__(self, model: str, speed: SpeedModel, ttft_target_s: float, may_bypass: bool) -> None:
        self.model = model
        self.speed = speed
        self.table = ConversationTable()
        self.working_sets: dict[Rank, WorkingSet] = {}
        self.homes = Homes()
        self.ranks: list[Rank] = []
        self.thrashes_until = -math.inf
        """Set when some of the context of a resident that has come back is evicted."""
        self.stakes = Stakes()
        self.ttft_target_s = ttft_target_s
        self._may_bypass = may_bypass
        self._pauses = Pauses()
        self._layouts: dict[tuple[str, int], int] = {}
        """The least capacity for each engine kind and block size. Each has keys of its own."""

    def refresh(self, now: float) -> Iterator[int]:
        """Run it periodically, and when `ranks` has changed. It yields the number of contexts just read."""
        self.homes = homes_among(self.ranks, self._may_bypass)
        homes = self.homes.usual + self.homes.spare
        for rank in (gone := self.working_sets.keys() - homes):
            del self.working_sets[rank]
            if isinstance(observer := rank.state.load.observer, _RankObserver):
                observer.detach(now)
        if gone:
            self.table.forget_ranks(gone)
        for rank in homes:
            if rank not in self.working_sets:
                self.working_sets[rank] = WorkingSet(rank)
                rank.state.load.observer = _RankObserver(self, self.working_sets[rank])
        yield len(homes)
        layouts: dict[tuple[str, int], int] = {}
        for rank, working_set in self.working_sets.items():
            working_set.refresh(now)
            # In a thrashing fleet, a context is usually evicted while its next turn waits in the engine.
            if working_set.tokens > working_set.capacity:
                for resident in working_set.residents(now):
                    if resident.running:
                        self._note_if_evicted(resident, working_set, now)
            layout = rank.worker.facts.kind, rank.state.index.block_size
            layouts[layout] = min(working_set.capacity, layouts.get(layout, working_set.capacity))
            yield 1
        self._layouts = layouts

    def recognise(self, prompts: dict[str, Prompt], session: int) -> Recognised | None:
        """None if we would not follow the request as a conversation. Changes nothing."""
        found = None
        for (kind, size), capacity in self._layouts.items():
            prompt = prompts.get(kind)
            if prompt and _is_followed(keys := prompt.keys(size), size, prompt.length, capacity):
                if known := self.table.find(keys, session):
                    return Recognised(known, prompt, keys)
                found = Recognised(Conversation(), prompt, keys)
        return found

    def is_expected_back(self, conversation: Conversation) -> bool:
        return bool(conversation.turns) or self._pauses.usually_returns(conversation)

    def refill_s(self, length: int, capacity: int) -> float:
        return self.speed.prefill_s(0, length) * capacity / length

    def began(self, entry: Entry, working_set: WorkingSet, now: float) -> Conversation:
        conversation = self.table.find(entry.keys, entry.session) or Conversation()
        if entry.is_first_leg or not conversation.running:
            self._note_stakes(conversation, entry, now)
        self.note_return(conversation, entry.prompt_tokens, now - entry.held_s, now)
        self.table.remember(conversation, entry.keys, entry.prompt_tokens, entry.session)
        if conversation.waiting_since is not None:
            working_set.swapped_in = entry
        if conversation.waiting_since is not None or conversation.rank is not working_set.rank:
            conversation.resident_since, conversation.turns_in_slice = now, 0
        conversation.turns_in_slice += 1
        conversation.rank, conversation.waiting_since = working_set.rank, None
        conversation.running += 1
        conversation.keep_s = self._keep_s(conversation, working_set)
        conversation.protected_until = math.inf if conversation.keep_s else -math.inf
        return conversation

    def ended(self, conversation: Conversation, entry: Entry, working_set: WorkingSet, now: float) -> None:
        conversation.running -= 1
        if conversation.running or conversation.waiting_since is not None:
            return
        if entry.is_prefilled:
            self._pauses.replied(conversation)
            conversation.idle_since = now
        key = entry.keys[int((1 - SHORT_SHARE) * len(entry.keys))]  # Engines evict from the end.
        conversation.stored_key = key if key in working_set.rank.state.index.tree else None
        conversation.keep_s = self._keep_s(conversation, working_set)
        conversation.protected_until = now + conversation.keep_s

    def note_return(self, conversation: Conversation, length: int, arrived_at: float, now: float) -> None:
        """A prompt of this length matches the conversation. It counts only if that was idle."""
        if conversation.idle_since is None:
            return
        pause_s, conversation.idle_since = arrived_at - conversation.idle_since, None
        if length <= conversation.length:
            conversation.turns = 0
            return
        self._pauses.came_back(conversation, pause_s)
        conversation.turns += 1
        working_set = conversation.rank and self.working_sets.get(conversation.rank)
        if working_set and pause_s < conversation.keep_s and conversation.was_evicted:
            self._note_if_evicted(conversation, working_set, now)
            working_set.remove(conversation)

    def _note_stakes(self, conversation: Conversation, entry: Entry, now: float) -> None:
        length, prefill = entry.prompt_tokens, entry.prefill
        # However loose the target, waits that outlast a client's own pauses cost it most of its turns.
        limit_s = min(self.ttft_target_s, conversation.keep_s or math.inf)
        self.stakes.note_wait(entry.held_s + (prefill.due_at - now if prefill else 0) > limit_s)
        if not (known := conversation.length):
            conversation.common_tokens = prefill.cached_tokens if prefill else 0
        elif known < length:
            # Without the fixed time, which is only a guess on a fleet whose every turn is a miss.
            common = min(conversation.common_tokens, known)
            self.stakes.note_return(self.speed.span_s(common, length), self.speed.span_s(known, length))

    def _note_if_evicted(self, resident: Conversation, working_set: WorkingSet, now: float) -> None:
        # If the cache is not full, the engine has restarted or emptied it.
        if resident.turns and resident.was_evicted and working_set.is_cache_full:
            self.thrashes_until = now + self.refill_s(resident.length, working_set.capacity)

    def _keep_s(self, conversation: Conversation, working_set: WorkingSet) -> float:
        refill_s = self.refill_s(conversation.length, working_set.capacity)
        # A turn that waits in another replica's queue looks like a longer pause.
        return MARGIN * self._pauses.worth_keeping_s(conversation, refill_s)


class _RankObserver:
    def __init__(self, residency: Residency, working_set: WorkingSet) -> None:
        self._residency = residency
        self._working_set = working_set
        self._running: dict[Entry, Conversation] = {}

    def opened(self, entry: Entry, now: float) -> None:
        working_set = self._working_set
        if _is_followed(entry.keys, entry.block_size, entry.prompt_tokens, working_set.capacity):
            conversation = self._running[entry] = self._residency.began(entry, working_set, now)
            working_set.use(conversation, entry)
        elif working_set.contexts:
            working_set.note_other(entry.prefill.tokens if entry.prefill else entry.prompt_tokens)

    def closed(self, entry: Entry, now: float) -> None:
        working_set = self._working_set
        if conversation := self._running.pop(entry, None):
            self._residency.ended(conversation, entry, working_set, now)
            working_set.use(conversation, entry)
        elif working_set.contexts:
            prompt_in_blocks = len(entry.keys) * stride_of(entry.block_size)
            working_set.note_other(entry.own_tokens + prompt_in_blocks - entry.prompt_tokens)

    def detach(self, now: float) -> None:
        self._working_set.rank.state.load.observer = None
        for entry in list(self._running):
            self.closed(entry, now)


def _is_followed(keys: list[int], block_size: int, length: int, capacity: int) -> bool:
    """Not if it is short, or if much of it has no keys, as in a batch."""
    known = len(keys) * stride_of(block_size)
    return known >= max(_SMALLEST_SHARE * capacity, length / 2)
