import json
import operator
import re

from hypothesis import example, given
from hypothesis import strategies as st

from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.protocol.sse import EventFramer
from kvrouter.router.protocol.stream import Chunk, StreamReader
from kvrouter.router.protocol.usage import with_hit
from tests.properties.strategies import CUTS, DAMAGE, SCALARS, damaged, nested, pieces

NEWLINES = st.sampled_from([b"\n", b"\r\n", b"\r"])
LINES = st.sampled_from([b"data: {}", b"data:", b": ping", b"event: error", "data: é😀".encode(), b" "])
NOISE = st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"\xff", b"{"]), max_size=20).map(b"".join)
# Valid JSON that no Python value would be written as, and bytes that are not JSON at all.
ODD = {"huge": b"1e999", "long": b"9" * 5000, "half": b'"\\ud83d"', "latin": b'"\xe9"'}
VALUES = nested(SCALARS | st.sampled_from(list(ODD)))


def some_of(**fields):
    return st.fixed_dictionaries({}, optional={**fields, "other": VALUES})


def written(value):
    return re.sub(
        rb'"(huge|long|half|latin)"', lambda name: ODD[name[1].decode()], json.dumps(value).encode()
    )


COUNTS = st.none() | st.integers(-1, 50)
DETAILS = st.none() | some_of(cached_tokens=COUNTS, cached_tokens_per_turn=VALUES)
USAGES = some_of(
    prompt_tokens=COUNTS,
    input_tokens=COUNTS,
    prompt_tokens_details=DETAILS,
    input_tokens_details=DETAILS,
    cache_read_input_tokens=COUNTS,
    cache_creation_input_tokens=COUNTS,
)
WITH_A_HIT = [
    {"prompt_tokens": 40, "prompt_tokens_details": {"cached_tokens": 40}},
    {"input_tokens": 40, "input_tokens_details": {"cached_tokens": 40}},
    {"input_tokens": 0, "cache_read_input_tokens": 40},
]
WITH_USAGE = st.builds(
    lambda usage, place: {place: {"usage": usage}} if place else {"usage": usage},
    st.builds(operator.or_, USAGES, st.sampled_from([{}, *WITH_A_HIT])),
    st.sampled_from([None, "response", "message"]),
)
CODES = st.sampled_from([0, 200, 399, 400, 599, 600, True, "400"])
ERRORS = st.fixed_dictionaries({"code": CODES}) | some_of(code=VALUES, type=VALUES, message=VALUES) | VALUES
EVENTS = some_of(
    type=st.sampled_from(["error", "response.failed", "ping", "message_start"]),
    object=st.just("error"),
    error=ERRORS,
    response=some_of(error=ERRORS),
    choices=st.lists(some_of(delta=some_of(role=VALUES), finish_reason=VALUES), max_size=1),
)


@given(st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=5), NEWLINES, LINES, CUTS)
def test_each_event_is_passed_on_as_soon_as_it_is_whole(events, newline, unfinished, cuts):
    whole = [newline.join(lines) + newline * 2 for lines in events]
    stream, framer = b"".join(whole) + unfinished + newline, EventFramer()
    boundaries = [b"".join(whole[:count]) for count in range(len(whole) + 1)]
    fed = passed = b""
    for piece in pieces(stream, cuts):
        fed, passed = fed + piece, passed + framer.feed(piece)
        assert passed == max(each for each in boundaries if fed.startswith(each))
    assert framer.partial == unfinished + newline


@given(NOISE, CUTS)
def test_any_bytes_pass_unchanged_and_are_cut_only_after_a_blank_line(stream, cuts):
    framer, passed = EventFramer(), b""
    for piece in pieces(stream, cuts):
        if events := framer.feed(piece):
            passed += events
            assert passed.splitlines()[-1] == b""
    assert passed + framer.partial == stream


@given(EVENTS | st.fixed_dictionaries({"error": ERRORS}), DAMAGE, NOISE)
@example({"type": "error", "other": "huge"}, [], b"")
@example({"object": "error", "other": "latin"}, [], b"")
def test_any_event_is_read_without_raising(event, damage, noise):
    sound = b"data: %b\n\n" % written(event)
    for events in (sound, damaged(sound, damage), noise):
        reader = StreamReader()
        assert reader.feed(events).data + reader.finish().data == events
        assert reader.error is None or (400 <= reader.error.status <= 599 and reader.error.message)


TOKENS = st.fixed_dictionaries(
    {
        "choices": st.lists(
            st.fixed_dictionaries(
                {"delta": st.sampled_from([{"content": "a"}, {"content": ""}, {"tool_calls": [{}]}, None])},
                optional={"finish_reason": st.sampled_from([None, "stop"])},
            ),
            min_size=1,
            max_size=2,
        )
    },
    optional={
        "usage": some_of(completion_tokens=COUNTS, prompt_tokens=COUNTS, prompt_tokens_details=DETAILS)
    },
)
TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
READS = st.builds(
    b"data: %b%b".__mod__, st.tuples((TOKENS | EVENTS).map(written), NEWLINES.map(b"%b\n".__mod__))
)


def public(reader):
    return {name: value for name, value in vars(reader).items() if not name.startswith("_")}


@given(st.lists(READS | NOISE | st.sampled_from([TOKEN, TOKEN * 2, TOKEN[:9]]), max_size=6))
def test_the_shortcut_for_one_token_reads_what_the_whole_reader_would(reads):
    quick, plain = StreamReader(), StreamReader()
    assert not quick.read_token(TOKEN)
    assert quick.feed(TOKEN) == plain.feed(TOKEN) == plain.feed(TOKEN)
    assert quick.read_token(TOKEN)
    for data in reads:
        chunk = Chunk(data, events=1, deltas=1) if quick.read_token(data) else quick.feed(data)
        assert (chunk, public(quick)) == (plain.feed(data), public(plain))


@given(WITH_USAGE, DAMAGE, st.integers(0, 50))
@example({"usage": {"prompt_tokens": 9, "cache_read_input_tokens": 1}}, [], 0)
@example({"usage": {"input_tokens": 9, "cache_read_input_tokens": 1, "other": "huge"}}, [], 0)
def test_any_usage_is_read_without_raising_and_any_hit_that_is_read_can_be_corrected(reply, damage, hit):
    for payload in (written(reply), damaged(written(reply), damage)):
        usage = read_output(payload).usage
        if usage is not None and usage.cached_tokens is not None:
            hit = max(0, min(hit, usage.prompt_tokens))
            corrected = with_hit(payload, hit)
            assert corrected == payload or read_output(corrected).usage.cached_tokens == hit
