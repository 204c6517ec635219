"""The result of a health check."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from streamconceal.runtime.redaction import redact


class HealthStatus(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    UNHEALTHY = "unhealthy"


class Health(NamedTuple):
    problem: str | None = None
    """The reason why there is no service."""
    degradation: str | None = None
    """The reason why the service is impaired."""
    channels: "Mapping[str, Health] | None" = None

    @property
    def status(self) -> HealthStatus:
        if self.problem:
            return HealthStatus.UNHEALTHY
        return HealthStatus.DEGRADED if self.degradation else HealthStatus.HEALTHY

    def to_json(self) -> dict[str, object]:
        body: dict[str, object] = {
            "healthy": not self.problem,
            "problem": self.problem and redact(self.problem),
            "status": self.status,
            "degradation": self.degradation and redact(self.degradation),
        }
        if self.channels is not None:
            body["channels"] = {name: health.to_json() for name, health in self.channels.items()}
        return body
