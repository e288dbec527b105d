"""Where a Redis Cluster keeps each key. redis-py's cluster client learns that, and follows redirections."""

import asyncio
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisClusterException, RedisError

from kvrouter.state.redis.address import Host, RedisAddress

_MAX_REDIRECTED = 8
"""At once, since each takes a connection."""


class Cluster:
    """Its methods raise redis-py's errors."""

    def __init__(self, address: RedisAddress) -> None:
        self._seeds = list(address.hosts)
        self._client = address.new_cluster_client()
        self._redirected = asyncio.Semaphore(_MAX_REDIRECTED)

    @property
    def primaries(self) -> set[Host]:
        return {(node.host, int(node.port)) for node in self._client.get_primaries()}

    def primary_of(self, key: bytes) -> Host:
        node = self._client.nodes_manager.get_node_from_slot(self._client.keyslot(key))
        return node.host, int(node.port)

    async def read_slots(self) -> None:
        """The URL's hosts are asked last, for a cluster whose nodes have all changed their addresses."""
        try:
            await self._client.nodes_manager.initialize(self._seeds)
        except RedisClusterException as error:
            raise error.__cause__ or error from None
        except IndexError:
            raise RedisClusterException("no node has any yet") from None

    async def call_elsewhere(self, refused_by: Host, command: tuple[Any, ...]) -> Any:
        """Run a command that a node has redirected, wherever that leads."""
        self._client.response_callbacks.pop(command[0], None)  # Callers expect the reply as Redis gave it.
        node = self._client.get_node(*refused_by) or self._client.get_primaries()[0]
        async with self._redirected:
            return await self._client.execute_command(*command, target_nodes=node)

    async def close(self) -> None:
        with suppress(RedisError, OSError):
            await self._client.aclose()
