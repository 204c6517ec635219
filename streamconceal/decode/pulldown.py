"""Place the frames that have no received timestamp on the cadence of 3:2 pulldown."""

from collections import deque
from typing import Any

from streamconceal.bitstream.frame_loss.planner import DecodePlanner
from streamconceal.decode.decoded_frame import DecodedFrame

_NTSC_FIELD_PERIOD = 1501.5
_FIELDS_PER_FRAME_PAIR = 5
_MAX_CORRECTION_FIELDS = 1.25


class PulldownCadence:
    """An estimated PTS assumes a constant frame period, but these frames last 2 and 3 fields in turn."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=2)
        self._field_counts: deque[int | None] = deque(maxlen=4)
        """The signaled field counts of the latest frames, with None for a lost frame."""

    def correct_pts(self, frame: DecodedFrame, planner: DecodePlanner[Any]) -> int | None:
        """Return the PTS of `frame`, the next frame in display order."""
        time: float | None = frame.pts
        if time is not None and frame.is_pts_estimated and self._times:
            frame_period, field_period = planner.frame_period, planner.field_period
            # If only some frames have a DTS, the cadence is visible only in the picture headers.
            is_film_rate = frame_period and abs(frame_period / _NTSC_FIELD_PERIOD - 2.5) < 0.25
            if field_period is None and is_film_rate and 3 in (*self._field_counts, frame.field_count):
                field_period = _NTSC_FIELD_PERIOD
            if field_period:
                expected_time = self._times[-1] + self._count_previous_fields(field_period) * field_period
                if abs(expected_time - time) < _MAX_CORRECTION_FIELDS * field_period:
                    time = expected_time
        self._field_counts.append(frame.field_count)
        if time is None:
            return None
        self._times.append(time)
        return round(time)

    def _count_previous_fields(self, field_period: float) -> int:
        signaled_count = self._field_counts[-1]
        earlier_count = round((self._times[-1] - self._times[0]) / field_period)
        if earlier_count in (2, 3) and not (signaled_count and 3 in self._field_counts):
            return _FIELDS_PER_FRAME_PAIR - earlier_count
        return signaled_count or 2
