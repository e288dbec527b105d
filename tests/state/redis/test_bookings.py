"""The exchange of bookings, in virtual time, with messages that get lost."""

import random

import msgspec
import pytest

from kvrouter.state.load.backlog import PrefillEnd
from kvrouter.state.load.waiting_list import WaitingList
from kvrouter.state.redis.bookings import PEER_EXPIRY_S, Bookings, BusMessage
from kvrouter.state.store import RankId
from tests.support.ranks import new_rank, prompt
from tests.support.rig import tokens

RANK = RankId("w", 0)


class Replica:
    def __init__(self, name):
        self.rank, self.waiting = new_rank(), WaitingList()
        self.bookings = Bookings(name, {RANK: self.rank}, self.waiting)
        self.rank.load.on_entry_change = lambda entry: self.bookings.entry_changed(RANK, self.rank, entry)
        self.own = []

    def speak(self, *listeners, now=0.0):
        self.bookings.note_progress()
        message = msgspec.msgpack.encode(self.bookings.next_message(0.0))
        for listener in listeners:
            listener.bookings.receive(msgspec.msgpack.decode(message, type=BusMessage), now)

    @property
    def load(self):
        return (
            self.rank.load.ledger.requests,
            self.rank.load.active_blocks,
            self.rank.load.backlog.pending_tokens,
        )


def talk(replicas, now=0.0):
    for _ in range(3):
        for replica in replicas:
            replica.speak(*replicas, now=now)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_lost_the_replicas_agree_again_and_end_at_0(seed):
    chance, now = random.Random(seed), 0.0
    replicas = [Replica(name) for name in "abc"]
    for _ in range(300):
        replica, action = chance.choice(replicas), chance.randrange(7)
        if action < 2 or not replica.own:
            length = chance.randrange(1, 200)
            replica.own.append(
                replica.rank.book(prompt(tokens(length, chance.randrange(3))), now, (length, 0.1))
            )
        elif action == 2:
            replica.rank.load.end_prefill(chance.choice(replica.own), PrefillEnd.SEEN, now)
            replica.rank.load.ledger.grow(chance.choice(replica.own), 20)
        elif action == 3:
            replica.rank.load.release(replica.own.pop(chance.randrange(len(replica.own))), now)
        elif action == 4:
            now += chance.choice([0, 0, PEER_EXPIRY_S + 1])
            replica.bookings.expire_peers(now)
        else:
            replica.speak(*(each for each in replicas if chance.random() < 0.7), now=now)

    talk(replicas, now)
    assert len({replica.load for replica in replicas}) == 1
    assert replicas[0].load[0] == sum(len(replica.own) for replica in replicas)
    for replica in replicas:
        for entry in replica.own:
            replica.rank.load.release(entry, now)
    talk(replicas, now)
    assert [replica.load for replica in replicas] == [(0, 0, 0)] * 3


def test_another_replicas_prefill_is_overdue_only_as_far_as_that_replica_has_vouched_for_it():
    ours, theirs = replicas = [Replica("a"), Replica("b")]
    talk(replicas)
    theirs.rank.book(prompt(tokens(100, 0)), 0, (100, 1.0))
    theirs.speak(ours)
    assert [ours.rank.load.backlog.wait(now) for now in (0.25, 3)] == [0.75, 0]
    theirs.speak(ours, now=3)
    assert ours.rank.load.backlog.wait(4) == pytest.approx(2)


def test_a_process_that_takes_a_dead_ones_name_clears_all_that_it_had_said():
    ours, dead = replicas = [Replica("r/0"), Replica("r/1")]
    talk(replicas)
    dead.rank.book(prompt(tokens(100, 0)), 0, (100, 1.0))
    dead.speak(ours)
    ours.waiting.by_replica["r/1"] = ["a claim"]
    assert ours.load[0] == 1
    Replica("r/1").speak(ours)
    assert (ours.load, ours.waiting.by_replica.get("r/1", [])) == ((0, 0, 0), [])


def test_the_growth_of_many_streams_is_told_in_turns_and_all_of_it_arrives():
    ours, theirs = replicas = [Replica("a"), Replica("b")]
    entries = [theirs.rank.book(prompt(tokens(16, 0)), 0, None) for _ in range(600)]
    talk(replicas)
    talk(replicas)
    before = ours.load[1]
    for entry in entries:
        theirs.rank.load.ledger.grow(entry, ours.rank.index.block_size)
    for told in (200, 400, 600):
        theirs.speak(ours)
        assert ours.load[1] == before + told
    assert ours.load == theirs.load
