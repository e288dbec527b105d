"""How a router's processes share one port's connections, its limits and its readiness."""

import asyncio
import math
import socket
from dataclasses import replace

import pytest

from kvrouter.events.time_slicer import end_tasks
from kvrouter.router.app.process import Assignment, Process
from kvrouter.router.app.roster import open_roster
from kvrouter.router.config.settings import Settings
from tests.support.waiting import eventually


@pytest.fixture
def pair(tmp_path):
    """Two processes, and their rows. Both are ready, and always seem to have just turned their loops."""
    rows = open_roster(tmp_path, 2)
    for row in rows:
        row.is_ready, row.has_been_ready, row.beat_at = True, True, math.inf
    settings = Settings(processes=2)
    return [Process(Assignment(settings, number, "r", tmp_path, (), 0)) for number in range(2)], rows


async def share_out(processes, connections):
    """Each process accepts what it may of a burst. Gives the number that each took."""
    taken = [[] for _ in processes]

    async def accept(process, own):
        process.count_connections = own.__len__
        while True:
            most = await process.take_turn(listener, asyncio.Event().wait)
            own += [listener.accept()[0] for _ in range(min(most, connections - sum(map(len, taken))))]

    with socket.create_server(("127.0.0.1", 0), backlog=connections) as listener:
        clients = [socket.create_connection(listener.getsockname()) for _ in range(connections)]
        tasks = [asyncio.create_task(accept(*each)) for each in zip(processes, taken, strict=True)]
        await eventually(lambda: sum(map(len, taken)) == connections)
        await end_tasks(*tasks)
    for each in (*clients, *(one for own in taken for one in own)):
        each.close()
    return [len(own) for own in taken]


async def test_a_burst_of_connections_is_spread_evenly(pair):
    assert min(await share_out(pair[0], 64)) >= 29


async def test_a_process_that_is_not_ready_takes_no_connection_but_fails_ready_only_at_the_start(pair):
    processes, rows = pair
    rows[0].vacate()
    assert await share_out(processes, 8) == [0, 8]
    assert processes[1].why_others_cannot_serve() is None
    rows[0].has_been_ready = False
    assert processes[1].why_others_cannot_serve() == "process 0 is starting"


async def test_connections_do_not_wait_for_a_process_that_does_not_take_its_turn(pair):
    assert await share_out(pair[0][1:], 20) == [20]


def test_the_limits_are_divided_but_the_largest_body_still_fits(pair):
    settings = Settings(processes=2, max_open_requests=5, max_open_bytes=100, lmcache_notify="tcp://*:1")
    for largest_body, room in ((10, 50), (70, 70), (200, 100)):
        shares = [each.share_of(replace(settings, max_body_bytes=largest_body)) for each in pair[0]]
        assert [(each.max_open_requests, each.max_open_bytes) for each in shares] == [(3, room)] * 2
    assert [each.lmcache_notify for each in shares] == ["tcp://*:1", None]
