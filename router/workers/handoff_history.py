"""What recent hand-offs have shown about a worker."""

import math
from collections import deque
from dataclasses import dataclass, field

_REMEMBERED_HANDOFFS = 10


@dataclass(slots=True)
class HandoffHistory:
    had_data: deque[bool] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_HANDOFFS))
    """For each of the worker's last prefill legs, whether the reply named KV for decode to fetch."""
    pins_blocks: bool = False
    """This decode worker keeps a finished request's blocks for a prefill engine to read back."""
    pins_checked_at: float = -math.inf
    sends_notices: bool = False
    """A completion notice from this LMCache prefill worker has reached the router."""
