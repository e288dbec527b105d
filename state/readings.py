"""What one process's health checks tell the others, so that they need not repeat them."""

from collections.abc import Callable

from msgspec import Struct


class RankReading(Struct, array_like=True, gc=False):
    usage: float | None
    waiting: int | None
    work_done: int | None
    """A hash of the counters that change only when the engine does work."""
    known_blocks: int
    """The active blocks that bookings explained while the engine was asked."""


class Reading(Struct, array_like=True, gc=False):
    """The fields' order is part of the Redis format."""

    worker: str
    digest: int
    """Of all that the sender knows of the worker. Only a process that knows the same may use the reading."""
    start_time: float | None = None
    ranks: list[RankReading] | None = None
    """None withdraws the sender's last reading, since its check has not passed."""


class Readings:
    """This one is for a router without Redis, which has nobody to share with."""

    def __init__(self, process: str = "") -> None:
        self.process = process
        self.listeners: dict[str, Callable[[str, Reading], None]] = {}
        """By worker. Each is called with the sender's name."""

    @property
    def is_current(self) -> bool:
        """Messages get through without a long delay."""
        return False

    def post(self, reading: Reading, asked_at: float) -> None:
        """Pass a reading on shortly, unless it is old by then."""
