"""Test that the header of an MP4 output has all parameter sets, and that its codec tag is true."""

import io
import random

import av
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from streamconceal.bitstream.bits import START_CODE, BitstreamError, escape, pack_bits, ue, unescape
from streamconceal.bitstream.parameter_set_ids import NalLevel, iter_substitute_ids, parse_ids, replace_ids
from streamconceal.transport.mp4_tree import get_sample_table
from tests.support.mp4_files import (
    FRAME_COUNT,
    FRAME_SIZE,
    damage_sample,
    encode_mp4,
    join_sample,
    parse_movie,
    read_sample_entry,
    rewrite_packets,
    split_sample,
)
from tests.support.streams import (
    PROFILES,
    collect_decoder_errors,
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
)


def remove_in_band_sets(data, is_hevc):
    def is_parameter_set(nal_unit):
        return nal_unit[0] >> 1 in (32, 33, 34) if is_hevc else nal_unit[0] & 0x1F in (7, 8)

    return rewrite_packets(
        data,
        "mp4",
        lambda _, packet: join_sample(
            unit for unit in split_sample(bytes(packet)) if not is_parameter_set(unit)
        ),
    )


@pytest.mark.parametrize(
    ("profile", "lost_index"), [("h264", 2), ("h264-cavlc", 30), ("h264-mbaff", 30), ("hevc", 2)]
)
def test_header_parameter_sets_are_sufficient(repair, profile, lost_index):
    clean = encode_stream(profile, FRAME_COUNT, FRAME_SIZE)
    report, output = repair(drop_packets(clean, get_packets_by_picture(clean)[lost_index][:1]), ".mp4")
    frames, is_hevc = decode_frames(output), profile.startswith("hevc")
    assert report.spans and read_sample_entry(output).type == (b"hvc1" if is_hevc else b"avc1")
    assert compare_frames(decode_frames(remove_in_band_sets(output, is_hevc)), frames)
    assert compare_frames(frames[48:], decode_frames(clean)[48:])
    assert collect_decoder_errors(output) == []


@pytest.mark.parametrize("tag", ["hvc1", "hev1"])
def test_hevc_codec_tag_is_kept(repair, tag):
    clean = encode_mp4("hevc", prepare=lambda stream: setattr(stream.cctx, "codec_tag", tag))
    report, output = repair(damage_sample(clean, 1), ".mp4")
    assert report.spans and read_sample_entry(output).type == tag.encode()
    assert compare_frames(decode_frames(remove_in_band_sets(output, True)), decode_frames(output))
    assert compare_frames(decode_frames(output)[24:], decode_frames(clean)[24:])


def test_stream_with_more_parameter_sets_than_ids_is_tagged_avc3(repair, monkeypatch):
    for quality in range(20):
        monkeypatch.setitem(
            PROFILES, f"h264-crf{quality}", ("libx264", "yuv420p", {"crf": str(15 + quality)})
        )
    clean = b"".join(encode_stream(f"h264-crf{quality}", 2, FRAME_SIZE, raw=True) for quality in range(20))
    output = repair(clean, ".mp4")[1]
    assert read_sample_entry(output).type == b"avc3"
    assert compare_frames(decode_frames(output), decode_frames(clean))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_id_replacement_is_reversible(codec):
    nal_units = [
        unit.rstrip(b"\0") for unit in encode_stream(codec, 6, FRAME_SIZE, raw=True).split(START_CODE)[1:]
    ]
    levels = set()
    for nal_unit in nal_units:
        if ids := parse_ids(codec, nal_unit):
            levels.add(ids.level)
            new_id = 16 if ids.level is NalLevel.SLICE else 15
            replaced = replace_ids(codec, nal_unit, ids, new_id, new_id)
            new_ids = parse_ids(codec, replaced)
            assert {field.value for field in (new_ids.set_id, new_ids.parent_id) if field} == {new_id}
            assert replace_ids(codec, replaced, new_ids, 0, 0) == nal_unit
    assert levels == set(NalLevel) - ({NalLevel.VPS} if codec == "h264" else set())


def test_slice_data_survives_id_replacement_with_emulation_prevention():
    rng = random.Random(0)
    for _ in range(500):
        pps_id, prefix = rng.randrange(255), ue(rng.choice([0, 255, 8191])) + ue(rng.randrange(10))
        new_id = rng.choice(list(iter_substitute_ids("h264", NalLevel.PPS, pps_id)))
        data = "".join(f"{rng.choice([0, 0, 0, 1, 3, 200]):08b}" for _ in range(30)) + "1"
        nal_unit = b"\x41" + escape(pack_bits(prefix + ue(pps_id) + data))
        replaced = replace_ids("h264", nal_unit, parse_ids("h264", nal_unit), 0, new_id)
        assert unescape(replaced[1:]) == pack_bits(prefix + ue(new_id) + data)
        assert replaced[1:] == escape(unescape(replaced[1:]))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_random_nal_units_are_parsed_or_rejected(codec):
    rng, parsed_count = random.Random(1), 0
    for _ in range(2000):
        nal_unit = bytes([rng.randrange(128), 1]) + rng.randbytes(rng.randrange(40))
        try:
            ids = parse_ids(codec, nal_unit)
        except BitstreamError:
            continue
        if ids:
            parsed_count += 1
            assert replace_ids(codec, nal_unit, ids, 3, 3)[0] == nal_unit[0]
    assert parsed_count > 100


def encode_two_sample_descriptions(profile):
    """Return an MP4 file with no in-band parameter sets, whose frame size changes at frame 48."""
    file, frame_count = io.BytesIO(), 0
    with av.open(file, "w", "mp4") as sink:
        for size in FRAME_SIZE, (96, 96):
            part = remux_stream(encode_stream(profile, 48, size), "mp4")
            with av.open(io.BytesIO(remove_in_band_sets(part, profile.startswith("hevc")))) as source:
                video = source.streams.video[0]
                stream = sink.streams[0] if frame_count else sink.add_stream_from_template(video)
                for packet in (packet for packet in source.demux() if packet.size):
                    if frame_count == 48:
                        side_data = PacketSideData(
                            packet_sidedata_type_from_literal("new_extradata"), len(video.cctx.extradata)
                        )
                        side_data.update(video.cctx.extradata)
                        packet.set_sidedata(side_data)
                    packet.pts = packet.dts = frame_count * packet.duration
                    packet.stream, frame_count = stream, frame_count + 1
                    sink.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(("profile", "suffix"), [("h264-p", ".mp4"), ("hevc-closed", ".mkv")])
def test_second_sample_description_applies_after_a_span(repair, profile, suffix):
    clean = encode_two_sample_descriptions(profile)
    assert len(get_sample_table(parse_movie(clean).find(b"trak")).find(b"stsd").children) == 2
    report, output = repair(damage_sample(clean, 50), suffix)
    frames, expected = decode_frames(output), decode_frames(clean)
    assert report.damaged_pictures == 1 and collect_decoder_errors(output) == []
    assert compare_frames(frames[:48] + frames[72:], expected[:48] + expected[72:])
