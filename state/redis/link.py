"""Calls to Redis. Those made together share a round trip, and all fail at once while their server is down."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterDownError,
    ClusterError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
    ResponseError,
    SlotNotCoveredError,
    TryAgainError,
)
from redis.exceptions import TimeoutError as RedisTimeoutError

from kvrouter.events.time_slicer import end_tasks, wait_at_most
from kvrouter.state.redis.address import Host, RedisAddress, host_name
from kvrouter.state.redis.cluster import Cluster

TIMEOUT_S = 2.0
_CONNECT_TIMEOUT_S = 3.0
_RETRY_S = 0.25
_READ_SLOTS_AGAIN_S = 1.0
READ_ONLY = "the Redis server is a read-only replica (READONLY), as after a failover; looking for the primary"
_CLOSED = "the link is closed"
_IN_A_CLUSTER = "the server is part of a Redis Cluster; give its address as redis+cluster://HOST:PORT"

Argument = str | bytes | int


class StoreError(Exception):
    """A call failed. It may still have taken effect."""


class StoreFullError(StoreError):
    """Redis is at its `maxmemory`, and refused a write."""


class _RedirectedError(StoreError):
    """A cluster's node did not run the command, because the key is elsewhere or is being moved."""


class RedisLink:
    """One connection to a lone server, or one to each primary of a cluster that has keys of ours.

    A command's keys must share a hash tag. Outside EVAL and XREAD, its first argument must be a key.
    """

    def __init__(self, address: RedisAddress, prefix: str) -> None:
        self.on_read_only: Callable[[], None] = lambda: None
        self.on_outage: Callable[[], None] = lambda: None
        self._address = address
        # A write that changes nothing and needs no memory. Unlike ROLE, it needs no further rights in an ACL.
        self._primary_check = ("DEL", f"{prefix}absent")
        self._servers: dict[Host | None, _ServerLink] = {}
        """A lone server is under None."""
        self._cluster: Cluster | None = None
        self._slots_error: str | None = None
        self._slots_were_asked_for = asyncio.Event()
        self._slots_are_stale = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._is_closed = False
        if address.is_cluster:
            self._join_cluster()
        else:
            self._server(None)

    @property
    def error(self) -> str | None:
        """Why some or all of the keys are out of reach."""
        return self._slots_error or next((each.error for each in self._servers.values() if each.error), None)

    def error_at(self, key: str) -> str | None:
        """Why this key is out of reach. Other parts of a cluster may be down without that."""
        try:
            server = self._servers.get(self._host_of(key))
        except StoreError:
            return self._slots_error
        return server.error if server else None

    async def call(self, *command: Argument) -> Any:
        if self._cluster:
            await self._slots_were_asked_for.wait()
        host = self._host_of(_key_of(command))
        try:
            return await self._server(host).call(command)
        except _RedirectedError:
            if self._address.group or not self._address.hosts:
                raise
        if host is None:  # A plain URL has led to a cluster, which the first redirection shows.
            self._join_cluster()
            return await self.call(*command)
        return await self._call_elsewhere(host, command)

    async def check_primary(self) -> None:
        """Connect anew if a lone server has become a replica, which reads alone would never show."""
        if self._cluster is None:
            await self.call(*self._primary_check)

    async def check_servers(self) -> int:
        """Reach every primary, and give their number. Raises StoreError."""
        if self._cluster is None:  # With keys of several slots, so that a cluster shows itself.
            await asyncio.gather(*(self.call("DEL", f"{self._primary_check[1]}{each}") for each in range(16)))
        if self._cluster is None:
            return 1
        await self._slots_were_asked_for.wait()
        if self._slots_error:
            raise StoreError(self._slots_error)
        return len(
            await asyncio.gather(*(self._server(each).call(("PING",)) for each in self._cluster.primaries))
        )

    async def close(self) -> None:
        self._is_closed = True
        await end_tasks(*self._tasks)
        self._slots_were_asked_for.set()
        for server in self._servers.values():
            await server.close()
        if self._cluster:
            await self._cluster.close()

    def _server(self, host: Host | None) -> "_ServerLink":
        if self._is_closed:
            raise StoreError(_CLOSED)
        if host not in self._servers:
            self._servers[host] = _ServerLink(
                replace(self._address, hosts=(host,)) if host else self._address,
                f"node {host_name(host)}: " if host else "",
                self._primary_check,
                self._server_failed,
            )
        return self._servers[host]

    def _server_failed(self, cause: str, is_news: bool) -> None:
        self._slots_are_stale.set()  # Its replica may be taking over.
        if is_news:
            self.on_outage()
            if cause == READ_ONLY:
                self.on_read_only()

    # Only for a cluster

    def _host_of(self, key: Argument) -> Host | None:
        if self._cluster is None:
            return None
        try:
            return self._cluster.primary_of(key if isinstance(key, bytes) else str(key).encode())
        except SlotNotCoveredError:
            self._slots_are_stale.set()
            raise StoreError(
                self._slots_error or "no node of the Redis Cluster serves a slot that we need"
            ) from None

    def _join_cluster(self) -> None:
        if self._cluster is None and not self._is_closed:
            self._cluster = Cluster(self._address)
            self._tasks.append(asyncio.create_task(self._follow_slots(self._cluster)))

    async def _call_elsewhere(self, refused_by: Host, command: tuple[Argument, ...]) -> Any:
        assert self._cluster
        self._slots_are_stale.set()
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await self._cluster.call_elsewhere(refused_by, command)
        except (RedisError, RedisClusterException, OSError) as error:
            raise _refusal(error) from None

    async def _follow_slots(self, cluster: Cluster) -> None:
        while True:
            self._slots_are_stale.clear()
            try:
                await cluster.read_slots()
                self._slots_error = None
            except Exception as error:  # noqa: BLE001 - whatever the cause, we ask again and report it
                self._slots_error = f"cannot read the Redis Cluster's slots: {_describe(error)}"
            self._slots_were_asked_for.set()
            for host in self._servers.keys() - cluster.primaries:
                if not self._servers[host].has_calls:
                    await self._servers.pop(host).close()
            await asyncio.sleep(_READ_SLOTS_AGAIN_S)
            is_in_order = self._slots_error is None and self._servers.keys() <= cluster.primaries
            await wait_at_most(self._slots_are_stale, None if is_in_order else 0)


class _ServerLink:
    def __init__(
        self,
        address: RedisAddress,
        label: str,
        primary_check: tuple[Argument, ...],
        on_failure: Callable[[str, bool], None],
    ) -> None:
        """`on_failure` gets the cause, and whether that has changed."""
        self.error: str | None = None
        self._pool = address.new_pool()
        self._label = label
        self._primary_check = primary_check
        self._on_failure = on_failure
        # Each caller awaits its call, so their number bounds this queue.
        self._queue: list[tuple[tuple[Argument, ...], asyncio.Future[Any]]] = []
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def has_calls(self) -> bool:
        return bool(self._queue)

    async def call(self, command: tuple[Argument, ...]) -> Any:
        if self.error is not None:
            raise StoreError(self.error)
        reply = asyncio.get_running_loop().create_future()
        self._queue.append((command, reply))
        self._wake.set()
        return await reply

    async def close(self) -> None:
        await end_tasks(self._task)
        self._fail(_CLOSED)
        for sentinel in getattr(getattr(self._pool, "sentinel_manager", None), "sentinels", ()):
            with suppress(RedisError, OSError):
                await sentinel.aclose()

    async def _run(self) -> None:
        while True:
            connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await connection.connect()
                    await connection.send_command(*self._primary_check)
                    with suppress(AskError):
                        await connection.read_response()
                self.error = None
                while True:
                    await self._wake.wait()
                    async with asyncio.timeout(TIMEOUT_S):
                        await self._exchange(connection)
            except Exception as error:  # noqa: BLE001 - whatever the cause, we reconnect and report it
                cause = self._label + _describe(error)
                self._on_failure(cause, cause != self.error)
                self._fail(cause)
            finally:
                with suppress(RedisError, OSError):
                    await connection.disconnect(nowait=True)
            await asyncio.sleep(_RETRY_S)

    async def _exchange(self, connection: AbstractConnection) -> None:
        self._wake.clear()
        count = len(self._queue)
        commands = connection.pack_commands(command for command, _ in self._queue)
        await connection.send_packed_command(commands, check_health=False)
        for _, reply in self._queue[:count]:
            try:
                result = await connection.read_response()
            except ResponseError as error:
                if _is_read_only(error) or isinstance(error, ClusterDownError):
                    raise  # After a failover, this server may no longer be the one to talk to.
                if not reply.done():
                    is_redirection = isinstance(error, AskError | TryAgainError)
                    reply.set_exception(
                        _RedirectedError(_IN_A_CLUSTER) if is_redirection else _refusal(error)
                    )
            else:
                if not reply.done():
                    reply.set_result(result)
        del self._queue[:count]

    def _fail(self, error: str) -> None:
        self.error = error
        for _, reply in self._queue:
            if not reply.done():
                reply.set_exception(StoreError(error))
        self._queue.clear()
        self._wake.clear()


def _key_of(command: tuple[Argument, ...]) -> Argument:
    if command[0] == "XREAD":
        return command[command.index("STREAMS") + 1]
    return command[3 if command[0] == "EVAL" else 1]


def _refusal(error: Exception) -> StoreError:
    kind = StoreFullError if _is_out_of_memory(error) else StoreError
    return kind(f"Redis refused a command: {_describe(error)}")


# Before 7.0, Redis reports whatever fails in a script as ERR, with the real code inside the text.
def _is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, ReadOnlyError) or "-READONLY " in str(error)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError) or "-OOM " in str(error)


def _describe(error: Exception) -> str:
    # A connection made through Sentinel raises an error of its own in place of the server's.
    if _is_read_only(error) or _is_read_only(error.__context__):
        return READ_ONLY
    if isinstance(error, TimeoutError | RedisTimeoutError):
        return "Redis does not answer"
    if type(error) is ClusterError:  # redis-py has given up following redirections.
        return "the cluster is in the middle of moving its keys"
    if isinstance(error, AuthenticationError):
        return "Redis refuses the user or password in the URL, or needs one"
    # Sentinel's errors go on to quote their connections' settings.
    return str(error).partition(" : ")[0][:200] or type(error).__name__
