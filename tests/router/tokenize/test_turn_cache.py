"""The caches of turns and block keys change no result, and keep to their limits."""

import json
import random
import tracemalloc

import pytest
from tokenizers import AddedToken, Tokenizer

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.tokenize.memoized_keys import MemoizedPrompt
from kvrouter.router.tokenize.turn_cache import TurnCache, can_cut_before, turn_marker
from kvrouter.state.index.keys import Prompt

MARKER = "<|turn|>"
FRAGMENTS = [MARKER] * 4 + [
    "<|",
    "turn",
    "|>",
    "<",
    "x",
    "the",
    " and",
    " ",
    "  ",
    "\n",
    "12",
    "é",
    "\u0301",
    "🙂",
]
OTHERS = ["<|end|>", "word", "x<|", "|>x", "<|turn", f"{MARKER}x", f"x{MARKER}", "  "]
NORMALIZERS = [
    None,
    {"type": "NFC"},
    {"type": "Prepend", "prepend": "x"},
    {"type": "Strip", "strip_left": True, "strip_right": True},
]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized")


@pytest.fixture(scope="module")
def definition(tokenizer_dir):
    full = json.loads((tokenizer_dir / "tokenizer.json").read_text())
    full["model"]["merges"] = full["model"]["merges"][:400]
    full["model"]["vocab"] = dict(list(full["model"]["vocab"].items())[:700])
    return json.dumps(full)


def with_marker(definition, **flags):
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.add_tokens([AddedToken(MARKER, **{"normalized": False, **flags})])
    return tokenizer


def whole(tokenizer, text):
    return pack_tokens(tokenizer.encode(text, add_special_tokens=False).ids)


def random_tokenizer(definition, dice):
    def flags(chance):
        return {flag: dice.random() < chance for flag in FLAGS}

    changed = json.loads(definition)
    if scheme := dice.choice([None, None, "first", "always"]):  # As in SentencePiece models.
        changed["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "Ġ",
            "prepend_scheme": scheme,
            "split": False,
        }
    changed["normalizer"] = dice.choice(NORMALIZERS)
    tokenizer = with_marker(json.dumps(changed), **flags(0.15))
    tokenizer.add_tokens([AddedToken(other, **flags(0.4)) for other in OTHERS if dice.random() < 0.2])
    return tokenizer.compile()


def test_cutting_changes_no_token_wherever_it_is_allowed(definition):
    dice = random.Random(5)
    allowed = rightly_refused = 0
    for _ in range(80):
        tokenizer = random_tokenizer(definition, dice)
        cache = TurnCache(tokenizer, MARKER, max_bytes=4000)
        texts = ["".join(dice.choices(FRAGMENTS + OTHERS, k=dice.randrange(25))) for _ in range(40)]
        texts += [dice.choice(texts) + dice.choice(texts) for _ in range(20)]
        differing = [text for text in texts if cache.encode(text) != whole(tokenizer, text)]
        if can_cut_before(MARKER, tokenizer):
            assert not differing
            allowed += 1
        else:
            rightly_refused += bool(differing)
    assert min(allowed, rightly_refused) >= 10


def test_a_turn_is_kept_once_it_has_come_twice(definition):
    tokenizer, encoded = with_marker(definition).compile(), []

    class Watched:
        def encode(self, text, **options):
            encoded.append(text.removeprefix(MARKER))
            return tokenizer.encode(text, **options)

    cache = TurnCache(Watched(), MARKER, max_bytes=2000)
    questions = [f"question {number}" for number in range(50)]
    cache.encode(f"{MARKER}system{MARKER}system")
    kept_bytes = cache.held_bytes
    for question in questions:
        cache.encode(f"{MARKER}system{MARKER}{question}")
    assert encoded == ["system", "system", *questions]
    assert cache.held_bytes == kept_bytes


def test_the_cache_keeps_to_its_bytes(definition):
    cache = TurnCache(with_marker(definition).compile(), MARKER, max_bytes=100_000)
    tracemalloc.start()
    try:
        for number in range(600):
            cache.encode((f"{MARKER}{number}{MARKER}{number}" + "é🙂 " * (number % 50)) * 2)
        cache.encode((MARKER + "giant " * 20_000) * 2)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 70_000 < held < 120_000


@pytest.mark.parametrize(("flags", "expected"), [({}, MARKER), ({"lstrip": True}, "<|im_end|>")])
def test_the_marker_is_the_safe_token_nearest_to_a_turn(definition, flags, expected):
    template = ChatTemplate("{% for m in messages %}<|turn|>{{ m.content }}<|im_end|>{% endfor %}", {})
    assert turn_marker(template, with_marker(definition, **flags).compile()) == expected


@pytest.mark.parametrize("block_size", [1, 4, 16, 48, 256, 2048])
def test_memoized_keys_equal_computed_ones(block_size):
    dice = random.Random(block_size)
    runs = [dice.randbytes(4096) for _ in range(3)]
    for _ in range(40):
        tokens = b"".join(dice.choices(runs, k=dice.randrange(4))) + dice.randbytes(
            dice.choice([0, 4, 64, 400])
        )
        salt = dice.choice([None, "salt"])
        assert MemoizedPrompt(tokens, None, salt).keys(block_size) == Prompt(tokens, None, salt).keys(
            block_size
        )
