"""Decodes the common batch quickly: device blocks of plain text, in the format of current engines.

The types below admit nothing else, so msgspec does the checking. `wire.py` reads every other batch.
"""

from typing import Literal

import msgspec

from kvrouter.events.types import (
    DEVICE,
    HASH_MASK,
    BlockInactive,
    BlockRemoved,
    BlockStored,
    Event,
    pack_tokens,
)


class _OnDevice(msgspec.Struct, kw_only=True, gc=False):
    medium: Literal["GPU"] | None = None
    group_idx: int | None = None
    ownership: None = None


class _Stored(_OnDevice, tag="BlockStored"):
    block_hashes: list[int]
    token_ids: tuple[int, ...]
    block_size: int
    parent_block_hash: int | None = None
    kv_cache_spec_kind: Literal["full_attention", "mla_attention"] | None = None
    extra_keys: list[None] | None = None
    lora_id: None = None
    lora_name: None = None
    cache_salt: None = None
    request_cache_salt: None = None


class _Removed(_OnDevice, tag="BlockRemoved"):
    block_hashes: tuple[int, ...]


class _Inactive(_OnDevice, tag="BlockInactive"):
    block_hashes: list[int]


class _Batch(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: list[_Stored | _Removed | _Inactive]


_decode = msgspec.msgpack.Decoder(_Batch).decode


def decode_fast(payload: bytes) -> list[Event]:
    """Raises msgspec.DecodeError, ValueError or struct.error for any other batch."""
    events: list[BlockStored | BlockRemoved | BlockInactive] = []
    run: list[int] | None = None  # vLLM sends one removal per block; merged ones are faster to apply.
    group = None
    for raw in _decode(payload).events:
        if type(raw) is _Removed:
            if run is None or group != raw.group_idx:
                run, group = [], raw.group_idx
                events.append(BlockRemoved(run, DEVICE, group))
            run += raw.block_hashes
        elif type(raw) is _Stored:
            run = None
            events.append(_stored(raw))
        else:
            run = None
            events.append(BlockInactive(list(raw.block_hashes), raw.group_idx))
    for event in events:
        hashes = event.hashes
        if (hashes[0] if len(hashes) == 1 else min(hashes)) < 0:
            event.hashes = [each & HASH_MASK for each in hashes]
    return list(events)


def _stored(raw: _Stored) -> BlockStored:
    if not len(raw.token_ids) == len(raw.block_hashes) * raw.block_size > 0:
        raise ValueError("token_ids")
    parent = None if raw.parent_block_hash is None else raw.parent_block_hash & HASH_MASK
    return BlockStored(
        raw.block_hashes, parent, pack_tokens(raw.token_ids), raw.block_size, group=raw.group_idx
    )
