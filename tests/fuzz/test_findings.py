"""Regression tests for the findings of the fuzzers and the campaign, and smoke tests for both."""

import importlib
import re
from itertools import chain, product
from pathlib import Path

import dpkt
import pytest

import streamconceal
from streamconceal.bitstream.assembler import PictureAssembler
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import to_annex_b
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.transport.model import Fragment
from streamconceal.transport.ts.demuxer import Demuxer
from tests.support.captures import build_capture
from tests.support.containers import build_container
from tests.support.field_pictures import encode_mpeg2_fields
from tests.support.sidecar_harness import convert_to_rtp
from tests.support.streams import (
    TICKS_PER_FRAME,
    TS_PACKET_SIZE,
    VIDEO_PID,
    compare_frames,
    decode_frames,
    encode_stream,
    get_packets_by_picture,
    split_ts_packets,
)

FRAME_SIZE = (96, 96)


@pytest.fixture
def import_fuzz_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"fuzz.{name}")


def assemble_pictures(codec, units):
    return list(
        PictureAssembler(SYNTAXES[codec]()).iter_pictures(
            split_nal_units([Fragment(0, codec, to_annex_b(units), 0)])
        )
    )


def test_fuzz_targets_accept_their_seeds(import_fuzz_module):
    for name in import_fuzz_module("targets").TARGET_NAMES:
        target = import_fuzz_module(f"targets.{name}")
        seeds = list(target.generate_seeds())
        assert seeds
        for seed in seeds:
            target.check(seed)


def test_first_campaign_seeds_have_no_fault(import_fuzz_module):
    outcomes = import_fuzz_module("campaign").run_campaign(range(20))
    assert outcomes["repaired"] > 10
    assert not outcomes["fault"]


@pytest.mark.parametrize(
    ("output_frames", "output_audio", "cause"),
    [
        ([1, 2, 4], "abc", "intact frames"),
        ([1, 2, 9, 4], "abc", "intact frames"),
        ([1, 2, 3, 4], "ac", "audio"),
    ],
)
def test_oracle_rejects_unreported_loss_of_intact_frames(
    import_fuzz_module, output_frames, output_audio, cause
):
    oracle = import_fuzz_module("oracle")
    clean = oracle.DecodedFile([1, 2, 3, 4], {"a": 0.0, "b": 0.1, "c": 0.2})
    output = oracle.DecodedFile(output_frames, {name: clean.audio_times[name] for name in output_audio})
    with pytest.raises(AssertionError, match=cause):
        oracle.compare_files(clean, clean, output, streamconceal.Report(pictures=len(output_frames)))


def test_slice_below_last_field_row_is_dropped():
    sequence, (field, *_) = encode_mpeg2_fields(1)
    (picture,) = assemble_pictures("mpeg2video", [*sequence, *field, b"\x0c" + field[-1][1:]])
    assert picture.slice_ends == [22 * row for row in range(1, 10)]


@pytest.mark.parametrize("chunk_size", [TS_PACKET_SIZE, 1 << 20])
def test_corrupt_pes_header_loses_no_payload(chunk_size):
    def demux_video(data):
        demuxer = Demuxer(TS_PACKET_SIZE, 1, (VIDEO_PID, "h264"))
        events = chain(
            *(
                list(demuxer.feed(data[offset : offset + chunk_size]))
                for offset in range(0, len(data), chunk_size)
            )
        )
        return b"".join(fragment.data for fragment in (*events, *demuxer.finish()))

    clean = encode_stream("h264-p", 72, FRAME_SIZE)
    offset = clean.index(b"\0\0\1\xe0", get_packets_by_picture(clean)[24][0] * TS_PACKET_SIZE)
    corrupt_payload = demux_video(clean[:offset] + b"\1" + clean[offset + 1 :])
    assert len(corrupt_payload) == len(demux_video(clean)) + clean[offset + 8]


def make_rtp_video():
    clean = encode_stream("h264", 72, FRAME_SIZE)
    return clean, list(chain.from_iterable(convert_to_rtp(clean)))


def test_capture_with_reordered_first_packet_decodes_exactly(repair):
    clean, packets = make_rtp_video()
    packets.insert(3, packets.pop(0))
    assert compare_frames(decode_frames(repair(build_capture(packets), ".y4m")[1]), decode_frames(clean))


