"""Every golden frame, decoded and indexed."""

import base64
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.events.dialect import EventDialect
from kvrouter.events.wire import CorruptBatchError, decode_batch
from tests.support.publisher import payload, removed, stored
from tests.support.ranks import feed, feed_payload, held, new_rank
from tests.support.recordings import read_recording

FRAMES = {line["name"]: base64.b64decode(line["payload_b64"]) for line in read_recording("event-shapes")}
TWELVE = range(101, 113)

# Scenario: (frames applied first, namespace that holds it, tokens held by tier, distinct device blocks)
EXPECTED = {
    "store-chain": ([], {}, (12, 0, 0), 3),
    "remove": (["store-chain"], {}, (4, 0, 0), 1),
    "clear": (["vllm-0.33.0/store-chain"], {}, (0, 0, 0), 0),
    "zmq-frames": (["vllm-0.33.0/store-chain"], {}, (0, 0, 0), 0),
    "duplicate": ([], {}, (4, 0, 0), 1),
    "dp-rank-1": ([], {}, (4, 0, 0), 1),
    "lora": ([], {"adapter": "sql"}, (4, 0, 0), 1),
    "vllm-0.10.1.1/lora": ([], {}, (0, 0, 0), 1),
    "bytes-hashes": ([], {}, (8, 0, 0), 2),
    "cache-salt": ([], {"salt": "tenant-a"}, (4, 0, 0), 1),
    "vllm-0.19.0/cache-salt": ([], {"salt": "tenant-a"}, (8, 0, 0), 2),
    "vllm-0.33.0/cache-salt": ([], {"salt": "tenant-a"}, (8, 0, 0), 2),
    "multimodal": ([], {}, (0, 0, 0), 2),
    "sglang-0.5.23/multimodal": ([], {}, (0, 0, 0), 1),
    "dynamo-format-media": ([], {}, (0, 0, 0), 1),
    "offload-placeholder": (["store-chain"], {}, (12, 0, 0), 3),
    "lmcache-inprocess": ([], {}, (0, 8, 0), 0),
    "lmcache-mp": (["store-chain"], {}, (12, 0, 0), 3),
    "offload-self-describing": ([], {}, (0, 0, 8), 0),
    "hybrid-groups": ([], {}, (12, 0, 0), 3),
    "mamba-no-hashes": ([], {}, (0, 0, 0), 0),
    "partial-block": (["store-chain"], {}, (12, 0, 0), 3),
    "lookahead": ([], {}, (8, 0, 0), 2),
    # On the wire, a hit reported again looks like a second copy. Hence we strip that mode from requests.
    "full-report-mode": ([], {}, (8, 0, 0), 2),
    "store-broken-parent": ([], {}, (8, 0, 0), 3),
    "sglang-0.5.2/remove": (["store-broken-parent"], {}, (8, 0, 0), 2),
    "split": (["store-broken-parent"], {}, (4, 0, 0), 3),
    "page-size-1": ([], {}, (0, 0, 0), 3),
    "eagle-bigram": ([], {}, (4, 0, 0), 2),
    "hicache": ([], {}, (0, 4, 0), 0),
    "storage-owner": ([], {}, (0, 0, 0), 0),
    "block-inactive-map": (["vllm-0.33.0/store-chain"], {}, (12, 0, 0), 3),
    "block-inactive-array": (["vllm-0.33.0/store-chain"], {}, (12, 0, 0), 3),
    "unknown-event": ([], {}, (0, 0, 0), 0),
}
SKIPPED = {
    "hybrid-groups": {"sparse_group": 1, "other_group": 1},
    "mamba-no-hashes": {"sparse_group": 1},
    "partial-block": {"partial_block": 1},
    "lmcache-inprocess": {"unaligned_chunk": 1},
    "storage-owner": {"unknown_owner": 2},
    "unknown-event": {"unknown_event": 1},
}


