"""The interface between concealment and a codec."""

from abc import ABC, abstractmethod

import numpy as np

from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.waveform.gap import SampleGap


class UnsupportedFormatError(ValueError):
    """The encoder cannot produce frames in the format of the track."""


class ReplacementEncoder(ABC):
    """Encodes the frames of one gap, in the format of the intact frame `template`."""

    settling_size = 0
    """The number of samples after the gap whose level depends on the frames in it."""

    def __init__(self, template: AudioFrame, silent_frame: bytes) -> None:
        self._template = template
        self.placeholder = silent_frame
        """The frame to decode instead of each lost one, to obtain the samples around the gap."""
        self.sample_rate = template.decoded[0].sample_rate
        """The sample rate of the result of `locate_gap`."""

    @abstractmethod
    def locate_gap(self, samples: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, SampleGap]:
        """Return the signal to interpolate, and its gap. The placeholders yielded `start` to `stop`."""

    @abstractmethod
    def encode_gap(self, signal: np.ndarray, gap: SampleGap, max_frame_size: int) -> list[bytes]:
        """Return the frames that decode to `signal` between their intact neighbors.

        `max_frame_size` applies to a codec with a variable rate.
        """


def build_kbd_slope(size: int, alpha: float) -> np.ndarray:
    """Return the rising half of a Kaiser-Bessel-derived window."""
    sums = np.cumsum(np.kaiser(size + 1, np.pi * alpha))
    return np.sqrt(sums[:-1] / sums[-1]).astype(np.float32)
