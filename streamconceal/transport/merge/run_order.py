"""Order the packets of one PID that only one of two recordings has, by continuity counter and DTS."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from streamconceal.transport.merge.packet_table import COUNTER_PERIOD
from streamconceal.transport.model import TICKS_PER_SECOND
from streamconceal.transport.timestamps import compute_pts_delta
from streamconceal.transport.ts.pes import NO_TIMESTAMP

GAP_COST = 10
_REORDERED_DTS_COST, _REPEATED_DTS_COST = 6, 30
_MAX_REORDER_TICKS = TICKS_PER_SECOND // 2
_MAX_STATE_COUNT = 1 << 14


class PidState(NamedTuple):
    """The last continuity counter and DTS of a PID. Each is -1 if it is unknown."""

    counter: int = -1
    dts: int = NO_TIMESTAMP


class PacketRun(NamedTuple):
    """Consecutive packets of one recording that have no continuity gap."""

    indices: np.ndarray
    region: int
    """The number of matches before the run. Only runs of the same region have an unknown order."""
    first: PidState
    """The first counter and DTS. The counter is -1 after a signaled discontinuity."""
    last: PidState
    omission_cost: int | None
    """None if the run must be kept."""
    needs_predecessor: bool = False
    needs_successor: bool = False
    """These two are true if the run may lie outside the time range of the first recording."""


def compute_transition_cost(previous: PidState, subsequent: PidState) -> int:
    is_known = previous.counter >= 0 and subsequent.counter >= 0
    cost = GAP_COST if is_known and (subsequent.counter - previous.counter) % COUNTER_PERIOD != 1 else 0
    if NO_TIMESTAMP not in (previous.dts, subsequent.dts) and subsequent.counter >= 0:
        step = compute_pts_delta(subsequent.dts, previous.dts)
        if step <= 0:
            # In a stream without DTS fields, the PTS values of reordered pictures step backward.
            cost += _REORDERED_DTS_COST if -_MAX_REORDER_TICKS < step < 0 else _REPEATED_DTS_COST
    return cost


class _Node(NamedTuple):
    first_count: int
    second_count: int
    """The numbers of runs of each recording that were placed or omitted."""
    state: PidState


def _iter_moves(
    node: _Node, first_runs: Sequence[PacketRun], second_runs: Sequence[PacketRun]
) -> Iterator[tuple[int, _Node, PacketRun | None]]:
    """Yield the cost of each possible step, the node after it, and the run that it appends."""
    first_count, second_count, state = node
    candidates = [
        (runs[count], next_counts)
        for runs, count, next_counts in (
            (first_runs, first_count, (first_count + 1, second_count)),
            (second_runs, second_count, (first_count, second_count + 1)),
        )
        if count < len(runs)
    ]
    for run, next_counts in candidates:
        if any(other.region < run.region for other, _ in candidates):
            continue
        if (first_count or not run.needs_predecessor) and (
            first_count < len(first_runs) or not run.needs_successor
        ):
            next_state = PidState(
                run.last.counter, state.dts if run.last.dts == NO_TIMESTAMP else run.last.dts
            )
            yield compute_transition_cost(state, run.first), _Node(*next_counts, next_state), run
        if run.omission_cost is not None:
            yield run.omission_cost, _Node(*next_counts, state), None


def find_best_orders(
    first_runs: Sequence[PacketRun],
    second_runs: Sequence[PacketRun],
    previous: PidState,
    subsequent: PidState,
) -> list[np.ndarray]:
    """Return the packet indices of up to two cheapest interleavings between `previous` and `subsequent`.

    The result is empty if the search exceeds its limit.
    """
    # A path is a linked list of runs, from the last to the first. A node of None is the goal.
    queue: list[tuple[int, int, _Node | None, int]] = [(0, 0, _Node(0, 0, previous), -1)]
    links: list[tuple[np.ndarray | None, int]] = []
    visit_counts: dict[_Node, int] = {}
    orders: list[np.ndarray] = []
    best_cost = None
    while queue and len(orders) < 2 and len(visit_counts) < _MAX_STATE_COUNT:
        cost, _, node, link = heappop(queue)
        if best_cost is not None and cost > best_cost:
            break
        if node is None:
            best_cost, order = cost, _collect_indices(links, link)
            orders += [] if any(np.array_equal(order, other) for other in orders) else [order]
            continue
        visit_counts[node] = visit_counts.get(node, 0) + 1
        if visit_counts[node] > 2:
            continue
        moves: list[tuple[int, _Node | None, PacketRun | None]] = [
            *_iter_moves(node, first_runs, second_runs)
        ]
        for step_cost, next_node, run in moves or [
            (compute_transition_cost(node.state, subsequent), None, None)
        ]:
            links.append((None if run is None else run.indices, link))
            heappush(queue, (cost + step_cost, len(links), next_node, len(links) - 1))
    return orders


def _collect_indices(links: list[tuple[np.ndarray | None, int]], link: int) -> np.ndarray:
    parts = [np.empty(0, np.int64)]
    while link >= 0:
        indices, link = links[link]
        parts += [] if indices is None else [indices]
    return np.concatenate(parts[::-1])
