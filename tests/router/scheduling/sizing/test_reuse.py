from random import Random

import pytest

from kvrouter.router.scheduling.sizing import reuse
from kvrouter.router.scheduling.sizing.reuse import STEP_TOKENS, ReuseAges


def keys_of(path):
    return [hash(tuple(path[: depth + 1])) % 2**60 for depth in range(len(path))]


def test_every_prefix_has_the_age_that_a_plain_table_gives():
    random, ages, last_used = Random(1), ReuseAges(), {}
    for now in range(500):
        keys = keys_of(random.choices((0, 1, 2), (6, 2, 1), k=random.randrange(12)))
        found, start = [], 0
        for tokens, age_s in ages.visit(keys, STEP_TOKENS, now):
            found += [age_s] * ((tokens - start) // STEP_TOKENS)
            start = tokens
        assert found == [now - last_used[key] for key in keys if key in last_used]
        last_used |= dict.fromkeys(keys, now)


@pytest.mark.parametrize(("stride", "known"), [(16, 896), (48, 960), (512, 512)])
def test_a_prefix_is_found_at_any_block_size(stride, known):
    ages = ReuseAges()
    ages.visit(keys_of([1] * (1000 // stride)), stride, 0)
    assert ages.visit(keys_of([1] * (3000 // stride)), stride, 7) == [(known, 7)]


def test_the_oldest_prompts_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(reuse, "_MAX_KEYS", 12)
    ages = ReuseAges()
    for number in range(4):
        ages.visit(keys_of([number] * 4), STEP_TOKENS, number)
    ages.forget_before(1.5, most=10)
    assert [bool(ages.visit(keys_of([number] * 4), STEP_TOKENS, 9)) for number in (3, 2, 1, 0)] == [
        1,
        1,
        0,
        0,
    ]
