"""The Prometheus metrics of one pass-through channel."""

from prometheus_client import Gauge, Histogram

from streamconceal.sidecar.metrics import ChannelMetrics, format_metric_name
from streamconceal.sidecar.pass_through.delay_line import RepairOutcome

_REPAIR_BUCKETS = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 20)


class PassThroughMetrics(ChannelMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.output_bytes = self._create_counter("output_bytes", "Bytes sent or written")
        self.repairs = self._create_counter("repairs", "Loss bursts, by result", "result", *RepairOutcome)
        self.reduced_spans = self._create_counter(
            "reduced_spans", "Spans repaired without lookahead, to save time"
        )
        self.repair_seconds = Histogram(
            format_metric_name("repair_seconds"),
            "Seconds from the submission of a repair to its result",
            buckets=_REPAIR_BUCKETS,
            registry=self.registry,
        )
        self.delay = Gauge(
            format_metric_name("delay_seconds"),
            "The delay, or 0 until it is selected",
            registry=self.registry,
        )