@pytest.mark.parametrize("name", FRAMES)
def test_golden_frame(name):
    producer, scenario = name.split("/")
    before, namespace, tiers, blocks = EXPECTED.get(name) or EXPECTED[scenario]
    rank = new_rank("sglang" if producer.startswith("sglang") else "vllm")
    for earlier in before:
        feed_payload(rank, FRAMES[earlier if "/" in earlier else f"{producer}/{earlier}"])

    skipped = feed_payload(rank, FRAMES[name])

    assert held(rank, TWELVE, **namespace) == tiers
    assert rank.index.cached_blocks() == blocks
    assert skipped + rank.index.status.skipped == SKIPPED.get(scenario, {})
    if namespace:
        assert held(rank, TWELVE) == (0, 0, 0)
    if "inactive" in scenario:
        assert rank.load.active_blocks == 1


def test_placeholder_tokens_do_not_match_blocks_that_hold_an_image():
    rank = new_rank()
    feed_payload(rank, FRAMES["vllm-0.33.0/multimodal"])
    assert held(rank, [101, 102, 9, 9, 9, 9, 103, 104]) == (0, 0, 0)


def test_signed_unsigned_and_byte_hashes_name_the_same_block():
    rank = new_rank()
    feed(rank, stored([-2], range(4)), stored([7], range(4, 8), parent=2**64 - 2))
    assert held(rank, range(8)) == (8, 0, 0)
    feed(rank, removed(b"x" * 24 + (2**64 - 2).to_bytes(8)))
    assert held(rank, range(8)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (stored([1], [1, 2, 3]), "token_count_mismatch"),
        (stored([1], [1, 2, 3, -4]), "malformed_event"),
        (stored([1.5], range(4)), "malformed_event"),
        (stored([1], range(4), medium="TAPE"), "unknown_medium"),
        (stored([1], range(4), lora_name=7), "malformed_event"),
        (["BlockStored", [1]], "malformed_event"),
        ({"no": "type"}, "malformed_event"),
        (17, "malformed_event"),
    ],
)
def test_a_bad_event_is_counted_and_its_batch_goes_on(event, reason):
    rank = new_rank()
    assert feed(rank, event, stored([2], range(4), later_field=1)) == {reason: 1}
    assert held(rank, range(4)) == (4, 0, 0)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xc1", b"\x91" * 100_000, msgspec.msgpack.encode({"a": 1}), payload(removed("text"))],
    ids=len,
)
def test_a_batch_that_may_hide_a_removal_is_corrupt(data):
    with pytest.raises(CorruptBatchError):
        decode_batch(data, EventDialect(), Counter())


_ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("cache_salt"), inner),
    max_leaves=8,
)
_FIELDS = [
    *stored([], []),
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "cache_salt",
    "kv_cache_spec_kind",
]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(_FIELDS), _ANYTHING, max_size=2), st.sampled_from(["GPU", "CPU"]))
def test_no_value_of_any_field_keeps_later_events_from_being_indexed(changes, medium):
    rank = new_rank()
    feed(rank, stored([11, 12], range(20, 28)))
    feed(rank, stored([1, 2], range(8), medium=medium) | changes)
    feed(rank, stored([21, 22], range(30, 38)))
    assert held(rank, range(30, 38)) == (8, 0, 0)


@pytest.mark.parametrize("block_size", [1, 4])
def test_sglangs_wide_image_tokens_leave_the_text_before_them_and_the_chain_after(block_size):
    rank, image = new_rank("sglang"), 1_000_000 + 2**62 - 1
    hashes = list(range(32 // block_size))
    first = stored(hashes, [*range(16), *[image] * 16], block_size=block_size)
    after = stored([99], [5] * block_size, parent=hashes[-1], block_size=block_size)
    assert not feed(rank, first, after)
    assert (rank.index.cached_blocks(), rank.index.status.orphans) == (len(hashes) + 1, 0)
    assert held(rank, [*range(16), *[image % 2**31] * 16]) == (16, 0, 0)
