"""Rebuilds a rank from its stored copy into a new state, so that a bad copy never affects routing."""

import time
from collections.abc import Iterator
from itertools import chain

import msgspec

from kvrouter.events.sequence import SequenceTracker
from kvrouter.state.ages.tally import UNKNOWN_TIME
from kvrouter.state.index.changes import Change
from kvrouter.state.rank import RankState
from kvrouter.state.redis.archive import Head, entry_place, part_place
from kvrouter.state.redis.checkpoint import Part, Preamble, load
from kvrouter.state.redis.records import damaged, decode_record

_PART_DECODER: msgspec.msgpack.Decoder[Part] = msgspec.msgpack.Decoder(Part)
_ENTRY_DECODER = msgspec.msgpack.Decoder(list[tuple[int, int, list[Change]]])


def rebuild(
    head: Head, parts: list[bytes], entries: list[bytes], state: RankState, sequence: SequenceTracker
) -> Iterator[None]:
    """Fill a new state and a new tracker, in short steps. Raises RecordError."""
    now = time.monotonic()
    state.index.blocks.observer = None  # Ages are not stored, so there are none to track here.
    opened = (
        decode_record(part, part_place(head.generation, at), _PART_DECODER) for at, part in enumerate(parts)
    )
    preamble = next(opened, None)
    if not isinstance(preamble, Preamble):
        raise damaged()
    try:
        sequence.last = preamble.last_seq
        sequence.digests.extend(preamble.digests)
        yield from load(chain([preamble], opened), state, now)
        for number, entry in enumerate(entries, 1):
            for seq, digest, changes in decode_record(
                entry, entry_place(head.generation, number), _ENTRY_DECODER
            ):
                if sequence.last not in (None, seq - 1):
                    raise damaged()
                yield from state.index.apply(changes, now, UNKNOWN_TIME)
                sequence.advance(seq, digest)
    except (LookupError, ValueError, ArithmeticError):
        raise damaged() from None
    if sequence.last != head.seq:
        raise damaged()
    sequence.since, sequence.was_restored = head.since, True
