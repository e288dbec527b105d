"""Makes a batch's long lists of token ids decode a piece at a time.

A prompt's ids are thousands of integers. Made all at once, they are scattered over the gaps in Python's heap,
and each costs a cache miss. Made and packed a piece at a time, they reuse the same few kilobytes.

Ids differ in width, so a list cannot be cut without reading it. But headers can be put in front of it, so
that it reads as `[[[len(first), *first], *second], *third]`. Each level is packed as soon as it is complete.
"""

import struct
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple

from kvrouter.events.types import TOKEN_BYTES

_PIECE_TOKENS = 512
_USUAL_ID_BYTES = 3
_LIST, _NUMBER = b"\xdc", b"\xcd"  # In msgpack, each is followed by 16 bits.
_FLAT = msgspec.msgpack.encode("token_ids") + _LIST
_NESTED = msgspec.msgpack.encode("nested_token_ids")
_WHOLE_LEVEL = _LIST + (1 + _PIECE_TOKENS).to_bytes(2)
_pack_piece = struct.Struct(f"<{1 + _PIECE_TOKENS}I").pack


def nest_token_lists(payload: bytes) -> tuple[bytes, int]:
    """The batch with `nested_token_ids` for long `token_ids`, and how many those are.

    It means the same only if it decodes, and as many of its events have that field.
    """
    pieces, copied, searched = list[bytes](), 0, 0
    while len(payload) - searched > _PIECE_TOKENS and (start := payload.find(_FLAT, searched)) >= 0:
        ids_at = start + len(_FLAT) + 2
        count = int.from_bytes(payload[ids_at - 2 : ids_at])
        searched = ids_at + count * _USUAL_ID_BYTES  # A list that this leaps over simply stays flat.
        if count > _PIECE_TOKENS:
            levels, first = divmod(count, _PIECE_TOKENS)
            innermost = _LIST + (1 + first).to_bytes(2) + _NUMBER + first.to_bytes(2)
            pieces.append(payload[copied:start] + _NESTED + _WHOLE_LEVEL * levels + innermost)
            copied = ids_at
    return b"".join([*pieces, memoryview(payload)[copied:]]) if pieces else payload, len(pieces)


def _pack_level(level: Any) -> None:
    """Raises struct.error for an id that does not fit 32 unsigned bits."""
    inner, level.inner = level.inner, 0
    pieces, count = ([], inner) if type(inner) is int else (inner.inner, _PIECE_TOKENS)
    pieces.append(_pack_piece(*astuple(level))[TOKEN_BYTES : (1 + count) * TOKEN_BYTES])
    level.inner = pieces


if TYPE_CHECKING:

    class Level:
        inner: list[bytes]
        """Once it is decoded, the packed pieces of this level and of those inside it."""

else:
    Level = msgspec.defstruct(
        "Level",
        [("inner", "Level | int"), *((f"token_{place}", int, 0) for place in range(_PIECE_TOKENS))],
        module=__name__,
        namespace={"__post_init__": _pack_level},
        array_like=True,
        gc=False,
    )
