from contextlib import AsyncExitStack

import httpx
import pytest
import zmq.asyncio

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.engine import Engine
from kvrouter.simulator.sampler import sample_word
from tests.simulator.clients import Client, Subscriber
from tests.support.waiting import eventually


@pytest.fixture
async def launch():
    """Start an engine that takes no time, and return it with a client for it."""
    async with AsyncExitStack() as stack:

        async def start(sampler=sample_word, storage=None, **settings):
            engine = Engine(EngineConfig(**{"time_scale": 0, **settings}), sampler, storage)
            await stack.enter_async_context(engine)
            # Loading certificates would take longer than most tests do.
            http = httpx.AsyncClient(base_url=engine.url, verify=False, trust_env=False, timeout=20)
            return engine, Client(await stack.enter_async_context(http))

        yield start


@pytest.fixture
async def sockets():
    context = zmq.asyncio.Context()
    context.setsockopt(zmq.LINGER, 0)
    made = []

    def make(kind):
        made.append(context.socket(kind))
        return made[-1]

    yield make
    context.destroy()


@pytest.fixture
def subscribe(sockets):
    async def join(rank):
        subscriber = Subscriber(sockets, rank)
        subscriber.live.connect(rank.events_endpoint)
        await eventually(lambda: rank.subscribed)
        return subscriber

    return join
