"""Selects the output's scan type from interlacing flags that can alternate from frame to frame."""

from dataclasses import replace

from streamconceal.decode.frame import VideoProperties

_MIN_STABLE_FRAMES = 12


class ScanTracker:
    """Follows each lasting change. With pulldown or adaptive field coding, it retains one field order.

    Each change restarts the encoder, and interlaced coding also suits progressive frames.
    """

    def __init__(self) -> None:
        self._input_scan = self._output_scan = (False, True)
        """The values of `interlaced` and `top_field_first`."""
        self._stable_frame_count = 0

    def update(self, properties: VideoProperties) -> VideoProperties:
        """Return the `properties` of the next frame, with the output's scan type."""
        scan = properties.interlaced, properties.top_field_first or not properties.interlaced
        was_stable = self._stable_frame_count >= _MIN_STABLE_FRAMES
        self._stable_frame_count = self._stable_frame_count + 1 if scan == self._input_scan else 1
        self._input_scan = scan
        becomes_interlaced = properties.interlaced and not self._output_scan[0]
        if was_stable or becomes_interlaced:
            self._output_scan = scan
        return replace(properties, interlaced=self._output_scan[0], top_field_first=self._output_scan[1])
