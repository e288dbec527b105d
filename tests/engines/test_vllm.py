"""Cache-aware placement over two unsplit vLLM engines, given as bare URLs."""

import pytest

from tests.engines.clients import story
from tests.engines.launch import MODEL, vllm
from tests.engines.session import Session
from tests.support.rig import free_port
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1500)


async def place(session, stream, **request):
    """Returns the answer and its worker, once the engine's events have confirmed the blocks."""
    answer = await session.ask("chat" if "messages" in request else "completions", *request.values(), stream)

    async def is_confirmed():
        candidates = (await session.gateway.explain(model=MODEL, **request))["candidates"]
        return all(each["cached_tokens"] == each["cached_by_source"]["device"] for each in candidates)

    await eventually(is_confirmed)
    return answer, answer.headers["x-kvrouter-prefill"]


async def test_two_unsplit_engines(rig):
    engines = [
        vllm(rig.stack, "binding"),
        vllm(rig.stack, "connecting", events_endpoint=f"tcp://127.0.0.1:{free_port()}"),
    ]
    session = await Session.start(rig, engines, [f"--worker={each.url}" for each in engines])

    chats = [[{"role": "user", "content": story(user) + " Who sold most?"}] for user in range(4)]
    homes = {}
    for turn, users in enumerate([(0, 1, 2, 3), (1, 3, 2, 0), (2, 2, 1, 1)], 1):
        for user in users:
            answer, worker = await place(session, user > 1, messages=chats[user])
            assert (homes.setdefault(user, worker), answer.cached_tokens >= 128) == (worker, turn > 1)
            chats[user] += [
                {"role": "assistant", "content": answer.text},
                {"role": "user", "content": "And next?"},
            ]
    assert len(set(homes.values())) == 2

    _, home = await place(session, False, prompt=story(20))
    assert (await place(session, True, prompt=story(20) + story(21)))[1] == home
    assert all(await session.gateway.each("cached_blocks"))
    await session.assert_all_is_well()
