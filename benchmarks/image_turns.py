"""How many later turns stay on their worker, in conversations that open with an image. Simulated engines.

python -m benchmarks.image_turns
"""

import asyncio
import base64
import random
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from kvrouter.simulator.tokenizer import write_tokenizer
from tests.support.rig import Rig, prefill_of, words

FLEETS = {
    "vLLM with --enable-scale-out": {"kind": "vllm", "render_routes": True},
    "vLLM": {"kind": "vllm"},
    "SGLang": {"kind": "sglang"},
}
_WORKERS, _CONVERSATIONS, _LATER_TURNS = 3, 9, 3


def opening(seed):
    picture = base64.b64encode(random.Random(seed).randbytes(3000)).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": words(200, seed)}]}]


async def converse(gateway, engines):
    """The later turns that stayed on their worker, and the share of their prompt tokens that were cached."""
    chats, homes, dice = [opening(seed) for seed in range(_CONVERSATIONS)], {}, random.Random(0)
    stayed = cached = prompted = 0
    for turn in range(1 + _LATER_TURNS):
        for number in dice.sample(range(_CONVERSATIONS), _CONVERSATIONS):
            reply = await gateway.chat(chats[number], max_tokens=8)
            await gateway.until_mirrors(engines)
            if turn:
                usage = reply.json()["usage"]
                stayed += prefill_of(reply) == homes[number]
                cached += usage["prompt_tokens_details"]["cached_tokens"]
                prompted += usage["prompt_tokens"]
            homes[number] = prefill_of(reply)
            answer = {"role": "assistant", "content": reply.json()["choices"][0]["message"]["content"]}
            chats[number] += [answer, {"role": "user", "content": words(30, turn)}]
    return stayed, cached / prompted


async def main():
    for name, config in FLEETS.items():
        async with AsyncExitStack() as stack:
            rig = Rig(stack, write_tokenizer(Path(stack.enter_context(TemporaryDirectory()))))
            engines = await rig.engines(_WORKERS, **config)
            stayed, hit_rate = await converse(await rig.router(*engines), engines)
            print(f"{name}: {stayed} of {_CONVERSATIONS * _LATER_TURNS} stayed, hit rate {hit_rate:.0%}")


if __name__ == "__main__":
    asyncio.run(main())
