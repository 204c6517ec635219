"""Decide by decoding which recording is right where two disagree, and neither shows a transport error."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.errors import InputError
from streamconceal.files.indexed_input import IndexedInput
from streamconceal.runtime.progress import ignore_progress
from streamconceal.runtime.tasks import ignore_warning
from streamconceal.settings import Settings
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input
from streamconceal.transport.merge.merger import Conflict, MergeResult
from streamconceal.transport.model import TICKS_PER_SECOND, TS_PACKET_SIZE
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import TsTrack

_MAX_TRIAL_COUNT = 4
_MAX_REORDER_TICKS = TICKS_PER_SECOND // 2

_Choice = dict[int, int]
"""The index of the alternative to use, by conflict index."""
_PesRange = tuple[int, int]
"""A PID and the index of one of its PES packets."""


class _Variant:
    """The merged stream with the alternatives in `choice`."""

    def __init__(self, result: MergeResult, choice: Mapping[int, int]) -> None:
        self._result, replacements = result, dict[int, bytes]()
        self.replaced_count = 0
        for index, alternative_index in choice.items():
            _, offsets, alternatives = result.conflicts[index]
            packets, count = alternatives[alternative_index], len(offsets)
            parts = np.split(packets, np.arange(1, count))
            replacements |= {
                offset: part.tobytes() for offset, part in zip(offsets.tolist(), parts, strict=True)
            }
            self.replaced_count += len(packets) - count if len(packets) > count else len(packets)
        self._replacements = sorted(replacements.items())
        self._shifts = [0, *accumulate(len(data) - TS_PACKET_SIZE for _, data in self._replacements)]
        self.losses = [replace(loss, offset=self.map_offset(loss.offset)) for loss in result.losses]

    def map_offset(self, offset: int) -> int:
        return offset + self._shifts[bisect_left(self._replacements, offset, key=lambda pair: pair[0])]

    def write(self, source: Path, target: Path) -> None:
        with source.open("rb") as source_file, target.open("wb") as file:
            recording, start = RandomAccessInput(source_file, DeclaredLosses()), 0
            for offset, data in self._replacements:
                file.writelines(recording.iter_chunks(start, offset))
                file.write(data)
                start = offset + TS_PACKET_SIZE
            file.writelines(recording.iter_chunks(start))

    def _iter_damaged_ranges(
        self, indexed_input: IndexedInput, guard: CrashGuard
    ) -> Iterator[tuple[int, int, int]]:
        """Yield a PID and an inclusive byte range for each damaged picture and each audio gap."""
        for scan_result in indexed_input.scan_tracks(Settings(), guard, ignore_progress):
            report, track = scan_result.collect_report_frames().build_report(guard), scan_result.track
            assert isinstance(track, TsTrack)
            starts = track.unit_starts
            for damage in (*report.damage, *report.cut_short):
                offsets = [] if damage.offset is None else [damage.offset]
                if damage.offset is None or damage.share == 1:
                    pts = report.origin + damage.time * TICKS_PER_SECOND
                    offsets += starts.offsets[abs(starts.unwrapped - pts) <= _MAX_REORDER_TICKS].tolist()
                yield from ((part.pid, min(offsets), max(offsets)) for part in track.parts if offsets)
        indexed_input.scan_audio(Settings(), ignore_progress)
        for scan in indexed_input.audio_scans:
            for location in (gap.location for gap in scan.gaps if gap.frame_count):
                yield scan.pid, location.previous_pes_offset, location.read_offset

    def find_damaged_conflicts(self, path: Path, guard: CrashGuard) -> dict[int, _PesRange]:
        """Scan this variant at `path`. Return the PES packet of each conflict that lies in a damaged one."""
        with open_input(str(path), None, DeclaredLosses(self.losses), ignore_warning) as source:
            indexed_input = IndexedInput(source, None, ignore_progress)
            assert indexed_input.index is not None
            unit_starts = indexed_input.index.unit_starts
            is_damaged = {pid: np.zeros(len(starts) + 1, bool) for pid, starts in unit_starts.items()}
            for pid, start, end in self._iter_damaged_ranges(indexed_input, guard):
                first, last = np.searchsorted(unit_starts[pid].offsets, [start, end], "right")
                is_damaged[pid][first : last + 1] = True
        damaged_conflicts = {}
        for index, (pid, offsets, _) in enumerate(self._result.conflicts):
            bounds = self.map_offset(int(offsets[0])) - 1, self.map_offset(int(offsets[-1]) + 1)
            first, last = np.searchsorted(unit_starts[pid].offsets, bounds).tolist()
            if pid in is_damaged and is_damaged[pid][first : last + 1].any():
                damaged_conflicts[index] = pid, last
        return damaged_conflicts


def _iter_choices(indices: Sequence[int], conflicts: Sequence[Conflict]) -> Iterator[_Choice]:
    """Yield the choices for the conflicts of one PES packet, with the most likely one first."""
    yield from [dict.fromkeys(indices, 0)] if len(indices) > 1 else ()
    for index in indices:
        yield from ({index: number} for number in range(len(conflicts[index].alternatives)))


def resolve_conflicts(
    path: Path, result: MergeResult, guard: CrashGuard, make_temp_path: Callable[[], Path]
) -> int:
    """Update the merged stream at `path` and its `result`, and return the number of changed conflicts.

    An alternative is used only if it turns a damaged picture or audio frame into an intact one.
    """
    indices_by_pes: defaultdict[_PesRange, list[int]] = defaultdict(list)
    for index, pes_range in _Variant(result, {}).find_damaged_conflicts(path, guard).items():
        indices_by_pes[pes_range].append(index)
    pending = [
        (indices, list(islice(_iter_choices(indices, result.conflicts), _MAX_TRIAL_COUNT)))
        for indices in indices_by_pes.values()
    ]
    accepted: _Choice = {}
    trial_path = make_temp_path()
    while pending:
        trial = _Variant(
            result, accepted | {key: value for _, choices in pending for key, value in choices[0].items()}
        )
        trial.write(path, trial_path)
        try:
            damaged_indices = set(trial.find_damaged_conflicts(trial_path, guard))
        except InputError:
            damaged_indices = set(range(len(result.conflicts)))
        for indices, choices in pending:
            accepted |= choices[0] if damaged_indices.isdisjoint(indices) else {}
        pending = [
            (indices, choices[1:])
            for indices, choices in pending
            if choices[1:] and damaged_indices.intersection(indices)
        ]
    if accepted:
        variant = _Variant(result, accepted)
        variant.write(path, trial_path)
        trial_path.replace(path)
        result.losses, result.recovered_count = (
            variant.losses,
            result.recovered_count + variant.replaced_count,
        )
    trial_path.unlink(missing_ok=True)
    return len(accepted)
