"""Takes the long runs of removals out of a batch while it is still bytes.

vLLM evicts the blocks for a prompt with one event each, and those differ only in the 8 bytes of their hashes.
Decoding them one by one would cost half as much as decoding the prompt's tokens.
"""

import struct
import sys
from array import array

import msgspec


class RemovalRun(msgspec.Struct, tag=True, gc=False):
    """Stands in a batch where a run was taken out."""


_STAND_IN = msgspec.msgpack.encode(RemovalRun())

# A removal from the device as vLLM 0.24 and later write it, before and after its hash. It is 8 words long.
_BEFORE = b"\x84\xa4type\xacBlockRemoved\xacblock_hashes\x91\xcf"
_AFTER = b"\xa6medium\xa3GPU\xa9group_idx\x00"
_EVENT_WORDS, _EVENT_BYTES = 8, 64
_LETTER = _BEFORE.index(b"R")  # No other type of event has it there.
_SHORTEST_RUN, _LONGEST_RUN = 16, 1024

# A list of three, the engine's time, and the start of a list of 16 to 65,535 events.
_HEADER = struct.Struct(">2s8scH")
_HEADER_MARKS = b"\x93\xcb", b"\xdc"


def take_runs(payload: bytes) -> tuple[bytes, list[list[int]]]:
    """The batch with a `RemovalRun` for each long run, and the hashes of each.

    It means the same only if it decodes, and has as many of them among its events as there are runs.
    """
    runs: list[list[int]] = []
    if len(payload) < _SHORTEST_RUN * _EVENT_BYTES:
        return payload, runs
    *opening, events = _HEADER.unpack_from(payload)
    if (opening[0], opening[2]) != _HEADER_MARKS:
        return payload, runs
    pieces, copied, searched = list[bytes](), _HEADER.size, _HEADER.size
    while (start := payload.find(_BEFORE, searched)) >= 0:
        letters = payload[start + _LETTER : start + _LONGEST_RUN * _EVENT_BYTES : _EVENT_BYTES]
        count = len(letters) - len(letters.lstrip(b"R"))
        searched = start + count * _EVENT_BYTES
        if _SHORTEST_RUN <= count <= events and (hashes := _hashes_of(payload, start, count)):
            runs.append(hashes)
            pieces += payload[copied:start], _STAND_IN
            copied, events = searched, events - count + 1
    if runs:
        payload = b"".join([_HEADER.pack(*opening, events), *pieces, memoryview(payload)[copied:]])
    return payload, runs


def _hashes_of(payload: bytes, start: int, count: int) -> list[int] | None:
    """None if any of the events differs from the usual one in more than its hash."""
    end = start + count * _EVENT_BYTES
    if end > len(payload):
        return None
    words = array("Q", payload[start + len(_BEFORE) : end] + _BEFORE)  # Each hash begins a row.
    hashes = words[::_EVENT_WORDS]
    del words[::_EVENT_WORDS]
    if words.tobytes() != (_AFTER + _BEFORE) * count:
        return None
    if sys.byteorder == "little":
        hashes.byteswap()
    return hashes.tolist()
