"""Runs a container's command line as a process, with a loopback address and a folder of its own."""

import asyncio
import os
import re
from itertools import count
from pathlib import Path

from tests.deploy.image import PREFIX
from tests.deploy.tools import TOOLS
from tests.support.process import Command
from tests.support.waiting import eventually

# Linux takes all of 127/8 for loopback, so every container keeps the ports that its manifest gives.
_ADDRESSES = (f"127.{1 + os.getpid() % 250}.{number // 250}.{2 + number % 250}" for number in count())
_OWN = rf"{PREFIX}|/etc/kvrouter|/etc/prometheus|/prometheus|/tmp|0\.0\.0\.0|127\.0\.0\.1"


class Container:
    def __init__(self, stack, folder, image, hosts):
        """`hosts` stands in for DNS, and `image` is None for Redis and Prometheus."""
        self.address = next(_ADDRESSES)
        self._stack, self._image, self._hosts = stack, image, hosts
        self.root = folder / self.address
        (self.root / "tmp").mkdir(parents=True)

    def url(self, port, scheme="http"):
        return f"{scheme}://{self.address}:{port}"

    def write(self, path, text, is_verbatim=False):
        """In one step, as the kubelet updates a ConfigMap's file."""
        target = Path(self._localized(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.with_suffix(".new").write_text(text if is_verbatim else self._localized(text))
        target.with_suffix(".new").replace(target)

    async def start(self, arguments, environ):
        given = {**(self._image.environ if self._image else {}), **environ}
        self._environ = {name: self._localized(value) for name, value in given.items()}
        self._environ["PATH"] = self._environ.get("PATH", "$PATH").replace("$PATH", f"{TOOLS}:{os.defpath}")
        self._environ |= {"HOME": str(self.root / "tmp"), "TMPDIR": str(self.root / "tmp")}
        if arguments[0] == "redis-server":  # It would listen everywhere.
            arguments = [*arguments, "--bind", self.address]
        self.command = await self._run(arguments)

    async def execute(self, *arguments):
        command = await self._run(arguments)
        return await command.ended(), command.output

    async def until(self, check):
        async def passes():
            assert self.command.process.returncode is None, self.command.output
            return await check() or await asyncio.sleep(0.2)

        await eventually(passes, within=90)

    async def stop(self):
        self.command.process.terminate()
        return await self.command.ended()

    async def _run(self, arguments):
        local = [arguments[0], *(self._hosts.get(each) or self._localized(each) for each in arguments[1:])]
        return await Command.start_program(self._stack, local, self._environ, self.root)

    def _localized(self, text):
        def replacement(found):
            if found[0] == PREFIX:
                return str(self._image.prefix)
            if found[0].startswith("/"):
                return f"{self.root}{found[0]}"
            return self._hosts.get(found[0], self.address)

        names = "|".join(map(re.escape, self._hosts))
        return re.sub(rf"(?<![\w.-])(?:{_OWN}|(?:{names})(?=:\d))", replacement, text)
