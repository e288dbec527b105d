"""A simulated engine: its ranks and sockets, started and killed as one."""

import asyncio
import logging
from collections import deque
from contextlib import AsyncExitStack
from typing import Any, Self

import zmq

from kvrouter.simulator.api import follower
from kvrouter.simulator.api.routes import Routes
from kvrouter.simulator.config import EngineConfig, split_endpoint
from kvrouter.simulator.core.scheduler import Sampler
from kvrouter.simulator.core.tiers import Tier, storage_for
from kvrouter.simulator.faults import Faults
from kvrouter.simulator.handoff.connector import Connector
from kvrouter.simulator.handoff.registry import connector_class
from kvrouter.simulator.http.server import HttpServer
from kvrouter.simulator.ports import bind_each, connect_each
from kvrouter.simulator.process import Process, ReceivedRequest, RequestLog
from kvrouter.simulator.publisher import Publisher
from kvrouter.simulator.rank import Rank
from kvrouter.simulator.sampler import sample_word

_log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, config: EngineConfig, sampler: Sampler = sample_word, storage: Tier | None = None
    ) -> None:
        """To share storage, pass another engine's `storage`."""
        self.config = config
        self.storage = storage_for(config, storage)
        self.ranks = [Rank(config, index, sampler, self.storage) for index in range(config.ranks)]
        self._faults = Faults()
        self._request_log = RequestLog(deque(maxlen=config.keep_requests))
        self._port = config.port
        self._side_ports: dict[str, int] = {}
        self._connector = self._new_connector()
        self._crash_task: asyncio.Task[None] | None = None
        # Set when a request crashes the engine, and cleared at the next start.
        self.crash_reason: str | None = None
        self._resources: AsyncExitStack | None = None
        self._lifecycle_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def url(self) -> str:
        if not self._port:
            raise RuntimeError("the engine has no port until it has been started")
        return f"http://{self.config.bracketed_host}:{self._port}"

    @property
    def spec(self) -> str:
        """This engine as `kvrouter serve` takes it."""
        return self.url + "".join(f",{key}={value}" for key, value in self._connector.spec_keys().items())

    @property
    def open_requests(self) -> int:
        """Inference requests that have not ended and whose clients are still connected."""
        return self._request_log.open_requests

    @property
    def transfers(self) -> int:
        """Transfers that this engine has received and used since the last start."""
        return sum(rank.scheduler.totals.transfers for rank in self.ranks)

    @property
    def stranded(self) -> int:
        """Leases, reservations and unread chunks that are held for a peer right now."""
        return self._connector.stranded if self._resources else 0

    @property
    def faults(self) -> Faults:
        return self._faults

    @property
    def requests(self) -> deque[ReceivedRequest]:
        return self._request_log.requests

    @property
    def tokenize_calls(self) -> int:
        return self._request_log.tokenize_calls

    @property
    def transferred_blocks(self) -> int:
        """Blocks fetched from prefill engines since the last start, partly filled ones included."""
        return sum(rank.scheduler.totals.received_blocks for rank in self.ranks)

    async def start(self) -> None:
        """Start with an empty cache. A restart uses the same ports."""
        async with self._lifecycle_lock, AsyncExitStack() as resources:
            if self._resources is None:
                await self._open(resources)
                self._resources = resources.pop_all()

    async def stop(self) -> None:
        """End as a killed process does: connections drop, and nothing more is published."""
        async with self._lifecycle_lock:
            resources, self._resources = self._resources, None
            if resources:
                await resources.aclose()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def reset_cache(self) -> bool:
        """Clear the cache of each rank that holds no blocks, and say whether all were cleared."""
        outcomes = [rank.reset_cache() for rank in self.ranks]
        return all(outcomes)

    def pause(self) -> None:
        for rank in self.ranks:
            rank.pause()

    def resume(self) -> None:
        for rank in self.ranks:
            rank.resume()

    def sleep(self) -> None:
        """As vLLM's /sleep?level=0: it keeps its cache, passes /health, and queues requests."""
        self.pause()
        for rank in self.ranks:
            rank.is_asleep = True

    def wake_up(self) -> None:
        for rank in self.ranks:
            rank.is_asleep = False
        self.resume()

    def _new_connector(self) -> Connector:
        return connector_class(self.config)(self.config, self._faults, self._side_ports, self._crash)

    def _crash(self, reason: str) -> None:
        if self.crash_reason is None:
            _log.error("the engine at %s crashed: %s", self.url, reason)
            self.crash_reason = reason
            self._crash_task = asyncio.create_task(self._stop_if_current(self._resources))

    async def _stop_if_current(self, resources: AsyncExitStack | None) -> None:
        async with self._lifecycle_lock:
            if resources and resources is self._resources:
                self._resources = None
                await resources.aclose()

    async def _open(self, resources: AsyncExitStack) -> None:
        config = self.config
        publishers = self._open_publishers(resources) if config.events != "off" else []
        connector = self._connector = self._new_connector()
        self.crash_reason = None
        routes = Routes(
            Process(config, self._faults, self._request_log, self.ranks, connector, self.reset_cache)
        )
        server = HttpServer(follower.handle if config.is_follower else routes.handle, config.keep_alive)
        resources.push_async_callback(self._kill, server, connector)
        for rank in self.ranks:
            rank.start(publishers[rank.index] if publishers else None)
        await connector.start()
        self._port = await server.start(config.host, self._port)

    async def _kill(self, server: HttpServer, connector: Connector) -> None:
        # Halt everything before the first await, so that peers see a killed process and no clean-up.
        for rank in self.ranks:
            rank.halt()
        connector.halt()
        server.halt()
        await server.wait_halted()
        await connector.wait_halted()
        for rank in self.ranks:
            await rank.wait_halted()

    def _open_publishers(self, resources: AsyncExitStack) -> list[Publisher]:
        # Terminating a ZMQ context of our own is the only way to know that its ports are free again.
        context = zmq.Context()
        resources.callback(context.term)
        publishers = []
        for rank in self.ranks:
            publishers.append(Publisher(context, self.config, self._faults, rank.index))
            resources.push_async_callback(publishers[-1].close)
        self._attach_live(publishers)
        if self.config.replay:
            self._attach_replay(publishers)
        return publishers

    def _attach_live(self, publishers: list[Publisher]) -> None:
        sockets = [publisher.live for publisher in publishers]
        if self.config.events_endpoint:
            endpoints = connect_each(sockets, self.config.events_endpoint)
        else:
            earlier = [rank.events_endpoint for rank in self.ranks if rank.events_endpoint]
            endpoints = self._bind(sockets, earlier)
        for rank, endpoint in zip(self.ranks, endpoints, strict=True):
            rank.events_endpoint = endpoint

    def _attach_replay(self, publishers: list[Publisher]) -> None:
        earlier = [rank.replay_endpoint for rank in self.ranks if rank.replay_endpoint]
        endpoints = self._bind([publisher.replay for publisher in publishers], earlier)
        for rank, endpoint in zip(self.ranks, endpoints, strict=True):
            rank.replay_endpoint = endpoint

    def _bind(self, sockets: list["zmq.Socket[Any]"], earlier: list[str]) -> list[str]:
        """A rank on another node keeps its port, at that node's address."""
        endpoints = bind_each(sockets, self.config, earlier)
        for rank, socket in enumerate(sockets):
            if (node := self.config.node_of(rank)) and not earlier:
                socket.unbind(endpoints[rank])
                moved = f"tcp://{self.config.nodes[node - 1]}:{split_endpoint(endpoints[rank])[1]}"
                [endpoints[rank]] = bind_each([socket], self.config, [moved])
        return endpoints
