"""Convert all frames of an output to the size and pixel format of the first frame."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from streamconceal.decode.frame import Frame, VideoProperties, get_plane_views


class FormatConverter:
    def __init__(self, on_warning: Callable[[str], None]) -> None:
        self._on_warning = on_warning
        self._output_format: tuple[tuple[int, ...], str] | None = None

    def __call__(self, frame: Frame) -> Frame:
        frame_format = frame.planes[0].shape, frame.format
        self._output_format = self._output_format or frame_format
        if frame_format == self._output_format:
            return frame
        (height, width), pixel_format = self._output_format
        self._on_warning(
            "The picture format changes; all frames were converted to the format of the first frame,"
            f" {width}x{height} {pixel_format}."
        )
        return replace(
            frame,
            shape=(height, width),
            planes=get_plane_views(frame.to_av().reformat(width, height, pixel_format)),
            format=pixel_format,
            properties=_scale_properties(frame, width, height),
        )


def _scale_properties(frame: Frame, width: int, height: int) -> VideoProperties:
    """Return the properties that retain the display aspect ratio of `frame` at the given size."""
    properties, (input_height, input_width) = frame.properties, frame.planes[0].shape
    scale_ratio = Fraction(input_width * height, input_height * width)
    return replace(
        properties,
        sample_aspect_ratio=(properties.sample_aspect_ratio or 1) * scale_ratio,
        # Vertical scaling blends the two fields.
        interlaced=properties.interlaced and height == input_height,
    )
