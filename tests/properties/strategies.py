from itertools import pairwise

from hypothesis import strategies as st

# Mostly the characters that a JSON or SSE reader can trip over.
TEXT = st.text(st.sampled_from('"\\[]{}:, \n\r\0aé€😀'), max_size=6)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(-1e9, 1e9) | TEXT
CUTS = st.lists(st.integers(0, 2**16), max_size=8) | st.just(range(500))  # Or after every byte.
DAMAGE = st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 3), st.binary(max_size=3)), max_size=3)


def nested(leaves, keys=TEXT):
    def containers(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)

    return st.recursive(leaves, containers, max_leaves=6)


def pieces(data, cuts):
    ends = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(ends)]


def damaged(data, damage):
    for place, removed, inserted in damage:
        at = place % (len(data) + 1)
        data = data[:at] + inserted + data[at + removed :]
    return data
