"""Select the packets of two aligned sequences that form the merged stream.

An index refers to the concatenation of both sequences. A region is the range between two adjacent matches.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamconceal.transport.merge.packet_table import COUNTER_PERIOD, PacketTable
from streamconceal.transport.merge.run_order import (
    GAP_COST,
    PacketRun,
    PidState,
    compute_transition_cost,
    find_best_orders,
)
from streamconceal.transport.ts.continuity import has_discontinuity_indicator
from streamconceal.transport.ts.packetizer import NULL_PID
from streamconceal.transport.ts.packets import PACKETS_PER_DATAGRAM
from streamconceal.transport.ts.pes import NO_TIMESTAMP

# Inserting a run must not add a gap, unless it proves a loss of a multiple of 16 packets.
_SHORT_RUN_COST, _LONG_RUN_COST, _DOUBTFUL_RUN_COST = GAP_COST - 1, GAP_COST * 3 // 2, GAP_COST // 3
_REPLACED_PACKET_COST = GAP_COST // 2
_MIN_LONG_RUN_PACKETS, _MIN_OUTAGE_PACKETS = PACKETS_PER_DATAGRAM + 1, 128
_MAX_DIFFERENT_FRACTION = 1 / 8
_MAX_COMPARISON_COUNT = 1 << 20
_MAX_DISPLACEMENT = 2048


class Ambiguity(NamedTuple):
    """The selected packets of one PID, and the sequences that may be right instead of them."""

    indices: np.ndarray
    alternatives: list[np.ndarray]


class Selection(NamedTuple):
    order: np.ndarray
    ambiguities: list[Ambiguity]
    filled_regions: np.ndarray
    """The regions that received a packet."""


class WindowBounds(NamedTuple):
    first_length: int
    """The index at which the second sequence starts."""
    first_count: int
    second_count: int
    """The numbers of packets of each sequence to merge. Later packets are only context."""
    is_start: bool
    is_end: bool
    """Whether the common time range of the recordings starts or ends here."""


def _get_state(table: PacketTable, indices: np.ndarray, position: int) -> PidState:
    """Return the first (`position` 0) or the last (-1) counter and DTS of `indices`."""
    if not len(indices):
        return PidState()
    dts_values = table.dts_values[indices]
    dts_values = dts_values[dts_values != NO_TIMESTAMP]
    is_reset = position == 0 and has_discontinuity_indicator(table.packets[indices[:1]])[0]
    return PidState(
        -1 if is_reset else int(table.counters[indices[position]]),
        int(dts_values[position]) if len(dts_values) else NO_TIMESTAMP,
    )


def advance_state(state: PidState, table: PacketTable, indices: np.ndarray) -> PidState:
    """Return the state of a PID after its packets `indices`."""
    counter, dts = _get_state(table, indices, -1)
    return PidState(state.counter if counter < 0 else counter, state.dts if dts == NO_TIMESTAMP else dts)


class PacketSelector:
    def __init__(self, table: PacketTable, matches: np.ndarray, bounds: WindowBounds) -> None:
        self._table, self._bounds = table, bounds
        self._matches = matches + np.array([[0], [bounds.first_length]])
        self._is_matched = np.zeros(len(table), bool)
        self._is_matched[self._matches] = True
        match_counts = np.cumsum(self._is_matched)
        match_counts[bounds.first_length :] -= matches.shape[1]
        self._regions = match_counts - self._is_matched
        self._region_starts = np.concatenate([[0], matches[0] + 1])
        self._ambiguities: list[Ambiguity] = []
        self._is_retained = np.arange(len(table)) < bounds.first_count
        self._slot_limits = np.zeros((2, len(table)), np.int64)
        """For a packet of the second sequence, the range of indices before which it can be inserted."""
        self._slot_limits[1] = bounds.first_count

    def _remove_displaced(self, candidates: np.ndarray) -> np.ndarray:
        """Remove the packets that the first sequence has nearby, which are reordered or duplicated."""
        table, length = self._table, self._bounds.first_length
        is_displaced = np.isin(table.keys[candidates], table.keys[:length])
        is_displaced &= table.pids[candidates] != NULL_PID
        if not is_displaced.any():
            return candidates
        order = np.argsort(table.payload_hashes[:length])
        indices = candidates[is_displaced]
        first, stop = (
            np.searchsorted(table.payload_hashes[order], table.payload_hashes[indices], side)
            for side in ("left", "right")
        )
        distances = abs(order[first] - self._region_starts[self._regions[indices]])
        # A payload that recurs, as in a table or in silence, may be another occurrence.
        is_displaced[is_displaced] = (stop - first == 1) & (distances <= _MAX_DISPLACEMENT)
        return candidates[~is_displaced]

    def _find_copies(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the packets of one region that are differing copies of each other."""
        table = self._table
        if np.array_equal(table.counters[first], table.counters[second]) and len(first) % COUNTER_PERIOD:
            return first, second
        if len(first) * len(second) > _MAX_COMPARISON_COUNT:
            return first[:0], second[:0]
        rows, columns = np.nonzero(table.counters[first, None] == table.counters[second])
        first_packets, second_packets = table.packets[first[rows]], table.packets[second[columns]]
        different_counts = np.count_nonzero(first_packets != second_packets, axis=1)
        data_counts = np.count_nonzero(first_packets & second_packets != 0xFF, axis=1)
        is_similar = (different_counts > 0) & (different_counts <= _MAX_DIFFERENT_FRACTION * data_counts)
        return first[rows[is_similar]], second[columns[is_similar]]

    def _iter_runs(self, indices: np.ndarray) -> Iterator[PacketRun]:
        is_break = (np.diff(self._table.counters[indices]) % COUNTER_PERIOD != 1) | (
            np.diff(self._regions[indices]) != 0
        )
        for run in np.split(indices, np.flatnonzero(is_break) + 1) if len(indices) else ():
            states = (_get_state(self._table, run, position) for position in (0, -1))
            yield PacketRun(run, int(self._regions[run[0]]), next(states), next(states), None)

    def _iter_first_runs(self, first: np.ndarray, second: np.ndarray) -> Iterator[PacketRun]:
        hashes = self._table.payload_hashes
        for run in self._iter_runs(first):
            # The packet may have a corrupt counter.
            has_copy = len(run.indices) == 1 and hashes[run.indices[0]] in hashes[second]
            yield run._replace(omission_cost=_REPLACED_PACKET_COST) if has_copy else run

    def _iter_second_runs(
        self, second: np.ndarray, min_long_count: int, is_table: bool
    ) -> Iterator[PacketRun]:
        for run in self._iter_runs(second):
            is_leading = self._bounds.is_start and run.region == 0
            is_trailing = self._bounds.is_end and run.region == self._matches.shape[1]
            cost = _LONG_RUN_COST if len(run.indices) >= min_long_count else _SHORT_RUN_COST
            yield run._replace(
                omission_cost=_DOUBTFUL_RUN_COST if is_leading or is_trailing or is_table else cost,
                needs_predecessor=is_leading,
                needs_successor=is_trailing,
            )

    def _merge_unmatched(
        self, first: np.ndarray, second: np.ndarray, previous: PidState, subsequent: PidState
    ) -> np.ndarray:
        """Merge the unmatched packets of one PID that lie between two of its matches."""
        keys, regions = self._table.keys, self._regions
        mixed_regions = set(regions[first].tolist()) & set(regions[second].tolist())
        copies = []
        for region in sorted(mixed_regions):
            originals, others = self._find_copies(
                first[regions[first] == region], second[regions[second] == region]
            )
            second, is_different = np.setdiff1d(second, others), keys[originals] != keys[others]
            copies += (
                [Ambiguity(originals[is_different], [others[is_different]])] if is_different.any() else []
            )
        first_runs = list(self._iter_first_runs(first, second))
        dts_values = self._table.dts_values
        is_table = (
            max(
                previous.dts,
                subsequent.dts,
                dts_values[first].max(initial=NO_TIMESTAMP),
                dts_values[second].max(initial=NO_TIMESTAMP),
            )
            == NO_TIMESTAMP
        )
        second_runs = list(
            self._iter_second_runs(
                second, _MIN_OUTAGE_PACKETS if len(first) else _MIN_LONG_RUN_PACKETS, is_table
            )
        )
        orders = find_best_orders(first_runs, second_runs, previous, subsequent) or [first]
        states = [previous, *(state for run in first_runs for state in (run.first, run.last)), subsequent]
        has_gap = any(map(compute_transition_cost, states[::2], states[1::2]))
        has_new_dts = np.setdiff1d(dts_values[second], [NO_TIMESTAMP, *dts_values[first]]).size
        is_proven = has_new_dts and not (len(orders[0]) - len(first)) % COUNTER_PERIOD
        hashes = self._table.payload_hashes
        if not has_gap and np.isin(hashes[second], hashes[: self._bounds.first_length]).all():
            # Filler data can be aligned in several ways, so a surplus of it shows no loss.
            orders = [first]
        elif not (has_gap or is_proven) and any(run.region in mixed_regions for run in second_runs):
            # Either 16 packets were lost next to a loss of the second recording, or its copy is corrupt.
            orders = [first, *(order for order in orders if not np.array_equal(order, first))]
            orders += [second] if len(second) == len(first) else []
        if not is_table:
            self._ambiguities += (
                [Ambiguity(orders[0], orders[1:])] if len(orders) > 1 and len(orders[0]) else copies
            )
        return orders[0]

    def _merge_pid(self, pid: int, candidates: np.ndarray, initial_state: PidState) -> None:
        table, bounds = self._table, self._bounds
        indices = np.flatnonzero((table.pids == pid) & (table.counters >= 0))
        first_indices, second_indices = np.split(indices, [np.searchsorted(indices, bounds.first_length)])
        stop = int(np.searchsorted(first_indices, bounds.first_count))
        match_positions = [-1, *np.flatnonzero(self._is_matched[first_indices]).tolist(), stop]
        groups = np.searchsorted(second_indices[self._is_matched[second_indices]], candidates)
        for low, high in pairwise([0, *(np.flatnonzero(np.diff(groups)) + 1), len(candidates)]):
            start, end = match_positions[groups[low]] + 1, match_positions[groups[low] + 1]
            order = self._merge_unmatched(
                first_indices[start:end],
                candidates[low:high],
                advance_state(initial_state, table, first_indices[:start]),
                # In a long outage of the first recording, more packets precede its next one.
                _get_state(table, first_indices[end:], 0) if bounds.first_count else PidState(),
            )
            self._is_retained[first_indices[start:end]] = False
            self._is_retained[order] = True
            is_first = order < bounds.first_length
            self._slot_limits[0, order] = np.maximum.accumulate(np.where(is_first, order + 1, 0))
            self._slot_limits[1, order[::-1]] = np.minimum.accumulate(
                np.where(is_first, order, bounds.first_count)[::-1]
            )

    def _select_uncounted(self, candidates: np.ndarray, loss_regions: np.ndarray) -> None:
        """Select the null packets and the PCR-only packets of the regions in which data was lost."""
        table, regions, length = self._table, self._regions, self._bounds.first_length
        if not len(uncounted := candidates[table.counters[candidates] < 0]):
            return
        is_null = table.pids[uncounted] == NULL_PID
        is_common = np.isin(table.pids[:length], table.pids[length:])
        is_new = is_null | ~np.isin(table.keys[uncounted], table.keys[:length])
        is_new &= is_null | (table.packets[uncounted, 3] & 0x30 == 0x20)
        pcr_regions = np.setdiff1d(
            regions[uncounted[is_new & ~is_null]], regions[:length][~self._is_matched[:length] & is_common]
        )
        lost_regions = np.concatenate(
            [regions[candidates[self._is_retained[candidates]]], loss_regions, pcr_regions]
        )
        rejected = candidates[(table.counters[candidates] >= 0) & ~self._is_retained[candidates]]
        outer_regions = [0] * self._bounds.is_start + [self._matches.shape[1]] * self._bounds.is_end
        lost_regions = np.setdiff1d(lost_regions, [*regions[rejected].tolist(), *outer_regions])
        self._is_retained[uncounted] = is_new & np.isin(regions[uncounted], lost_regions)

    def _compute_slots(self, inserted: np.ndarray) -> np.ndarray:
        """Return the index before which each of `inserted` belongs."""
        (min_slots, max_slots), regions = self._slot_limits[:, inserted], self._regions[inserted]
        starts, ends = (
            self._region_starts[regions],
            np.append(self._matches[0], self._bounds.first_count)[regions],
        )
        # Where both sequences have packets in a region, each keeps its own together if the counters allow it.
        slots = np.where(min_slots > starts, np.minimum(ends, max_slots), starts)
        slots = np.minimum(np.maximum.accumulate(slots), max_slots)
        # A packet with only a PCR repeats the previous counter, and stays beside the packets of its PID.
        pids, counters = self._table.pids[inserted], self._table.counters[inserted]
        for position in np.flatnonzero((counters < 0) & (pids != NULL_PID) & (ends > starts)).tolist():
            low, high = np.searchsorted(regions, [regions[position], regions[position] + 1])
            neighbors = low + np.flatnonzero((pids[low:high] == pids[position]) & (counters[low:high] >= 0))
            counter, split = (
                self._table.packets[inserted[position], 3] & 0x0F,
                np.searchsorted(neighbors, position),
            )
            previous, subsequent = neighbors[:split][-1:], neighbors[split:][:1]
            for neighbor in (*subsequent, *previous[counters[previous] == counter]):
                slots[position] = slots[neighbor]
        return slots

    def select(self, states: Mapping[int, PidState], loss_regions: np.ndarray) -> Selection:
        """`states` precede the window. In `loss_regions`, the first recording had unusable bytes."""
        table, (length, first_count, second_count, _, _) = self._table, self._bounds
        candidates = length + np.flatnonzero(~self._is_matched[length : length + second_count])
        candidates = self._remove_displaced(candidates)
        counted = candidates[table.counters[candidates] >= 0]
        for pid in np.unique(table.pids[counted]).tolist():
            self._merge_pid(pid, counted[table.pids[counted] == pid], states.get(pid, PidState()))
        self._select_uncounted(candidates, loss_regions)
        retained, inserted = (
            np.flatnonzero(self._is_retained[:first_count]),
            candidates[self._is_retained[candidates]],
        )
        positions = np.concatenate([2 * retained + 1, 2 * self._compute_slots(inserted)])
        order = np.concatenate([retained, inserted])[np.argsort(positions, kind="stable")]
        return Selection(order, self._ambiguities, np.unique(self._regions[inserted]))
