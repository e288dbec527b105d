"""The fast decoder either declines a batch, or reads it as the general one does."""

import random
import struct
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.events import fast_path
from kvrouter.events.dialect import EventDialect
from kvrouter.events.fast_path import decode_fast
from kvrouter.events.removal_runs import take_runs
from kvrouter.events.token_lists import nest_token_lists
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
_FIELDS += ["nested_token_ids"]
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


def evictions(count, **changes):
    """As vLLM evicts for a prompt."""
    chance, fields = random.Random(count), {"medium": "GPU", "group_idx": 0} | changes
    return [removed(chance.randrange(2**32, 2**64), **fields) for _ in range(count)]


def long_store(count, ids=(7, 200, 205, 0xCDCE, 70_000, 2**32 - 1)):
    return stored([count], random.Random(count).choices(ids, k=count), block_size=count)


def is_taken_and_agrees(data):
    return decode_fast(data) == decode_any(data, EventDialect(), Counter())


def test_the_removals_of_a_current_vllm_are_taken_as_a_run():
    [time, [first, second], rank] = msgspec.msgpack.decode(FRAMES["vllm-0.35.0/remove"])
    data = msgspec.msgpack.encode([time, [first, second] * 8, rank])
    assert take_runs(data)[1] == [(first["block_hashes"] + second["block_hashes"]) * 8]
    assert is_taken_and_agrees(data)


@pytest.mark.parametrize(("count", "runs"), [(15, []), (16, [16]), (1030, [1024]), (1040, [1024, 16])])
@pytest.mark.parametrize("around", [[], _USUAL[:1], _USUAL[:3], _USUAL[2:]])
def test_a_run_of_removals_of_any_length(count, runs, around):
    data = payload(*around, *evictions(count), *around)
    assert is_taken_and_agrees(data)
    if around in ([], _USUAL[:1]):
        assert list(map(len, take_runs(data)[1])) == runs


@pytest.mark.parametrize("odd", [*_USUAL, *evictions(1, group_idx=1), *evictions(1, medium="CPU")])
@pytest.mark.parametrize("place", [0, 1, 20, 39, 40])
def test_a_run_with_an_odd_event_in_it(odd, place):
    events = evictions(40)
    events.insert(place, odd)
    declines_or_agrees(payload(*events))


@pytest.mark.parametrize("count", [512, 513, 1023, 1024, 1025, 65_535, 65_536])
def test_a_token_list_of_any_length(count):
    data = payload(long_store(count), *evictions(20), _USUAL[1], long_store(600))
    assert nest_token_lists(data)[1] == 1 + (512 < count < 65_536)
    assert is_taken_and_agrees(data)


def test_lists_of_short_ids_one_after_another():
    assert is_taken_and_agrees(payload(*(long_store(count, ids=[1, 2]) for count in range(600, 610))))


@pytest.mark.parametrize("odd", [None, True, -1, 2**32, 1.0, "5", [5], [5, 6]])
@pytest.mark.parametrize("place", [0, 87, 88, 599])
def test_a_long_token_list_with_an_odd_id_is_declined(odd, place):
    event = long_store(600)
    event["token_ids"][place] = odd
    with pytest.raises((msgspec.DecodeError, ValueError, struct.error)):
        decode_fast(payload(event))


@pytest.mark.parametrize("inside", [evictions(16), [long_store(600)], [long_store(1024)]])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_what_looks_like_events_inside_a_value_is_not_taken_for_them(inside, as_bytes):
    value = msgspec.msgpack.encode(inside) if as_bytes else inside
    for following in range(32):
        declines_or_agrees(payload(_USUAL[0] | {"later_field": value}, *[inactive(5)] * following))


def test_a_batch_that_has_our_own_stand_ins_is_declined():
    only_nested = {name: value for name, value in _USUAL[1].items() if name != "token_ids"}
    for event in ({"type": "RemovalRun"}, only_nested | {"nested_token_ids": [4, 0, 1, 2, 3]}):
        for others in ([], [*evictions(16), long_store(600)]):
            with pytest.raises(ValueError, match=r"run|inside"):
                decode_fast(payload(*others, event))


def test_a_field_that_comes_twice():
    data = payload(long_store(600) | {"token_idz": [1] * 4}, long_store(4) | {"token_idz": [1] * 600})
    for times in (1, 2):
        declines_or_agrees(data.replace(b"token_idz", b"token_ids", times))


def test_a_long_batch_with_any_byte_damaged_is_declined_or_read_as_if_whole(monkeypatch):
    """The general decoder is no measure here: unlike the fast one, it checks the text of unknown fields."""
    data, chance = payload(_USUAL[0], *evictions(17), long_store(520), _USUAL[2]), random.Random(0)
    taken = {}
    for at in range(len(data)):
        wrongs = b"", bytes([data[at] ^ 1]), chance.randbytes(1), chance.randbytes(2)
        for damaged in (data[:at], *(data[:at] + wrong + data[at + 1 :] for wrong in wrongs)):
            with suppress(msgspec.DecodeError, ValueError, struct.error):
                taken[damaged] = decode_fast(damaged)
    monkeypatch.setattr(fast_path, "take_runs", lambda whole: (whole, []))
    monkeypatch.setattr(fast_path, "nest_token_lists", lambda whole: (whole, 0))
    assert len(taken) > 1000
    assert all(decode_fast(damaged) == events for damaged, events in taken.items())
