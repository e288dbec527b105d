"""One connection to Redis. Calls made together share a round trip, and all fail at once while it is down."""

import asyncio
from contextlib import suppress
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import AuthenticationError, ReadOnlyError, RedisError, ResponseError

from events.pacing import end_tasks
from state.redis.address import RedisAddress

PATIENCE_S = 2.0
_CONNECT_PATIENCE_S = 3.0
_RETRY_S = 0.25

Argument = str | bytes | int


class StoreError(Exception):
    """A call failed. It may still have taken effect."""


class Link:
    def __init__(self, address: RedisAddress) -> None:
        self.error: str | None = None
        """Why it is down."""
        self._pool = address.new_pool()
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
                async with asyncio.timeout(_CONNECT_PATIENCE_S):
                    await connection.connect()
                    await connection.send_command("PING")
                    await connection.read_response()
                self.error = None
                while True:
                    await self._wake.wait()
                    async with asyncio.timeout(PATIENCE_S):
                        await self._exchange(connection)
            except Exception as error:  # noqa: BLE001 - whatever the cause, we reconnect and report it
                self._fail(_describe(error))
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
            except ReadOnlyError:
                raise  # After a failover, this server is no longer the one to talk to.
            except ResponseError as error:
                if not reply.done():
                    reply.set_exception(StoreError(f"Redis refused a command: {str(error)[:200]}"))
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


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "Redis does not answer"
    if isinstance(error, AuthenticationError):
        return "Redis refuses the user or password in the URL, or needs one"
    # Sentinel's errors go on to quote their connections' settings.
    return str(error).partition(" : ")[0][:200] or type(error).__name__
