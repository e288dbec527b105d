"""Drives a RankState without sockets."""

from collections import Counter

from events.types import EngineKind
from events.wire import decode_batch, pack_tokens
from state.keys import Prompt
from state.rank import RankState
from tests.support.publisher import payload


def new_rank(engine="vllm", **facts):
    state = RankState(EngineKind(engine), **facts)
    state.hears_events = True
    return state


def prompt(token_ids, **namespace):
    return Prompt(pack_tokens(list(token_ids)), **namespace)


def feed(state, *events, now=0.0):
    return feed_payload(state, payload(*events), now)


def feed_payload(state, data, now=0.0):
    """Returns what the decoder skipped."""
    skipped = Counter()
    list(state.apply(decode_batch(data, state.engine, skipped), now))
    return skipped


def held(state, token_ids, **namespace):
    """Tokens held on (device, host, storage), for a prompt that goes one token past `token_ids`."""
    match = state.match(prompt([*token_ids, 0], **namespace))
    return match.device, match.host, match.storage
