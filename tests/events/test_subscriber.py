"""Ordering, gaps and restarts, over real ZMQ sockets."""

import asyncio
import random
import time
from contextlib import closing, suppress

import pytest

from kvrouter.events.replay import replay
from kvrouter.events.sockets import DEFAULT_FRAME_BYTES, EventSource, Heartbeat, Inbox, new_context
from kvrouter.events.subscriber import Subscriber
from kvrouter.events.time_slicer import TimeSlicer
from tests.support.publisher import CLEARED, inactive, payload, removed, stored
from tests.support.ranks import held, new_rank
from tests.support.waiting import eventually


class Following:
    def __init__(self, rig, publisher, endpoint=None, max_batch_bytes=DEFAULT_FRAME_BYTES, **options):
        source = EventSource(
            endpoint or publisher.endpoint, publisher.replay_endpoint if publisher.offers_replay else None
        )
        context, options = new_context(max_batch_bytes), {"replay_timeout_s": 0.5, **options}
        self.rank = new_rank()
        self.subscriber = Subscriber(
            context, TimeSlicer(), source, self.rank, lambda: None, max_batch_bytes, **options
        )
        self.status = self.subscriber.status
        task = asyncio.create_task(self.subscriber.run())
        rig.stack.callback(context.destroy)
        rig.stack.push_async_callback(asyncio.wait, [task])
        rig.stack.callback(task.cancel)

    @property
    def hashes(self):
        return set(self.rank.index.blocks.device)

    async def until(self, *hashes):
        await eventually(lambda: self.hashes == set(hashes))

    def probe(self, start_time):
        self.subscriber.engine_answered(start_time, time.monotonic())


async def follow(rig, publisher, **options):
    following = Following(rig, publisher, **options)
    await publisher.subscribed()
    await eventually(lambda: following.status.joined)
    return following


def root(number):
    return stored([number], [number] * 4)


@pytest.mark.parametrize("with_topic", [True, False])
async def test_history_is_replayed_at_start_and_live_batches_chain_onto_it(rig, with_topic):
    publisher = rig.publisher()
    publisher.replay_sends_topic = with_topic
    publisher.send(stored([1], range(4)))
    following = await follow(rig, publisher)
    publisher.send(stored([2], range(4, 8), parent=1))
    await following.until(1, 2)
    assert held(following.rank, range(8)) == (8, 0, 0)


async def test_fault_12_replay_fills_a_gap_in_order_and_once(rig):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    for number in range(11):
        publisher.send(root(number))
    await following.until(*range(11))
    publisher.send(root(11), live=False)
    publisher.send(removed(3), live=False)
    publisher.send(removed(11), root(12), live=False)
    publisher.send(root(11))
    await following.until(*range(3), *range(4, 13))
    assert (following.status.batches, following.status.gaps, following.status.resets) == (
        15,
        {"filled": 1},
        {},
    )


@pytest.mark.parametrize("replay", ["absent", "too short", "silent"])
async def test_fault_12_a_gap_that_cannot_be_filled_clears_the_rank(rig, replay):
    publisher = rig.publisher(replay=replay != "absent")
    following = await follow(rig, publisher)
    publisher.send(root(1), root(2))
    await following.until(1, 2)
    publisher.send(removed(1), live=False)
    publisher.replay_is_silent = replay == "silent"
    publisher.buffer.clear()
    publisher.send(root(3))
    await following.until(3)
    assert (following.status.gaps, following.status.resets) == ({"lost": 1}, {"gap": 1})


async def test_a_replay_that_loses_its_tail_is_asked_again(rig):
    publisher = rig.publisher()
    publisher.replay_loses_tail_after = 5
    for number in range(11):
        publisher.send(root(number))
    following = await follow(rig, publisher)
    assert following.hashes == set(range(11))
    assert publisher.replay_requests == [0, 4, 8]


async def test_a_lost_last_batch_is_found_while_the_engine_is_idle(rig):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    publisher.send(root(1), root(2))
    publisher.send(removed(1), live=False)
    await following.until(2)
    assert not following.status.resets


async def test_fault_22_a_batch_that_comes_twice_adds_no_copy(rig):
    publisher = rig.publisher(replay=False)
    following = await follow(rig, publisher)
    publisher.send(root(1))
    publisher.send(root(2))
    publisher.send_frames([b"", (0).to_bytes(8), publisher.buffer[0]])
    publisher.send(removed(1), root(3))
    await following.until(2, 3)
    assert not following.status.resets


