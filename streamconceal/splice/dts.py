"""Derive decoding timestamps for frames that have only presentation timestamps."""

from collections.abc import Sequence
from typing import NamedTuple


class DtsBounds(NamedTuple):
    """The DTS constraints that the original stream imposes on a span, in 90 kHz ticks."""

    first_dts: int | None
    """The DTS of the first replaced frame, or None if it is unknown or no frame precedes the span."""
    resume_dts: int | None
    """The DTS of the first frame after the key frame's leading pictures, if known."""
    frame_period: int


def derive_dts(pts_values: Sequence[int]) -> list[int]:
    """Return a DTS for each of `pts_values`, which are in decoding order.

    The result is the sorted PTS values minus the smallest delay that keeps each DTS at or below its PTS.
    """
    sorted_pts = sorted(pts_values)
    delay = max(time - pts for time, pts in zip(sorted_pts, pts_values, strict=True))
    return [time - delay for time in sorted_pts]


def constrain_dts(dts_values: Sequence[int], bounds: DtsBounds) -> list[int]:
    """Lower `dts_values` to the original decoding delay, strictly increasing and below `resume_dts`."""
    shift = 0
    if bounds.first_dts is not None:
        shift = max(dts_values[0] - bounds.first_dts, 0)
    elif bounds.resume_dts is not None:
        shift = max(dts_values[-1] + bounds.frame_period - bounds.resume_dts, 0)
    result, next_dts = [], bounds.resume_dts
    for dts in reversed(dts_values):
        next_dts = dts - shift if next_dts is None else min(dts - shift, next_dts - 1)
        result.append(next_dts)
    return result[::-1]
