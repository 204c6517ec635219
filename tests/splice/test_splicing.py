"""Test that only damaged spans are re-encoded, and that the splice points are seamless."""

import io

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.bitstream import sei
from streamconceal.bitstream.model import to_annex_b
from streamconceal.decode.pipeline import Pipeline
from tests.support.streams import (
    PROFILES,
    REAL_CAPTURES_DIRECTORY,
    collect_decoder_errors,
    compare_frames,
    compute_psnr,
    copy_planes,
    decode_frames,
    drop_bursts,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    iter_ffmpeg_frames,
    needs_real_captures,
    remux_stream,
)

FRAME_SIZE = (176, 144)


def list_reencoded_indices(report):
    return [index for span in report.spans for index in range(span.first_frame, span.last_frame + 1)]


def assert_seamless(tmp_path, report, output, clean):
    expected, frames, reencoded_indices = (
        decode_frames(clean),
        decode_frames(output),
        list_reencoded_indices(report),
    )
    concealed = [frame.planes for frame in streamconceal.frames(tmp_path / "in")]
    assert len(frames) == len(expected) == report.pictures
    assert [
        index
        for index, frame in enumerate(frames)
        if index not in reencoded_indices and not compare_frames([frame], [expected[index]])
    ] == []
    span_output, span_concealed, span_expected = (
        [sequence[index] for index in reencoded_indices] for sequence in (frames, concealed, expected)
    )
    assert compute_psnr(span_output, span_concealed) > 42
    assert (
        compute_psnr(span_output, span_expected) > min(compute_psnr(span_concealed, span_expected), 35) - 0.5
    )
    assert collect_decoder_errors(output) == []
    (tmp_path / "again").write_bytes(output)
    assert not streamconceal.inspect(tmp_path / "again", thorough=True).is_damaged


def test_intact_stream_is_copied_byte_for_byte(repair):
    clean = encode_stream("h264-mbaff", audio="ac3")[1000:-5000]
    report, output = repair(clean, ".ts")
    assert output == clean
    assert (report.spans, report.synthesised_frames) == ([], [])


def test_span_is_decoded_four_frames_past_closing_key_frame(repair, monkeypatch):
    options = {"preset": "faster", "x264-params": "keyint=40:scenecut=0:bframes=16:b-adapt=0"}
    monkeypatch.setitem(PROFILES, "h264-deep", ("libx264", "yuv420p", options))
    clean, pts_by_pass, frames = encode_stream("h264-deep", 120, FRAME_SIZE), [], Pipeline.iter_frames

    def record_frames(self, *arguments):
        pts_by_pass.append([])
        for frame in frames(self, *arguments):
            pts_by_pass[-1].append(frame.pts)
            yield frame

    monkeypatch.setattr(Pipeline, "iter_frames", record_frames)
    report, _ = repair(drop_packets(clean, get_packets_by_picture(clean)[57][2:3]), ".ts")
    assert report.spans[0].last_frame == 79
    assert {report.origin + 3600 * index for index in range(80, 85)} <= set(pts_by_pass[-1])


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("seed", [1, 2])
def test_burst_loss_is_spliced_with_original_timestamps(tmp_path, repair, profile, seed):
    clean = encode_stream(profile, 120, FRAME_SIZE)
    report, output = repair(drop_bursts(clean, seed, 2), ".ts")
    assert_seamless(tmp_path, report, output, clean)
    with av.open(io.BytesIO(clean)) as before, av.open(io.BytesIO(output)) as after:
        assert [f.pts for f in before.decode(video=0)] == [f.pts for f in after.decode(video=0)]


@pytest.mark.parametrize("profile", ["h264", "h264-mbaff", "h264-open-cavlc", "hevc", "mpeg2"])
@pytest.mark.parametrize("index", [37, 46, 48, 49])
def test_span_ends_at_next_key_frame(tmp_path, repair, profile, index):
    """The values of `index` include leading pictures, a key frame and its first trailing picture."""
    clean = encode_stream(profile, 120, FRAME_SIZE)
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[index]), ".ts")
    (span,) = report.spans
    key_index = next(
        frame_index
        for frame_index, frame in enumerate(iter_ffmpeg_frames(clean))
        if frame_index > index and frame.key_frame
    )
    assert index - 12 <= span.first_frame <= index
    assert (span.last_frame + 1, span.extended) == (key_index, False)
    assert_seamless(tmp_path, report, output, clean)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("profile", ["h264-mbaff", "hevc", "mpeg2"])
