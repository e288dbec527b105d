"""Cache changes as each engine kind encodes them."""

import hashlib
from typing import Any

import msgspec

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.changes import Change, Cleared, Inactive, Removed, Stored

Event = dict[str, Any]

_MEDIA = {
    "vllm": {"device": "GPU", "host": "CPU", "storage": "STORAGE"},
    "sglang": {"device": "GPU", "host": "CPU_PINNED"},
}
_FIRST_IMAGE_TOKEN = 1_000_000


def encode_batch(changes: list[Change], config: EngineConfig, rank: int, now: float) -> bytes:
    events = [event for change in changes for event in _as_maps(change, config)]
    if config.event_form == "array":
        return msgspec.msgpack.encode([now, [_as_array(event, config) for event in events], rank])
    return msgspec.msgpack.encode([now, events, rank])


def _as_maps(change: Change, config: EngineConfig) -> list[Event]:
    if config.kind == "vllm" and isinstance(change, Stored) and change.tier != "device":
        return [_offloaded(digest, change, config) for digest in change.digests]
    return [_as_map(change, config)]


def _offloaded(digest: bytes, change: Stored, config: EngineConfig) -> Event:
    """vLLM's offloading connector names one block an event, by its hash alone."""
    event = {
        "type": "BlockStored",
        "block_hashes": [_hash(digest, config)],
        "parent_block_hash": None,
        "token_ids": [],
        "block_size": 0,
        "lora_id": None,
        "medium": _MEDIA["vllm"][change.tier],
        "lora_name": None,
    }
    if config.event_form == "array":
        return event | {"extra_keys": None, "group_idx": 0, "kv_cache_spec_kind": None}
    return event | {"group_idx": 0}


def _as_map(change: Change, config: EngineConfig) -> Event:
    if isinstance(change, Cleared):
        return {"type": "AllBlocksCleared"}
    hashes = [_hash(digest, config) for digest in change.digests]
    match change:
        case Stored():
            return {"type": "BlockStored", "block_hashes": hashes, **_stored_fields(change, config)}
        case Removed():
            group = {"group_idx": 0} if config.kind == "vllm" else {}
            medium = _MEDIA[config.kind][change.tier]
            return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, **group}
        case Inactive():
            return {"type": "BlockInactive", "block_hashes": hashes, "medium": "GPU"}


def _stored_fields(change: Stored, config: EngineConfig) -> Event:
    prompt, size = change.prompt, config.block_size
    fields: Event = {
        "parent_block_hash": _hash(change.parent, config) if change.parent else None,
        "token_ids": change.tokens,
        "block_size": size,
        "lora_id": None,
        "medium": _MEDIA[config.kind][change.tier],
    }
    if config.kind == "sglang":
        optional = {"cache_salt": prompt.salt, "lora_name": prompt.adapter}
        fields["token_ids"] = _with_image_tokens(change)
        return fields | {name: value for name, value in optional.items() if value}
    starts = range(change.start, change.start + len(change.tokens), size)
    group: Event = {"kv_cache_spec_kind": "full_attention"}
    if change.kept is not None:
        starts = range(change.kept.start * size, change.kept.stop * size, size)
        group = {
            "kv_cache_spec_kind": "sliding_window",
            "kv_cache_spec_sliding_window": config.sliding_window,
        }
    return fields | {
        "lora_id": config.adapters.index(prompt.adapter) + 1 if prompt.adapter else None,
        "lora_name": prompt.adapter,
        "extra_keys": [prompt.extra_keys(start, start + size) or None for start in starts],
        "group_idx": 0,
        **group,
    }


def _with_image_tokens(change: Stored) -> list[int]:
    """SGLang puts an id of 62 bits, made from the image's content, in the place of each of its tokens."""
    tokens = list(change.tokens)
    for image in change.prompt.images:
        wide = _FIRST_IMAGE_TOKEN + int(hashlib.sha256(image.identifier.encode()).hexdigest(), 16) % 2**62
        start = image.start - change.start
        for position in range(max(0, start), min(len(tokens), start + image.length)):
            tokens[position] = wide
    return tokens


def _as_array(event: Event, config: EngineConfig) -> list[Any]:
    """The layouts of vLLM 0.23 and SGLang 0.5.19, the last releases that sent arrays."""
    values = list(event.values())
    if event["type"] != "BlockStored":
        return values
    if config.kind == "vllm":
        return values if config.sliding_window else [*values, None]
    salt = [{"cache_salt": event["cache_salt"]}] if "cache_salt" in event else []
    return values[: list(event).index("medium") + 1] + salt


def _hash(digest: bytes, config: EngineConfig) -> int | bytes:
    form = config.hash_form or ("unsigned" if config.kind == "vllm" else "signed")
    return digest if form == "bytes" else int.from_bytes(digest[-8:], "big", signed=form == "signed")
