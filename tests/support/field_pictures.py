"""MPEG-2 field pictures, built from half-height intra frames because no available encoder writes them."""

import io
import re

import av

from streamconceal.bitstream.bits import pack_bits, u
from tests.support.streams import render_scene


def _set_bits(unit, start, value):
    bits = u(8 * len(unit), int.from_bytes(unit))
    return pack_bits(bits[:start] + value + bits[start + len(value) :])


def encode_mpeg2_fields(frame_count=12):
    """Return the sequence header and extension, and the start code units of each field."""
    file = io.BytesIO()
    with av.open(file, "w", "mpeg2video") as container:
        video = container.add_stream("mpeg2video", 25, {"g": "1", "qmin": "3", "qmax": "3"})
        video.cctx.width, video.cctx.height = 352, 144
        for index in range(2 * frame_count):
            container.mux(
                video.encode(av.VideoFrame.from_ndarray(render_scene(index / 2)[index % 2 :: 2].copy()))
            )
        container.mux(video.encode(None))
    units = re.split(rb"\x00\x00\x01", file.getvalue())[1:]
    # Double vertical_size_value and clear progressive_sequence.
    sequence = [_set_bits(units[0], 20, u(12, 288)), _set_bits(units[1], 20, "0")]
    fields = []
    for unit in units:
        index = len(fields) - 1
        if unit[0] == 0:
            fields.append([_set_bits(unit, 8, u(10, (index + 1) // 2))])
        elif unit[0] == 0xB5 and unit[1] >> 4 == 8:
            # Set picture_structure to a field, and clear frame_pred_frame_dct and progressive_frame.
            fields[-1].append(_set_bits(_set_bits(unit, 30, u(2, 1 + index % 2) + "00"), 39, "00"))
        elif unit[0] < 0xB0:
            fields[-1].append(unit)
    return sequence, fields
