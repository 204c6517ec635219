"""Writes results as Markdown tables and as a chart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from timing.resource_monitor import ResourceUsage
from timing.rows import INTERFACES
from timing.targets import BenchmarkResults, TargetResult, check_targets

_TITLES = {"python": "Python", "cli": "CLI", "zeromq": "ZeroMQ", "sidecar": "sidecar", "cuda": "CUDA"}
_MARKERS = dict(zip(INTERFACES, "os^Dv", strict=True))
_MIN_SECONDS = 1e-3


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _compute_time_ratio(usage: ResourceUsage, peer: ResourceUsage) -> float:
    return max(usage.seconds, _MIN_SECONDS) / max(peer.seconds, _MIN_SECONDS)


def _format_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def _list_interfaces(results: BenchmarkResults) -> list[str]:
    return [interface for interface in INTERFACES if any(interface in cells for cells in results.values())]


def _filter_comparable_rows(results: BenchmarkResults) -> BenchmarkResults:
    return {row: cells for row, cells in results.items() if "peer" in cells and len(cells) > 1}


def _format_time_table(results: BenchmarkResults, peers: Mapping[str, str]) -> str:
    interfaces, lines = ["peer", *_list_interfaces(results)], []
    for row, cells in _filter_comparable_rows(results).items():
        measurements = (cells.get(interface) for interface in interfaces)
        texts = [
            f"{format_duration(usage.seconds)}, {usage.megabytes:.0f} MB" if usage else ""
            for usage in measurements
        ]
        first = next(cells[interface] for interface in INTERFACES if interface in cells)
        lines.append(
            [f"`{row}`", *texts[1:], peers[row], texts[0], f"{_compute_time_ratio(first, cells['peer']):.2f}"]
        )
    return _format_table(
        [
            "job",
            *(_TITLES[interface] for interface in interfaces[1:]),
            "peer",
            "peer usage",
            "first interface / peer",
        ],
        lines,
    )


def _format_startup_table(results: BenchmarkResults) -> str:
    startups_by_job: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row, cells in results.items():
        for interface, usage in cells.items():
            if usage.start_up and interface != "peer":
                startups = startups_by_job[row.partition("/")[0]]
                startups[interface] = min(usage.start_up, startups.get(interface, usage.start_up))
    interfaces = _list_interfaces(results)
    lines = (
        [
            f"`{name}`",
            *(
                format_duration(startups[interface]) if interface in startups else ""
                for interface in interfaces
            ),
        ]
        for name, startups in startups_by_job.items()
    )
    return _format_table(["start-up", *map(_TITLES.__getitem__, interfaces)], lines)


def _iter_target_rows(results: BenchmarkResults) -> Iterator[Sequence[str]]:
    groups: defaultdict[tuple[str, float], list[TargetResult]] = defaultdict(list)
    for target_result in check_targets(results):
        job = target_result.cell.partition("/")[0] if "peer" in target_result.target else ""
        groups[job + target_result.target, target_result.limit].append(target_result)
    for group in groups.values():
        count = f"{sum(result.is_met for result in group)} of {len(group)}"
        for result in [result for result in group if not result.is_met] or [
            max(group, key=lambda result: result.value)
        ]:
            value = f"{result.value:.3g}" if result.value < 100 else f"{result.value:.0f}"
            yield (
                result.target,
                f"{result.limit:.4g}",
                count,
                f"`{result.cell}`",
                value if result.is_met else f"**{value}**",
            )


def _format_target_table(results: BenchmarkResults) -> str:
    return _format_table(
        ["target", "limit", "cells met", "worst or missed cell", "value"], _iter_target_rows(results)
    )


def write_tables(results: BenchmarkResults, peers: Mapping[str, str], machine: str, path: Path) -> None:
    legend = f"{machine} Each cell shows the time excluding startup, and the total peak memory.\n"
    path.write_text(
        "\n".join(
            [
                legend,
                _format_time_table(results, peers),
                _format_startup_table(results),
                _format_target_table(results),
            ]
        )
    )


def write_chart(results: BenchmarkResults, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = _filter_comparable_rows(results)
    figure = Figure(figsize=(8, 1.3 + 0.17 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for interface in _list_interfaces(rows):
        points = [
            (_compute_time_ratio(c[interface], c["peer"]), row_index)
            for row_index, c in enumerate(rows.values())
            if interface in c
        ]
        axes.plot(
            *zip(*points, strict=True), _MARKERS[interface], label=_TITLES[interface], markersize=5, alpha=0.7
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="time relative to the peer, excluding startup (left is faster)",
        ylim=(len(rows), -1),
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), rows, fontsize=8)
    axes.grid(alpha=0.3)
    if rows:
        figure.legend(loc="outside upper center", ncols=len(INTERFACES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
