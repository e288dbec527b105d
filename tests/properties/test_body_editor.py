import json

from hypothesis import example, given
from hypothesis import strategies as st

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.nesting import measure
from tests.properties.strategies import DAMAGE, SCALARS, TEXT, damaged, nested

REMOVED = ["kv_transfer_params", "bootstrap_host", "data_parallel_rank"]
REMOVED_EXTRAS = ["kv_transfer_params", "kv_cache_report_mode"]
SPACE = st.sampled_from(["", "", " ", "\r\n\t"])
# The text of values, some of which would change if they were decoded and written again.
VALUES = st.builds(json.dumps, nested(SCALARS), ensure_ascii=st.booleans()) | st.sampled_from(
    ["1.10", "1E+2", "-0", "9" * 30, '"\\u0041\\/"', "[ 1 ,2 ]"]
)


@st.composite
def objects(draw, fields):
    """The text of an object, whose keys may repeat or be escaped, and the text of each key's last value."""
    pairs, space, parts = draw(st.lists(fields, max_size=4)), draw(SPACE), []
    for key, value in pairs:
        name = json.dumps(key).replace("_", draw(st.sampled_from(["_", "_", "\\u005f"])))
        parts.append(space.join(["", name, ":", value, ""]))
    return "{" + ",".join(parts) + "}", dict(pairs)


EXTRAS = objects(st.tuples(st.sampled_from(REMOVED_EXTRAS) | TEXT, VALUES)).map(lambda each: each[0])
BODIES = objects(
    st.tuples(st.sampled_from([*REMOVED, "model"]) | TEXT, VALUES) | st.tuples(st.just("vllm_xargs"), EXTRAS)
)


def every_key(raw):
    keys = []
    json.loads(raw, object_pairs_hook=lambda pairs: keys.extend(key for key, _ in pairs))
    return keys


def cleaned(raw):
    fields = {key: value for key, value in json.loads(raw).items() if key not in REMOVED}
    if isinstance(extras := fields.get("vllm_xargs"), dict):
        fields["vllm_xargs"] = {key: value for key, value in extras.items() if key not in REMOVED_EXTRAS}
    return fields


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(BODIES)
@example(('{"vllm_xargs": {"kv_transfer_params": 1}, "vllm_xargs": {}}', {}))
@example(('{"vllm_xargs": {"kv_transfer_params": 1, "odd": Infinity}}', {}))
def test_the_routers_fields_go_and_every_other_value_keeps_its_bytes(written):
    text, values = written
    body = Body(text.encode())
    assert json.loads(body.raw) == cleaned(text)
    assert not {*REMOVED, *REMOVED_EXTRAS} & {*every_key(body.raw)}
    for key in values.keys() - {*REMOVED, "vllm_xargs"}:
        assert values[key].encode() in body.raw
        assert body.get(key) == json.loads(values[key])
    if not {*REMOVED, "vllm_xargs"} & {*every_key(text)}:
        assert body.raw == text.encode()


@given(BODIES, st.dictionaries(st.sampled_from(["model", *REMOVED]), nested(SCALARS)), st.data())
def test_an_edit_changes_only_what_it_names(written, changes, data):
    text, values = written
    body, without = Body(text.encode()), data.draw(st.sets(st.sampled_from(["absent", *values])))
    edited = body.edited(changes, without)
    expected = {key: value for key, value in (cleaned(text) | changes).items() if key not in without}
    assert json.loads(edited) == expected
    assert all(values[key].encode() in edited for key in expected.keys() - {*changes, "vllm_xargs"})
    assert json.loads(body.edited({})) == cleaned(text)


@given(BODIES, DAMAGE)
@example(('{"a": "b"}', {}), [(7, 0, b"\xe9")])
def test_damaged_bytes_are_refused_exactly_when_an_engine_could_not_read_them(written, damage):
    raw = damaged(written[0].encode(), damage)
    try:
        expected = cleaned(raw.decode())
        json.dumps([*expected, *expected.get("vllm_xargs", "")], ensure_ascii=False).encode()
    except (ValueError, AttributeError):
        expected = 400
    try:
        found = json.loads(Body(raw).raw)
    except ApiError as error:
        found = error.status
    assert found == expected


@given(nested(SCALARS), st.lists(st.none() | TEXT, max_size=6), st.booleans())
def test_depth_and_fields_are_measured_as_a_parser_would_in_slices_of_any_size(value, wrappers, only_ascii):
    for key in wrappers:
        value = [value, [], key] if key is None else {key: value}
    raw = json.dumps(value, ensure_ascii=only_ascii).encode()
    for slice_bytes in (1, 2, 3, 7, len(raw)):
        *_, shape = measure(raw, slice_bytes)
        assert (shape.depth, shape.fields) == (depth_of(value), len(every_key(raw)))
