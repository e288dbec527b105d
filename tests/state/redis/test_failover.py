"""The name of the Redis server moves to another, as in a managed service, and old connections stay open."""

import asyncio
import re
from contextlib import suppress

from tests.support.rig import tokens, until_acquainted
from tests.support.waiting import eventually

# How Redis 6.2.6 reports a write that a script makes on a replica.
OLD_WORDING = (
    b"-ERR Error running script (call to f_0): @user_script:3: @user_script: 3: "
    b"-READONLY You can't write against a read only replica.\r\n"
)


class Endpoint:
    """A proxy that sends each new connection to the current server, and rewords its errors as Redis 6.2."""

    def __init__(self, server):
        self.server = server
        self.connections = 0

    async def start(self, stack):
        listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        stack.callback(listener.close)
        return f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

    async def _relay(self, reader, writer):
        self.connections += 1
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not writer.is_closing():
                writer.write(re.sub(rb"-READONLY .* script: .*\n", OLD_WORDING, data))
        writer.close()


def causes(caplog, problem):
    return [each.cause for each in caplog.records if getattr(each, "problem", None) == problem]


async def test_the_routers_leave_a_demoted_server_and_say_why(rig, caplog):
    demoted, promoted = await rig.redis(), await rig.redis()
    endpoint = Endpoint(demoted)
    url = await endpoint.start(rig.stack)
    engine = await rig.engine(replay=False)
    first, second = [await rig.router(engine, redis=url) for _ in range(2)]
    await until_acquainted(first, second)

    await demoted.call("REPLICAOF", "127.0.0.1", promoted.port)
    await eventually(lambda: endpoint.connections > 12)  # The name lags, so they find the same server again.
    for gateway in (first, second):
        store = await gateway.store()
        assert (store["state"], store["problems"].get("read_only")) == ("down", 1)
        assert "READONLY" in store["error"]
    assert ["READONLY" in cause for cause in causes(caplog, "read_only")] == [True, True]

    endpoint.server = promoted
    await first.complete(tokens(100, 0))
    for gateway in (first, second):
        await gateway.until_mirrors([engine])
        await gateway.until_store("state", "ok")
        await gateway.until_stored()
    newcomer = await rig.router(engine, redis=promoted.url)
    assert await newcomer.each("cached_blocks") == [6]
    await until_acquainted(first, second, newcomer)
