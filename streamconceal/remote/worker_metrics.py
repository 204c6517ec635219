"""A worker's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram, Info

from streamconceal.remote.capabilities import WorkerCapabilities
from streamconceal.remote.wire import ErrorCode, Lane
from streamconceal.runtime.metrics import LATENCY_BUCKETS, create_registry

_OUTCOMES = ("done", ErrorCode.INPUT, ErrorCode.FAILED, ErrorCode.DEADLINE, ErrorCode.CACHE_MISS)


class WorkerMetrics:
    def __init__(self, capabilities: WorkerCapabilities) -> None:
        self.registry = registry = create_registry()
        format_name = "streamconceal_worker_{}".format
        Info(format_name("capabilities"), "The announced capabilities", registry=registry).info(
            {name: str(value) for name, value in capabilities.to_labels().items()}
        )
        self.jobs = Counter(format_name("jobs"), "Finished jobs", ["lane", "outcome"], registry=registry)
        self.connected = Gauge(format_name("connected"), "1 while connected to the broker", registry=registry)
        self.cache_bytes = Gauge(format_name("cache_bytes"), "Size of the cached pictures", registry=registry)
        self.job_seconds = Histogram(
            format_name("job_seconds"),
            "Time spent on a job, or on its batch",
            ["lane"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.batch_jobs = Histogram(
            format_name("batch_jobs"), "Jobs per batch", ["lane"], buckets=(1, 2, 4, 8, 16), registry=registry
        )
        for lane in Lane:
            self.job_seconds.labels(lane)
            self.batch_jobs.labels(lane)
            for outcome in _OUTCOMES:
                self.jobs.labels(lane, outcome)
