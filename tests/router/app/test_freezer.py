"""It changes the collector for the whole process, so it runs in one of its own."""

import subprocess
import sys

_SCRIPT = """
import gc, weakref
from kvrouter.router.app.freezer import FleetFreezer

class Worker:
    def __init__(self):
        self.ranks = [self]

def is_walked(worker):
    return any(each is worker for each in gc.get_objects())

freezer, workers = FleetFreezer(), [Worker() for _ in range(200)]
freezer.follow_fleet(workers[:63], 0)
assert is_walked(workers[0])
freezer.follow_fleet(workers, 0)
assert not is_walked(workers[0])

first, in_use = weakref.ref(workers[0]), workers[:64]
del workers[:64]
freezer.follow_fleet(workers, 0)
freezer.tick(1)
del in_use, workers[0]
freezer.follow_fleet(workers, 100)
freezer.tick(219)
gc.collect()
assert first(), "the rollout has not ended"
freezer.tick(220)
assert not first() and not is_walked(workers[0])

first = weakref.ref(workers[0])
for now in range(300, 800):  # One that never ends.
    workers = [*workers[1:], Worker()]
    freezer.follow_fleet(workers, now)
    freezer.tick(now)
assert not first()
"""


def test_a_large_fleet_is_not_walked_and_workers_that_left_are_still_freed():
    ended = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
