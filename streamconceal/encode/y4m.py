"""Write YUV4MPEG2 files directly from the decoder's frame buffers."""

import re
from typing import BinaryIO

import numpy as np

from streamconceal.decode.frame import Frame
from streamconceal.errors import OutputError

_LIMITED_RANGE, _FULL_RANGE = 1, 2


def _format_color_space(pixel_format: str) -> str:
    match = re.fullmatch(r"(?:yuvj?(\d{3})p|gray)(\d*)(?:le)?", pixel_format)
    if not match:
        raise OutputError(f".y4m does not support pixel format {pixel_format}; write .mkv instead")
    chroma, depth = match.groups()
    if chroma is None:
        return f"mono{depth}"
    return f"{chroma}p{depth}" if depth else "420mpeg2" if chroma == "420" else chroma


def _build_stream_header(frame: Frame) -> bytes:
    properties, (height, width) = frame.properties, frame.planes[0].shape
    interlacing = "p" if not properties.interlaced else "t" if properties.top_field_first else "b"
    aspect = (
        f"{properties.sample_aspect_ratio.numerator}:{properties.sample_aspect_ratio.denominator}"
        if properties.sample_aspect_ratio
        else "0:0"
    )
    color_range = {_LIMITED_RANGE: " XCOLORRANGE=LIMITED", _FULL_RANGE: " XCOLORRANGE=FULL"}.get(
        properties.color_range, ""
    )
    rate = f"{properties.frame_rate.numerator}:{properties.frame_rate.denominator}"
    color_space = _format_color_space(frame.format)
    header = f"YUV4MPEG2 W{width} H{height} F{rate} I{interlacing} A{aspect} C{color_space}{color_range}\n"
    return header.encode()


class Y4mWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._has_header = False

    def write(self, frame: Frame) -> None:
        if not self._has_header:
            self._file.write(_build_stream_header(frame))
            self._has_header = True
        self._file.write(b"FRAME\n")
        for plane in frame.planes:
            self._file.write(np.ascontiguousarray(plane).data)
