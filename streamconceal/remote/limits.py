"""Configurable limits and their defaults. The CLI imports this module, so it must not load ZeroMQ."""

from dataclasses import dataclass

from streamconceal.errors import InputError

DEFAULT_ADDRESS = "tcp://127.0.0.1:5570"
MIB = 1 << 20
MAX_PAYLOAD_BYTES = 512 * MIB
"""The upper bound of `BrokerLimits.max_bytes`."""
JOB_TIMEOUT_SECONDS = 3600.0
MAX_WORKER_CREDIT = 16
DEFAULT_CACHE_BYTES = 2048 * MIB
MAX_STREAM_CACHE_BYTES, MAX_STREAM_CACHE_PICTURES = 128 * MIB, 24
"""The limits of one client in a worker's cache. The client keeps a copy of each of these pictures."""


@dataclass(frozen=True)
class BrokerLimits:
    max_bytes: int = 256 * MIB
    """The maximum job size. The default fits 16-bit 4:4:4 2160p with four references."""
    queue_bytes: int = 1024 * MIB
    """The maximum total size of the pending and running jobs in one lane."""
    queue_jobs: int = 256
    client_credit: int = 8
    max_peers: int = 1024
    max_attempts: int = 3
    """A job fails after this many workers are lost with it, because it may be crashing them."""
    peer_timeout: float = 10.0
    """The time in seconds without a message after which a worker or the broker counts as lost."""

    def __post_init__(self) -> None:
        if not 0 < self.max_bytes <= MAX_PAYLOAD_BYTES:
            raise InputError(
                f"--max-job-mib must be from 1 to {MAX_PAYLOAD_BYTES // MIB}, got {self.max_bytes // MIB}"
            )
        if self.queue_bytes < self.max_bytes:
            raise InputError(
                f"--queue-mib must be at least --max-job-mib ({self.max_bytes // MIB}),"
                f" got {self.queue_bytes // MIB}"
            )
        if not 1 <= self.peer_timeout <= 3600:
            raise InputError(
                f"--patience (peer timeout) must be from 1 to 3600 seconds, got {self.peer_timeout}"
            )
