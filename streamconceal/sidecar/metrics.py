"""The sidecar's Prometheus metrics. Label values come from fixed sets, except for the declared PIDs."""

from prometheus_client import Counter, Gauge, Histogram

from streamconceal.runtime.metrics import LATENCY_BUCKETS, create_registry
from streamconceal.transport.model import LossCause, RecoverySource
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.analysis.tables import PidType
from streamconceal.waveform.interpolation import ConcealmentMethod

_ERROR_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def format_metric_name(suffix: str) -> str:
    return f"streamconceal_sidecar_{suffix}"


class ChannelMetrics:
    """The metrics that re-encoding and pass-through have in common."""

    def __init__(self) -> None:
        self.registry = create_registry()
        causes = [cause.name.lower() for cause in LossCause]
        self.input_bytes = self._create_counter("input_bytes", "Bytes received")
        self.losses = self._create_counter("losses", "Gaps in the input", "cause", *causes)
        self.lost_packets = self._create_counter(
            "lost_packets", "Packets known to be missing", "cause", *causes
        )
        self.recovered_packets = self._create_counter(
            "recovered_packets",
            "Lost RTP packets that were restored exactly",
            "source",
            RecoverySource.FEC,
            RecoverySource.SECOND_PATH,
            RecoverySource.RETRANSMISSION,
        )
        self.backup_active = Gauge(
            format_metric_name("backup_active"),
            "1 while the output is from the backup",
            registry=self.registry,
        )
        self.concealed_audio = self._create_counter(
            "concealed_audio_seconds", "Lost audio that was replaced", "method", *ConcealmentMethod
        )
        self.remote_jobs = self._create_counter("remote_jobs", "Pictures concealed by a worker")
        self.deadline_misses = self._create_counter(
            "deadline_misses", "Pictures concealed by the local fallback"
        )
        self.overflows = self._create_counter(
            "overflows", "Queue overflows that discarded data", "queue", "input", "decoder", "output"
        )
        self.silent = Gauge(
            format_metric_name("silent"), "1 while the input is timed out", registry=self.registry
        )
        self.output_connected = Gauge(
            format_metric_name("output_connected"),
            "0 while an SRT output has no peer",
            registry=self.registry,
        )
        self.output_connected.set(1)
        self._create_analysis_metrics()

    def _create_analysis_metrics(self) -> None:
        def create_counter(suffix: str, description: str, *labels: str) -> Counter:
            return Counter(format_metric_name(suffix), description, labels, registry=self.registry)

        self.tr101290_errors = create_counter(
            "tr101290_errors", "TR 101 290 errors of the input", "priority", "indicator"
        )
        for indicator in Indicator:
            self.tr101290_errors.labels(indicator.priority, indicator)
        self.pid_packets = create_counter("pid_packets", "TS packets received", "pid", "type")
        self.pid_lost_packets = create_counter(
            "pid_lost_packets", "TS packets missing, modulo 16 per gap", "pid", "type"
        )
        for counter in (self.pid_packets, self.pid_lost_packets):
            counter.labels("other", "other")
        self.missing_pids = Gauge(
            format_metric_name("missing_pids"),
            "Declared PIDs without packets",
            ["type"],
            registry=self.registry,
        )
        for pid_type in (PidType.VIDEO, PidType.AUDIO):
            self.missing_pids.labels(pid_type)

    def _create_counter(self, suffix: str, description: str, label: str = "", *values: str) -> Counter:
        counter = Counter(
            format_metric_name(suffix), description, [label] if label else [], registry=self.registry
        )
        # Prometheus cannot compute an increase for a series that starts with its first increment.
        for value in values:
            counter.labels(value)
        return counter


class SidecarMetrics(ChannelMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.pictures = self._create_counter(
            "pictures", "Pictures decoded", "state", "clean", "concealed", "inherited"
        )
        self.frames = self._create_counter(
            "frames", "Frames written", "kind", "picture", "frozen", "repeated"
        )
        self.skipped_pictures = self._create_counter(
            "skipped_pictures",
            "Pictures that were not written",
            "reason",
            "policy",
            "late",
            "early",
            "overload",
        )
        self.decoder_restarts = self._create_counter("decoder_restarts", "Decoder crashes and hangs")
        self.queue_depth = Gauge(
            format_metric_name("queue_depth"), "Queued items", ["queue"], registry=self.registry
        )
        self.estimated_error = Histogram(
            format_metric_name("estimated_error"),
            "Estimated fraction of a repaired picture that is visibly wrong",
            buckets=_ERROR_BUCKETS,
            registry=self.registry,
        )
        self.latency = Histogram(
            format_metric_name("latency_seconds"),
            "Seconds from the arrival of a picture's first bytes until it is written or encoded",
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )
