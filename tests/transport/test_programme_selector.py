"""Tests for programme selection on synthetic transport streams."""

import numpy as np
import pytest

from streamconceal import InputError
from streamconceal.transport.model import NULL_PACKET, TS_PACKET_SIZE
from streamconceal.transport.ts.packetizer import (
    VIDEO_STREAM_ID,
    build_pes_packet,
    build_section,
    encode_pid,
    packetize_pes,
    packetize_section,
)
from streamconceal.transport.ts.programme_selector import ProgrammeSelector

H264, HEVC, VC1, AAC = 0x1B, 0x24, 0xEA, 0x0F
H264_SPS_PREFIX = b"\0\0\1\x67\x42"
PADDING = NULL_PACKET * 12


def build_psi(*stream_types):
    """Return a PAT and PMTs in which programme N, counted from 1, has one stream on PID 0x100 + N."""
    pat_body, pmts = b"", b""
    for number, stream_type in enumerate(stream_types, 1):
        pat_body += number.to_bytes(2) + encode_pid(0x1000 + number)
        pid_fields = encode_pid(0x100 + number) + b"\xf0\0"
        pmt = build_section(2, number, 0, pid_fields + bytes([stream_type]) + pid_fields)
        pmts += packetize_section(0x1000 + number, pmt).tobytes()
    return packetize_section(0, build_section(0, 1, 0, pat_body)).tobytes() + pmts


def build_video(pid, *, is_scrambled=False):
    packets = packetize_pes(pid, build_pes_packet(VIDEO_STREAM_ID, H264_SPS_PREFIX, 0))
    packets[:, 3] |= 0x80 if is_scrambled else 0
    return packets.tobytes()


def create_selector(programme_number=None, max_bytes=1 << 20, **options):
    return ProgrammeSelector(programme_number, max_bytes=max_bytes, **options)


@pytest.mark.parametrize(
    ("programme_number", "video", "expected"),
    [
        pytest.param(None, build_video(0x102) + build_video(0x101), (1, 0x101, "h264"), id="PMT order"),
        pytest.param(2, build_video(0x101) + build_video(0x102), (2, 0x102, "hevc"), id="requested"),
        pytest.param(None, build_video(0x102), (2, 0x102, "hevc"), id="first has no packets"),
        pytest.param(
            None,
            build_video(0x101, is_scrambled=True) + build_video(0x102),
            (2, 0x102, "hevc"),
            id="first is scrambled",
        ),
    ],
)
def test_first_matching_programme_with_clear_video_is_selected(programme_number, video, expected):
    programme, pid, codec = create_selector(programme_number).feed(build_psi(H264, HEVC) + video + PADDING)
    assert (programme.number, pid, codec) == expected


@pytest.mark.parametrize("stride", [188, 192, 204])
@pytest.mark.parametrize("chunk_size", [100, 1316])
def test_stride_is_detected_and_all_fed_bytes_are_buffered(stride, chunk_size):
    packets = np.frombuffer(build_psi(H264) + build_video(0x101) + 2 * PADDING, np.uint8)
    data = np.pad(packets.reshape(-1, TS_PACKET_SIZE), ((0, 0), (0, stride - TS_PACKET_SIZE))).tobytes()
    selector, selection, offset = create_selector(), None, 0
    while selection is None and offset < len(data):
        selection = selector.feed(data[offset : offset + chunk_size])
        offset += chunk_size
    assert (selection.pid, selector.stride, selector.buffer) == (0x101, stride, data[:offset])


def test_stream_without_psi_is_selected_at_byte_limit():
    data = build_video(0x200) + PADDING
    selector = create_selector(max_bytes=len(data) + TS_PACKET_SIZE)
    assert selector.feed(data) is None
    assert selector.feed(NULL_PACKET) == (None, 0x200, "h264")


def test_stream_without_psi_is_selected_after_timeout():
    selector = create_selector(timeout=3.0)
    assert selector.feed(build_video(0x200) + PADDING, 0.0) is None
    assert selector.feed(NULL_PACKET, 3.0) is None
    assert selector.feed(NULL_PACKET, 3.1) == (None, 0x200, "h264")


def test_finish_parses_last_packet():
    selector = create_selector(stride=TS_PACKET_SIZE)
    assert selector.feed(build_psi(H264) + NULL_PACKET + build_video(0x101)) is None
    assert selector.finish().pid == 0x101


@pytest.mark.parametrize(
    ("programme_number", "data", "message"),
    [
        (None, b"text" * 999, "not MPEG-TS"),
        (3, build_psi(H264, HEVC) + PADDING, "no programme 3; the stream has: 1, 2"),
        (None, build_psi(H264) + build_video(0x101, is_scrambled=True) + PADDING, "scrambled"),
        (None, build_psi(VC1) + PADDING, "VC-1 video is not supported"),
        (None, build_psi(H264) + PADDING, "carries none of its packets"),
        (None, build_psi(AAC) + PADDING, "contains no H.264"),
    ],
    ids=["not TS", "unknown programme", "scrambled", "unsupported codec", "no packets", "audio only"],
)
def test_failed_selection_names_cause(programme_number, data, message):
    selector = create_selector(programme_number)
    assert selector.feed(data) is None
    with pytest.raises(InputError, match=message):
        selector.finish()