def test_splice_into_other_container_is_seamless(tmp_path, repair, profile, suffix):
    clean = encode_stream(profile, 120, FRAME_SIZE, audio="ac3")
    report, output = repair(drop_bursts(clean, 1, 2), suffix)
    assert_seamless(tmp_path, report, output, clean)
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.audio[0].metadata["language"] == "fin"


@pytest.mark.parametrize("profile", ["h264-mbaff", "hevc", "mpeg2"])
def test_undecodable_start_is_trimmed_for_other_containers(repair, profile):
    clean = encode_stream(profile, 120, FRAME_SIZE)
    truncated = clean[get_packets_by_picture(clean)[5][0] * 188 :]
    report, output = repair(truncated, ".mkv")
    assert report.spans == []
    assert compare_frames(decode_frames(output), decode_frames(truncated))
    assert collect_decoder_errors(output) == []


def test_gap_in_headers_is_reencoded(tmp_path, repair):
    clean = encode_stream("hevc", 120, FRAME_SIZE)
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[48][3:5]), ".ts")
    assert (report.damage, len(report.spans)) == ([], 1)
    assert collect_decoder_errors(output) == []
    assert compute_psnr(decode_frames(output), decode_frames(clean)) > 45


def test_intra_refresh_span_is_reported_as_extended(repair):
    clean = encode_stream("h264-refresh", 120, FRAME_SIZE)
    report, _ = repair(drop_packets(clean, get_packets_by_picture(clean)[70]), ".ts")
    assert [(span.last_frame, span.extended) for span in report.spans] == [(119, True)]


@pytest.mark.parametrize("profile", ["h264-mbaff", "h264-bff", "h264-422-10", "hevc-422-10", "mpeg2-422i"])
def test_spans_keep_the_source_format(repair, profile):
    def read_formats(data):
        with av.open(io.BytesIO(data)) as container:
            frames = list(container.decode(video=0))
            return {(frame.format.name, frame.interlaced_frame, frame.color_range) for frame in frames}

    clean = encode_stream(profile, 120, FRAME_SIZE)
    _, output = repair(drop_packets(clean, get_packets_by_picture(clean)[30]), ".ts")
    assert read_formats(output) == read_formats(clean)


