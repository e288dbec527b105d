"""The prefill policy's arithmetic, in virtual time."""

import pytest

from kvrouter.router.config.worker_spec import Role, WorkerSpec
from kvrouter.router.engines.connector_traits import connectors_for
from kvrouter.router.engines.facts import EngineFacts
from kvrouter.router.handoff.connector import all_connectors
from kvrouter.router.http.address import Address
from kvrouter.router.scheduling.booking import RequestShape
from kvrouter.router.scheduling.scheduler import Scheduler
from kvrouter.router.workers.catalog import Catalog
from kvrouter.router.workers.worker import Rank, Worker
from tests.support.ranks import new_rank, prompt
from tests.support.rig import tokens

COLD_1000 = 0.015 + 1000 * 40e-6 + 2e-9 * 1000 * 500


def pool_of(*roles, connector=None):
    workers = []
    for port, role in enumerate(roles, 1):
        spec = WorkerSpec(Address("http", "127.0.0.1", port), Role(role), connector=connector)
        workers.append(
            Worker(
                spec,
                EngineFacts("vllm", ("m",), supported_connectors=connectors_for("vllm", all_connectors())),
                healthy=True,
            )
        )
        workers[-1].ranks.append(Rank(workers[-1], 0, new_rank()))
    return Catalog(workers).pool("m")


def shape_of(length, seed, **options):
    return RequestShape({"vllm": prompt(tokens(length, seed))}, **options)


@pytest.fixture
def scheduler():
    return Scheduler("kv_aware", ttft_target_s=5)


def terms(scheduler, pool, now, length=1000):
    asked = shape_of(length, 999)
    return scheduler.explain(asked, pool, scheduler.context(asked, pool, now)).prefill.terms


def test_the_wait_is_the_backlog_and_an_overdue_rank_is_not_free(scheduler):
    pool = pool_of("prefill", "decode")
    assert terms(scheduler, pool, 0) == {"wait": 0, "prefill": pytest.approx(COLD_1000), "work_price": 0}
    first, _ = (scheduler.book(shape_of(1000, seed), pool, 0) for seed in range(2))
    assert terms(scheduler, pool, 0.01)["wait"] == pytest.approx(2 * COLD_1000 - 0.01)
    assert terms(scheduler, pool, 2 * COLD_1000 + 1)["wait"] == pytest.approx(1)
    first.prefill_ended(2)
    assert terms(scheduler, pool, 2)["wait"] == pytest.approx(COLD_1000)


@pytest.mark.parametrize("slowness", [0.01, 100])
def test_the_speed_is_learnt_without_counting_time_in_the_queue(scheduler, slowness):
    pool = pool_of("prefill", "decode")
    bookings = [scheduler.book(shape_of(1000, seed), pool, 0) for seed in range(5)]
    for finished, booking in enumerate(bookings, 1):
        booking.prefill_ended(finished * slowness * COLD_1000)
    assert terms(scheduler, pool, 100)["prefill"] == pytest.approx(slowness * COLD_1000, rel=0.05)


def test_work_costs_21_times_as_much_on_a_full_fleet(scheduler):
    pool = pool_of("prefill", "decode")
    for seed in range(16):
        scheduler.book(shape_of(30_000, seed), pool, 0)
    priced = terms(scheduler, pool, 0)
    assert priced["work_price"] == pytest.approx(20 * COLD_1000)
    assert priced["missed_target"] == 10


def test_an_unsplit_rank_is_charged_for_the_requests_that_it_decodes(scheduler):
    pool = pool_of("worker")
    for seed in range(2):
        scheduler.book(shape_of(1000, seed), pool, 0)
    expected = 0.25 * (COLD_1000 * 2 + 2 * 256 * (40e-9 * 2 * 1008 + 40e-6 * 2))
    assert terms(scheduler, pool, 0)["decoding"] == pytest.approx(expected)


def test_a_prefill_that_shows_no_end_ends_at_its_estimate(scheduler):
    pool = pool_of("worker")
    booking = scheduler.book(shape_of(1000, 0, is_streamed=False), pool, 0)
    scheduler.tick(COLD_1000 / 2, ["m"])
    assert pool.unsplit[0].state.load.backlog.pending_tokens == 1000
    scheduler.tick(COLD_1000 * 2, ["m"])
    assert (pool.unsplit[0].state.load.backlog.pending_tokens, terms(scheduler, pool, 1)["wait"]) == (0, 0)
    booking.completed(100, 50)
    booking.release(50)
    assert terms(scheduler, pool, 50)["prefill"] == pytest.approx(COLD_1000)


def test_fault_18_a_group_that_grows_too_large_spills_over(scheduler):
    pool = pool_of(*["worker"] * 4)
    for user in range(40):
        scheduler.book(RequestShape({"vllm": prompt(tokens(1000, 0) + tokens(200, 1 + user))}), pool, 0)
    assert min(rank.routed_requests for rank in pool.unsplit) >= 8


def test_idle_ranks_take_turns_however_wrong_the_first_estimate_was(scheduler):
    pool = pool_of("worker", "worker", "worker")
    for now in range(9):
        booking = scheduler.book(shape_of(100, now), pool, now)
        booking.streamed(1, now + 0.0001)
        booking.release(now + 0.0001)
    assert [rank.routed_requests for rank in pool.unsplit] == [3, 3, 3]
