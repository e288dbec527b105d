"""Recognises that a prompt continues an earlier one, from its block keys."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Container
from dataclasses import dataclass, field

from kvrouter.router.workers.worker import Rank

MAX_CONVERSATIONS = 32_768
# The end of a prompt may not survive into the next turn, since chat templates and agents rewrite it. This
# share must survive, or the second if the client names its session, as when a template drops old reasoning.
_KEPT_SHARE = 15 / 16
_KEPT_SHARE_IF_NAMED = 3 / 4
# Keys are compared only at these depths, which lie about 2% apart. So a lookup is short for any prompt.
_DEPTHS = sorted({math.ceil(2 ** (step / 32)) for step in range(32 * 24)})


@dataclass(eq=False, slots=True)
class Conversation:
    anchors: list[int] = field(default_factory=list)
    """Keys near the end of its last prompt. Any prompt that has one of them continues it."""
    length: int = 0
    common_tokens: int = 0
    """What was cached of its first prompt, such as a system prompt that others share."""
    turns: int = 0
    """How many times in a row it has come back with a longer prompt."""
    is_named: bool = False
    tenant: str | None = None
    """Known only from this replica's requests, while conversations take turns."""
    stored_key: int | None = None
    """A key deep in its context, if the rank's events had announced it when its last reply ended."""
    running: int = 0
    idle_since: float | None = None
    keep_s: float = 0.0
    """For how long after a reply its context is worth its room. 0 if it is not expected back."""
    protected_until: float = -math.inf
    rank: Rank | None = None
    """The rank whose working set has its context."""
    resident_since: float = 0.0
    turns_in_slice: int = 0
    waiting_since: float | None = None
    """This outlasts a request, so a client that times out and tries again keeps its place."""

    @property
    def was_evicted(self) -> bool:
        return bool(self.rank and self.stored_key and self.stored_key not in self.rank.state.index.tree)


class ConversationTable:
    """The conversations seen most recently. Keys are rooted in the adapter and salt, so these never mix."""

    def __init__(self) -> None:
        self._by_anchor: dict[int, Conversation] = {}
        self._by_age: dict[Conversation, None] = {}

    def at(self, anchor: int) -> Conversation | None:
        return self._by_anchor.get(anchor)

    def find(self, keys: list[int], session: int) -> Conversation | None:
        """The one whose last prompt shares the most. A shared system prompt alone matches none."""
        known = self._by_anchor
        for depth in reversed(_DEPTHS[: bisect_right(_DEPTHS, len(keys))]):
            key = keys[depth - 1]
            if found := known.get(key) or (session and known.get(key ^ session)):
                return found
        return None

    def remember(self, conversation: Conversation, keys: list[int], length: int, session: int) -> None:
        """This is now its last prompt. It has at least one key."""
        self._drop(conversation)
        conversation.anchors = _keys_from(keys, _KEPT_SHARE)
        if session:
            conversation.anchors.append(_keys_from(keys, _KEPT_SHARE_IF_NAMED)[0] ^ session)
        # Questions about one document vary in length. Measured against the longest, few look like a turn.
        is_alike = length > _KEPT_SHARE * conversation.length
        conversation.length = max(length, conversation.length) if is_alike else length
        conversation.is_named = bool(session)
        self._by_anchor.update(dict.fromkeys(conversation.anchors, conversation))
        self._by_age[conversation] = None
        if len(self._by_age) > MAX_CONVERSATIONS:
            self._drop(next(iter(self._by_age)))

    def forget_ranks(self, gone: Container[Rank | None]) -> None:
        """A conversation can stay here for hours, and must not keep a removed rank in memory."""
        for conversation in self._by_age:
            if conversation.rank in gone:
                conversation.rank = None

    def _drop(self, conversation: Conversation) -> None:
        self._by_age.pop(conversation, None)
        for anchor in conversation.anchors:
            if self._by_anchor.get(anchor) is conversation:
                del self._by_anchor[anchor]


def _keys_from(keys: list[int], share: float) -> list[int]:
    """The compared keys that lie past this share of the prompt, or else the last of them."""
    end = bisect_right(_DEPTHS, len(keys))
    start = min(bisect_left(_DEPTHS, share * len(keys)), end - 1)
    return [keys[depth - 1] for depth in _DEPTHS[start:end]]
