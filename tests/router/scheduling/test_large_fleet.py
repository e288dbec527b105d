"""A large fleet's shortlist and free ranks, held to what looking at every rank gives."""

import math
import random
from dataclasses import replace
from itertools import count

import pytest

from kvrouter.events.types import AllBlocksCleared, BlockRemoved, BlockStored, Tier
from kvrouter.router.config.worker_spec import Role
from kvrouter.router.scheduling import free_ranks as freeing
from kvrouter.router.scheduling import scheduler as scheduling
from kvrouter.router.scheduling import shortlist
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.candidates import Candidate
from kvrouter.router.scheduling.free_ranks import FreeRanks
from kvrouter.router.scheduling.load import crowding_s, interference_s
from kvrouter.router.scheduling.policies import kv_aware
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.router.virtual.runner import run
from kvrouter.router.workers.catalog import Catalog
from kvrouter.simulator.loadgen.summary import summarize
from kvrouter.simulator.workloads.stage import Stage
from kvrouter.simulator.workloads.zipf import ZipfWorkload
from kvrouter.state.index.keys import Prompt
from tests.router.scheduling.test_dispatcher import ManualDispatcher, text
from tests.router.scheduling.test_prefill_cost import pool_of

PIECE_TOKENS = 512


class Traffic:
    """Prompts that branch from a few roots, on ranks whose caches and loads change at random."""

    def __init__(self, roles, block_size, seed, tiers=(Tier.DEVICE,)):
        self.chance, self.now, self.bookings = random.Random(seed), 0.0, []
        self.pool, self.scheduler = pool_of(*roles), Scheduler("kv_aware", 5)
        self.ranks = [rank for worker in self.pool.members for rank in worker.ranks]
        self._size, self._tiers, self._hashes, self._stores = block_size, tiers, count(), []
        for rank in self.ranks:
            self.apply(rank, BlockStored([next(self._hashes)], None, text(block_size, "other"), block_size))

    def apply(self, rank, event):
        list(rank.state.apply([event], self.now))

    def tokens(self):
        path = self.chance.choices(range(3), [6, 2, 1], k=self.chance.randint(1, 6))
        return b"".join(text(PIECE_TOKENS, str(path[: depth + 1])) for depth in range(len(path)))

    def shape(self):
        return RequestShape({"vllm": Prompt(self.tokens() + text(20, self.chance.random()))})

    def step(self):
        chance, rank = self.chance, self.chance.choice(self.ranks)
        self.now += chance.expovariate(300)
        tokens, tier = self.tokens(), chance.choice(self._tiers)
        hashes = [next(self._hashes) for _ in range(len(tokens) // 4 // self._size)]
        self.apply(rank, BlockStored(hashes, None, tokens, self._size, tier))
        self._stores.append((rank, BlockRemoved(hashes[::-1], tier)))
        if len(self._stores) > len(self.ranks):
            self.apply(*self._stores.pop(chance.randrange(len(self._stores))))
        if chance.random() < 0.02:
            self.apply(rank, AllBlocksCleared())
        alone = self.pool.without(chance.sample(self.pool.members[:20], 3))
        self.bookings.append(self.scheduler.book(self.shape(), alone, self.now))
        if chance.random() < 0.7:  # The others become overdue.
            chance.choice(self.bookings[-30:]).prefill_ended(self.now)
        if len(self.bookings) > 100:
            self.bookings.pop(chance.randrange(100)).release(self.now)

    def front(self, every, context):
        """The four lightest ranks, and each that caches more than all lighter ones."""

        def load(each):
            decoding_s = interference_s(each.rank, 0, context.stats.speed) if each.is_whole else 0
            return each.rank.state.load.backlog.wait(self.now) + decoding_s, each.rank.last_turn

        found = []
        for each in sorted(every, key=load):
            if len(found) < 4 or each.credit > max(other.credit for other in found):
                found.append(each)
        return found

    def costs(self):
        """For one more request, the lowest cost in the shortlist, on the front, and among all ranks."""
        self.step()
        self.rebuild()
        shape = self.shape()
        context = self.scheduler.context(shape, self.pool, self.now)
        context.waited_s = 1e-9  # The price of copying a prefix would depend on the other candidates.
        listed = self.scheduler.candidates(shape, self.pool, context)
        assert len(listed) <= 12
        ranks = self.pool.prefill or self.pool.unsplit
        every = [Candidate(rank, listed[0].prompt, listed[0].is_whole) for rank in ranks]
        return [
            kv_aware.choose_prefill(each, context).cost
            for each in (listed, self.front(every, context), every)
        ]

    def rebuild(self):
        """Takes up the speeds that were just learnt."""
        for order in self.scheduler._shortlists._orders.values():
            order.rebuild(self.now)


SPLIT = ["prefill"] * 40 + ["decode"] * 2


@pytest.mark.parametrize(
    ("roles", "block_size", "tiers", "has_events"),
    [
        pytest.param(SPLIT, 64, [Tier.DEVICE], True, id="every block is a landmark"),
        pytest.param(SPLIT, 16, [Tier.DEVICE], True, id="some are"),
        pytest.param(SPLIT, 64, list(Tier), True, id="tiers"),
        pytest.param(SPLIT, 64, [Tier.DEVICE], False, id="no events"),
        pytest.param(["worker"] * 40, 64, [Tier.DEVICE], True, id="unsplit"),
    ],
)
def test_the_shortlist_is_as_good_as_a_search_of_every_rank(roles, block_size, tiers, has_events):
    traffic = Traffic(roles, block_size, seed=1, tiers=tiers)
    for rank in traffic.ranks:
        rank.state.index.has_live_events = has_events
    listed, front, every = zip(*[traffic.costs() for _ in range(200)], strict=True)
    assert listed == pytest.approx(front)
    # The front goes by load and hit alone, so it can miss such terms as that for a prefix in flight.
    assert sum(listed) < 1.05 * sum(every)


def test_the_shortlist_has_the_cheapest_decode_rank():
    traffic = Traffic(["prefill"] * 20 + ["decode"] * 60, 64, seed=3)
    for _ in range(200):
        traffic.step()
        scheduler, shape = traffic.scheduler, traffic.shape()
        context = scheduler.context(shape, traffic.pool, traffic.now)
        speed, prompt = context.stats.speed, shape.prompts["vllm"]
        traffic.rebuild()
        chosen = scheduler.pair(
            shape, traffic.pool, Candidate(traffic.pool.prefill[0], prompt), context
        ).decode
        assert chosen.cost == pytest.approx(
            min(
                speed.transfer_s(prompt.length - Candidate(rank, prompt).credit) + crowding_s(rank, speed)
                for rank in traffic.pool.standalone
            )
        )


def test_the_order_follows_the_waits_as_they_fall_and_rise_without_being_rebuilt():
    chance, pool, scheduler = random.Random(4), pool_of(*["prefill"] * 40, "decode"), Scheduler("kv_aware", 5)
    shape, now = RequestShape({"vllm": Prompt(text(10, 0))}), 0.0
    for _ in range(400):
        now += chance.expovariate(40)
        for rank in pool.prefill:
            backlog = rank.state.load.backlog
            if not backlog.prefills or chance.random() < 0.01:
                backlog.add(100, chance.uniform(0, 2), now, is_ours=chance.random() < 0.9)
        listed = scheduler.candidates(shape, pool, scheduler.context(shape, pool, now))
        waits = {rank: rank.state.load.backlog.wait(now) for rank in pool.prefill}
        assert [waits[each.rank] for each in listed] == pytest.approx(sorted(waits.values())[:4])


def test_free_ranks_that_are_kept_between_passes_agree_with_new_ones():
    traffic = Traffic(["prefill"] * 24 + ["decode"] * 20, 64, seed=5)
    scheduler, ranks, kept, seen = traffic.scheduler, traffic.pool.prefill, None, set()
    for _ in range(300):
        traffic.step()
        context = scheduler.context(traffic.shape(), traffic.pool, traffic.now)
        kept = kept or FreeRanks(ranks, scheduler.load_changes, context)
        kept.begin_pass(context)
        send_at = {rank: freeing._next_send_at(rank, context) for rank in ranks}
        free = {rank for rank in ranks if send_at[rank] <= context.now}
        assert free <= kept.free.keys()
        assert next(iter(kept.free), None) in (free or {None})
        assert kept.next_free_at == min(
            [each for rank, each in send_at.items() if rank not in kept.free] + [math.inf]
        )
        assert kept.with_batch_room == {
            each for each in ranks if each.state.load.backlog.pending_tokens < 8192
        }
        seen |= set(send_at.values())
        kept.note_reserved(traffic.chance.choice(ranks))
    assert {-math.inf, math.inf} < seen


def test_a_request_touches_as_few_ranks_of_a_fleet_that_is_ten_times_larger(monkeypatch):
    """Every rank holds the system prompt, and the queue is emptied and used again."""

    def ranks_touched(size):
        manual, system = ManualDispatcher(prefill=size), text(1024, "system")
        for rank in manual.pool.prefill:
            list(rank.state.apply([BlockStored(list(range(64)), None, system, 16)], 0))

        def submit(name):
            shape = RequestShape({"vllm": Prompt(system + text(2100, name))})
            result = manual.dispatcher.submit(shape, lambda: manual.pool, 0)
            manual.results[name], result.on_result = result, lambda booking: None

        def hold_one_and_send_it(name):
            submit(size + name)
            assert manual.dispatcher.held == 1
            manual.results[name].release(0)
            manual.dispatcher.advance(0)
            assert manual.dispatcher.held == 0

        for name in range(size):
            submit(name)
        hold_one_and_send_it(0)
        touched, kind = set(), type(manual.pool.prefill[0])
        with monkeypatch.context() as patch:
            patch.setattr(
                kind, "state", property(lambda rank: touched.add(rank) or vars(rank)["state"]), False
            )
            patch.setattr(scheduling.load, "_SAMPLED_RANKS", 1)
            hold_one_and_send_it(1)
        return len(touched)

    assert ranks_touched(300) <= ranks_touched(30) + 2 < 15


def test_a_rank_whose_role_changes_back_and_forth_is_still_found_and_can_leave():
    workers, scheduler = pool_of(*["worker"] * 20).members, Scheduler("kv_aware", 5)
    for turn, role in enumerate([Role.WORKER, Role.DECODE, Role.WORKER]):
        for worker in workers:
            worker.spec = replace(worker.spec, role=role)
        scheduler.follow_fleet(workers)
        pool, document, [holder] = Catalog(workers).pool("m"), text(2048, turn), workers[-1 - turn].ranks
        scheduler.book(RequestShape({"vllm": Prompt(b"")}), pool, 0).release(0)
        list(holder.state.apply([BlockStored(list(range(128)), None, document, 16)], 0))
        assert scheduler.book(RequestShape({"vllm": Prompt(document)}), pool, 0).prefill.rank is holder
    workers[0].spec = replace(workers[0].spec, role=Role.PREFILL)
    scheduler.follow_fleet([])


def test_a_rank_that_leaves_is_forgotten():
    traffic = Traffic(["worker"] * 40, 64, seed=6)
    for _ in range(50):
        traffic.step()
    holders = traffic.scheduler._shortlists._holders
    assert len(holders.announced) > 0 < holders.provisional.distinct_keys
    traffic.scheduler.follow_fleet([])
    for _ in range(200 // shortlist._SWEEP_STEPS_PER_TICK):
        traffic.scheduler.tick(traffic.now, ["m"])
    for booking in traffic.bookings:
        booking.release(traffic.now)
    assert (len(holders.announced), holders.provisional.distinct_keys, len(holders.free_bits)) == (0, 0, 40)
    assert traffic.scheduler.load_changes.since(0) == []


def test_a_large_fleet_is_served_as_well_as_when_every_rank_is_priced(monkeypatch):
    workload = ZipfWorkload(request_rate=100, arrivals="poisson", min_output_tokens=4, max_output_tokens=4)
    stages = [Stage(workload, total_requests=500, max_concurrent_requests=-1)]

    def summary():
        return summarize(run("kv_aware", VirtualFleet(prefill=48, decode=24), stages, 2, seed=1), 2)

    listed = summary()
    monkeypatch.setattr(scheduling, "SMALL_FLEET", math.inf)
    assert listed.ttft_s.mean < 1.05 * summary().ttft_s.mean
