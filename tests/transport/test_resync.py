"""Test that damage to an MP4 or Matroska file costs only the samples that it hits."""

import io
import random
import re
import struct
from collections import defaultdict
from contextlib import suppress

import av
import pytest

import streamconceal
from streamconceal import InputError
from streamconceal.transport.mp4_boxes import ByteSource
from streamconceal.transport.mp4_tree import BoxNode, read_movie_box
from streamconceal.transport.resync import ebml
from tests.support.containers import (
    FRAME_COUNT,
    FRAME_SIZE,
    LAYOUTS,
    build_container,
    read_samples,
    remove_bytes,
    repeat_bytes,
    truncate_bytes,
    zero_bytes,
)
from tests.support.streams import (
    TICKS_PER_FRAME,
    collect_decoder_errors,
    compare_frames,
    decode_audio,
    decode_frames,
    encode_stream,
    remux_stream,
)

DATAGRAM_SIZE = 1316
MAX_BLOCK_HEADER_SIZE = 12
CLUSTER_ID = ebml.CLUSTER.to_bytes(4)


def find_offsets(data, pattern):
    return [match.start() for match in re.finditer(re.escape(pattern), data)]


def find_index_ranges(data):
    """Return the byte ranges without which samples cannot be located."""
    if data.startswith(ebml.EBML_HEADER.to_bytes(4)):
        return [range(data.index(CLUSTER_ID))]
    offsets = find_offsets(data, b"moov") + find_offsets(data, b"moof")
    return [range(offset - 4, offset - 4 + int.from_bytes(data[offset - 4 : offset])) for offset in offsets]


def list_video_samples(data):
    return [sample for sample in read_samples(data)[0] if sample.stream_index == 0]


def list_lost_samples(clean_samples, samples, damaged_range):
    """Return the samples outside `damaged_range` that are missing, changed or at another time."""
    times = defaultdict(list)
    for sample in samples:
        times[sample.stream_index, sample.data].append(sample.pts)
    return [
        (stream_index, pts)
        for stream_index, pts, data, offset in clean_samples
        if not -MAX_BLOCK_HEADER_SIZE - len(data)
        < offset - damaged_range.start
        < len(damaged_range) + MAX_BLOCK_HEADER_SIZE
        # Matroska rounds to milliseconds.
        and not any(abs(time - pts) <= 1 for time in times[stream_index, data])
    ]


def inspect_bytes(directory, data):
    (directory / "inspected").write_bytes(data)
    return streamconceal.inspect(directory / "inspected")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_intact_container_has_no_damage(layout, profile):
    samples, losses = read_samples(build_container(layout, profile))
    assert (sum(sample.stream_index == 0 for sample in samples), losses) == (FRAME_COUNT, [])


@pytest.mark.parametrize("layout", ["mp4", "mp4-faststart", "mp4-fragments", "mkv"])
@pytest.mark.parametrize("trailer", [bytes(3000), b"SEFT camera trailer" * 20], ids=["zeros", "text"])
def test_data_after_intact_container_is_not_damage(layout, trailer):
    assert read_samples(build_container(layout) + trailer) == read_samples(build_container(layout))


