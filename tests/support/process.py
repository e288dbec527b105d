"""Runs the kvrouter command as a process of its own."""

import asyncio
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import eventually

KVROUTER = str(Path(sys.executable).with_name("kvrouter"))


class Command:
    @classmethod
    async def start(cls, stack, *arguments, **environ):
        return await cls.start_program(stack, [KVROUTER, *arguments], os.environ | environ)

    @classmethod
    async def start_program(cls, stack, arguments, environ, folder=None):
        self = cls()
        self.lines = []
        self.process = await asyncio.create_subprocess_exec(
            *arguments,
            env=environ,
            cwd=folder,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self._reading = asyncio.create_task(self._read())
        stack.push_async_callback(self.kill)
        return self

    async def _read(self):
        async for line in self.process.stdout:
            self.lines.append(line.decode().rstrip("\n"))

    @property
    def output(self):
        return "\n".join(self.lines)

    async def line_with(self, text):
        def find():
            found = next((line for line in self.lines if text in line), None)
            assert found or not self._reading.done(), f"it ended without saying {text}:\n{self.output}"
            return found

        return await eventually(find, within=60)

    async def url(self):
        return json.loads(await self.line_with('"listening"'))["url"]

    async def ended(self):
        await self._reading
        return await self.process.wait()

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.ended()
