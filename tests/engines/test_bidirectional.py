"""A real NIXL pair with `bidirectional_kv_xfer`, whose decode engine pins each finished request's blocks."""

from contextlib import ExitStack
from itertools import product

import pytest

from tests.engines.clients import APIS, Clients, story
from tests.engines.pairs import bidirectional_nixl
from tests.engines.session import Session
from tests.support.waiting import eventually


@pytest.mark.timeout(1500)
async def test_decode_is_left_with_nothing_pinned(rig):
    with ExitStack() as stack:
        pair = bidirectional_nixl(stack)
        session = await Session.start(rig, [pair.prefill, pair.decode], pair.flags)
        direct = Clients(rig.stack, pair.decode.url)
        # The first release waits for a handshake, and then for prefill's next step.
        await session.ask("completions", story("first"))
        for api, stream in product(APIS, (False, True)):
            prompt = story(f"{api} {stream}")
            answer = await session.ask(api, prompt, stream)
            for engine in (pair.decode, pair.prefill):
                await eventually(engine.holds_no_blocks)
            assert answer.text == (await direct.ask(api, prompt, cache_salt="unsplit")).text
        assert await session.gateway.metric("handoff_fallbacks_total", reason="pinned_blocks") == 9
