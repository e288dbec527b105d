"""Warns about a worker whose reported cache hits differ from those that the router predicted."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker

_REQUESTS_PER_WINDOW = 20
_TOLERATED_SHARE = 0.2
# The router and the engine each round a hit down to whole blocks, and their block sizes may differ.
_TOLERATED_TOKENS_PER_REQUEST = 64


@dataclass(slots=True)
class _HitTotals:
    requests: int = 0
    prompt_tokens: int = 0
    predicted: int = 0
    delivered: int = 0

    def finding(self) -> str | None:
        tolerated = max(_TOLERATED_SHARE * self.prompt_tokens, _TOLERATED_TOKENS_PER_REQUEST * self.requests)
        if abs(self.predicted - self.delivered) <= tolerated:
            return None
        cause = (
            "it evicts prefixes before their requests run, or has lost blocks without saying so"
            if self.predicted > self.delivered
            else "it holds blocks that we have not heard of, or our tokens are not its own"
        )
        return (
            f"over {self.requests} requests we predicted {self.predicted} cached tokens and it reported "
            f"{self.delivered}: {cause}; run kvrouter doctor"
        )


class Predictions:
    def __init__(self) -> None:
        self._windows: WeakKeyDictionary[Worker, _HitTotals] = WeakKeyDictionary()

    def check(self, worker: Worker, prompt_tokens: int, predicted: int, delivered: int) -> None:
        if (window := self._windows.get(worker)) is None:
            window = self._windows[worker] = _HitTotals()
        window.requests += 1
        window.prompt_tokens += prompt_tokens
        window.predicted += predicted
        window.delivered += delivered
        if window.requests == _REQUESTS_PER_WINDOW:
            worker.warn(WorkerWarning.HITS_MISPREDICTED, window.finding())
            del self._windows[worker]
