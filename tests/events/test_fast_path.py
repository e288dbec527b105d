"""The fast decoder either declines a batch, or reads it as the general one does."""

import struct
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.events.dialect import EventDialect
from kvrouter.events.fast_path import decode_fast
from kvrouter.events.wire import decode_any
from kvrouter.router.engines.registry import profiles
from tests.events.test_shapes import FRAMES
from tests.support.publisher import inactive, payload, removed, stored

_USUAL = [
    stored([1, 2**64 - 1], range(8), medium="GPU", group_idx=0, extra_keys=[None, None]),
    stored([-3], range(4), parent=-2, kv_cache_spec_kind="full_attention"),
    removed(1, group_idx=0),
    removed(-3, 2, group_idx=0),
    removed(4, group_idx=1),
    inactive(-3),
]
_FIELDS = [*_USUAL[0], "lora_name", "cache_salt", "request_cache_salt", "ownership", "kv_cache_spec_kind"]
_VALUES = [None, True, 0, 4, -4, 1.5, "", "GPU", "CPU", "mamba", [], [5], [b"5"], [["salt"], None], [-1] * 4]


def declines_or_agrees(data):
    try:
        events = decode_fast(data)
    except (msgspec.DecodeError, ValueError, struct.error):
        return
    for engine in profiles().values():
        skipped = Counter()
        assert (events, {}) == (decode_any(data, engine.event_dialect, skipped), skipped)


def test_it_takes_the_usual_events():
    data = payload(*_USUAL)
    assert decode_fast(data) == decode_any(data, EventDialect(), Counter())


@pytest.mark.parametrize("scenario", ["store-chain", "remove"])
def test_it_takes_what_a_current_vllm_sends(scenario):
    assert decode_fast(FRAMES[f"vllm-0.33.0/{scenario}"])


def test_golden_frames():
    for data in FRAMES.values():
        declines_or_agrees(data)


def test_any_one_field_changed():
    for event in _USUAL:
        for field in _FIELDS:
            declines_or_agrees(payload({name: value for name, value in event.items() if name != field}))
            for value in _VALUES:
                declines_or_agrees(payload(event | {field: value}))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(_USUAL), max_size=6))
def test_any_order_of_events(events):
    data = payload(*events)
    assert decode_fast(data) == decode_any(data, EventDialect(), Counter())