@pytest.mark.parametrize("damage", [zero_bytes, remove_bytes, repeat_bytes])
@pytest.mark.parametrize(
    ("layout", "profile", "audio"),
    [
        *((layout, "h264", "aac") for layout in LAYOUTS),
        ("mp4", "hevc", "ac3"),
        ("mp4-cmaf", "hevc-sliced", None),
        ("mp4-faststart", "mpeg2", "mp2"),
        ("mkv", "hevc", None),
    ],
)
def test_damage_at_any_offset_loses_no_other_sample(layout, profile, audio, damage):
    clean = build_container(layout, profile, audio)
    clean_samples, index_ranges, rng = read_samples(clean)[0], find_index_ranges(clean), random.Random(0)
    for start in range(100, clean_samples[-1].offset - 2 * DATAGRAM_SIZE, len(clean) // 16):
        size = rng.choice([7, 188, DATAGRAM_SIZE])
        if any(start < index.stop and index.start < start + size for index in index_ranges):
            continue
        samples, losses = read_samples(damage(clean, start, size))
        damaged_range = range(start + size * (damage is repeat_bytes), start + size)
        assert list_lost_samples(clean_samples, samples, damaged_range) == [], (start, size)
        # Zeros inside one sample are left to the decoders.
        assert losses or damage is zero_bytes


@pytest.mark.parametrize("layout", ["mp4", "mp4-faststart", "mkv-live"])
def test_several_removals_lose_no_other_sample(layout):
    clean = build_container(layout)
    starts, damaged = range(len(clean) * 3 // 4, 5000, -5000), clean
    for start in starts:
        damaged = remove_bytes(damaged, start, 500)
    clean_samples, samples = read_samples(clean)[0], read_samples(damaged)[0]
    lost = (set(list_lost_samples(clean_samples, samples, range(start, start + 500))) for start in starts)
    assert set.intersection(*lost) == set()


@pytest.mark.parametrize("damage", [zero_bytes, remove_bytes])
@pytest.mark.parametrize("layout", ["mkv", "mkv-live"])
def test_blocks_of_cluster_without_header_keep_their_timestamps(layout, damage):
    clean = build_container(layout)
    for offset in find_offsets(clean, CLUSTER_ID)[:3]:
        samples, losses = read_samples(damage(clean, offset, 300))
        assert (
            losses and list_lost_samples(read_samples(clean)[0], samples, range(offset, offset + 300)) == []
        )


@pytest.mark.parametrize("size", [12, 2500])
@pytest.mark.parametrize(
    ("layout", "profile"), [("mp4-fragments", "h264"), ("mp4-cmaf", "hevc"), ("mp4-cmaf", "h264-sliced")]
)
def test_video_of_fragment_without_index_is_kept(layout, profile, size):
    clean = build_container(layout, profile)
    # Without a next fragment, the times are exact only if no picture is lost.
    for offset in find_offsets(clean, b"moof")[: 3 if size < 100 else 2]:
        samples = read_samples(zero_bytes(clean, offset - 4, size))[0]
        assert (
            list_lost_samples(list_video_samples(clean), samples, range(offset - 4, offset - 4 + size)) == []
        )


@pytest.mark.parametrize("layout", ["mp4-faststart", "mp4-fragments", "mkv"])
def test_truncation_at_any_offset_is_reported_and_keeps_earlier_samples(layout):
    clean = build_container(layout, audio="ac3")
    clean_samples = read_samples(clean)[0]
    for sample in clean_samples[20::17]:
        for end in (sample.offset, sample.offset + 9):
            samples, losses = read_samples(truncate_bytes(clean, end, 0))
            assert [loss.cause for loss in losses] == ["truncated file"], end
            assert list_lost_samples(clean_samples, samples, range(end, len(clean))) == []
            assert len(samples) <= sum(earlier.offset < end for earlier in clean_samples)


def build_laced_block(lacing, lace_header, payload_size):
    return ebml.build_element(
        ebml.SIMPLE_BLOCK, b"\x82\0\0" + bytes([0x80 | lacing << 1]) + lace_header + b"\x21" * payload_size
    )


@pytest.mark.parametrize(
    ("block", "frame_sizes"),
    [
        (build_laced_block(1, b"\2\xff\x05\x10", 300), [260, 16, 24]),
        (build_laced_block(2, b"\2", 300), [100, 100, 100]),
        (build_laced_block(3, b"\2\xe4\xbd", 300), [100, 98, 102]),
        (build_laced_block(1, b"\2\xff\xff\x10", 300), []),
        (build_laced_block(2, b"\2", 301), []),
        (build_laced_block(3, b"\2\xe4\0", 300), []),
    ],
    ids=["xiph", "fixed", "ebml", "corrupt-xiph", "corrupt-fixed", "corrupt-ebml"],
)
def test_laced_block_is_damage_only_if_its_sizes_are_invalid(block, frame_sizes):
    clean = build_container("mkv-live")
    start, end = find_offsets(clean, CLUSTER_ID)[:2]
    # The first cluster has a size field of two bytes, and its Timestamp has three.
    body = clean[start + 6 : start + 9] + block + clean[start + 9 : end]
    samples, losses = read_samples(clean[:start] + ebml.build_element(ebml.CLUSTER, body) + clean[end:])
    assert [len(sample.data) for sample in samples if set(sample.data) == {0x21}] == frame_sizes
    assert bool(losses) == (not frame_sizes)
    assert list_lost_samples(read_samples(clean)[0], samples, range(0)) == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_damage_yields_samples_or_input_error(layout):
    clean, rng, sample_count = build_container(layout), random.Random(layout), 0
    header_offsets = [offset for index in find_index_ranges(clean) for offset in index]
    for _ in range(25):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            data[rng.choice([rng.choice(header_offsets), rng.randrange(len(data))])] ^= 1 << rng.randrange(8)
        damage = rng.choice([zero_bytes, remove_bytes, repeat_bytes])
        with suppress(InputError):
            sample_count += len(read_samples(damage(data, rng.randrange(len(data)), rng.randint(1, 2000)))[0])
    assert sample_count > 12 * FRAME_COUNT


@pytest.mark.parametrize(
    ("layout", "marker", "damage", "suffix"),
    [
        ("mkv", CLUSTER_ID, zero_bytes, ".mkv"),
        ("mkv", None, zero_bytes, ".mp4"),
        ("mkv-live", None, remove_bytes, ".ts"),
        ("mp4", None, remove_bytes, ".mp4"),
        ("mp4-faststart", None, remove_bytes, ".y4m"),
        ("mp4-fragments", b"moof", zero_bytes, ".mp4"),
        ("mp4-cmaf", b"moof", remove_bytes, ".mkv"),
    ],
)
def test_repair_restores_all_frames_and_the_audio_duration(repair, layout, marker, damage, suffix):
    clean = build_container(layout)
    offset = find_offsets(clean, marker)[1] - 4 if marker else list_video_samples(clean)[30].offset - 20
    report, output = repair(damage(clean, offset, 700), suffix)
    frames, expected = decode_frames(output), decode_frames(clean)
    assert report.transport_losses and report.is_damaged
    assert compare_frames(frames[:20] + frames[48:], expected[:20] + expected[48:])
    if suffix != ".y4m":
        assert collect_decoder_errors(output) == []
        assert len(decode_audio(output)) == pytest.approx(len(decode_audio(clean)), abs=2048)


def test_removal_from_pcm_chunk_keeps_the_other_audio():
    clean = build_container("mp4", "h264-p", "pcm_s16le")
    expected = b"".join(sample.data for sample in read_samples(clean)[0] if sample.stream_index == 1)
    samples = read_samples(remove_bytes(clean, clean.index(expected[:64]) + 5000, DATAGRAM_SIZE))[0]
    audio = b"".join(sample.data for sample in samples if sample.stream_index == 1)
    assert audio == remove_bytes(expected, 5000, DATAGRAM_SIZE) + bytes(DATAGRAM_SIZE)


def test_report_has_file_offsets(tmp_path):
    clean = build_container("mkv", "h264-p")
    sample = list_video_samples(clean)[48]
    report = inspect_bytes(tmp_path, remove_bytes(clean, sample.offset + len(sample.data) - 300, 200))
    assert [(damage.frame, damage.offset) for damage in report.damage] == [(48, sample.offset)]


@pytest.mark.parametrize(("layout", "suffix"), [("mp4-faststart", ".mp4"), ("mkv", ".mkv")])
def test_truncated_file_is_rewritten_with_only_existing_samples(repair, layout, suffix):
    clean = build_container(layout, "h264-p")
    sample = list_video_samples(clean)[48]
    report, output = repair(clean[: sample.offset + len(sample.data) * 3 // 4], suffix)
    assert report.is_damaged and [damage.frame for damage in report.cut_short] == [48]
    assert (len(decode_frames(output)), collect_decoder_errors(output)) == (49, [])
    assert read_samples(output)[1] == []


@pytest.mark.parametrize("fill", [b"\0", b"\x55"], ids=["zeros", "other"])
def test_damage_in_last_picture_of_complete_file_is_concealed(repair, fill):
    clean = build_container("mp4", "h264-intra", None)
    sample = list_video_samples(clean)[-1]
    end = sample.offset + len(sample.data)
    report, output = repair(clean[: end - 300] + fill * 300 + clean[end:], ".mp4")
    assert ([damage.frame for damage in report.damage], report.cut_short) == ([FRAME_COUNT - 1], [])
    assert (len(decode_frames(output)), collect_decoder_errors(output)) == (FRAME_COUNT, [])


@pytest.mark.parametrize("profile", ["h264-p", "hevc-sliced", "mpeg2"])
def test_half_zeroed_sample_keeps_its_received_part(tmp_path, profile):
    clean = build_container("mp4", profile, None)
    sample = max(list_video_samples(clean)[1:], key=lambda sample: len(sample.data))
    size = 300
    (tmp_path / "in").write_bytes(zero_bytes(clean, sample.offset + len(sample.data) - size, size))
    frame = next(frame for frame in streamconceal.frames(tmp_path / "in", mode="live") if frame.lost_share)
    # The deblocking filter changes the rows next to the lost region.
    assert frame.lost_share < 0.7 and not frame.lost[:16].any()
    assert (frame.planes[0][:8] == decode_frames(clean)[frame.index][0][:8]).all()


def test_slices_after_a_zeroed_length_field_are_kept(tmp_path):
    clean = build_container("mp4", "h264-sliced", None)
    (damage,) = inspect_bytes(tmp_path, zero_bytes(clean, list_video_samples(clean)[25].offset, 14)).damage
    assert 0 < damage.share < 0.4


@pytest.mark.parametrize("profile", ["h264", "hevc", "mpeg2"])
def test_zero_padding_after_slices_is_not_damage(tmp_path, profile):
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(build_container("mp4", profile, None))) as source,
        av.open(file, "w", "mp4") as sink,
    ):
        stream = sink.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            data, offset, padded = bytes(packet), 0, b""
            while profile != "mpeg2" and offset < len(data):
                size, offset = int.from_bytes(data[offset : offset + 4]), offset + 4
                padded += (size + 5).to_bytes(4) + data[offset : (offset := offset + size)] + bytes(5)
            copy = av.Packet(padded or data + bytes(5))
            copy.pts, copy.dts, copy.time_base, copy.stream = packet.pts, packet.dts, packet.time_base, stream
            copy.duration, copy.is_keyframe = packet.duration, packet.is_keyframe
            sink.mux(copy)
    report = inspect_bytes(tmp_path, file.getvalue())
    assert (report.pictures, report.is_damaged) == (FRAME_COUNT, False)


@pytest.mark.parametrize(("layout", "suffix"), [("mkv", ".mkv"), ("mp4", ".mp4"), ("mp4", ".ts")])
def test_second_video_track_is_repaired(repair, layout, suffix):
    clean = build_container(layout, "h264-p", None, 2)
    sample = [sample for sample in read_samples(clean)[0] if sample.stream_index == 1][24]
    report, output = repair(zero_bytes(clean, sample.offset + len(sample.data) - 400, 300), suffix)
    assert (report.damage, [damage.frame for damage in report.others[0].damage]) == ([], [24])
    assert compare_frames(decode_frames(output), decode_frames(clean))
    assert collect_decoder_errors(output) == []
    with av.open(io.BytesIO(output)) as container:
        assert sum(1 for _ in container.decode(video=1)) == FRAME_COUNT


def build_mp4_with_two_descriptions(first, second):
    """Join two MP4 files whose samples are in one chunk each, and have the same duration."""
    movies = [
        read_movie_box(ByteSource(lambda start, size, data=data: data[start : start + size], len(data)))
        for data in (first, second)
    ]
    table, other = (movie.find(b"trak", b"mdia", b"minf", b"stbl") for movie in movies)
    samples = list_video_samples(first) + list_video_samples(second)
    count, prefix = len(samples) // 2, first[: first.index(b"moov") - 4]
    # The second file becomes the body of another mdat box.
    offsets = samples[0].offset, len(prefix) + 8 + samples[count].offset
    tables = {
        b"stts": (1, 2 * count, TICKS_PER_FRAME),
        b"stss": (2, 1, count + 1),
        b"stsc": (2, 1, count, 1, 2, count, 2),
        b"stsz": (0, 2 * count, *(len(sample.data) for sample in samples)),
        b"stco": (2, *offsets),
    }
    for box_type, values in tables.items():
        table.set_child(BoxNode(box_type, struct.pack(f">4x{len(values)}I", *values)))
    table.set_child(
        BoxNode(b"stsd", (2).to_bytes(8), table.find(b"stsd").children + other.find(b"stsd").children)
    )
    movies[0].find(b"trak").remove_children(b"edts")
    return prefix + BoxNode(b"mdat", second).serialize() + movies[0].serialize()


@pytest.mark.parametrize(
    ("profile", "suffix"), [("h264-p", ".mkv"), ("hevc-closed", ".ts"), ("h264-p", ".mp4")]
)
def test_second_sample_description_is_followed(repair, tmp_path, profile, suffix):
    # Only the sample descriptions have the parameter sets.
    streams = [encode_stream(profile, 24, size) for size in ((96, 96), FRAME_SIZE)]
    parts = [disable_parameter_sets(remux_stream(stream, "mp4"), profile) for stream in streams]
    data, expected = (
        build_mp4_with_two_descriptions(*parts),
        [frame for stream in streams for frame in decode_frames(stream)],
    )
    report, output = repair(data, suffix)
    assert not report.is_damaged and compare_frames(decode_frames(output), expected)
    assert compare_frames([frame.planes for frame in streamconceal.frames(tmp_path / "in")], expected)


def disable_parameter_sets(data, profile):
    """Change each in-band parameter set into a NAL unit of an unspecified type."""
    output = bytearray(data)
    for sample in list_video_samples(data):
        offset = sample.offset
        while offset < sample.offset + len(sample.data):
            if data[offset + 4] in ((0x67, 0x68) if profile.startswith("h264") else (0x40, 0x42, 0x44)):
                output[offset + 4] = 24 if profile.startswith("h264") else 48 << 1
            offset += 4 + int.from_bytes(data[offset : offset + 4])
    return bytes(output)


def test_mp4_with_zeroed_start_is_recognized():
    clean = build_container("mp4")
    samples, losses = read_samples(zero_bytes(clean, 0, DATAGRAM_SIZE))
    assert losses and list_lost_samples(read_samples(clean)[0], samples, range(DATAGRAM_SIZE)) == []


@pytest.mark.parametrize("damage", [zero_bytes, remove_bytes])
def test_matroska_without_signature_is_recognized(damage):
    clean = build_container("mkv", "mpeg2")
    samples, losses = read_samples(damage(clean, 0, 60))
    assert losses and list_lost_samples(read_samples(clean)[0], samples, range(60)) == []
    with pytest.raises(InputError, match="has lost its header"):
        read_samples(damage(clean, 0, clean.index(CLUSTER_ID)))


def test_matroska_checksum_mismatch_is_reported():
    data = bytearray(build_container("mkv"))
    data[list_video_samples(bytes(data))[24].offset + 200] ^= 1
    assert [loss.cause for loss in read_samples(data)[1]] == ["checksum mismatch"]


@pytest.mark.parametrize(
    ("layout", "marker", "cause"),
    [
        ("mp4", b"stsz", "index is damaged"),
        ("mp4", b"moov", "no index"),
        ("mkv", b"V_MPEG4", "header is damaged"),
    ],
)
def test_file_without_usable_index_is_rejected(layout, marker, cause):
    clean = build_container(layout)
    with pytest.raises(InputError, match=cause):
        read_samples(zero_bytes(clean, clean.index(marker) - 60 * (layout == "mkv"), 200))


@pytest.mark.parametrize(
    ("muxer", "skipped_size", "cause"),
    [
        ("nut", 0, "a NUT file"),
        ("wtv", 0, "a WTV file"),
        ("wtv", 64, "container that is unknown"),
    ],
)
def test_unsupported_container_is_not_read_as_raw_stream(tmp_path, muxer, skipped_size, cause):
    data = remux_stream(encode_stream("mpeg2", FRAME_COUNT, FRAME_SIZE, audio="mp2"), muxer)
    with pytest.raises(InputError, match=cause):
        inspect_bytes(tmp_path, data[skipped_size:])


def test_program_stream_without_its_first_header_is_recognized(tmp_path):
    data = remux_stream(encode_stream("mpeg2", FRAME_COUNT, FRAME_SIZE, audio="mp2"), "vob")
    assert inspect_bytes(tmp_path, data[5:]).pictures == FRAME_COUNT
