"""An engine whose profile gives no prompt rules, or only a few, is still routed by its cache."""

import pytest

from kvrouter.events.types import pack_tokens
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.registry import profile_of
from kvrouter.simulator.tokenizer import encode
from tests.support.reading import Reading
from tests.support.rig import words

TEXT = words(40, 0)
USER = {"role": "user", "content": TEXT}


class LocalRules(PromptRules):
    tokenizes_locally = True


@pytest.mark.parametrize(("rules", "source"), [(PromptRules(), "worker"), (LocalRules(), "local")])
async def test_texts_and_chats_get_tokens_and_other_apis_are_routed_by_load(rig, monkeypatch, rules, source):
    monkeypatch.setattr(profile_of("vllm"), "prompt_rules", rules)
    read = await Reading().start(rig)
    assert (await read("completions", prompt=TEXT)).tokens == pack_tokens(encode(TEXT))
    chat = await read("chat", messages=[USER], cache_salt="mine")
    assert chat.tokens == pack_tokens(encode(f"<|im_start|>user\n{TEXT}<|im_end|>\n<|im_start|>assistant\n"))
    assert chat.salt == "mine"
    assert not (await read("messages", messages=[USER])).tokens
    assert read.reader.sources == {source: 2, "none": 1}
    assert read.reader.fallbacks["load_only", "not_offered"] == 1
    assert ("no prompt rules" in (read.warning("tokenizer") or "")) == (source == "worker")
