"""A repaired frame as the substitution rules see it."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import av
import cv2
import numpy as np

from streamconceal.concealment.temporal.scale import resize_array
from streamconceal.decode.frame import Frame, subsample_plane
from streamconceal.decode.policy.error_estimator import ErrorEstimate

_THUMBNAIL_SHAPE = (12, 16)
_NOISE_VARIANCE = 20
_MIN_SCENE_CUT_CHANGE, _MIN_SCENE_CUT_RATIO = 0.2, 3
_SCENE_CUT_WINDOW_FRAMES = 3


@dataclass(eq=False)
class Candidate:
    frame: Frame
    estimate: ErrorEstimate
    is_scene_cut: bool = False
    """Whether the frame is damaged and differs abruptly from the previous frame."""

    @cached_property
    def _samples(self) -> np.ndarray:
        bit_depth = av.VideoFormat(self.frame.format).components[0].bits
        return subsample_plane(self.frame.planes[0]) / np.float32(1 << (bit_depth - 8))

    @cached_property
    def thumbnail(self) -> np.ndarray:
        return resize_array(self._samples, _THUMBNAIL_SHAPE)

    def measure_distance(self, other: "Candidate") -> float:
        """Return the mean squared luma difference from `other`, which must have the same format."""
        return cv2.norm(self._samples, other._samples, cv2.NORM_L2SQR) / self._samples.size

    def substitute_pixels(self, source: "Candidate") -> Frame:
        """Return the frame with the pixels of `source`. It keeps its timestamp, captions and loss map."""
        distance = source.frame.index - self.frame.index
        return replace(self.frame, planes=source.frame.planes, substitute_distance=distance)


def _measure_change(first: Candidate, second: Candidate) -> float:
    """Return 1 minus the correlation of the thumbnails, which ignores a flash or a fade."""
    a, b = (candidate.thumbnail - candidate.thumbnail.mean() for candidate in (first, second))
    deviations = np.sqrt((np.mean(a * a) + _NOISE_VARIANCE) * (np.mean(b * b) + _NOISE_VARIANCE))
    return float(1 - (np.mean(a * b) + _NOISE_VARIANCE) / deviations)


def mark_scene_cuts(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Yield `candidates`, with `is_scene_cut` set. Only frames near a damaged frame are measured."""
    window: deque[Candidate] = deque(maxlen=_SCENE_CUT_WINDOW_FRAMES)
    for candidate in candidates:
        if candidate.frame.is_damaged and window:
            change = _measure_change(window[-1], candidate)
            candidate.is_scene_cut = change > _MIN_SCENE_CUT_CHANGE and all(
                change > _MIN_SCENE_CUT_RATIO * _measure_change(*pair) for pair in pairwise(window)
            )
        window.append(candidate)
        yield candidate