@pytest.mark.parametrize("writer", [dpkt.pcap.Writer, dpkt.pcapng.Writer])
def test_capture_with_corrupt_record_reports_truncation(repair, writer):
    _, packets = make_rtp_video()
    intact_capture, offset = (
        build_capture(packets, writer),
        len(build_capture(packets[: len(packets) // 2], writer)),
    )
    report, _ = repair(intact_capture[: offset + 4] + b"\xff" * 12 + intact_capture[offset + 16 :], ".y4m")
    assert 24 < report.pictures < 48
    assert any("later records were ignored" in note for note in report.notes)


def test_orphan_slices_are_not_decoded_at_smaller_picture_size(repair):
    large_stream, small_stream = (
        encode_stream("mpeg2", 24, size, raw=True) for size in ((96, 192), FRAME_SIZE)
    )
    # Drop the headers of the last P picture, and the I picture of the next sequence.
    last_offset = large_stream.rindex(
        b"\0\0\1\0", 0, large_stream.rindex(b"\0\0\1\0", 0, large_stream.rindex(b"\0\0\1\0"))
    )
    stream_without_header = (
        large_stream[:last_offset]
        + large_stream[
            large_stream.index(b"\0\0\1\1", last_offset) : large_stream.index(b"\0\0\1\0", last_offset + 1)
        ]
    )
    first_offset = small_stream.index(b"\0\0\1\0")
    report, _ = repair(
        stream_without_header
        + small_stream[:first_offset]
        + small_stream[small_stream.index(b"\0\0\1\0", first_offset + 1) :],
        ".y4m",
    )
    assert report.pictures >= 44


def make_ts_packet(continuity_counter, payload, *, payload_unit_start=False):
    padding = TS_PACKET_SIZE - 5 - len(payload)
    header = bytes(
        [
            0x47,
            0x40 * payload_unit_start | VIDEO_PID >> 8,
            VIDEO_PID & 0xFF,
            0x30 | continuity_counter,
            padding,
        ]
    )
    return header + b"\0".ljust(padding, b"\xff") + payload


PES_HEADER = b"\0\0\1\xe0\0\0\x80\0\0"
TRAILING_PACKETS = [make_ts_packet(continuity_counter, b"tail") for continuity_counter in range(4, 8)]


@pytest.mark.parametrize(
    "middle_packets",
    [
        [make_ts_packet(2, b"", payload_unit_start=True), make_ts_packet(3, PES_HEADER + b"late")],
        [make_ts_packet(2, b"two"), b"\0junk", make_ts_packet(3, b"three")],
    ],
    ids=["PES packet starts with empty payload", "invalid bytes start with zero"],
)
def test_demuxer_output_does_not_depend_on_chunk_size(import_fuzz_module, middle_packets):
    data = b"".join(
        [
            make_ts_packet(0, PES_HEADER + b"zero", payload_unit_start=True),
            make_ts_packet(1, b"one"),
            *middle_packets,
            *TRAILING_PACKETS,
        ]
    )
    demux_in_chunks = import_fuzz_module("targets.ts").demux_in_chunks
    for chunk_size in range(1, len(data)):
        assert demux_in_chunks(data, chunk_size) == demux_in_chunks(data, len(data)), chunk_size


@pytest.mark.parametrize("byte_offset", [22, 23, 25, 26])
def test_corrupt_initial_parameter_sets_are_not_used_for_output(repair, byte_offset):
    data = bytearray(encode_stream("hevc-closed", 40, FRAME_SIZE, raw=True))
    data[data.index(b"\0\0\1\x42") + byte_offset] ^= 1
    assert compare_frames(
        decode_frames(repair(data, ".mkv")[1])[-16:],
        decode_frames(encode_stream("hevc-closed", 40, FRAME_SIZE))[-16:],
    )


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_corrupt_adts_header_does_not_fail_repair(repair, suffix):
    clean = encode_stream("h264", 24, FRAME_SIZE, audio="aac")
    header_offset = clean.index(b"\xff\xf1\x4c\x80", len(clean) // 2)
    for offset, bit in product(range(1, 7), (1, 4, 32)):
        data = bytearray(clean)
        data[header_offset + offset] ^= bit
        assert repair(data, f"{offset}-{bit}{suffix}")[0].pictures == 24


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_bit_error_in_pts_does_not_shift_timestamps(tmp_path, profile):
    clean = encode_stream(profile, 40, FRAME_SIZE)
    start = next(
        group[0]
        for group in get_packets_by_picture(clean)[15:]
        if b"\xc0\x0a\x31" in split_ts_packets(clean)[group[0]].tobytes()
    )
    data = bytearray(clean)
    data[data.index(b"\xc0\x0a\x31", start * TS_PACKET_SIZE) + 3] ^= 1
    (tmp_path / "in").write_bytes(data)
    pts_values = [frame.pts for frame in streamconceal.frames(tmp_path / "in")]
    assert pts_values == list(range(pts_values[0], pts_values[0] + 40 * TICKS_PER_FRAME, TICKS_PER_FRAME))


def test_campaign_regression_seeds_have_no_fault(import_fuzz_module):
    seeds = [103, 135, 384, 415, 473, 493, 527, 1028, 1213, 1455, 1476, 2399, 2983, 3498, 5007, 11973, 12348]
    assert "fault" not in import_fuzz_module("campaign").run_campaign(seeds)


def test_campaign_seeds_with_hidden_damage_are_reported(import_fuzz_module):
    seeds = {
        536: "false MPEG audio header in corrupt samples",
        1147: "frames that arrive after their display position",
        1476: "frame whose reference is rebuilt from orphan slices",
        2205: "slices repeated inside their picture",
        2316: "orphan slices that overwrite a corrupt slice",
        2608: "corrupt PES header",
        2729: "corrupt audio data without missing time",
        3016: "orphan slices after the last picture",
        3174: "audio lost at the start of a track",
        3778: "loss of sync after the first packet of a PES packet",
        4136: "incomplete picture followed by orphan slices",
        4708: "corrupt PES header",
        4818: "corrupt frames that the decoder rejects",
        4903: "audio frames that are valid at two offsets",
        5202: "empty MPEG-2 slice",
        5596: "more packets between two PCRs than the constant rate allows",
        5794: "MP4 samples that also match after their sequence header",
    }
    outcomes = import_fuzz_module("campaign").run_campaign(list(seeds), mode="live")
    assert outcomes["that FFmpeg detects, reported"] == len(seeds)


@pytest.mark.parametrize("has_sequence_header", [False, True])
def test_remainder_of_lost_mpeg2_frame_is_not_copied_with_the_previous_frame(repair, has_sequence_header):
    clean = encode_stream("mpeg2-intra", 8, FRAME_SIZE, raw=True)
    frame_offset = [match.start() for match in re.finditer(b"\0\0\1\xb3", clean)][4]
    gap_start = clean.index(b"\0\0\1\xb5", frame_offset) if has_sequence_header else frame_offset
    gap_end = clean.index(b"\0\0\1\x04", frame_offset)
    output = repair(clean[:gap_start] + clean[gap_end:], ".mkv")[1]
    assert clean[frame_offset - 100 : frame_offset] in output
    assert clean[gap_end : gap_end + 100] not in output


def test_mpeg2_sequence_header_without_extension_does_not_change_decoded_frames(tmp_path):
    clean = encode_stream("mpeg2-422i", 24, FRAME_SIZE, raw=True)
    extension_offset = clean.index(b"\0\0\1\xb5", clean.rindex(b"\0\0\1\xb3"))
    (tmp_path / "clean").write_bytes(clean)
    (tmp_path / "in").write_bytes(
        clean[:extension_offset] + clean[clean.index(b"\0\0\1\xb8", extension_offset) :]
    )
    for name in ("clean", "in"):
        streamconceal.repair(tmp_path / name, tmp_path / f"{name}.y4m", mode="live")
    assert (tmp_path / "in.y4m").read_bytes() == (tmp_path / "clean.y4m").read_bytes()


def test_corrupt_default_sample_size_costs_only_its_fragment(repair):
    data = bytearray(build_container("mp4-fragments", "h264-intra", None, frame_count=6, size=FRAME_SIZE))
    # default_sample_size follows the flags, track_ID, base_data_offset and default_sample_duration.
    data[[match.end() for match in re.finditer(b"tfhd", data)][3] + 20] = 0xF5
    report, output = repair(data, ".mp4")
    assert report.is_damaged
    assert len(decode_frames(output)) == 6


def test_oversized_default_sample_size_of_a_track_is_rejected(repair):
    data = bytearray(build_container("mp4-fragments", "h264-intra", None, frame_count=2, size=FRAME_SIZE))
    # Without its default-sample-size-present flag, the fragment uses the default in trex.
    data[data.rindex(b"tfhd") + 7] &= ~0x10
    data[data.index(b"trex") + 20] = 0x3D
    with pytest.raises(streamconceal.InputError, match="a sample that is larger than the file"):
        repair(data, ".mp4")
