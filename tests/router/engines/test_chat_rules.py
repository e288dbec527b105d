"""Our rendering of chat requests, against what the real engines rendered."""

import json

import pytest
from jinja2.exceptions import SecurityError

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.engines.registry import profile_of
from kvrouter.router.tokenize.local import load_tokenizers
from tests.support.recordings import DATA, read_recording

VLLM = profile_of("vllm").prompt_rules
CASES = {f"{case['engine']}/{case['name']}": case for case in read_recording("chat-rules")}


@pytest.mark.parametrize("name", CASES)
def test_the_prompt_equals_the_engines(name):
    case = CASES[name]
    template = ChatTemplate(case["template"], {"bos_token": "<|im_start|>"})
    request = json.loads(json.dumps(case["request"]))
    assert "".join(profile_of(case["engine"]).prompt_rules.render(request, template)) == case["text"]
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
    assert VLLM.render(request, ChatTemplate(source, {})).text == expected


@pytest.mark.parametrize(
    "expression", ["m.pop('role')", "m.__class__.__name__", "'{0.__class__.__name__}'.format(m)"]
)
def test_a_template_can_neither_change_a_request_nor_reach_into_python(expression):
    with pytest.raises(SecurityError):
        ChatTemplate("{{ " + expression + " }}", {}).render({"m": {"role": "user"}})


def test_a_gpt2_class_tokenizer_is_also_read_as_transformers_5_reads_it():
    variants = load_tokenizers(str(DATA / "smollm2-tokenizer"), may_download=False)
    as_written, rebuilt = (each.encode({"prompt": ":\n\t1"}, VLLM) for each in variants)
    assert (as_written, rebuilt) == (pack_tokens([42, 3354, 33]), pack_tokens([42, 198, 197, 33]))
