"""Turns the msgpack payload of any vLLM, SGLang or LMCache release into typed events."""

import struct
from collections import Counter
from typing import Any

import msgspec

from kvrouter.events.dialect import EventDialect
from kvrouter.events.fast_path import decode_fast
from kvrouter.events.reasons import SkipReason
from kvrouter.events.types import (
    HASH_MASK,
    AllBlocksCleared,
    BlockInactive,
    BlockRemoved,
    BlockStored,
    Event,
    SparseStored,
    Tier,
    pack_tokens,
)

# Older releases send an event as an array: its type, then these fields.
_ARRAY_FIELDS = {
    "BlockStored": (
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
    "BlockInactive": ("block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": (),
}
_TIERS = {
    "gpu": Tier.DEVICE,
    "cpu": Tier.HOST,
    "cpu_pinned": Tier.HOST,
    "storage": Tier.STORAGE,
    "disk": Tier.STORAGE,
    "external": Tier.STORAGE,
}
# Only these groups keep a block for every position of the prompt.
_DENSE_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_ENDLESS_WINDOW = 2**31
_ABOVE_ANY_VOCABULARY = 2**31
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, struct.error)

Fields = dict[str, Any]


class CorruptBatchError(Exception):
    """The batch cannot be read, or may hold a removal that cannot be read."""


class _SkippedError(Exception):
    """One event is left out. The argument is the reason to count."""


def decode_batch(payload: bytes, dialect: EventDialect, skipped: Counter[SkipReason]) -> list[Event]:
    """Decode one batch, in order. Each event that is left out adds its reason to `skipped`."""
    try:
        return decode_fast(payload)
    except (msgspec.DecodeError, ValueError, RecursionError, struct.error):
        return decode_any(payload, dialect, skipped)


def decode_any(payload: bytes, dialect: EventDialect, skipped: Counter[SkipReason]) -> list[Event]:
    try:
        batch = msgspec.msgpack.decode(payload)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise CorruptBatchError("not msgpack") from error
    if not (isinstance(batch, list) and len(batch) >= 2 and isinstance(batch[1], list)):
        raise CorruptBatchError("not a list of events")

    events: list[Event] = []
    for raw in batch[1]:
        try:
            _append(events, _decode_event(raw, dialect))
        except _SkippedError as skip:
            skipped[skip.args[0]] += 1
        except _MALFORMED:
            skipped[SkipReason.MALFORMED_EVENT] += 1
    return events


def _append(events: list[Event], event: Event) -> None:
    # vLLM sends one removal per block; the index handles a run of them much faster.
    if isinstance(event, BlockRemoved) and events:
        last = events[-1]
        if isinstance(last, BlockRemoved) and last.tier is event.tier and last.group == event.group:
            last.hashes += event.hashes
            return
    events.append(event)


def _decode_event(raw: Any, dialect: EventDialect) -> Event:
    name = raw[0] if isinstance(raw, list) else raw["type"]
    if name not in _ARRAY_FIELDS:
        raise _SkippedError(SkipReason.UNKNOWN_EVENT)
    if name == "AllBlocksCleared":
        return AllBlocksCleared()
    fields: Fields = dict(zip(_ARRAY_FIELDS[name], raw[1:], strict=False)) if isinstance(raw, list) else raw
    if dialect.ownership_marks_foreign_blocks and fields.get("ownership") is not None:
        raise _SkippedError(SkipReason.UNKNOWN_OWNER)
    if name == "BlockStored":
        return _stored(fields)
    if name == "BlockInactive":
        if _tier(fields) is not Tier.DEVICE:
            raise _SkippedError(SkipReason.INACTIVE_OFF_DEVICE)
        return BlockInactive(_hashes(fields["block_hashes"]), _group(fields))
    try:
        return BlockRemoved(_hashes(fields["block_hashes"]), _tier(fields), _group(fields))
    except _MALFORMED as error:
        raise CorruptBatchError("unreadable removal") from error


def _stored(fields: Fields) -> BlockStored | SparseStored:
    window = _window(fields)
    if window is None and fields.get("kv_cache_spec_kind") not in _DENSE_KINDS:
        return SparseStored()
    tier = _tier(fields)
    hashes = _hashes(fields["block_hashes"])
    parent = fields.get("parent_block_hash")
    block_size = fields["block_size"]
    if not isinstance(block_size, int) or block_size < 0:
        raise ValueError("block_size")
    token_ids = fields["token_ids"] or []
    if token_ids and isinstance(token_ids[0], list):
        token_ids = [pair[0] for pair in token_ids]  # SGLang's EAGLE sends overlapping pairs.

    expected = len(hashes) * block_size
    if tier is not Tier.DEVICE and len(token_ids) == expected + 1:
        token_ids = token_ids[:-1]  # LMCache ends a chunk one token late.
    is_offload_notice = tier is not Tier.DEVICE and not token_ids
    if window and tier is Tier.DEVICE:
        is_whole = block_size > 0 and len(token_ids) >= max(1, expected) and not len(token_ids) % block_size
    else:
        is_whole = bool(hashes) and (is_offload_notice or len(token_ids) == expected > 0)
    if not is_whole:
        raise _SkippedError(SkipReason.TOKEN_COUNT_MISMATCH)

    event = BlockStored(
        hashes,
        None if parent is None else _hashes([parent])[0],
        _packed(token_ids),
        block_size,
        tier,
        group=_group(fields),
        window=window,
    )
    _read_namespace(fields, event)
    return event


def _window(fields: Fields) -> int | None:
    if fields.get("kv_cache_spec_kind") not in _WINDOW_KINDS:
        return None
    window = fields.get("kv_cache_spec_sliding_window") or _ENDLESS_WINDOW
    if not isinstance(window, int) or window < 0:
        raise ValueError("kv_cache_spec_sliding_window")
    return min(window, _ENDLESS_WINDOW)


def _packed(token_ids: list[Any]) -> bytes:
    try:
        return pack_tokens(token_ids)
    except struct.error:
        # SGLang uses 62 bits of an image's digest as its token ids. Ours only have to differ from text's.
        top = _ABOVE_ANY_VOCABULARY
        return pack_tokens([top + each % top if each >= 2 * top else each for each in token_ids])


def _read_namespace(fields: Fields, event: BlockStored) -> None:
    adapter = fields.get("lora_name")
    salt = fields.get("request_cache_salt", fields.get("cache_salt"))
    if isinstance(adapter, dict):  # SGLang 0.5.19 uses this array slot for the salt.
        salt, adapter = adapter.get("cache_salt"), None

    extra_keys = fields.get("extra_keys")
    if extra_keys and any(extra_keys):
        if len(extra_keys) != len(event.hashes):
            raise ValueError("extra_keys")
        # Each block has an untagged list: the adapter's name, media pairs, the salt, an embedding digest.
        entries = [(entry or [])[1 if adapter else 0 :] for entry in extra_keys]
        salt = next((item for item in entries[0] if isinstance(item, str)), salt)
        media = [[item for item in entry if not isinstance(item, str)] for entry in entries]
        if any(media):
            event.media = [msgspec.msgpack.encode(items) if items else b"" for items in media]

    if adapter is None and fields.get("lora_id") is not None:
        # Requests never give this worker-local id, so the name only has to differ from the base model's.
        adapter = f"\0{fields['lora_id']}"
    if not (isinstance(adapter, str | None) and isinstance(salt, str | None)):
        raise ValueError("namespace")
    event.adapter, event.salt = adapter, salt


def _hashes(raw: Any) -> list[int]:
    """One form for signed, unsigned and byte hashes. vLLM's integer is its digest's last 8 bytes."""
    if not isinstance(raw, list):
        raise TypeError("block_hashes")
    return [int.from_bytes(item[-8:]) if type(item) is bytes else item & HASH_MASK for item in raw]


def _tier(fields: Fields) -> Tier:
    tier = _TIERS.get((fields.get("medium") or "gpu").lower())
    if tier is None:
        raise _SkippedError(SkipReason.UNKNOWN_MEDIUM)
    return tier


def _group(fields: Fields) -> int | None:
    group = fields.get("group_idx")
    if not isinstance(group, int | None):
        raise TypeError("group_idx")
    return group