@pytest.mark.parametrize("replay", [True, False])
async def test_fault_3_a_corrupt_batch_counts_as_lost_and_the_subscriber_lives(rig, replay):
    publisher = rig.publisher(replay=replay)
    following = await follow(rig, publisher)
    publisher.send(root(1))
    publisher.send_frames([b"one frame"])
    publisher.send_payload(b"\xc1 garbage")
    publisher.send({"type": "FutureEvent"}, root(2))
    await following.until(2)
    assert following.status.resets == {"corrupt_batch": 1}
    assert following.status.skipped == {"malformed_frames": 1, "corrupt_batch": 1, "unknown_event": 1}


async def test_a_batch_damaged_on_the_way_is_taken_from_replay(rig):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    publisher.send(root(1))
    seq = publisher.send(root(2), live=False)
    publisher.send_frames([b"", seq.to_bytes(8), b"\xc1"])
    await following.until(1, 2)
    assert not following.status.resets


@pytest.mark.parametrize("new_batches", [0, 1, 2, 3, 6])
async def test_fault_11_replay_exposes_a_restart_wherever_the_new_sequence_stands(rig, new_batches):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    for number in (1, 2):
        publisher.send(root(number))
    await following.until(1, 2)
    await publisher.restart()
    for number in range(new_batches):
        publisher.send(root(100 + number), live=False)
    await publisher.subscribed()
    await following.until(*range(100, 100 + new_batches))
    assert following.status.resets == {"restart": 1}


async def test_fault_11_batches_queued_before_a_restart_do_not_outlive_it(rig):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    for number in range(3000):
        publisher.send(root(number))
    await eventually(lambda: following.hashes)
    await publisher.restart()
    publisher.send(root(5000), live=False)
    await following.until(5000)
    await publisher.subscribed()
    publisher.send(root(5001))
    await following.until(5000, 5001)


@pytest.mark.parametrize("first_to_notice", ["stream", "probe"])
async def test_a_restart_clears_the_rank_once_whoever_notices_first(rig, first_to_notice):
    publisher = rig.publisher(replay=False)
    following = await follow(rig, publisher)
    following.probe(start_time=10)
    publisher.send(root(1))
    await following.until(1)
    await publisher.restart()
    await publisher.subscribed()
    if first_to_notice == "probe":
        following.probe(start_time=20)
        await following.until()
    publisher.send(root(2))
    await following.until(2)
    following.probe(start_time=20)
    publisher.send(root(3))
    await eventually(lambda: 3 in following.hashes)
    await asyncio.sleep(0)
    assert (following.hashes, following.status.resets) == ({2, 3}, {"restart": 1})


async def test_a_broken_link_with_no_proof_of_the_same_incarnation_clears_the_rank(rig):
    publisher = rig.publisher(replay=False)
    following = await follow(rig, publisher)
    publisher.send(root(1), inactive(1))
    await following.until(1)
    await publisher.restart()
    await publisher.subscribed()
    await eventually(lambda: following.probe(start_time=None) or not following.hashes)
    assert not following.rank.load.ledger.follows_events  # The new process may not send BlockInactive.
    assert following.status.resets == {"link_lost": 1}


async def test_a_broken_link_to_the_same_incarnation_keeps_the_blocks_and_catches_up(rig):
    publisher = rig.publisher()
    following = await follow(rig, publisher)
    publisher.send(root(1))
    await following.until(1)
    history = publisher.buffer
    await publisher.restart()
    publisher.buffer, publisher.next_seq = history, 1
    publisher.send(root(2), live=False)
    await following.until(1, 2)
    assert not following.status.resets


async def test_other_tasks_run_while_one_huge_batch_is_applied(rig):
    publisher = rig.publisher(replay=False)
    following = await follow(rig, publisher)
    blocks = 200_000
    publisher.send_payload(payload(stored(list(range(blocks)), range(blocks * 4))))
    seen = set()
    async with asyncio.timeout(60):
        while following.rank.index.cached_blocks() < blocks:
            seen.add(following.rank.index.cached_blocks())
            await asyncio.sleep(0)
    assert len(seen) > 5


async def test_replay_is_asked_again_after_it_has_failed(rig, monkeypatch):
    monkeypatch.setattr("kvrouter.events.subscriber._REPLAY_RETRY_S", 0.1)
    publisher = rig.publisher()
    publisher.replay_is_silent = True
    following = await follow(rig, publisher)
    assert following.status.replay_error
    publisher.replay_is_silent = False
    publisher.send(root(1), live=False)
    await following.until(1)
    await eventually(lambda: following.status.replay_error is None)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("seed", range(10))
