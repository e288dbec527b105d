"""When a replayed batch was sent, by our clock."""

import math
import struct

# A batch begins as a msgpack array whose first item is a 64-bit float: the engine's time.
_OPENING = struct.Struct(">xBd")
_FLOAT_64 = 0xCB


class EventClock:
    """The engine's clock may be far from ours, so it only measures the time since the last live batch."""

    def __init__(self) -> None:
        self._live_opening = b""
        self._live_at = 0.0

    def note_live(self, payload: bytes, now: float) -> None:
        self._live_opening, self._live_at = payload[: _OPENING.size], now

    def late_s(self, payload: bytes, now: float) -> float:
        """Infinite for the history that comes before any live batch."""
        since_live_s = _engine_time(payload) - _engine_time(self._live_opening)
        return max(0.0, now - self._live_at - since_live_s) if 0 <= since_live_s < math.inf else math.inf


def _engine_time(payload: bytes) -> float:
    marker, time = _OPENING.unpack_from(payload) if len(payload) >= _OPENING.size else (None, math.nan)
    return time if marker == _FLOAT_64 else math.nan
