"""Defines the repaired frame that the public API returns, and its metadata."""

from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from streamconceal.bitstream.geometry import Geometry
from streamconceal.decode.loss_map import LossMap
from streamconceal.libav.frame_buffers import get_plane_layout
from streamconceal.transport.model import TICKS_PER_SECOND


@dataclass(frozen=True)
class VideoProperties:
    """Display properties. The color values are those of ITU-T H.273, as in FFmpeg."""

    frame_rate: Fraction
    sample_aspect_ratio: Fraction | None = None
    interlaced: bool = False
    top_field_first: bool = True
    color_range: int = 0
    color_primaries: int = 2
    color_trc: int = 2
    colorspace: int = 2


COLOR_ATTRIBUTES = ("color_range", "color_primaries", "color_trc", "colorspace")
_SUBSAMPLED_PIXEL_COUNT = 6000


def crop_plane(plane: np.ndarray, geometry: Geometry) -> np.ndarray:
    subsampling_y, subsampling_x = geometry.height // plane.shape[0], geometry.width // plane.shape[1]
    left, right, top, bottom = geometry.crop
    return plane[
        top // subsampling_y : -(-(geometry.height - bottom) // subsampling_y),
        left // subsampling_x : -(-(geometry.width - right) // subsampling_x),
    ]


def subsample_plane(plane: np.ndarray) -> np.ndarray:
    """Return a copy of a regular subset of the pixels, which suffices to estimate a mean difference."""
    step = max(round((plane.size / _SUBSAMPLED_PIXEL_COUNT) ** 0.5), 1)
    return plane[::step, ::step].copy()


def get_plane_views(frame: av.VideoFrame) -> tuple[np.ndarray, ...]:
    dtype = get_plane_layout(frame.format.name)[0]
    return tuple(
        np.ndarray((plane.height, plane.width), dtype, plane, strides=(plane.line_size, dtype.itemsize))  # type: ignore[arg-type]
        for plane in frame.planes
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class FrameInfo:
    """The timing and damage of an output frame, without its pixels."""

    index: int
    pts: int
    """The presentation time in 90 kHz ticks on the stream's clock, without wraparounds and discontinuities.
    """
    shape: tuple[int, ...]
    """The (height, width) of the cropped luma plane."""
    properties: VideoProperties = field(repr=False)
    geometry: Geometry = field(repr=False)
    loss_map: LossMap | None = field(default=None, repr=False)
    inherited: bool = False
    """Whether the frame is predicted, directly or indirectly, from a repaired frame."""
    is_truncated: bool = False
    """Whether the input ends inside the frame."""
    method: str | None = None
    """The concealment method that produced the synthesized pixels."""
    estimated_error: float | None = None
    """The estimated fraction of the repaired picture that is visibly wrong, before any substitution. It is 0
    for an intact frame, and None if the stream was only scanned.
    """
    substitute_distance: int = 0
    """If not 0, the policy replaced the pixels with those of the frame at `index + substitute_distance`."""
    offset: int | None = None
    """The byte offset in the input of the frame, or of the gap in which it was lost."""
    skipped_bytes: int = field(default=0, repr=False)
    """For the first frame, the number of undecodable input bytes that precede it. Otherwise 0."""
    skipped_frame_count: int = field(default=0, repr=False)
    """For the first frame, the number of undecodable frames that precede it. Otherwise 0."""
    has_invalid_data: bool = field(default=False, repr=False)
    """Whether headers or slices of the coded frame are missing or invalid, even if no block is lost."""
    outage_ticks: int = field(default=0, repr=False)
    """The duration of an outage directly before the frame that was too long to fill."""
    decode_index: int = field(default=0, repr=False)
    poc_lsb: int = field(default=0, repr=False)
    """`decode_index` and `poc_lsb` identify the coded frame, if there was one."""

    def to_info(self) -> "FrameInfo":
        """Return a copy that has only the fields of FrameInfo, and so retains no pixels."""
        return FrameInfo(
            **{info_field.name: getattr(self, info_field.name) for info_field in fields(FrameInfo)}
        )

    @property
    def is_damaged(self) -> bool:
        """Whether the frame contains synthesized pixels, directly or through its references."""
        return self.inherited or self.loss_map is not None

    @property
    def is_substituted(self) -> bool:
        return self.substitute_distance != 0

    @property
    def time(self) -> float:
        return self.pts / TICKS_PER_SECOND

    @property
    def lost_share(self) -> float:
        return self.loss_map.lost_fraction if self.loss_map else 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Frame(FrameInfo):
    """A repaired frame."""

    planes: tuple[np.ndarray, ...] = field(repr=False)
    """The Y, Cb and Cr planes. They are read-only, because the decoder may still use them as references."""
    format: str
    """The FFmpeg name of the pixel format."""
    av_frame: av.VideoFrame | None = field(default=None, repr=False)
    """The decoder's frame, which carries captions and HDR metadata. Callers must not modify it."""
    header_nal_units: tuple[bytes, ...] = field(default=(), repr=False)
    """The non-slice NAL units of the coded frame, if there was one."""

    @property
    def lost(self) -> np.ndarray:
        """True for each luma pixel that was lost and has been concealed."""
        if self.loss_map is None:
            return np.zeros(self.planes[0].shape, bool)
        return crop_plane(self.loss_map.to_pixel_mask(), self.geometry)

    def to_av(self, *, copy: bool = True) -> av.VideoFrame:
        """Return the frame as a PyAV frame. If `copy` is False, it may share the decoder's memory."""
        (height, width), frame = self.planes[0].shape, self.av_frame
        if frame is None or (frame.height, frame.width, frame.format.name) != (height, width, self.format):
            frame, copy = av.VideoFrame(width, height, self.format), True
        if copy or not np.may_share_memory(get_plane_views(frame)[0], self.planes[0]):
            frame.make_writable()
            for target, plane in zip(get_plane_views(frame), self.planes, strict=True):
                target[:] = plane
        for name in COLOR_ATTRIBUTES:
            setattr(frame, name, getattr(self.properties, name))
        frame.pts, frame.time_base = self.pts, Fraction(1, TICKS_PER_SECOND)
        frame.pict_type = av.video.frame.PictureType.NONE
        return frame


def get_side_data(frame: av.VideoFrame | None, side_data_type: str) -> Any:
    """Return one type of side data, without the reference cycle that `frame.side_data` creates."""
    return SideDataContainer(frame).get(side_data_type) if frame else None  # type: ignore[call-arg]
