"""Warns of a worker whose cache hits are not the ones that we predict."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvrouter.router.stats.warnings import WorkerWarning
from kvrouter.router.workers.worker import Worker

_REQUESTS_PER_VERDICT = 20
_TOLERATED_SHARE = 0.2
# Both sides round down to blocks, which need not be of one size.
_TOLERATED_TOKENS_PER_REQUEST = 64


@dataclass(slots=True)
class _Window:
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
        self._windows: WeakKeyDictionary[Worker, _Window] = WeakKeyDictionary()

    def check(self, worker: Worker, prompt_tokens: int, predicted: int, delivered: int) -> None:
        if (window := self._windows.get(worker)) is None:
            window = self._windows[worker] = _Window()
        window.requests += 1
        window.prompt_tokens += prompt_tokens
        window.predicted += predicted
        window.delivered += delivered
        if window.requests == _REQUESTS_PER_VERDICT:
            worker.warn(WorkerWarning.HITS_MISPREDICTED, window.finding())
            del self._windows[worker]
