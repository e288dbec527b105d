"""Decodes the common batch quickly: device blocks of plain text, in the format of current engines.

The types below admit nothing else, so msgspec does the checking. `wire.py` reads every other batch.
"""

from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from kvrouter.events.removal_runs import RemovalRun, take_runs
from kvrouter.events.token_lists import Level, nest_token_lists
from kvrouter.events.types import (
    DEVICE,
    HASH_MASK,
    TOKEN_BYTES,
    BlockInactive,
    BlockRemoved,
    BlockStored,
    Event,
    pack_tokens,
)

Hash = TypeVar("Hash", bound=int)


class _OnDevice(msgspec.Struct, kw_only=True, gc=False):
    medium: Literal["GPU"] | None = None
    group_idx: int | None = None
    ownership: None = None


class _Stored(_OnDevice, Generic[Hash], tag="BlockStored"):
    block_hashes: list[Hash]
    block_size: int
    token_ids: tuple[int, ...] | msgspec.UnsetType = msgspec.UNSET
    nested_token_ids: Level | None = None
    parent_block_hash: Hash | None = None
    kv_cache_spec_kind: Literal["full_attention", "mla_attention"] | None = None
    extra_keys: list[None] | None = None
    lora_id: None = None
    lora_name: None = None
    cache_salt: None = None
    request_cache_salt: None = None


class _Removed(_OnDevice, Generic[Hash], tag="BlockRemoved"):
    block_hashes: list[Hash]


class _Inactive(_OnDevice, Generic[Hash], tag="BlockInactive"):
    block_hashes: list[Hash]


class _Batch(msgspec.Struct, Generic[Hash], array_like=True, gc=False):
    time: float
    events: list[_Stored[Hash] | _Removed[Hash] | _Inactive[Hash] | RemovalRun]


_decode_unsigned = msgspec.msgpack.Decoder(_Batch[Annotated[int, msgspec.Meta(ge=0)]]).decode
_decode_signed = msgspec.msgpack.Decoder(_Batch[int]).decode


def decode_fast(payload: bytes) -> list[Event]:
    """Raises msgspec.DecodeError, ValueError or struct.error for any other batch."""
    payload, runs = take_runs(payload)
    payload, nested = nest_token_lists(payload)
    try:
        batch = _decode_unsigned(payload)
    except msgspec.ValidationError:
        batch = _unsigned(_decode_signed(payload))
    events: list[Event] = []
    last: BlockRemoved | None = None  # Merged removals are faster to apply.
    for raw in batch.events:
        if type(raw) is _Stored:
            last, nested = None, nested - (raw.nested_token_ids is not None)
            events.append(_stored(raw))
        elif type(raw) is _Inactive:
            last = None
            events.append(BlockInactive(raw.block_hashes, raw.group_idx))
        else:
            if type(raw) is _Removed:
                hashes, group = raw.block_hashes, raw.group_idx
            elif runs:
                hashes, group = runs.pop(0), 0
            else:
                raise ValueError("a run that we did not take out")
            if last is not None and last.group == group:
                last.hashes += hashes
            else:
                events.append(last := BlockRemoved(hashes, DEVICE, group))
    if runs or nested:
        raise ValueError("bytes inside a value were taken for events or fields")
    return events


def _stored(raw: _Stored[int]) -> BlockStored:
    flat, nested, size = raw.token_ids, raw.nested_token_ids, raw.block_size
    if flat is msgspec.UNSET:
        tokens = b"".join(nested.inner) if nested else b""
    else:
        tokens = b"" if nested else pack_tokens(flat)
    if not len(tokens) == len(raw.block_hashes) * size * TOKEN_BYTES > 0:
        raise ValueError("token_ids")
    return BlockStored(raw.block_hashes, raw.parent_block_hash, tokens, size, DEVICE, group=raw.group_idx)


def _unsigned(batch: _Batch[int]) -> _Batch[int]:
    for raw in batch.events:
        if not isinstance(raw, RemovalRun):
            raw.block_hashes = [each & HASH_MASK for each in raw.block_hashes]
        if type(raw) is _Stored and raw.parent_block_hash is not None:
            raw.parent_block_hash &= HASH_MASK
    return batch
