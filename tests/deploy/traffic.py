"""What a new user tries first."""

from tests.support.rig import words
from tests.support.waiting import eventually


async def check_that_a_prompt_is_found_again(first, second, key=None):
    """Streams one chat through each gateway. The second must be sent to the engine that holds it."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    messages = [{"role": "user", "content": words(300, first.url + second.url)}]
    cold = await first.chat(messages, stream=True, headers=headers)

    async def is_known():
        return max(await second.cached(messages=messages)) > 250

    await eventually(is_known)
    warm = await second.chat(messages, headers=headers)
    assert cold.text.endswith("data: [DONE]\n\n")
    holders = {cold.headers["x-kvrouter-prefill"], cold.headers["x-kvrouter-decode"]}
    assert len(holders) == 2  # It was handed off. The second may skip prefill, since decode has its prompt.
    assert warm.headers["x-kvrouter-prefill"] in holders
    assert warm.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 250
