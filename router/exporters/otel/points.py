"""Turns a Prometheus metric family into OTLP's data points."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from opentelemetry.sdk.metrics import export as otlp
from prometheus_client import Metric

_CUMULATIVE = otlp.AggregationTemporality.CUMULATIVE


@dataclass
class _Buckets:
    at_most: dict[float, float] = field(default_factory=dict)
    sum: float = 0.0


def as_otlp(family: Metric, since_ns: int, now_ns: int) -> Iterator[otlp.Metric]:
    if family.type == "histogram":
        if histograms := list(_histogram_points(family, since_ns, now_ns)):
            yield otlp.Metric(family.name, family.documentation, "", otlp.Histogram(histograms, _CUMULATIVE))
        return
    points = defaultdict(list)
    for sample in family.samples:
        points[sample.name].append(otlp.NumberDataPoint(sample.labels, since_ns, now_ns, float(sample.value)))
    for name, each in points.items():
        only_grows = family.type == "counter" or (family.type == "summary" and name != family.name)
        data = otlp.Sum(each, _CUMULATIVE, True) if only_grows else otlp.Gauge(each)
        yield otlp.Metric(name, family.documentation, "", data)


def _histogram_points(family: Metric, since_ns: int, now_ns: int) -> Iterator[otlp.HistogramDataPoint]:
    by_labels: dict[frozenset[tuple[str, str]], _Buckets] = defaultdict(_Buckets)
    for sample in family.samples:
        buckets = by_labels[frozenset(label for label in sample.labels.items() if label[0] != "le")]
        if sample.name.endswith("_bucket"):
            buckets.at_most[float(sample.labels["le"])] = sample.value
        elif sample.name.endswith("_sum"):
            buckets.sum = sample.value
    for labels, buckets in by_labels.items():
        bounds = sorted(buckets.at_most)
        totals = [0.0, *map(buckets.at_most.__getitem__, bounds)]
        counts = [above - below for below, above in pairwise(totals)]
        # One engine's broken histogram must not cost the whole message.
        if math.inf in bounds and all(0 <= count < 2**63 for count in counts):
            whole = [int(count) for count in counts]
            yield otlp.HistogramDataPoint(
                dict(labels), since_ns, now_ns, sum(whole), buckets.sum, whole, bounds[:-1], None, None
            )
