"""Prometheus instruments that several services use."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import REGISTRY, Counter, Gauge, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

disable_created_metrics()  # type: ignore[no-untyped-call]

SECONDS = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600),
)

LAG = Gauge("tailrace_lag_records", "Records in a lane that its reader has not reached.", ["topic", "lane"])
BACKLOG = Gauge("tailrace_write_backlog_bytes", "Bytes that wait to be written to Kafka.")
# A worker counts the matches of each stream that ends, and a gateway those of the requests that it blocks.
GUARD_HITS = Counter(
    "tailrace_guard_hits", "Matches of a guard's rule. Add those of all services up.", ["rule"]
)


class BulkHistogram(Collector):
    """A histogram of seconds per model that records many equal observations at the cost of one."""

    def __init__(self, name: str, documentation: str) -> None:
        self._name, self._documentation = name, documentation
        self._counts: dict[str, list[int]] = {}
        self._sums: dict[str, float] = {}
        REGISTRY.register(self)

    def observe(self, model: str, seconds: float, times: int = 1) -> None:
        if model not in self._counts:
            self._counts[model], self._sums[model] = [0] * (len(SECONDS) + 1), 0
        self._counts[model][bisect_left(SECONDS, seconds)] += times
        self._sums[model] += seconds * times

    def collect(self) -> Iterable[Metric]:
        family = HistogramMetricFamily(self._name, self._documentation, labels=["model"])
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        for model, counts in self._counts.items():
            family.add_metric([model], list(zip(bounds, accumulate(counts), strict=True)), self._sums[model])
        return [family]
