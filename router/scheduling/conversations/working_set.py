"""What one rank must keep in its cache, for none of its resident conversations to be evicted."""

from collections.abc import Container
from dataclasses import dataclass

from kvrouter.events.types import Tier
from kvrouter.router.scheduling.conversations.table import Conversation
from kvrouter.router.workers.worker import Rank
from kvrouter.state.index.chains import Chains, ChainSegment
from kvrouter.state.index.keys import stride_of
from kvrouter.state.load.ledger import Entry

_MAX_CONTEXTS = 1024


def capacity_of(rank: Rank) -> int:
    """In tokens, or 0 if unknown. A lower tier copies the one above, and only events show its size."""
    index = rank.state.index
    if not (index.capacity_tokens and index.keeps_cache):
        return 0
    lower = max(index.blocks.blocks_in(Tier.HOST), index.blocks.blocks_in(Tier.STORAGE))
    return max(index.capacity_tokens, lower * index.block_size)


@dataclass(slots=True)
class _Context:
    chain: ChainSegment
    tail_tokens: int
    """The end of the prompt that fills no block, and the reply."""
    other_tokens_before: int


class WorkingSet:
    """Everything that the rank has used since it last used the longest idle of its residents.

    The cache is LRU, so all of that must be kept for that resident to survive: even what nobody needs again.
    """

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.capacity = capacity_of(rank)
        self.contexts: dict[Conversation, _Context] = {}
        """The least recently used first."""
        self.swapped_in: Entry | None = None
        """The last request that was admitted here after a wait."""
        self._chains = Chains()
        self._tail_tokens = 0
        self._other_tokens = 0

    @property
    def tokens(self) -> int:
        """A prefix that several conversations share counts once."""
        oldest = next(iter(self.contexts.values()), None)
        others = self._other_tokens - oldest.other_tokens_before if oldest else 0
        return self._chains.distinct_keys * self._stride + self._tail_tokens + others

    @property
    def _stride(self) -> int:
        return stride_of(self.rank.state.index.block_size)

    @property
    def unused_tokens(self) -> int:
        """What is left of the cache for idle contexts, once the requests that were sent here have theirs."""
        state = self.rank.state
        return self.capacity - state.load.active_blocks * state.index.block_size

    @property
    def is_swapping(self) -> bool:
        """Whether the context of the last request to be admitted is still being computed."""
        if (entry := self.swapped_in) is None or entry not in self.rank.state.load.ledger.entries:
            return False
        return entry.prefill is not None if entry.is_first_leg else not entry.is_prefilled

    @property
    def is_cache_full(self) -> bool:
        """Loosely, since blocks that running requests have not filled yet are not announced."""
        index = self.rank.state.index
        return 2 * index.cached_blocks() * index.block_size > (index.capacity_tokens or 0)

    def keeps(self, conversation: Conversation, now: float) -> bool:
        return conversation.rank is self.rank and now < conversation.protected_until

    def residents(self, now: float) -> list[Conversation]:
        return [each for each in self.contexts if self.keeps(each, now)]

    def use(self, conversation: Conversation, entry: Entry) -> None:
        """The entry's tokens replace the conversation's earlier ones, and become the most recently used."""
        self.remove(conversation)
        self.contexts[conversation] = _Context(
            self._chains.add(entry.keys), entry.own_tokens, self._other_tokens
        )
        self._tail_tokens += entry.own_tokens
        if len(self.contexts) > _MAX_CONTEXTS:
            self.remove(next(iter(self.contexts)))

    def note_other(self, tokens: int) -> None:
        """A request that we do not follow as a conversation has stored this much."""
        self._other_tokens += tokens

    def remove(self, conversation: Conversation) -> None:
        if context := self.contexts.pop(conversation, None):
            self._chains.remove(context.chain)
            self._tail_tokens -= context.tail_tokens

    def refresh(self, now: float) -> None:
        self.capacity = capacity_of(self.rank)
        for conversation in self._evictable(now, ()):
            self.remove(conversation)

    def tokens_of(self, conversation: Conversation) -> int:
        """Those that no other conversation here shares."""
        context = self.contexts[conversation]
        return self._chains.unshared(context.chain) * self._stride + context.tail_tokens

    def tokens_without(self, leaving: Container[Conversation], now: float) -> int:
        """The working set now, if these residents may be evicted."""
        return self.tokens - sum(map(self.tokens_of, self._evictable(now, leaving)))

    def _evictable(self, now: float, leaving: Container[Conversation]) -> list[Conversation]:
        """The contexts that the engine would evict before it came to one that we keep."""
        found = []
        for conversation in self.contexts:
            if not (conversation.running and conversation.rank is self.rank):
                if self.keeps(conversation, now) and conversation not in leaving:
                    break
                found.append(conversation)
        return found
