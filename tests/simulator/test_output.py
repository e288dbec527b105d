"""What real engines do with a partial reply in their prompt, which resuming a stream has to allow for."""

import pytest

from kvrouter.simulator.sampler import CUE
from kvrouter.simulator.tokenizer import encode
from tests.support.resuming import CALLS, THOUGHT, model, streamed_body

CHAT = "/v1/chat/completions"


async def continued(rig, script, said, **config):
    """vLLM's message for a chat whose token ids end in the first `said` tokens of the script."""
    engine = await rig.gateway((await rig.engine(model(script), **config)).url)
    ids = encode(f"A secret.{CUE}") + encode(script)[:said]
    messages = [{"role": "user", "content": "Well?"}]
    reply = await engine.chat(messages, max_tokens=99, kv_transfer_params={"prompt_token_ids": ids})
    return reply.json()["choices"][0]["message"]


async def test_vllm_returns_a_prompt_that_ends_inside_a_character_as_output(rig):
    assert (await continued(rig, "🙂 yes", 4))["content"] == " yes"
    assert "A secret." in (await continued(rig, "🙂 yes", 3))["content"]


async def test_an_old_vllm_ignores_the_token_ids(rig):
    assert (await continued(rig, "🙂 yes", 4, version="0.20.0"))["content"] == "🙂 yes"


async def test_reasoning_goes_on_from_the_prompt_but_a_call_does_not(rig):
    message = await continued(rig, THOUGHT + "Hi", 2)
    assert (message["reasoning"], message["content"]) == ("The user asks 🙂 about the weather.\n", "Hi")
    assert '"city"' in (await continued(rig, CALLS, 2))["content"]


async def test_a_penalty_sees_only_what_was_generated(rig):
    engine = await rig.gateway((await rig.engine()).url)
    for penalty in (0, 1):
        fields = {"frequency_penalty": penalty, "return_token_ids": True}
        whole = (await engine.complete([5], max_tokens=8, **fields)).json()["choices"][0]["token_ids"]
        rest = (await engine.complete([5, *whole[:4]], max_tokens=4, **fields)).json()["choices"][0][
            "token_ids"
        ]
        assert (rest == whole[4:]) == (not penalty)


@pytest.mark.parametrize(("kind", "status"), [("vllm", 200), ("sglang", 400)])
async def test_only_vllm_streams_the_token_ids_of_a_chat(rig, kind, status):
    engine = await rig.gateway((await rig.engine(kind=kind)).url)
    assert (
        await engine.http.post(CHAT, json=streamed_body(CHAT, 2, return_token_ids=True))
    ).status_code == status