def add_sei_messages(data, prefix):
    """Add a caption with the frame number to each frame, and mastering display metadata to each key frame."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mpegts") as sink:
        stream = sink.add_stream_from_template(source.streams[0])
        for packet in (item for item in source.demux() if item.size):
            caption = b"GA94\x03\x41\xff\xfc" + bytes([128 + packet.pts // 3600 % 128, 0x80]) + b"\xff"
            nal_units = bytes(packet).split(b"\0\0\1")[1:]
            if prefix is None:
                insert_index, added = (
                    next(index for index, nal_unit in enumerate(nal_units) if nal_unit[0] == 1),
                    [b"\xb2" + caption],
                )
            else:
                messages = [
                    (4, sei.ATSC_PREFIX + caption),
                    *[(137, bytes(range(1, 25)))] * packet.is_keyframe,
                ]
                insert_index, added = (
                    len(nal_units) - 1,
                    [prefix + sei.serialize_messages([item]) for item in messages],
                )
            new_packet = av.Packet(
                b"\0" + to_annex_b([*nal_units[:insert_index], *added, *nal_units[insert_index:]])
            )
            new_packet.pts, new_packet.dts, new_packet.time_base, new_packet.is_keyframe = (
                packet.pts,
                packet.dts,
                packet.time_base,
                packet.is_keyframe,
            )
            new_packet.stream = stream
            sink.mux(new_packet)
    return file.getvalue()


def read_side_data(data):
    type_names = ("A53_CC", "MASTERING_DISPLAY_METADATA")
    return [
        {
            data_type.name: bytes(value)
            for data_type, value in frame.side_data.items()
            if data_type.name in type_names
        }
        for frame in iter_ffmpeg_frames(data)
    ]


@pytest.mark.parametrize(
    ("profile", "prefix"), [("h264-mbaff", b"\x06"), ("hevc", b"\x4e\x01"), ("mpeg2", None)]
)
def test_span_preserves_captions_and_hdr_metadata(repair, profile, prefix):
    clean = add_sei_messages(encode_stream(profile, 120, FRAME_SIZE), prefix)
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[48][-5:-3]), ".ts")
    assert len(list_reencoded_indices(report)) > 10
    assert "A53_CC" in read_side_data(clean)[50]
    assert [side_data.get("A53_CC") for side_data in read_side_data(output)] == [
        side_data.get("A53_CC") for side_data in read_side_data(clean)
    ]
    assert read_side_data(output)[48] == read_side_data(clean)[48]


@pytest.mark.parametrize("suffix", [".ts", ".mkv"])
@pytest.mark.parametrize(("codec", "name"), [("hevc", "hevc"), ("mpeg2", "mpeg2video")])
def test_codec_option_reencodes_all_frames_with_captions(repair, suffix, codec, name):
    clean = add_sei_messages(encode_stream("h264", 30, FRAME_SIZE), b"\x06")
    report, output = repair(clean, suffix, codec=codec, quality=8)
    with av.open(io.BytesIO(output)) as container:
        assert container.streams.video[0].codec_context.name == name
    assert list_reencoded_indices(report) == list(range(30))
    assert compute_psnr(decode_frames(output), decode_frames(clean)) > 36
    assert [side_data["A53_CC"] for side_data in read_side_data(output)] == [
        side_data["A53_CC"] for side_data in read_side_data(clean)
    ]


@pytest.mark.parametrize("profile", ["h264", "hevc-422-10"])
def test_lossless_equals_the_raw_result(repair, profile):
    damaged = drop_bursts(encode_stream(profile, 120, FRAME_SIZE), 1, 2)
    assert compare_frames(
        decode_frames(repair(damaged, ".mkv", lossless=True)[1]), decode_frames(repair(damaged, ".y4m")[1])
    )


def test_denoise_option_raises_psnr(repair):
    expected, noise = decode_frames(encode_stream("h264", 3, FRAME_SIZE)), np.random.default_rng(0)
    file = io.BytesIO()
    with av.open(file, "w", "mpegts") as container:
        video = container.add_stream("libx264", 25, {"qp": "0"})
        video.cctx.width, video.cctx.height = FRAME_SIZE
        for luma, *chroma in expected:
            noisy = np.where(
                noise.random(luma.shape) < 0.05, noise.integers(0, 256, luma.shape, np.uint8), luma
            )
            packed = np.concatenate([plane.ravel() for plane in (noisy, *chroma)]).reshape(-1, FRAME_SIZE[0])
            container.mux(video.encode(av.VideoFrame.from_ndarray(packed, "yuv420p")))
        container.mux(video.encode(None))
    _, output = repair(file.getvalue(), ".ts", denoise=True)
    assert (
        compute_psnr(decode_frames(output), expected)
        > compute_psnr(decode_frames(file.getvalue()), expected) + 8
    )


def test_resolution_change_is_kept_in_ts_and_converted_in_y4m(tmp_path, repair):
    first, second = encode_stream("h264", 48, FRAME_SIZE), encode_stream("h264", 48)
    damaged = drop_packets(first, get_packets_by_picture(first)[40]) + drop_packets(
        second, get_packets_by_picture(second)[0][30:33]
    )
    _, output = repair(damaged, ".ts")
    assert [frame[0].shape[::-1] for frame in decode_frames(output)] == [FRAME_SIZE] * 48 + [(352, 288)] * 48
    report, raw = repair(damaged, ".y4m")
    assert {frame[0].shape[::-1] for frame in decode_frames(raw)} == {FRAME_SIZE}
    assert any("format changes" in note for note in report.notes)


def test_timestamp_wrap_inside_span_is_preserved(tmp_path, repair):
    clean = remux_stream(
        encode_stream("h264", 120, FRAME_SIZE), "mpegts", {"output_ts_offset": str(2**33 / 90000 - 2.6)}
    )
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[55]), ".ts")
    assert_seamless(tmp_path, report, output, clean)
    assert [frame.pts for frame in iter_ffmpeg_frames(output)] == [
        frame.pts for frame in iter_ffmpeg_frames(clean)
    ]


@pytest.mark.parametrize("profile", ["h264-mbaff", "hevc", "mpeg2"])
def test_header_scan_and_thorough_scan_find_same_lost_frames(tmp_path, profile):
    (tmp_path / "in").write_bytes(drop_bursts(encode_stream(profile, 400, (96, 96)), 3))
    quick, thorough = (
        streamconceal.inspect(tmp_path / "in", thorough=is_thorough) for is_thorough in (False, True)
    )
    assert quick.pictures == thorough.pictures == 400
    assert quick.synthesised_frames == thorough.synthesised_frames != []


@needs_real_captures
@pytest.mark.parametrize(
    ("name", "suffix"),
    [("dvb_2programs_h264_1080i.ts", ".ts"), ("dvb_mpeg2_576i.ts", ".ts"), ("h264_cea608.ts", ".mp4")],
)
def test_broadcast_with_simulated_loss_changes_only_inside_spans(repair, name, suffix):
    clean = (REAL_CAPTURES_DIRECTORY / name).read_bytes()
    offset = len(clean) // 1316 * 6 // 10 * 1316
    report, output = repair(clean[:offset] + clean[offset + 5 * 1316 :], suffix)
    frames, reencoded_indices = list(iter_ffmpeg_frames(output)), list_reencoded_indices(report)
    assert 0 < len(reencoded_indices) < len(frames)
    for index, (frame, expected_frame) in enumerate(zip(frames, iter_ffmpeg_frames(clean), strict=True)):
        assert index in reencoded_indices or compare_frames(
            [copy_planes(frame)], [copy_planes(expected_frame)]
        )
    assert set(collect_decoder_errors(output)) <= set(collect_decoder_errors(clean))
    with (
        av.open(io.BytesIO(output)) as after,
        av.open(REAL_CAPTURES_DIRECTORY / name) as before,
    ):
        assert len(after.streams) == len(before.streams)


@needs_real_captures
@pytest.mark.parametrize("suffix", [".ts", ".mp4"])
def test_damaged_capture_decodes_without_errors_after_repair(repair, suffix):
    _, output = repair((REAL_CAPTURES_DIRECTORY / "lossy_dvb_franceinfo_h264_576i.ts").read_bytes(), suffix)
    assert collect_decoder_errors(output) == []


def test_timestamp_discontinuity_inside_span_is_preserved(tmp_path, repair):
    part = encode_stream("h264-p", 40, FRAME_SIZE)
    later = remux_stream(part, "mpegts", {"output_ts_offset": "5000"})
    _, output = repair(
        drop_packets(part, get_packets_by_picture(part)[30])
        + drop_packets(later, get_packets_by_picture(later)[0][10:12]),
        ".ts",
    )
    assert [frame.pts for frame in iter_ffmpeg_frames(output)] == [
        frame.pts for frame in iter_ffmpeg_frames(part + later)
    ]
    assert compute_psnr(decode_frames(output)[:40], decode_frames(part)) > 35


def test_video_pid_change_is_repaired_on_both_pids(tmp_path, repair):
    clean = encode_stream("h264-p", 72, FRAME_SIZE)
    remapped = remux_stream(
        clean, "mpegts", {"mpegts_start_pid": "0x300", "tables_version": "1", "output_ts_offset": "2.88"}
    )
    report, _ = repair(
        drop_packets(clean, get_packets_by_picture(clean)[30])
        + drop_packets(remapped, find_packet_indices(remapped, 0x300)[100:101]),
        ".ts",
    )
    assert (report.pictures, len(report.spans), report.others) == (144, 2, [])
    assert not streamconceal.inspect(tmp_path / "out.ts", thorough=True).is_damaged


@needs_real_captures
@pytest.mark.parametrize("name", ["h264_missing_dts.ts", "avchd_192byte_1080i.MTS", "dvb_mpeg2_576i.ts"])
def test_intact_broadcast_is_remuxed_to_matroska_unchanged(repair, name):
    clean = (REAL_CAPTURES_DIRECTORY / name).read_bytes()
    report, output = repair(clean, ".mkv")
    assert compare_frames(decode_frames(output), decode_frames(clean))
    with av.open(io.BytesIO(output)) as container:
        assert sum(packet.size > 0 for packet in container.demux(video=0)) == report.pictures
        assert len(container.streams.subtitles) == (name != "h264_missing_dts.ts")


def test_restored_packet_order_is_kept_when_spans_are_written(repair):
    clean = encode_stream("h264-p", 72, FRAME_SIZE)
    damaged = drop_packets(clean, get_packets_by_picture(clean)[60])
    offset = 188 * int(get_packets_by_picture(clean)[24][7])
    swapped = (
        damaged[:offset]
        + damaged[offset + 1316 : offset + 2632]
        + damaged[offset : offset + 1316]
        + damaged[offset + 2632 :]
    )
    report, output = repair(swapped, ".ts")
    assert [span.first_frame for span in report.spans] > [47]
    assert compare_frames(decode_frames(output), decode_frames(repair(damaged, ".ts")[1]))
