"""Checks results against the performance targets. A target whose cells were not run has no result."""

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from timing.resource_monitor import ResourceUsage

BenchmarkResults = dict[str, dict[str, ResourceUsage]]
"""Measurements by row name, then by interface name."""

MAX_INTERFACE_RATIO = 1.2
MIN_COMPARABLE_SECONDS = 1.0
"""Startup time varies by 0.1 s, which would dominate a comparison of shorter jobs."""
SCALING_TOLERANCE = 1.25
"""At 10 times the duration, the permitted factor above 10 times the time and above the same memory."""


class TargetResult(NamedTuple):
    target: str
    cell: str
    value: float
    limit: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit


class _Target(NamedTuple):
    cell_pattern: str
    description: str
    compute_value: Callable[[ResourceUsage, ResourceUsage], float]
    """Computes the value from the usage of the cell and of its peer."""
    limit: float


def _compute_time_ratio(usage: ResourceUsage, peer: ResourceUsage) -> float:
    return usage.total_seconds / peer.total_seconds


_TOTAL_TIME_RATIO = "time including startup, relative to the peer"
TARGETS = [
    _Target("start-up/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 2),
    _Target("y4m/h264/1080p/8s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 2),
    _Target("y4m/h264/1080p/40s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 1.5),
    _Target("y4m/h264/cif/40s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 4),
    _Target("inspect/*/600s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 1),
    _Target("inspect-quick/*/600s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 2),
    _Target("ts-standard/*/600s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 1 / 4),
    _Target("ts-quick/*/600s/cli", _TOTAL_TIME_RATIO, _compute_time_ratio, 1 / 12),
    _Target("round-trip/*/zeromq", "time relative to the peer", _compute_time_ratio, 2),
    _Target("y4m/h264/1080p/*/cli", "MB", lambda usage, _: usage.megabytes, 1000),
    _Target("ts-standard/*/600s/cli", "MB", lambda usage, _: usage.megabytes, 2000),
    _Target("ts-*/600s/cli", "size relative to the input", lambda usage, _: usage.size, 1.1),
    _Target("picture/1080p/half*/auto-live/cuda", "ms, on an H100", lambda usage, _: 1000 * usage.seconds, 2),
    _Target("picture/256/blocks/aep-offline/cuda", "seconds, on an H100", lambda usage, _: usage.seconds, 2),
]


def _compare_with_python(cell: str, usage: ResourceUsage, python: ResourceUsage) -> Iterator[TargetResult]:
    if max(usage.seconds, python.seconds) >= MIN_COMPARABLE_SECONDS:
        yield TargetResult(
            "time relative to the Python call", cell, usage.seconds / python.seconds, MAX_INTERFACE_RATIO
        )


def _check_scaling(cell: str, long: ResourceUsage, short: ResourceUsage) -> Iterator[TargetResult]:
    if long.seconds >= MIN_COMPARABLE_SECONDS:
        short_seconds = max(short.seconds, MIN_COMPARABLE_SECONDS / 10)
        yield TargetResult(
            "time relative to 1/10 of the duration",
            cell,
            long.seconds / short_seconds,
            10 * SCALING_TOLERANCE,
        )
    yield TargetResult(
        "memory relative to 1/10 of the duration", cell, long.megabytes / short.megabytes, SCALING_TOLERANCE
    )


def check_targets(results: BenchmarkResults) -> Iterator[TargetResult]:
    for row, cells in results.items():
        shorter = results.get(re.sub(r"0s$", "s", row), {}) if row.endswith("0s") else {}
        for interface, usage in cells.items():
            cell = f"{row}/{interface}"
            for target in TARGETS:
                if fnmatchcase(cell, target.cell_pattern) and "peer" in cells:
                    yield TargetResult(
                        target.description, cell, target.compute_value(usage, cells["peer"]), target.limit
                    )
            if interface in ("cli", "zeromq", "sidecar") and "python" in cells:
                yield from _compare_with_python(cell, usage, cells["python"])
            if interface != "peer" and interface in shorter:
                yield from _check_scaling(cell, usage, shorter[interface])
