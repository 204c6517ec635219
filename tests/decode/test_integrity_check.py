"""Tests the integrity check: its chunks, its evidence of gaps, and its verification of slices."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import pytest

from streamconceal.bitstream.assembler import PictureAssembler, pair_fields
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.geometry import Geometry, compute_coding_order
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.decode.check import chunks
from streamconceal.decode.check.gap_evidence import mark_suspected_gaps
from streamconceal.decode.check.runner import check_video
from streamconceal.decode.check.slice_verifier import find_corrupt_slices
from streamconceal.decode.corruption_detector import find_corruption_start
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.libav.logs import capture_log
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import TsTrack, iter_fragments
from streamconceal.transport.ts.index import TsIndex
from streamconceal.transport.ts.pcr_gaps import mark_short_pcr_intervals
from tests.support.streams import (
    AUDIO_PID,
    TS_PACKET_SIZE,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    remux_stream,
    render_scene,
)

SIZE = (176, 144)
CODECS = {"h264": "h264", "hevc": "hevc", "mpeg2": "mpeg2video"}


@pytest.fixture
def read_fragments(tmp_path):
    def read(data, codec="h264"):
        (tmp_path / "in.ts").write_bytes(data)
        with (tmp_path / "in.ts").open("rb") as file:
            recording = RandomAccessInput(file, DeclaredLosses())
            index = TsIndex(recording, TS_PACKET_SIZE, lambda offset: None)
            track = TsTrack(recording, index, VIDEO_PID, codec, 1)
            return list(mark_short_pcr_intervals(iter_fragments(track, 0, None), index))

    return read


def assemble_frames(fragments):
    syntax = SYNTAXES[fragments[0].codec]()
    return syntax, list(pair_fields(PictureAssembler(syntax).iter_pictures(split_nal_units(fragments))))


@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "h264-refresh", "hevc", "mpeg2"])
def test_intact_video_has_no_corrupt_slice_at_any_chunk_boundary(read_fragments, monkeypatch, profile):
    monkeypatch.setattr(chunks, "_MAX_FRAMES", 17)
    fragments = read_fragments(encode_stream(profile, 48, SIZE), CODECS[profile.split("-")[0]])
    result = check_video(fragments, VIDEO_PID, CrashGuard(), lambda offset: None)
    assert len(result.frame_table.offsets) == 48
    assert (result.corrupt_slices.checksums, result.undecided_offsets) == ({}, [])


def test_log_is_disabled_after_a_capture():
    with capture_log() as records:
        av.logging.log(av.logging.PANIC, "test", "captured")
    with av.logging.Capture() as later_records:
        av.logging.log(av.logging.PANIC, "test", "dropped")
    assert ([text for _, _, text in records], later_records) == (["captured"], [])
    # PyAV compares the level in its callback, which another thread may still be running.
    assert av.logging.get_level() is not None


def test_chunks_check_each_frame_once(read_fragments, monkeypatch):
    syntax, frames = assemble_frames(read_fragments(encode_stream("h264-mbaff", 48, SIZE)))
    for max_frame_count in range(13, 50):
        monkeypatch.setattr(chunks, "_MAX_FRAMES", max_frame_count)
        split = chunks.iter_chunks(syntax, frames)
        assert [frame for chunk in split for frame in chunk.frames[chunk.warm_up_count :]] == frames


@pytest.mark.parametrize("profile", ["h264-sliced", "h264-cavlc", "hevc-sliced", "mpeg2"])
def test_verifier_finds_only_the_slice_that_lost_bytes(read_fragments, profile):
    syntax, frames = assemble_frames(
        read_fragments(encode_stream(profile, 8, SIZE), CODECS[profile.split("-")[0]])
    )
    rng, key_picture = random.Random(0), frames[0].pictures[0]

    def verify(picture, *, has_block_error):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(find_corrupt_slices, syntax, picture, has_block_error=has_block_error)
        return [coded_slice.first_block for coded_slice in future.result()]

    assert [verify(frame.pictures[0], has_block_error=False) for frame in frames] == [[]] * 8
    for _ in range(4):
        slices, index = list(key_picture.slices), rng.randrange(len(key_picture.slices))
        data, start = slices[index].data, rng.randrange(30, 60)
        slices[index] = replace(slices[index], data=data[:start] + data[start + len(data) // 2 :])
        assert verify(replace(key_picture, slices=slices), has_block_error=True) == [
            slices[index].first_block
        ]


def list_suspected_frames(fragments):
    frames = mark_suspected_gaps(assemble_frames(fragments)[1])
    return [index for index, frame in enumerate(frames) if frame.has_suspected_gap]


def drop_16_key_frame_packets(data):
    return drop_packets(data, get_packets_by_picture(data)[24][2:18])


def test_gap_in_another_pid_marks_the_concurrent_frames(read_fragments):
    clean = encode_stream("h264-p", 48, SIZE, audio="mp2")
    video_indices, audio_indices = get_packets_by_picture(clean)[24], find_packet_indices(clean, AUDIO_PID)
    audio_index = audio_indices[audio_indices > video_indices[-1]][0]
    assert 24 in list_suspected_frames(
        read_fragments(drop_packets(clean, [*video_indices[2:18], audio_index]))
    )
    # A gap in the video explains the other gap.
    assert list_suspected_frames(read_fragments(drop_packets(clean, [video_indices[2], audio_index]))) == []


@pytest.mark.parametrize("options", [{"muxrate": "1000000"}, {"omit_video_pes_length": "0"}])
def test_pcr_byte_count_or_pes_length_marks_the_frame_that_lost_16_packets(read_fragments, options):
    source = encode_stream("h264-p", 48, SIZE)
    assert list_suspected_frames(read_fragments(drop_16_key_frame_packets(source))) == []
    clean = remux_stream(source, "mpegts", options)
    assert list_suspected_frames(read_fragments(clean)) == []
    suspects = list_suspected_frames(read_fragments(drop_16_key_frame_packets(clean)))
    assert 24 in suspects and len(suspects) <= 3


def test_moving_region_long_before_a_decode_error_is_kept():
    previous, earlier = (render_scene(time)[..., 0].copy() for time in (1, 0))
    luma, rng = render_scene(2)[..., 0].copy(), np.random.default_rng(0)
    # Rows 3 to 11 change as a face would, and the decoder fails after the corrupt row 12.
    luma[48:192] = np.clip(luma[48:192] + rng.normal(0, 6, (144, 352)), 0, 255)
    luma[192:208] = rng.integers(0, 256, (16, 352))
    start = find_corruption_start(
        [luma, previous, earlier],
        8,
        compute_coding_order(Geometry(352, 288)),
        range(13 * 22),
        has_decode_error=True,
    )
    assert 10 * 22 <= start <= 12 * 22


@pytest.mark.parametrize("is_last", [False, True])
def test_verifier_finds_mpeg2_slice_that_fails_in_the_next_row(read_fragments, is_last):
    syntax, frames = assemble_frames(read_fragments(encode_stream("mpeg2", 8, SIZE), "mpeg2video"))
    picture = replace(frames[0].pictures[0], is_last=is_last)
    # The decoder reads these 2 bytes as a macroblock of row 3, which the next slice then overwrites.
    data = picture.slices[2].data.rstrip(b"\0") + b"\xff\xff"
    picture.slices[2] = replace(picture.slices[2], data=data)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(find_corrupt_slices, syntax, picture, has_block_error=True)
    assert [coded_slice.first_block for coded_slice in future.result()] == [picture.slices[2].first_block]


def test_key_frame_with_an_sps_that_the_decoder_rejects_is_corrupt(read_fragments):
    clean = encode_stream("hevc", 48, SIZE)
    sps_offset = clean.rindex(b"\0\0\1\x42\x01")
    # Only the decoder parses vui_num_units_in_tick. This bit error makes its emulation prevention byte data.
    tick_offset = clean.index(b"\x08\0\0\3\0\x08", sps_offset + 18)
    fragments = read_fragments(clean[: tick_offset + 2] + b"\x08" + clean[tick_offset + 3 :], "hevc")
    result = check_video(fragments, VIDEO_PID, CrashGuard(), lambda offset: None)
    assert list(result.corrupt_slices.checksums) == [
        result.frame_table.offsets[result.frame_table.is_key_frame.rindex(1)]
    ]
