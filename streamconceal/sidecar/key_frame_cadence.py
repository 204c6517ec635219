"""Predicts whether a decoder that restarts will soon receive a key frame."""

# One short interval shows a GOP structure. A longer one must recur, because it may end at a sender restart.
_MAX_SHORT_INTERVAL_FRAMES = 50
_MAX_INTERVAL_FRAMES = 300


class KeyFrameCadence:
    def __init__(self) -> None:
        self._key_frame_count = self._frames_since_key_frame = self._max_interval = 0

    @property
    def is_periodic(self) -> bool:
        """False for intra refresh without recovery points, whose only key frame may be the first frame."""
        min_count = 2 if self._max_interval <= _MAX_SHORT_INTERVAL_FRAMES else 3
        return self._key_frame_count >= min_count and self._frames_since_key_frame <= self._max_interval

    def record_frame(self, is_key_frame: bool) -> None:
        self._frames_since_key_frame += 1
        if not is_key_frame:
            return
        if self._frames_since_key_frame > _MAX_INTERVAL_FRAMES:
            self._key_frame_count = self._max_interval = 0
        else:
            self._max_interval = max(self._max_interval, self._frames_since_key_frame)
        self._key_frame_count, self._frames_since_key_frame = self._key_frame_count + 1, 0
