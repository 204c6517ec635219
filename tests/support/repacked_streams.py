"""Builds transport streams with pulldown flags, without GOP headers, or with other PES boundaries."""

import io
import re
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import av
import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.transport.ts.packetizer import (
    VIDEO_STREAM_ID,
    ContinuityCounterWriter,
    build_pcr_packet,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import STREAM_TYPES, Programme
from tests.support.streams import PROFILES, TICKS_PER_FRAME, VIDEO_PID, encode_stream

FIELD_PERIOD = 1501.5
PULLDOWN_PATTERNS = ((3, True), (2, False), (3, False), (2, True))
"""The field count and top_field_first of four consecutive frames."""
_START_TIME = 90_000
_PICTURE_CODING_EXTENSION = re.compile(rb"(\0\0\x01\xb5[\x80-\x8f]..)(.)(.)", re.DOTALL)
PROFILES["mpeg2-film"] = ("mpeg2video", "yuv420p", PROFILES["mpeg2-422i"][2])
for _name, _params in ("h264-film", ""), ("h264-open-film", ":open-gop=1"):
    _options = {"x264-params": f"keyint=12:bframes=2:b-adapt=0:scenecut=0:pic-struct=1{_params}"}
    PROFILES[_name] = ("libx264", "yuv420p", {"preset": "faster", **_options})


class Picture(NamedTuple):
    data: bytes
    pts: int
    dts: int


@cache
def encode_pictures(profile, frame_count=48):
    """Return the pictures in decoding order."""
    with av.open(io.BytesIO(encode_stream(profile, frame_count, (128, 96)))) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    shift = _START_TIME - packets[0].pts
    return [Picture(bytes(packet), packet.pts + shift, packet.dts + shift) for packet in packets]


def _to_display_index(time):
    return (time - _START_TIME) // TICKS_PER_FRAME


def add_pulldown(pictures):
    """Return the `pictures` of a film profile with the flags and the timestamps of 3:2 pulldown."""

    def convert_time(time):
        return _START_TIME + round((_to_display_index(time) * 5 + 1) // 2 * FIELD_PERIOD)

    def set_flags(picture):
        field_count, top_field_first = PULLDOWN_PATTERNS[_to_display_index(picture.pts) % 4]
        flags = top_field_first << 7 | (field_count == 3) << 1 | 1
        data = _PICTURE_CODING_EXTENSION.sub(
            lambda match: match[1] + bytes([match[2][0] & 0x7C | flags, match[3][0] | 0x80]), picture.data
        )
        timing = bytes([(2 * field_count - top_field_first) << 4 | 4 - field_count])
        if data.startswith(b"\0\0\0\1\x09"):
            data = re.sub(rb"(?s)(?<=\0\0\x01\x06\x01\x01).", lambda match: timing, data)
        return Picture(data, convert_time(picture.pts), convert_time(picture.dts))

    return list(map(set_flags, pictures))


def remove_gop_headers(pictures, retained_period=None):
    """Remove the MPEG-2 GOP headers, except each `retained_period`th, and renumber temporal_reference."""
    result, gop_count, first_index = [], 0, 0
    for data, pts, dts in pictures:
        offset = data.index(START_CODE + b"\0") + 4
        field = int.from_bytes(data[offset : offset + 2])
        if (
            (has_header := START_CODE + b"\xb8" in data)
            and retained_period
            and not gop_count % retained_period
        ):
            first_index, has_header = _to_display_index(pts) - (field >> 6), False
            gop_count += 1
        gop_count += has_header
        field = (_to_display_index(pts) - first_index) << 6 | field & 0x3F
        renumbered = data[:offset] + field.to_bytes(2) + data[offset + 2 :]
        result.append(
            Picture(
                re.sub(rb"(?s)\0\0\x01\xb8....", b"", renumbered, count=1) if has_header else renumbered,
                pts,
                dts,
            )
        )
    return result


def mux_pictures(pictures, codec, *, pictures_per_pes=1, pes_size=None):
    """Return a transport stream whose PES packets have `pictures_per_pes` pictures or `pes_size` bytes."""
    data = b"".join(picture.data for picture in pictures)
    offsets = [0, *accumulate(len(picture.data) for picture in pictures[:-1])]
    starts = list(range(0, len(data), pes_size)) if pes_size else offsets[::pictures_per_pes]
    parts, pcr = [], -1
    for start, end in zip(starts, [*starts[1:], len(data)], strict=True):
        index = int(np.searchsorted(offsets, start))
        _, pts, dts = pictures[index] if index < len(offsets) and offsets[index] < end else (b"", None, None)
        if dts is not None:
            pcr = 300 * (dts - _START_TIME // 2)
            parts += [build_psi_packets(Programme(1, {VIDEO_PID: STREAM_TYPES[codec]}), VIDEO_PID)]
            parts += [build_pcr_packet(VIDEO_PID, pcr)]
        parts += [packetize_pes(VIDEO_PID, build_pes_packet(VIDEO_STREAM_ID, data[start:end], pts, dts))]
    return ContinuityCounterWriter().write_counters(np.concatenate(parts)).tobytes()
