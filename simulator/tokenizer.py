"""A small byte-level BPE tokenizer, built in memory and written out as a Hugging Face folder."""

import json
from functools import cache
from itertools import pairwise, product
from pathlib import Path
from string import ascii_letters, ascii_lowercase, digits
from typing import Any

from tokenizers import CompiledTokenizer, DecodeStream, Tokenizer

from kvrouter.simulator.words import COMMON_WORDS, FRAGMENTS, MULTI_BYTE_WORDS

VOCABULARY_LIMIT = 200_000
IMAGE_PLACEHOLDER = "<|image_pad|>"
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", IMAGE_PLACEHOLDER)
END_TOKEN = SPECIAL_TOKENS.index("<|im_end|>")
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Each is one token, but shows in text, as for Qwen3."""

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nYou may call these tools:\n' }}
    {%- for tool in tools %}
        {{- (tool | tojson) + '\n' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n<tool_call>' + call.function.name + ' ' }}
        {{- (call.function.arguments | tojson) + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined and not enable_thinking %}
        {{- '<think></think>\n' }}
    {%- endif %}
{%- endif %}
""".strip()

TEMPLATE_TOKENS = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}

_FREQUENT_CONSONANTS = "bcdfghlmnprst"

Merges = dict[tuple[str, str], int]


def write_tokenizer(folder: Path) -> Path:
    """Write the tokenizer that every simulated engine uses, and return the folder."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHAT_TEMPLATE,
        **TEMPLATE_TOKENS,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_definition(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
    return folder


def encode(text: str) -> list[int]:
    return _compiled().encode(text).ids


def decode(tokens: list[int]) -> str:
    return _compiled().decode(tokens)


def decode_stream() -> DecodeStream:
    return _compiled().decode_stream(skip_special_tokens=True)


@cache
def _compiled() -> CompiledTokenizer:
    return Tokenizer.from_str(_definition()).compile()


@cache
def _definition() -> str:
    merges = _learn_merges()
    pieces = dict.fromkeys([*SPECIAL_TOKENS, *_byte_alphabet(), *map("".join, merges), *MARKUP])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {
        "type": "BPE",
        "vocab": {piece: token for token, piece in enumerate(pieces)},
        "merges": list(merges),
    }
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                _added(token, text) for token, text in enumerate(pieces) if text in (*SPECIAL_TOKENS, *MARKUP)
            ],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": model,
        }
    )


def _added(token: int, text: str) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": text, **flags, "special": text in SPECIAL_TOKENS}


@cache
def _byte_alphabet() -> list[str]:
    """The printable character that stands for each byte in a byte-level vocabulary."""
    stand_ins = iter(range(256, 512))
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


def _learn_merges() -> Merges:
    """Add merges until each text is one piece. Later merges rank lower, so they undo nothing."""
    texts = [
        *(f" {word}" for word in (*COMMON_WORDS, *MULTI_BYTE_WORDS, *FRAGMENTS)),
        *FRAGMENTS,
        *COMMON_WORDS,
        *(f" {word.capitalize()}" for word in COMMON_WORDS[:150]),
        *(f" {character}" for character in ascii_letters + digits),
        *map("".join, product(ascii_lowercase, repeat=2)),
        *map("".join, product(" ", ascii_lowercase, ascii_lowercase)),
        *map("".join, product((" ", ""), _FREQUENT_CONSONANTS, "aeiou", _FREQUENT_CONSONANTS)),
        *map("".join, product(digits, repeat=2)),
    ]
    merges: Merges = {}
    for text in texts:
        pieces = [_byte_alphabet()[byte] for byte in text.encode()]
        while len(pieces := _merged(pieces, merges)) > 1:
            merges[pieces[0], pieces[1]] = len(merges)
    return merges


def _merged(pieces: list[str], merges: Merges) -> list[str]:
    while ranked := [(merges[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in merges]:
        _, at = min(ranked)
        pieces = [*pieces[:at], pieces[at] + pieces[at + 1], *pieces[at + 2 :]]
    return pieces
