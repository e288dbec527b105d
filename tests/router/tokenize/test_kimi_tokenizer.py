"""A tiktoken vocabulary gives the ids that tiktoken gives."""

import json
from base64 import b64encode

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.tokenize.local import load_tokenizers

VLLM = profile_of("vllm").prompt_rules
PIECES = "世|界|世界|ab|bc|abc|12|123|34|'s|Ab| a|aA|  |\n\n|a世"
TOKENS = [bytes([byte]) for byte in range(256)] + [
    b"\xe4\xb8",
    b"\xe7\x95",
    *map(str.encode, PIECES.split("|")),
]
TEXT = "abcbc aAb's世界a世 1234   \n\n\u00ad<|im_end|>"
# From tiktoken 0.14.0, with this vocabulary and the pattern of Kimi K2's tokenizer.
IDS = [263, 262, 269, 268, 267, 260, 97, 258, 32, 265, 52, 271, 32, 272, 194, 173, 276]


def kimi(folder):
    lines = (f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {str(len(TOKENS) + 2): {"content": "<|im_end|>"}},
        "chat_template": "{{ tools[0].function.parameters | tojson }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (tokenizer,) = load_tokenizers(str(folder), may_download=False)
    return tokenizer


def test_text_is_split_and_merged_as_by_tiktoken(tmp_path):
    tokenizer = kimi(tmp_path)
    assert tokenizer.encode({"prompt": TEXT}, VLLM) == pack_tokens(IDS)
    assert tokenizer.decode(pack_tokens(IDS)) == TEXT


def test_the_keys_of_tools_are_sorted(tmp_path):
    tokenizer = kimi(tmp_path)
    tool = {"function": {"name": "f", "parameters": {"b": 1, "a": 2}}}
    request = {"messages": [{"role": "user", "content": "a"}], "tools": [tool]}
    assert tokenizer.decode(tokenizer.encode(request, VLLM)) == '{"a": 2, "b": 1}'
