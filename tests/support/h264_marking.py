"""Rewrites an x264 stream to use reference marking and a decoding order that x264 never produces."""

import io
from unittest.mock import patch

import av

from streamconceal.bitstream.h264 import slices
from streamconceal.bitstream.h264.header_rewriter import (
    SliceHeaderUpdate,
    rewrite_slice_header,
    set_max_num_reorder_frames,
)
from streamconceal.bitstream.h264.syntax import H264Syntax
from streamconceal.bitstream.model import Slice, to_annex_b
from streamconceal.libav.packets import create_padded_packet
from tests.support.streams import PROFILES, TICKS_PER_FRAME, encode_stream


def _delay_b_pictures(packets):
    """Return I0 P2 B1 P4 B3 P6 B5 P8 B7 as I0 P2 P4 B1 B3 P6 P8 B5 B7."""
    packets = list(packets)
    for index in range(len(packets) - 3):
        if packets[index].pts // TICKS_PER_FRAME % 4 == (packets[0].pts // TICKS_PER_FRAME + 1) % 4 and (
            packets[index + 1].pts == packets[index].pts + 3 * TICKS_PER_FRAME
            and not packets[index + 1].is_keyframe
        ):
            packets[index : index + 2] = packets[index + 1], packets[index]
    return packets


def _get_mmco_list(header):
    """Return MMCOs that keep the IDR picture as a long-term reference, beside two short-term ones."""
    if header.frame_num == 1:
        return (slices.MMCO_SET_MAX_LONG_TERM, 1), (slices.MMCO_SHORT_TO_LONG_TERM, 0, 0)
    return ()


def encode_long_term_stream(frame_count, size, *, delays_b_pictures):
    """Return a TS whose first P picture of each GOP has MMCO 4. Its pixels differ from the source's."""
    syntax, file, reference_count = H264Syntax(), io.BytesIO(), 0
    encoder, pix_fmt, options = PROFILES["h264"]
    params = options["x264-params"] + ":keyint=17:bframes=1:ref=3:weightp=0"
    with patch.dict(PROFILES, {"h264-one-b": (encoder, pix_fmt, options | {"x264-params": params})}):
        data = encode_stream("h264-one-b", frame_count, size)
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mpegts") as sink:
        video = sink.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for index, packet in enumerate(_delay_b_pictures(packets) if delays_b_pictures else packets):
            nal_units = set_max_num_reorder_frames(bytes(packet).split(b"\0\0\1")[1:], 2)
            for unit_index, nal_unit in enumerate(nal_units):
                if isinstance(coded_slice := syntax.parse_nal_unit(nal_unit), Slice):
                    header = coded_slice.header
                    header.frame_num = reference_count = 0 if header.is_idr else reference_count
                    reference_count += header.is_reference
                    update = SliceHeaderUpdate(
                        header.frame_num, mmco_list=None if header.is_idr else _get_mmco_list(header)
                    )
                    nal_units[unit_index] = rewrite_slice_header(
                        nal_unit, *syntax.parsed_parameter_sets, update
                    )
            output = create_padded_packet(b"\0" + to_annex_b(nal_units))
            output.pts, output.dts = (
                packet.pts + 3 * TICKS_PER_FRAME,
                packets[0].dts + (index + 1) * TICKS_PER_FRAME,
            )
            output.stream, output.time_base, output.is_keyframe = video, packet.time_base, packet.is_keyframe
            sink.mux(output)
    return file.getvalue()
