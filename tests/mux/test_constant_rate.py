"""Test that a repair adds no TR 101 290 error to a constant-bit-rate multiplex with few null packets."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.transport.ts.packetizer import read_pcrs
from tests.support.streams import (
    collect_decoder_errors,
    decode_frames,
    drop_packets,
    find_packet_indices,
    get_packets_by_picture,
    split_ts_packets,
)

FRAME_COUNT, VIDEO_BIT_RATE, MUX_BIT_RATE = 75, 800_000, 900_000


@cache
def encode_full_multiplex(encoder):
    """Encode noise, so that both the original and the re-encoded video use their entire bit rate."""
    file, rng = io.BytesIO(), np.random.default_rng(0)
    rates = dict.fromkeys(("b", "maxrate"), str(VIDEO_BIT_RATE)) | {"bufsize": str(VIDEO_BIT_RATE // 2)}
    mux_options = {"muxrate": str(MUX_BIT_RATE), "pcr_period": "35", "max_delay": "700000"}
    with av.open(file, "w", "mpegts", mux_options) as container:
        options = {"g": "12", "bf": "2", "threads": "1", **rates}
        stream = container.add_stream(
            encoder, 25, options | ({"preset": "veryfast"} if "264" in encoder else {})
        )
        stream.codec_context.width, stream.codec_context.height = 128, 96
        for index in range(FRAME_COUNT):
            frame = av.VideoFrame.from_ndarray(rng.integers(64, 192, (144, 128), np.uint8), "yuv420p")
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def measure_min_lead_seconds(data):
    """Return the shortest time from the last packet of a picture to its DTS."""
    indices, pcrs = read_pcrs(split_ts_packets(data))
    video_indices = find_packet_indices(data)
    video_indices = video_indices[split_ts_packets(data)[video_indices, 3] & 0x10 != 0]
    with av.open(io.BytesIO(data)) as container:
        starts, dts_values = np.array([(p.pos // 188, p.dts) for p in container.demux(video=0) if p.size]).T
    last_indices = video_indices[np.searchsorted(video_indices, starts[1:]) - 1]
    return (dts_values[:-1] / 90_000 - np.interp(last_indices, indices, pcrs) / 27e6).min()


@pytest.mark.parametrize("encoder", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("lost_count", [7, 120])
def test_pcrs_tables_and_pictures_stay_on_time(tmp_path, repair, encoder, lost_count):
    clean = encode_full_multiplex(encoder)
    groups = get_packets_by_picture(clean)
    lost_indices = [groups[picture][2] + index for picture in (15, 45) for index in range(lost_count)]
    report, output = repair(drop_packets(clean, lost_indices), ".ts")
    indices, pcrs = read_pcrs(split_ts_packets(output))
    assert report.spans
    assert 0 < np.diff(pcrs).min() <= np.diff(pcrs).max() <= 0.04 * 27e6
    assert np.abs(np.diff(pcrs) - np.diff(indices) * 188 * 8 * 27e6 / MUX_BIT_RATE).max() < 13  # 500 ns
    assert set(streamconceal.inspect(tmp_path / "out.ts").tr101290.values()) == {0}
    assert measure_min_lead_seconds(output) > 0
    assert (len(decode_frames(output)), collect_decoder_errors(output)) == (FRAME_COUNT, [])
