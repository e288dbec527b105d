"""When a process probes for itself, in virtual time."""

from collections import Counter
from pathlib import Path

import pytest

from kvrouter.router.health.sharing import ProbeReason, Probes, ProbeSharing, place_of
from kvrouter.state.readings import Readings
from tests.support.scrapes import scraped

AHEAD, OURS, BEHIND = sorted("abc", key=lambda process: place_of(process, "w"))


class Bus(Readings):
    is_current = True


def following(probes):
    sharing = ProbeSharing(probes, scraped(""))
    assert sharing.why_probe(0, False, False) is ProbeReason.ASSIGNED
    assert sharing.follow(AHEAD, 0)
    return sharing


def probes_made(sharing, seconds, readings_until=0, has_silent_request=False):
    """Each with its time, as the monitor's loop would make them."""
    made, now = [], sharing.wait_s(0)
    while now < seconds:
        if now <= readings_until:
            sharing.follow(AHEAD, now)
        if reason := sharing.why_probe(now, False, has_silent_request):
            made.append((now, reason))
        now += sharing.wait_s(now)
    return made


def test_workers_spread_over_the_processes():
    processes = [f"router-{replica}/{number}" for replica in "ab" for number in range(4)]
    firsts = Counter(min(processes, key=lambda each: place_of(each, f"gpu{n}")) for n in range(1000))
    assert len(firsts) == 8
    assert max(firsts.values()) < 1.3 * 1000 / 8


def test_a_process_that_is_behind_is_not_followed():
    sharing = ProbeSharing(Probes(Bus(OURS), 1), scraped(""))
    assert not sharing.follow(BEHIND, 0)
    assert probes_made(sharing, 2.5) == [(1, "assigned"), (2, "assigned")]


def test_a_follower_probes_now_and_then_anyway():
    made = probes_made(following(Probes(Bus(OURS), 1)), 601, readings_until=601)
    assert {reason for _, reason in made} == {"routine"}
    assert 10 <= len(made) <= 20


def test_a_follower_probes_more_often_while_its_request_hears_nothing():
    made = probes_made(following(Probes(Bus(OURS), 1)), 7, readings_until=7, has_silent_request=True)
    assert made == [(3, "silent_request"), (6, "silent_request")]


def test_a_follower_takes_over_within_two_intervals():
    made = probes_made(following(Probes(Bus(OURS), 1)), 8, readings_until=5)
    assert made == [(6.75, "prober_silent"), (7.75, "assigned")]


def test_an_outage_brings_at_most_250_probes_a_second_and_a_doubt_does_not_wait():
    probes = Probes(Bus(OURS), 1)
    due = {following(probes): 1.75 for _ in range(1000)}
    probes.readings.is_current = False
    made = {sharing: [] for sharing in due}
    for step in range(175, 1400):
        now = step / 100
        for sharing in [each for each, at in due.items() if at <= now]:
            if sharing.why_probe(now, False, False):
                made[sharing].append(now)
            due[sharing] = now + sharing.wait_s(now)
    assert max(Counter(int(at) for times in made.values() for at in times).values()) <= 255
    assert max(times[0] for times in made.values()) == pytest.approx(1.75 + 4, abs=0.05)
    assert all(len(times) >= 3 for times in made.values())
    assert all(sharing.why_probe(14, True, False) is ProbeReason.STORE_DOWN for sharing in due)


@pytest.mark.parametrize("cause", ["silent requests", "late readings"])
def test_turns_that_are_booked_and_not_used_do_not_pile_up(cause):
    probes = Probes(Bus(OURS), 1)
    due = {following(probes): 1.75 for _ in range(1000)}
    probes.readings.is_current = cause == "late readings"
    for step in range(35, 600):
        now = step / 20
        for sharing, at in due.items():
            if cause == "late readings" and step % 38 == 0:
                sharing.follow(AHEAD, now)
            if at <= now:
                sharing.why_probe(now, False, cause == "silent requests")
                due[sharing] = now + sharing.wait_s(now)
        assert probes.fallback_delay_s(now) < 4.1


def test_every_reason_is_documented():
    page = (Path(__file__).parents[3] / "docs/redis.md").read_text()
    assert [each for each in ProbeReason if f"`{each}`" not in page] == []
