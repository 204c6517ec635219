"""Finds the outages in a transport stream that the timeline removes as discontinuities."""

from collections.abc import Iterator

import numpy as np

from streamconceal.report.model import Outage
from streamconceal.transport.model import PTS_PERIOD, TICKS_PER_SECOND, LossCause
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.pes import NO_TIMESTAMP

# A larger jump more likely leads to an unrelated clock.
_MAX_OUTAGE_TICKS = 3600 * TICKS_PER_SECOND
# If the video lost a multiple of 16 packets, the gap shows only at the next packet of another PID.
_GAP_DELAY_PES_COUNT = 25


def find_long_outages(track: TsTrack, origin: int) -> Iterator[Outage]:
    """Yield the forward timestamp jumps at which packets were lost. `origin` is the first frame's PTS."""
    starts = track.unit_starts
    indices = np.flatnonzero(starts.timestamps != NO_TIMESTAMP)
    offsets, times = starts.offsets[indices], starts.unwrapped[indices]
    removed_ticks = (np.diff(starts.timestamps[indices]) - np.diff(times)) % PTS_PERIOD
    gap_offsets = [loss.offset for loss in track.index.losses if loss.cause == LossCause.CONTINUITY]
    gap_counts = np.searchsorted(gap_offsets, offsets, side="right")
    has_gap = (
        gap_counts[(np.arange(len(offsets) - 1) + _GAP_DELAY_PES_COUNT).clip(max=len(offsets) - 1)]
        > gap_counts[:-1]
    )
    for index in np.flatnonzero(has_gap & (removed_ticks > 0) & (removed_ticks <= _MAX_OUTAGE_TICKS)):
        start_ticks = max(int(times[index + 1]) - origin, 0)
        yield Outage(start_ticks / TICKS_PER_SECOND, int(removed_ticks[index]) / TICKS_PER_SECOND)
