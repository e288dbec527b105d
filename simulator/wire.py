"""Cache changes as each engine kind encodes them."""

from typing import Any

import msgspec

from simulator.config import EngineConfig
from simulator.core.changes import Change, Cleared, Inactive, Removed, Stored

Event = dict[str, Any]


def encode_batch(changes: list[Change], config: EngineConfig, rank: int, now: float) -> bytes:
    events = [_as_map(change, config) for change in changes]
    if config.event_form == "array":
        return msgspec.msgpack.encode([now, [_as_array(event, config) for event in events], rank])
    return msgspec.msgpack.encode([now, events, rank])


def _as_map(change: Change, config: EngineConfig) -> Event:
    if isinstance(change, Cleared):
        return {"type": "AllBlocksCleared"}
    hashes = [_hash(digest, config) for digest in change.digests]
    match change:
        case Stored():
            return {"type": "BlockStored", "block_hashes": hashes, **_stored_fields(change, config)}
        case Removed():
            group = {"group_idx": 0} if config.kind == "vllm" else {}
            return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **group}
        case Inactive():
            return {"type": "BlockInactive", "block_hashes": hashes, "medium": "GPU"}


def _stored_fields(change: Stored, config: EngineConfig) -> Event:
    prompt, size = change.prompt, config.block_size
    fields: Event = {
        "parent_block_hash": _hash(change.parent, config) if change.parent else None,
        "token_ids": change.tokens,
        "block_size": size,
        "lora_id": None,
        "medium": "GPU",
    }
    if config.kind == "sglang":
        optional = {"cache_salt": prompt.salt, "lora_name": prompt.adapter}
        return fields | {name: value for name, value in optional.items() if value}
    starts = range(change.start, change.start + len(change.tokens), size)
    return fields | {
        "lora_id": config.adapters.index(prompt.adapter) + 1 if prompt.adapter else None,
        "lora_name": prompt.adapter,
        "extra_keys": [prompt.extra_keys(start, start + size) or None for start in starts],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def _as_array(event: Event, config: EngineConfig) -> list[Any]:
    """The layouts of vLLM 0.23 and SGLang 0.5.19, the last releases that sent arrays."""
    values = list(event.values())
    if event["type"] != "BlockStored":
        return values
    if config.kind == "vllm":
        sliding_window = None
        return [*values, sliding_window]
    salt = [{"cache_salt": event["cache_salt"]}] if "cache_salt" in event else []
    return values[: list(event).index("medium") + 1] + salt


def _hash(digest: bytes, config: EngineConfig) -> int | bytes:
    form = config.hash_form or ("unsigned" if config.kind == "vllm" else "signed")
    return digest if form == "bytes" else int.from_bytes(digest[-8:], "big", signed=form == "signed")
