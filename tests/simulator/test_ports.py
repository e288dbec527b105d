"""An SGLang engine finds consecutive ports for its ranks on a machine that is in use."""

import socket
from contextlib import ExitStack, contextmanager, suppress

import pytest

from kvrouter.simulator.config import EngineConfig, split_endpoint
from kvrouter.simulator.engine import Engine

HOST = "127.0.0.9"  # No other test uses it, so the ports that are taken here disturb none.
KERNELS_PORTS = range(32_768, 61_000, 64)
OUR_PORTS = range(20_000, 30_200, 64)


@contextmanager
def taken(ports):
    with ExitStack() as holders:
        for port in ports:
            with suppress(OSError):
                holders.enter_context(socket.socket()).bind((HOST, port))
        yield


def sglang(ranks):
    return Engine(EngineConfig(kind="sglang", host=HOST, ranks=ranks, num_blocks=8, replay=False))


@pytest.mark.parametrize(("ports", "ranks"), [(KERNELS_PORTS, 64), (OUR_PORTS, 32)])
async def test_ranks_get_consecutive_ports_among_taken_ones(ports, ranks):
    with taken(ports):
        async with sglang(ranks) as engine:
            bound = [split_endpoint(rank.events_endpoint)[1] for rank in engine.ranks]
    assert bound == list(range(bound[0], bound[0] + ranks))


async def test_the_start_fails_clearly_when_no_run_of_ports_is_long_enough():
    with taken(OUR_PORTS), pytest.raises(OSError, match=f"no 64 consecutive free ports on {HOST}"):
        await sglang(64).start()
