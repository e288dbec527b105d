"""Something goes wrong in the middle of a reload or a checkpoint."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from msgspec.msgpack import Decoder

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.state.redis import replicator, writer
from kvrouter.state.redis.archive import RankArchive, entry_place
from kvrouter.state.redis.link import StoreError
from kvrouter.state.redis.records import decode_record
from tests.support.publisher import payload, removed, stored
from tests.support.rig import until_acquainted
from tests.support.stub import reply
from tests.support.waiting import eventually


class Pair:
    """A holder and a reader of one worker. Each has its own publisher, so that either can miss a batch."""

    @classmethod
    async def start(cls, rig):
        self = cls()
        self.worker = await rig.stub(routes={"/metrics": reply("process_start_time_seconds 7\n")})
        self.publishers = [rig.publisher(replay=False) for _ in range(2)]
        self.holder = await rig.router(f"{self.worker.url},{self.publishers[0].spec}")
        await eventually(self.holder.holds_lease)
        self.reader = await rig.router(f"{self.worker.url},{self.publishers[1].spec}")
        for publisher in self.publishers:
            await publisher.subscribed()
        await until_acquainted(self.holder, self.reader)
        await self.reader.until_applied(self.send(stored([1, 2], range(8))))
        await self.holder.until_stored()
        return self

    def send(self, *events, heard_by=(True, True)):
        data = payload(*events)
        return max(
            each.send_payload(data, live) for each, live in zip(self.publishers, heard_by, strict=True)
        )


@pytest.fixture
async def pair(rig, redis):
    return await Pair.start(rig)


def interrupt_the_next_read(monkeypatch, interruption):
    read = RankArchive.read

    async def interrupted(archive, head):
        monkeypatch.setattr(RankArchive, "read", read)
        records = await read(archive, head)
        await interruption()
        return records

    monkeypatch.setattr(RankArchive, "read", interrupted)


async def test_a_reload_that_redis_cuts_short_is_tried_again(pair, monkeypatch):
    async def fail():
        raise StoreError("connection lost")

    interrupt_the_next_read(monkeypatch, fail)
    await pair.reader.until_applied(pair.send(removed(1, 2), stored([5], range(4)), heard_by=(True, False)))
    assert await pair.reader.hashes() == {5}
    assert await pair.reader.metric("restores_total", outcome="store_down") == 1


async def test_a_copy_that_was_being_loaded_while_the_engine_restarted_is_not_used(pair, monkeypatch):
    async def restart():
        for publisher in pair.publishers:
            await publisher.restart()
        pair.worker.routes["/metrics"] = reply("process_start_time_seconds 99\n")
        probes = len(pair.worker.calls_to("/metrics"))
        await eventually(lambda: len(pair.worker.calls_to("/metrics")) > probes + 8)

    interrupt_the_next_read(monkeypatch, restart)
    pair.send(stored([5], range(20, 24)), heard_by=(True, False))
    await eventually(lambda: pair.reader.metric("restores_total", outcome="kept_changing"))
    for replica in (pair.holder, pair.reader):
        await replica.until("cached_blocks", [0])


async def test_a_holder_that_is_cut_off_from_its_engine_lets_go_of_the_lease(pair):
    pair.worker.routes["/health"] = reply("", 503)
    await pair.publishers[0].stop()
    pair.publishers[1].send(removed(1, 2), live=False)  # So the reader's history is the shorter one.
    pair.publishers[1].send(stored([5], range(4)))
    await pair.reader.until_applied(2)
    pair.worker.routes["/health"] = reply("")
    await eventually(pair.reader.holds_lease)
    await pair.reader.until_stored()


async def test_an_idle_period_does_not_count_towards_a_holders_stall(pair, monkeypatch):
    decide, decisions, skipped = replicator.decide, [], []
    monkeypatch.setattr(replicator, "decide", lambda view, own: decisions.append(own) or decide(view, own))
    monkeypatch.setattr(
        replicator, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    )
    monkeypatch.setattr(replicator, "_STALLED_AFTER_S", 1000)
    await eventually(lambda: len(decisions) > 1)  # By now it has seen the holder's last write.
    skipped.append(2000)
    decisions.clear()
    await eventually(lambda: decisions)
    seq = pair.send(stored([5], range(4)), heard_by=(False, True))
    first_ahead = await eventually(lambda: next((own for own in decisions if own.last == seq), None))
    assert not first_ahead.holder_is_stalled

    skipped.append(2000)
    await eventually(pair.reader.holds_lease)


async def test_a_holder_shows_progress_while_it_packs_a_long_checkpoint(pair, redis, monkeypatch):
    dump, pause, is_packing, may_finish = writer.dump, TimeSlicer.pause, asyncio.Event(), asyncio.Event()
    packers = set()

    def noted_dump(*arguments):
        packers.add(asyncio.current_task())
        is_packing.set()
        return dump(*arguments)

    async def slow_pause(slicer, *rest):
        await (may_finish.wait() if asyncio.current_task() in packers else pause(slicer, *rest))

    monkeypatch.setattr(writer, "dump", noted_dump)
    monkeypatch.setattr(TimeSlicer, "pause", slow_pause)
    await redis.call("FLUSHALL")
    await is_packing.wait()
    [lease] = await redis.keys("*:lease")

    async def has_outlasted_a_stall():
        return int(await redis.call("HGET", lease, "writes")) > 5

    await eventually(has_outlasted_a_stall)
    may_finish.set()
    await eventually(lambda: redis.keys("*:head"))
    assert len(packers) == 1


async def test_batches_that_were_applied_as_one_are_stored_in_one_entry(pair, monkeypatch):
    """A copy that ended among them would claim batches whose changes it lacks."""
    monkeypatch.setattr(writer, "_ENTRY_BYTES", 1)
    extend, entries = RankArchive.extend, []

    async def recording(archive, old, new, entry):
        if entry:
            entries.append(decode_record(entry, entry_place(new.generation, new.entries), Decoder()))
        await extend(archive, old, new, entry)

    monkeypatch.setattr(RankArchive, "extend", recording)
    for number in range(2, 200):
        pair.send(stored([number + 1], range(4), number), heard_by=(True, False))
    await pair.reader.until_applied(pair.send(removed(200)))
    assert await pair.reader.hashes() == set(range(1, 200))
    assert max(map(len, entries)) > 1
    assert all(changes for *_, (_, _, changes) in entries)
