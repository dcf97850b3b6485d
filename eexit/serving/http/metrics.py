"""What `/metrics` gives to Prometheus."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from eexit.serving.http.formats import is_answered
from eexit.serving.rows import Prediction

if TYPE_CHECKING:
    from eexit.serving.http.service import Service

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class ServerMetrics(Collector):
    """Counts requests and rows, and reads the rest from the service when it is asked."""

    def __init__(self, service: "Service") -> None:
        self.service = service
        self.registry = CollectorRegistry()
        self.seconds = Histogram(
            "eexit_request_seconds",
            "The time from a request's headers to its reply.",
            ("route", "status"),
            buckets=SECONDS,
            registry=self.registry,
        )
        self.rows = self.counter("rows", "Rows, by the blocks that they ran.", "exit")
        self.unanswered = self.counter("unanswered_rows", "Rows whose label must not be acted on.")
        self.out_of_scope = self.counter("out_of_scope_rows", "Rows flagged as unlike the train rows.")
        self.raised = self.counter("overload_budget_rows", "Rows that ran under the overload budget.")
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"eexit_{name}", meaning, labels, registry=self.registry)

    def count(self, predictions: Sequence[Prediction]) -> None:
        for prediction in predictions:
            self.rows.labels(prediction.exit).inc()
            if not is_answered(prediction):
                self.unanswered.inc()
            if prediction.out_of_scope:
                self.out_of_scope.inc()

    def collect(self) -> Iterator[Metric]:
        service = self.service
        yield gauge("queue_rows", "Rows that wait or run.", service.workers.rows)
        yield total("truncated_rows", "Texts cut to the model's length.", service.predictor.truncated)
        if monitor := service.monitor:
            yield total("drift_rows", "Rows that the drift monitor has seen.", monitor.rows)
            yield gauge("drift_p_value", "That the inputs are like the calibration rows.", monitor.p_value)
            yield gauge("drift_alarm", "1 once the drift monitor has raised its alarm.", monitor.alarm)
        if audit := service.audit:
            yield total("audit_rows", "Rows that also went through the full model.", audit.rows)
            yield total("audit_disagreements", "Audited rows with another label.", audit.disagreements)
            yield total("audit_alarms", "Times that agreement was found below the promise.", audit.alarms)


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"eexit_{name}", meaning, float(value))


def total(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"eexit_{name}", meaning, value)
