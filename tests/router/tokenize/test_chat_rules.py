"""Our rendering of chat requests, against what the real engines rendered."""

import json

import pytest

from kvrouter.events.types import pack_tokens
from kvrouter.router.tokenize.local import CHAT_RULES, load_tokenizers
from kvrouter.router.tokenize.template import ChatTemplate
from tests.support.recordings import DATA, read_recording

CASES = {f"{case['engine']}/{case['name']}": case for case in read_recording("chat-rules")}


@pytest.mark.parametrize("name", CASES)
def test_the_prompt_equals_the_engines(name):
    case = CASES[name]
    template = ChatTemplate(case["template"], {"bos_token": "<|im_start|>"})
    request = json.loads(json.dumps(case["request"]))
    assert "".join(CHAT_RULES[case["engine"]].render(request, template)) == case["text"]
    assert request == case["request"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "hi"),
        (
            "{% macro show(c) %}{% for p in c %}<{{ p.text }}>{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ show(m.content) }}{% endfor %}",
            "<hi>",
        ),
        (
            "{% for m in messages %}{% for p in m['content'] | list %}<{{ p.text }}>{% endfor %}{% endfor %}",
            "<hi>",
        ),
    ],
)
def test_vllm_gives_parts_only_to_templates_that_loop_over_them(source, expected):
    request = {"messages": [{"role": "user", "content": "hi"}]}
    assert CHAT_RULES["vllm"].render(request, ChatTemplate(source, {})).text == expected


def test_a_gpt2_class_tokenizer_is_also_read_as_transformers_5_reads_it():
    readings = load_tokenizers(str(DATA / "smollm2-tokenizer"), may_download=False)
    as_written, rebuilt = (each.encode({"prompt": ":\n\t1"}, "vllm") for each in readings)
    assert (as_written, rebuilt) == (pack_tokens([42, 3354, 33]), pack_tokens([42, 198, 197, 33]))
