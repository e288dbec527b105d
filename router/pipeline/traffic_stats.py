"""What this replica has measured of its own requests."""

import time
from collections import Counter
from collections.abc import Collection

from kvrouter.router.health.predictions import Predictions
from kvrouter.router.pipeline.history import History
from kvrouter.router.protocol.resume.outcomes import ResumeOutcome
from kvrouter.router.stats.certificate_reloads import CertificateReload
from kvrouter.router.stats.latency import MEASURES, Histogram, Latencies
from kvrouter.router.stats.spans import Tracer

CLIENT_LEFT = 499
"""nginx's status for a client that left before any reply."""
OTHER_ROUTE = "other"


class TrafficStats:
    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.outcomes: Counter[str] = Counter()
        self.fleet_failures: Counter[str] = Counter()
        """The part of `outcomes` that was not the clients' fault."""
        self.retries: Counter[str] = Counter()
        self.retries_refused: Counter[str] = Counter()
        self.resumed_streams: Counter[ResumeOutcome] = Counter()
        self.http_requests: Counter[tuple[str, int]] = Counter()
        self.finish_reasons: Counter[str] = Counter()
        self.certificate_reloads: Counter[CertificateReload] = Counter()
        self.request_types: Counter[str] = Counter()
        self.export_problems: Counter[tuple[str, str]] = Counter()
        """By signal and reason."""
        self.latencies: dict[str, Latencies] = {}
        self._of_former_models = {name: Histogram() for name in MEASURES}
        self.history = History()
        self.predictions = Predictions()
        self.tracer: Tracer | None = None

    def latencies_of(self, model: str) -> Latencies:
        if (latencies := self.latencies.get(model)) is None:
            latencies = self.latencies[model] = {name: Histogram() for name in MEASURES}
        return latencies

    def all_latencies(self) -> Latencies:
        """A copy, over every model that has been served."""
        models = [self._of_former_models, *self.latencies.values()]
        return {name: sum((each[name] for each in models), Histogram()) for name in MEASURES}

    def keep_only(self, models: Collection[str]) -> None:
        for model in self.latencies.keys() - models:
            for name, histogram in self.latencies.pop(model).items():
                self._of_former_models[name] += histogram
