import struct
from collections import Counter
from contextlib import suppress

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from kvrouter.events.types import AllBlocksCleared, BlockInactive, BlockRemoved, BlockStored, Tier
from kvrouter.events.wire import CorruptBatchError, decode_batch
from kvrouter.router.engines.registry import profile_of, profiles
from tests.properties.strategies import DAMAGE, SCALARS, damaged, nested
from tests.support.ranks import new_rank

HASHES = st.lists(st.integers(0, 5) | st.integers(2**63 - 1, 2**64 - 1), min_size=1, max_size=3)
MEDIA = {
    "GPU": Tier.DEVICE,
    None: Tier.DEVICE,
    "CPU": Tier.HOST,
    "CPU_PINNED": Tier.HOST,
    "DISK": Tier.STORAGE,
}
HASH_FORMS = [
    lambda value: value,
    lambda value: value - 2**64 * (value >= 2**63),
    lambda value: b"\xab" * 24 + value.to_bytes(8),
]
KINDS = st.sampled_from(sorted(profiles()))
ANYTHING = nested(SCALARS | st.binary(max_size=3) | st.floats())
FIELDS = ["type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"]
FIELDS += ["lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "cache_salt", "ownership"]


@st.composite
def events(draw):
    """An event as a map, with its fields in the order of the array form, and what it means."""
    kind = draw(st.sampled_from([BlockStored, BlockRemoved, BlockInactive, AllBlocksCleared]))
    form, hashes = draw(st.sampled_from(HASH_FORMS)), draw(HASHES)
    medium = draw(st.sampled_from(list(MEDIA)))
    sent = {"type": kind.__name__, "block_hashes": list(map(form, hashes))}
    if kind is AllBlocksCleared:
        return {"type": kind.__name__}, AllBlocksCleared()
    if kind is BlockInactive:
        return sent, BlockInactive(hashes)
    if kind is BlockRemoved:
        return sent | {"medium": medium}, BlockRemoved(hashes, MEDIA[medium])
    size, parent = draw(st.integers(1, 4)), draw(st.none() | st.integers(0, 5))
    first, adapter = draw(st.integers(0, 2**32 - 13)), draw(st.sampled_from([None, "adapter"]))
    tokens = list(range(first, first + size * len(hashes)))
    sent |= {"parent_block_hash": None if parent is None else form(parent), "token_ids": tokens}
    sent |= {"block_size": size, "lora_id": None, "medium": medium, "lora_name": adapter}
    packed = b"".join(struct.pack("<I", token) for token in tokens)
    return sent, BlockStored(hashes, parent, packed, size, MEDIA[medium], adapter)


def encoded(sent, as_arrays):
    return msgspec.msgpack.encode([1.0, [list(each.values()) for each in sent] if as_arrays else sent, 0])


def one_removal_each(decoded):
    return [
        part
        for event in decoded
        for part in (
            [BlockRemoved([each], event.tier) for each in event.hashes]
            if isinstance(event, BlockRemoved)
            else [event]
        )
    ]


def decode_and_apply(payload, kind):
    rank, skipped = new_rank(), Counter()
    with suppress(CorruptBatchError):
        list(rank.apply(decode_batch(payload, profile_of(kind).event_dialect, skipped), 0.0))
    return skipped


@given(st.lists(events(), max_size=6), st.booleans(), KINDS, st.integers(0, 6))
def test_every_encoding_means_the_same_and_an_unknown_event_spoils_no_other(batch, as_arrays, kind, at):
    sent, skipped = [each for each, _ in batch], Counter()
    sent.insert(at, {"type": "FromALaterRelease"})
    decoded = decode_batch(encoded(sent, as_arrays), profile_of(kind).event_dialect, skipped)
    assert one_removal_each(decoded) == one_removal_each(meaning for _, meaning in batch)
    assert skipped == {"unknown_event": 1}


@given(events(), st.dictionaries(st.sampled_from(FIELDS), ANYTHING, max_size=2), st.booleans(), KINDS)
def test_an_event_with_any_values_is_decoded_or_counted_or_loses_its_batch(event, changes, as_arrays, kind):
    sent, skipped = event[0] | changes, Counter()
    try:
        decoded = decode_batch(encoded([sent], as_arrays), profile_of(kind).event_dialect, skipped)
    except CorruptBatchError:
        assert sent["type"] == "BlockRemoved"
        return
    assert len(decoded) + skipped.total() == 1
    assert not (sent["type"] == "BlockRemoved" and skipped["malformed_event"])
    list(new_rank().apply(decoded, 0.0))


@given(st.lists(events(), max_size=3), st.booleans(), DAMAGE, st.binary(max_size=20), KINDS)
def test_damaged_bytes_raise_nothing_else_and_add_no_label(batch, as_arrays, damage, noise, kind):
    reasons = {"unknown_event", "malformed_event", "unknown_medium", "token_count_mismatch"}
    reasons |= {"inactive_off_device", "sparse_group"}
    for payload in (damaged(encoded([each for each, _ in batch], as_arrays), damage), noise):
        assert decode_and_apply(payload, kind).keys() <= reasons
