"""Kimi's tokenizer, which is published as a tiktoken vocabulary and code, without a tokenizer.json."""

import json
from base64 import b64decode
from typing import Any

TOKENIZER_CLASS = "TikTokenTokenizer"
VOCABULARY_FILE = "tiktoken.model"

_RESERVED_TOKENS = 256
# A byte-level vocabulary writes each unprintable byte as the next letter from U+0100.
_LETTERS = {byte: 0x100 + at for at, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SPLIT_PATTERNS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def tokenizer_json(vocabulary: str, config: dict[str, Any]) -> str:
    """Builds a tokenizer.json that gives the same ids as tiktoken does with this vocabulary."""
    ranks = {
        b64decode(token).decode("latin-1").translate(_LETTERS): int(rank)
        for token, rank in map(str.split, filter(None, vocabulary.splitlines()))
    }
    # tiktoken has no list of merges: it merges the adjacent pair that makes the token of the lowest rank.
    merges = [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
    named = config.get("added_tokens_decoder", {})
    flags = {"special": True, **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)}
    added = [
        {"id": number, "content": named.get(str(number), {}).get("content", f"<|reserved_token_{number}|>")}
        for number in range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    ]
    split = {
        "type": "Split",
        "pattern": {"Regex": "|".join(_SPLIT_PATTERNS)},
        "behavior": "Isolated",
        "invert": False,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [token | flags for token in added],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
        }
    )
