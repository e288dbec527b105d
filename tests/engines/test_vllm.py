"""`kvrouter serve` in front of real vLLM engines, given as bare URLs, through the official client."""

import random

import openai
import pytest

from tests.engines.launch import MODEL, RealEngine
from tests.support.process import Command
from tests.support.rig import free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


def story(seed):
    chance = random.Random(seed)
    people, things = ["clerk", "baker", "nurse", "driver"], ["apples", "boxes", "chairs"]
    return " ".join(
        f"The {chance.choice(people)} sold {chance.randint(2, 99)} {chance.choice(things)}."
        for _ in range(16)
    )


class Session:
    @classmethod
    async def start(cls, rig, *workers):
        """The router starts first, as it may in a cluster."""
        self = cls()
        flags = [each for flag, engine in workers for each in (flag, engine.url)]
        router = await Command.start(rig.stack, "serve", "--port", "0", *flags)
        self.gateway = await rig.gateway(await router.url())
        for _, engine in workers:
            await engine.healthy()
        await self.gateway.until("state", ["ready"] * len(workers))
        await self.gateway.ready()
        self.client = await rig.stack.enter_async_context(
            openai.AsyncOpenAI(base_url=f"{self.gateway.url}/v1", api_key="none", max_retries=0)
        )
        print()
        return self

    async def ask(self, label, stream, **request):
        """Returns the answer's text, its prefill worker and its cached tokens, which must be as predicted."""
        route = self.client.chat.completions if "messages" in request else self.client.completions
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        raw = await route.with_raw_response.create(
            model=MODEL, max_tokens=12, temperature=0, **request, **options
        )
        parts = [each async for each in raw.parse()] if stream else [raw.parse()]
        text = "".join(_text_of(choice) for part in parts for choice in part.choices)
        usage, headers = parts[-1].usage, raw.headers
        predicted, cached = (
            int(headers["x-kvrouter-cached-tokens"]),
            usage.prompt_tokens_details.cached_tokens,
        )
        print(
            f"{label:22} streamed={stream!s:5} prefill={headers['x-kvrouter-prefill']} "
            f"decode={headers['x-kvrouter-decode']} prompt={usage.prompt_tokens} "
            f"predicted={predicted} engine={cached} {text[:30]!r}"
        )
        assert text.strip()
        assert predicted == cached
        await eventually(lambda: self._is_confirmed(request))
        return text, headers["x-kvrouter-prefill"], cached

    async def _is_confirmed(self, request):
        candidates = (await self.gateway.explain(model=MODEL, **request))["candidates"]
        return all(each["cached_tokens"] == each["cached_by_source"]["device"] for each in candidates)

    async def assert_all_is_well(self):
        workers = await self.gateway.workers()
        await self.gateway.until("active_blocks", [0] * len(workers))
        assert [worker["warnings"] for worker in workers] == [[]] * len(workers)
        assert all(worker["cached_blocks"] for worker in workers)
        assert await self.gateway.metric("provisional_expired_total") == 0
        assert await self.gateway.metric("tokenize_fallbacks_total") == 0


def _text_of(choice):
    message = getattr(choice, "delta", None) or getattr(choice, "message", None)
    return (message.content if message else choice.text) or ""


async def test_a_nixl_pair(rig):
    prefill = await RealEngine.start(rig.stack, "prefill", "kv_producer")
    decode = await RealEngine.start(rig.stack, "decode", "kv_consumer")
    session = await Session.start(rig, ("--prefill", prefill), ("--decode", decode))

    for seed, stream in enumerate([False, True]):
        cold, _, _ = await session.ask("completion, cold", stream, prompt=story(seed))
        again, _, cached = await session.ask("completion, repeated", stream, prompt=story(seed))
        assert (again, cached > 0) == (cold, True)
        messages = [{"role": "user", "content": story(10 + seed) + " Who sold most?"}]
        answer, _, _ = await session.ask("chat, turn 1", stream, messages=messages)
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And least?"}]
        assert (await session.ask("chat, turn 2", stream, messages=messages))[2] > 0

    transfers, size = [await decode.metric(f"nixl_bytes_transferred_{part}") for part in ("count", "sum")]
    failures = await decode.metric("nixl_num_failed_transfers_total")
    print(f"decode engine's metrics: {transfers:.0f} transfers, {size:.0f} bytes, {failures:.0f} failed")
    assert (transfers, size > 0, failures) == (8, True, 0)
    await session.assert_all_is_well()


async def test_two_unsplit_engines(rig):
    binding = await RealEngine.start(rig.stack, "binding")
    connecting = await RealEngine.start(
        rig.stack, "connecting", events_endpoint=f"tcp://127.0.0.1:{free_port()}"
    )
    session = await Session.start(rig, ("--worker", binding), ("--worker", connecting))

    chats = [[{"role": "user", "content": story(user) + " Who sold most?"}] for user in range(4)]
    homes = {}
    for turn, users in enumerate([(0, 1, 2, 3), (1, 3, 2, 0), (2, 2, 1, 1)], 1):
        for user in users:
            answer, worker, cached = await session.ask(
                f"user {user}, round {turn}", user > 1, messages=chats[user]
            )
            assert (homes.setdefault(user, worker), cached >= 128) == (worker, turn > 1)
            chats[user] += [
                {"role": "assistant", "content": answer},
                {"role": "user", "content": "And next?"},
            ]
    assert len(set(homes.values())) == 2

    _, home, _ = await session.ask("completion, cold", False, prompt=story(20))
    assert (await session.ask("completion, extended", True, prompt=story(20) + story(21)))[1] == home
    await session.assert_all_is_well()
