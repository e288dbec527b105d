"""Drives a RankState without sockets."""

from collections import Counter

from kvrouter.events.sequence import SequenceTracker
from kvrouter.events.types import pack_tokens
from kvrouter.events.wire import decode_batch
from kvrouter.router.engines.registry import profile_of
from kvrouter.state.index.keys import Prompt
from kvrouter.state.rank import RankState
from kvrouter.state.redis.archive import Head, entry_place, part_place
from kvrouter.state.redis.checkpoint import dump
from kvrouter.state.redis.records import encode_record
from kvrouter.state.redis.restore import rebuild
from tests.support.publisher import payload


def new_rank(engine="vllm", **facts):
    state = RankState(profile_of(engine).event_dialect, **facts)
    state.index.has_live_events = True
    return state


def prompt(token_ids, **namespace):
    return Prompt(pack_tokens(list(token_ids)), **namespace)


def feed(state, *events, now=0.0):
    return feed_payload(state, payload(*events), now)


def feed_payload(state, data, now=0.0):
    """Returns what the decoder skipped."""
    skipped = Counter()
    list(state.apply(decode_batch(data, state.dialect, skipped), now))
    return skipped


def held(state, token_ids, **namespace):
    """Tokens held on (device, host, storage), for a prompt that goes one token past `token_ids`."""
    match = state.index.match(prompt([*token_ids, 0], **namespace))
    return match.device, match.host, match.storage


class StoredCopy:
    """A rank in the stored format: a checkpoint taken now, and all its later changes as one batch."""

    def __init__(self, state):
        self._state = state
        self._parts = [
            encode_record(part, part_place("g", at))
            for at, part in enumerate(filter(None, dump(state, None, [])))
        ]
        state.index.journal = []

    def restore(self):
        entry = encode_record([(0, 0, self._state.index.journal)], entry_place("g", 1))
        head = Head("g", "", None, 0, 0, 0, len(self._parts), 0, 1, 0)
        restored = RankState(self._state.dialect)
        restored.index.has_live_events = True
        list(rebuild(head, self._parts, [entry], restored, SequenceTracker()))
        return restored
