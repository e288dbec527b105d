"""The state of each of a router's processes, in memory that they and their supervisor share.

Readiness and shutdown must work while Redis is down, so they do not go through it.
"""

import ctypes
import mmap
import time
from pathlib import Path

BEAT_S = 0.1


class Row(ctypes.Structure):
    _fields_ = (
        # The supervisor writes these.
        ("pid", ctypes.c_int),
        ("restarts", ctypes.c_int),
        ("reloads", ctypes.c_int),
        ("must_stop", ctypes.c_bool),
        # The process writes these.
        ("is_ready", ctypes.c_bool),
        ("has_been_ready", ctypes.c_bool),
        ("has_drained", ctypes.c_bool),
        ("connections", ctypes.c_int),
        ("beat_at", ctypes.c_double),
    )

    def can_serve(self, silence_s: float) -> bool:
        """It is ready, and its event loop has turned within that time."""
        return bool(self.is_ready and time.monotonic() < self.beat_at + silence_s)

    def vacate(self) -> None:
        self.is_ready = self.has_drained = False
        self.pid = self.connections = 0
        self.beat_at = 0.0


def open_roster(folder: Path, processes: int) -> list[Row]:
    table = Row * processes
    with (folder / "roster").open("a+b") as file:
        file.truncate(ctypes.sizeof(table))
        return list(table.from_buffer(mmap.mmap(file.fileno(), 0)))
