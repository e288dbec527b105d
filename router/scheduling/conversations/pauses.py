"""Learns how likely a conversation is to come back after a reply, and how soon."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from kvrouter.router.scheduling.conversations.table import Conversation

# Each bucket's pauses are about a fifth longer than those of the one before, from a millisecond up.
_SHORTEST_S = 0.001
_GROWTH = 2**0.25
# Past this many replies all counts are halved, so that recent traffic weighs most.
_MAX_REPLIES = 4096
# A conversation that has come back this often is like any other that has.
_ESTABLISHED_TURNS = 2
# With fewer replies than this to go by, a later turn is taken to be like an earlier one.
_MIN_REPLIES = 16


@dataclass(slots=True)
class _Tally:
    replies: float = 0.0
    returns: dict[int, float] = field(default_factory=dict)
    """By the bucket of the pause."""


class Pauses:
    """First requests are tallied apart from later turns, since many have no sequel."""

    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[int, bool], _Tally] = defaultdict(_Tally)

    def replied(self, conversation: Conversation) -> None:
        tally = self._tally_of(conversation)
        tally.replies += 1
        if tally.replies > _MAX_REPLIES:
            tally.replies /= 2
            tally.returns = {bucket: count / 2 for bucket, count in tally.returns.items() if count > 0.1}

    def came_back(self, conversation: Conversation, pause_s: float) -> None:
        returns = self._tally_of(conversation).returns
        bucket = math.ceil(math.log(max(1.0, pause_s / _SHORTEST_S), _GROWTH))
        returns[bucket] = returns.get(bucket, 0.0) + 1

    def worth_keeping_s(self, conversation: Conversation, refill_s: float) -> float:
        """For how long an idle context should be kept. `refill_s` is the time to compute a whole cache of it.

        A context that takes a share of a rank's cache costs that share of the rank's time while it is kept,
        and saves that share of `refill_s` if its conversation comes back. We stop where the gain is greatest.
        """
        tally = self._tally_of(conversation)
        for turns in reversed(range(min(conversation.turns, _ESTABLISHED_TURNS))):
            if tally.replies < _MIN_REPLIES:
                tally = self._tallies[turns, conversation.is_named and not turns]
        still_idle, gain, best_gain, best_s, kept_s = tally.replies, 0.0, 0.0, 0.0, 0.0
        for bucket, returns in sorted(tally.returns.items()):
            until_s = _SHORTEST_S * _GROWTH**bucket
            gain += returns * refill_s - still_idle * (until_s - kept_s)
            still_idle, kept_s = max(0.0, still_idle - returns), until_s
            if gain > best_gain:
                best_gain, best_s = gain, until_s
        return best_s

    def usually_returns(self, conversation: Conversation) -> bool:
        """Whether most of those like it have come back."""
        tally = self._tally_of(conversation)
        return 2 * sum(tally.returns.values()) > max(tally.replies, _MIN_REPLIES)

    def _tally_of(self, conversation: Conversation) -> _Tally:
        turns = min(conversation.turns, _ESTABLISHED_TURNS)
        return self._tallies[turns, conversation.is_named and not turns]