async def test_random_drops_repeats_and_corruption_leave_what_a_naive_model_has(rig, seed, replay):
    chance, publisher = random.Random(seed), rig.publisher(replay=replay)
    following = await follow(rig, publisher)
    model, losses, has_gap = set(), {"gap": 0, "corrupt_batch": 0}, False
    for number in range(1, 301):
        fate = chance.choices(["sent", "dropped", "repeated", "corrupt"], [88, 6, 4, 2])[0]
        fate = "sent" if number in (1, 300) or (has_gap and fate == "corrupt") else fate
        gone = chance.sample(sorted(model), min(len(model), chance.choice([0, 0, 1, 2])))
        events = [CLEARED] if chance.random() < 0.01 else [removed(*gone), root(number)]
        data = b"\xc1%d" % number if fate == "corrupt" else payload(*events)
        seq = publisher.send_payload(data, live=fate != "dropped")
        if fate == "repeated":
            publisher.send_frames([b"", seq.to_bytes(8), data])

        if fate == "dropped" and not replay:
            has_gap = True
            continue
        if has_gap or fate == "corrupt":
            losses["gap" if has_gap else "corrupt_batch"] += 1
            model, has_gap = set(), False
        if fate != "corrupt":
            model = set() if events == [CLEARED] else (model - set(gone)) | {number}
        if fate != "dropped" and (number == 300 or chance.random() < 0.1):
            await eventually(lambda seq=seq: following.subscriber.stream.sequence.last == seq)
            assert following.hashes == model
    assert following.status.resets == {reason: count for reason, count in losses.items() if count}


@pytest.mark.parametrize("turns", range(4))
async def test_a_replay_ends_when_cancelled_just_as_its_answer_arrives(rig, monkeypatch, turns):
    publisher, context, signalled = rig.publisher(), new_context(), Inbox._signalled
    rig.stack.callback(context.destroy)

    async def read_for_ever():
        while True:
            async for _ in replay(context, publisher.replay_endpoint, 60, 0):
                pass

    def cancel_after(turns_left):
        if turns_left:
            asyncio.get_running_loop().call_soon(cancel_after, turns_left - 1)
        elif not reading.cancelling():
            reading.cancel()

    def signal_and_cancel(inbox):
        signalled(inbox)
        if inbox.is_readable():
            cancel_after(turns)

    monkeypatch.setattr(Inbox, "_signalled", signal_and_cancel)
    reading = asyncio.create_task(read_for_ever())
    await eventually(lambda: reading.cancelled())


class TcpRelay:
    """Links that are open or opened while it is stalled stay open, and never carry another byte."""

    async def start(self, rig, endpoint):
        self.is_stalled = False
        self.links = self.heard = 0
        self._port = int(endpoint.rpartition(":")[2])
        server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        rig.stack.callback(server.close)
        return f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _link(self, reader, writer):
        self.links += 1
        is_dead = self.is_stalled
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def forward(source, sink):
            nonlocal is_dead
            with closing(sink), suppress(ConnectionError):
                while data := await source.read(65536):
                    self.heard += 1
                    is_dead |= self.is_stalled
                    if not (is_dead or sink.is_closing()):
                        sink.write(data)

        await asyncio.gather(forward(reader, their_writer), forward(their_reader, writer))


async def test_fault_14_a_silent_link_is_reopened_and_an_idle_engine_keeps_its_blocks(rig):
    publisher, relay = rig.publisher(), TcpRelay()
    endpoint = await relay.start(rig, publisher.endpoint)
    heartbeat = Heartbeat(interval_s=0.02, timeout_s=0.3)
    following = await follow(rig, publisher, endpoint=endpoint, heartbeat=heartbeat, replay_timeout_s=10)
    publisher.send(root(1), root(2))
    await following.until(1, 2)
    idle_from = relay.heard
    await eventually(lambda: relay.heard > idle_from + 40)  # Pings and pongs, for longer than the timeout.
    assert following.hashes == {1, 2}

    relay.is_stalled, links = True, relay.links
    publisher.send(removed(1), root(3))
    await eventually(lambda: not following.status.linked)
    await eventually(lambda: relay.links > links)
    relay.is_stalled = False
    await following.until(2, 3)
    publisher.send(root(4))
    await following.until(2, 3, 4)
    await eventually(lambda: following.status.linked)
    assert following.status.resets == {}


@pytest.mark.parametrize("replay", [True, False])
async def test_a_batch_of_twice_the_limit_drops_the_link_which_is_made_again(rig, monkeypatch, replay):
    monkeypatch.setattr("kvrouter.events.subscriber._RETRY_S", 0.2)
    publisher = rig.publisher(replay=replay)
    following = await follow(rig, publisher, max_batch_bytes=1000, replay_timeout_s=0.2)
    publisher.send(root(1), root(2))
    await following.until(1, 2)
    publisher.send(removed(1, pad="x" * 2000))
    await publisher.subscribed(2)
    publisher.send(root(3))
    await following.until(3)
    assert (following.status.gaps, following.status.skipped) == ({"lost": 1}, {})
    publisher.send(root(4))
    await following.until(3, 4)
