"""The broker's Prometheus metrics. Label values come from fixed sets, never from a peer."""

from collections.abc import Sequence

from prometheus_client import Counter, Gauge, Histogram

from streamconceal.remote.capabilities import WorkerCapabilities
from streamconceal.remote.wire import ErrorCode, Lane, PeerRole
from streamconceal.runtime.metrics import LATENCY_BUCKETS, create_registry

OUTCOME_DONE, OUTCOME_ABANDONED = "done", "abandoned"
_JOB_ERRORS = (ErrorCode.INPUT, ErrorCode.FAILED, ErrorCode.DEADLINE, ErrorCode.WORKER_LOST)


class BrokerMetrics:
    def __init__(self) -> None:
        self.registry = registry = create_registry()
        format_name = "streamconceal_broker_{}".format
        self.jobs = Counter(format_name("jobs"), "Finished jobs", ["lane", "outcome"], registry=registry)
        self.rejected = Counter(format_name("rejected"), "Rejected messages", ["code"], registry=registry)
        self.retries = Counter(format_name("retries"), "Jobs reassigned to another worker", registry=registry)
        self.refused_keys = Counter(
            format_name("refused_keys"), "Handshakes with an unknown key", registry=registry
        )
        self.refused_connections = Counter(
            format_name("refused_connections"), "Connections beyond the broker's limits", registry=registry
        )
        self.peers = Gauge(format_name("peers"), "Connected clients and workers", ["role"], registry=registry)
        self.workers = Gauge(
            format_name("workers"), "Workers by capabilities", WorkerCapabilities._fields, registry=registry
        )
        self.cache_misses = Counter(
            format_name("cache_misses"), "Jobs that their clients had to resend in full", registry=registry
        )
        self.job_bytes = Counter(format_name("job_bytes"), "Pixel bytes received in jobs", registry=registry)
        self.queue_depth = Gauge(format_name("queue_depth"), "Pending jobs", ["lane"], registry=registry)
        self.running = Gauge(format_name("running"), "Jobs assigned to a worker", ["lane"], registry=registry)
        self.queue_bytes = Gauge(
            format_name("queue_bytes"), "Total size of pending and running jobs", ["lane"], registry=registry
        )
        self.latency = Histogram(
            format_name("latency_seconds"),
            "Time from the receipt of a job to its result or error",
            ["lane"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._exported_capabilities: set[WorkerCapabilities] = set()
        self._create_series()

    def record_job(self, lane: Lane, outcome: str, latency_seconds: float) -> None:
        self.jobs.labels(lane, outcome).inc()
        self.latency.labels(lane).observe(latency_seconds)

    def set_workers(self, workers: Sequence[WorkerCapabilities]) -> None:
        self._exported_capabilities.update(workers)
        for capabilities in self._exported_capabilities:
            self.workers.labels(**capabilities.to_labels()).set(workers.count(capabilities))

    def _create_series(self) -> None:
        """Export every series from the start, because `rate` misses the first event of a new series."""
        for lane in Lane:
            for metric in (self.queue_depth, self.running, self.queue_bytes, self.latency):
                metric.labels(lane)
            for outcome in (OUTCOME_DONE, OUTCOME_ABANDONED, *_JOB_ERRORS):
                self.jobs.labels(lane, outcome)
        for code in ErrorCode:
            if code not in (*_JOB_ERRORS, ErrorCode.CACHE_MISS):
                self.rejected.labels(code)
        for role in PeerRole:
            self.peers.labels(role)
