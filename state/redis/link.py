"""One connection to Redis. Calls made together share a round trip, and all fail at once while it is down."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, OutOfMemoryError, ReadOnlyError, RedisError, ResponseError

from kvrouter.events.time_slicer import end_tasks
from kvrouter.state.redis.address import RedisAddress

TIMEOUT_S = 2.0
_CONNECT_TIMEOUT_S = 3.0
_RETRY_S = 0.25
READ_ONLY = "the Redis server is a read-only replica (READONLY), as after a failover; looking for the primary"

Argument = str | bytes | int


class StoreError(Exception):
    """A call failed. It may still have taken effect."""


class StoreFullError(StoreError):
    """Redis is at its `maxmemory`, and refused a write."""


class RedisLink:
    def __init__(self, address: RedisAddress, prefix: str) -> None:
        self.error: str | None = None
        """Why the link is down."""
        self.on_read_only: Callable[[], None] = lambda: None
        self._pool = address.new_pool()
        # A write that changes nothing and needs no memory. Unlike ROLE, it needs no further rights in an ACL.
        self._primary_check = ("DEL", f"{prefix}absent")
        # Each caller awaits its call, so their number bounds this queue.
        self._queue: list[tuple[tuple[Argument, ...], asyncio.Future[Any]]] = []
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def call(self, *command: Argument) -> Any:
        if self.error is not None:
            raise StoreError(self.error)
        reply = asyncio.get_running_loop().create_future()
        self._queue.append((command, reply))
        self._wake.set()
        return await reply

    async def check_primary(self) -> None:
        """Connect anew if the server has become a replica, which reads alone would never show."""
        await self.call(*self._primary_check)

    async def close(self) -> None:
        await end_tasks(self._task)
        self._fail("the link is closed")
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
                    await connection.read_response()
                self.error = None
                while True:
                    await self._wake.wait()
                    async with asyncio.timeout(TIMEOUT_S):
                        await self._exchange(connection)
            except Exception as error:  # noqa: BLE001 - whatever the cause, we reconnect and report it
                cause = _describe(error)
                if cause == READ_ONLY and self.error != READ_ONLY:
                    self.on_read_only()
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
                if _is_read_only(error):
                    raise  # After a failover, this server is no longer the one to talk to.
                if not reply.done():
                    kind = StoreFullError if _is_out_of_memory(error) else StoreError
                    reply.set_exception(kind(f"Redis refused a command: {str(error)[:200]}"))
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


# Before 7.0, Redis reports whatever fails in a script as ERR, with the real code inside the text.
def _is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, ReadOnlyError) or "-READONLY " in str(error)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, OutOfMemoryError) or "-OOM " in str(error)


def _describe(error: Exception) -> str:
    # A connection made through Sentinel raises an error of its own in place of the server's.
    if _is_read_only(error) or _is_read_only(error.__context__):
        return READ_ONLY
    if isinstance(error, TimeoutError):
        return "Redis does not answer"
    if isinstance(error, AuthenticationError):
        return "Redis refuses the user or password in the URL, or needs one"
    # Sentinel's errors go on to quote their connections' settings.
    return str(error).partition(" : ")[0][:200] or type(error).__name__
