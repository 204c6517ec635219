"""Wraps one FFmpeg decoder, with error concealment disabled and its picture buffers exposed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import av

from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.geometry import MAX_PIXELS, Geometry
from streamconceal.bitstream.model import to_annex_b
from streamconceal.decode import sentinels
from streamconceal.libav.frame_buffers import FrameBuffer, GetBufferHook, get_plane_layout
from streamconceal.libav.packets import create_padded_packet
from streamconceal.runtime.watchdog import watch_decoder_call

_COMMON_OPTIONS = {
    "ec": "0",
    "flags": "+output_corrupt",
    "max_pixels": str(2 * MAX_PIXELS),
}


class DecodeResult(NamedTuple):
    buffer: FrameBuffer | None
    """The picture's buffer. None for a second field, and for a skipped or rejected picture."""
    substitute_buffers: list[FrameBuffer]
    """The buffers that the decoder allocated for missing reference pictures."""
    output_frames: list[av.VideoFrame]
    """The frames that the decoder output during this call, in display order."""
    has_failed: bool


class Decoder:
    def __init__(
        self, codec: str, options: Mapping[str, str] | None = None, *, keeps_pixels: bool = True
    ) -> None:
        """Without `keeps_pixels`, decoding is faster, but supports only H.264 and MPEG-2 frame pictures."""
        self._syntax = SYNTAXES[codec]()
        self.context = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
        self.context.thread_count = 1
        self.context.options = {**_COMMON_OPTIONS, **self._syntax.decoder_options, **(options or {})}
        self._buffer_hook = GetBufferHook(
            self.context,
            (lambda buffer: sentinels.write_sentinels(buffer.planes[0])) if keeps_pixels else None,
        )

    def decode(self, nal_units: Sequence[bytes], geometry: Geometry, frame_id: int = 0) -> DecodeResult:
        """Decode one picture. `frame_id` becomes the PTS of its output frame."""
        self._buffer_hook.assert_not_main_thread()
        packet = create_padded_packet(to_annex_b(nal_units))
        packet.pts = frame_id
        frames, has_failed = [], False
        try:
            with watch_decoder_call():
                frames = self.context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            has_failed = True
        buffers = [
            cropped_buffer
            for buffer in self._buffer_hook.pop_buffers()
            if (cropped_buffer := _crop_to_coded_size(buffer, geometry))
        ]
        if not buffers:
            return DecodeResult(None, [], frames, has_failed)
        picture_buffer = buffers.pop(-1 if self._syntax.allocates_substitutes_first else 0)
        return DecodeResult(picture_buffer, buffers, frames, has_failed)

    def drain(self) -> list[av.VideoFrame]:
        """Return the frames that are buffered for reordering, and clear the DPB."""
        try:
            with watch_decoder_call():
                frames = self.context.decode(None)
        except av.FFmpegError:
            frames = []
        self.context.flush_buffers()
        self._buffer_hook.pop_buffers()
        return frames


def _crop_to_coded_size(buffer: FrameBuffer, geometry: Geometry) -> FrameBuffer | None:
    """Crop `buffer` to `geometry`, or return None if the sizes differ, as after a rejected parameter set."""
    if not buffer.planes:
        return buffer
    planes = []
    for plane, (subsampling_y, subsampling_x) in zip(
        buffer.planes, get_plane_layout(buffer.format)[1], strict=True
    ):
        row_count, column_count = geometry.height // subsampling_y, geometry.width // subsampling_x
        if not (0 <= plane.shape[0] - row_count < 64 and 0 <= plane.shape[1] - column_count < 16):
            return None
        planes.append(plane[:row_count, :column_count])
    return FrameBuffer(tuple(planes), buffer.format)
