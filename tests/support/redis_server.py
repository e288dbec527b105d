"""A real redis-server on loopback, which a test can kill, freeze and start again."""

import asyncio
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from redis.asyncio import Redis

from tests.support.waiting import eventually

_OBTAINED = Path(__file__).parents[2] / ".tools" / "redis-server"


class RedisServer:
    def __init__(self, port, folder, settings, is_sentinel=False):
        self.port = port
        self.url = f"redis://127.0.0.1:{port}"
        self._process = None
        self._folder = Path(folder)
        self._mode = ["--sentinel"] if is_sentinel else []
        defaults = [
            "bind 127.0.0.1",
            f"port {port}",
            f"dir {folder}",
            "logfile log",
            *([] if is_sentinel else ['save ""']),
        ]
        (self._folder / "redis.conf").write_text("\n".join([*defaults, *settings, ""]))

    @property
    def pid(self):
        return self._process.pid

    async def start(self):
        program = str(_OBTAINED) if _OBTAINED.exists() else shutil.which("redis-server")
        assert program, "the tests need redis-server; `make test` obtains one"
        self._process = await asyncio.create_subprocess_exec(
            program, self._folder / "redis.conf", *self._mode
        )

        async def listens():
            assert self._process.returncode is None, (self._folder / "log").read_text()
            with suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", self.port))[1].close()
                return True

        await eventually(listens)

    async def kill(self):
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    async def call(self, *command):
        async with Redis(host="127.0.0.1", port=self.port, protocol=2) as client:
            client.response_callbacks.clear()
            return await client.execute_command(*command)

    async def keys(self, pattern="*"):
        return sorted(key.decode() for key in await self.call("KEYS", pattern))
