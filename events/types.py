"""Engine events in one form, whichever release sent them."""

import struct
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Final

from msgspec import Struct

TOKEN_BYTES = 4
"""Token ids travel as packed little-endian 32-bit integers, which slice and hash without a Python loop."""
HASH_MASK = 2**64 - 1
"""Engine hashes are held unsigned."""


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    """Raises struct.error for anything but integers that fit 32 unsigned bits."""
    return _packer(len(token_ids))(*token_ids)


@lru_cache(64)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}I").pack


class Tier(StrEnum):
    """Where a block is kept, fastest first."""

    DEVICE = "device"
    HOST = "host"
    STORAGE = "storage"


DEVICE: Final = Tier.DEVICE
"""For code that runs once per event: Python 3.11 is slow to look up an enum's member."""


class BlockStored(Struct, gc=False):
    hashes: list[int]
    parent: int | None
    tokens: bytes
    """Empty in offload events, where a missing parent does not mean a root."""
    block_size: int
    tier: Tier = Tier.DEVICE
    adapter: str | None = None
    salt: str | None = None
    media: list[bytes] | None = None
    """Per block, the identity of its images or embeddings; empty for plain text."""
    group: int | None = None
    window: int | None = None
    """In tokens, for a sliding-window group. `hashes` may then cover only the last blocks of `tokens`."""


class SparseStored(Struct, gc=False):
    """A store of a cache group that we cannot match prompts against, such as Mamba's states."""


class BlockRemoved(Struct, gc=False):
    hashes: list[int]
    tier: Tier = Tier.DEVICE
    group: int | None = None


class BlockInactive(Struct, gc=False):
    """No running request holds these device blocks any more. They stay cached."""

    hashes: list[int]
    group: int | None = None


class AllBlocksCleared(Struct, gc=False):
    pass


Event = BlockStored | SparseStored | BlockRemoved | BlockInactive | AllBlocksCleared
