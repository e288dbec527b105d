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

freezer, workers = FleetFreezer(), [Worker() for _ in range(100)]
freezer.follow_fleet(workers[:63])
print(is_walked(workers[0]))
freezer.follow_fleet(workers)
print(is_walked(workers[0]))
first = weakref.ref(workers[0])
for leaving in (63, 1):
    del workers[:leaving]
    freezer.follow_fleet(workers)
    gc.collect()
    print(first() is not None)
print(is_walked(workers[0]))
"""


def test_a_large_fleet_is_not_walked_and_workers_that_left_are_still_freed():
    printed = subprocess.run(
        [sys.executable, "-c", _SCRIPT], capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == ["True", "False", "True", "False", "False"]
