"""Works out how long ago the engine published a replayed batch."""

import math
import struct

# A batch begins as a msgpack array whose first item is a 64-bit float: the engine's time.
_HEADER = struct.Struct(">xBd")
_FLOAT_64 = 0xCB


class EventClock:
    """The engine's clock may be far from ours, so its timestamps count only from the last live batch."""

    def __init__(self) -> None:
        self._live_header = b""
        self._live_at = 0.0

    def note_live(self, payload: bytes, now: float) -> None:
        self._live_header, self._live_at = payload[: _HEADER.size], now

    def late_s(self, payload: bytes, now: float) -> float:
        """Seconds since the engine published the batch. Infinite if no live batch came before it."""
        since_live_s = _engine_time(payload) - _engine_time(self._live_header)
        return max(0.0, now - self._live_at - since_live_s) if 0 <= since_live_s < math.inf else math.inf


def _engine_time(payload: bytes) -> float:
    marker, time = _HEADER.unpack_from(payload) if len(payload) >= _HEADER.size else (None, math.nan)
    return time if marker == _FLOAT_64 else math.nan
