"""Test the detection and replacement of damaged audio in transport streams."""

import io
import shutil
import subprocess

import av
import numpy as np
import pytest

import streamconceal
from streamconceal.report.summary import format_brief_summary, format_summary
from streamconceal.transport.ts.packets import read_payload_offsets
from tests.support.audio_streams import (
    encode_audio_stream,
    find_changed_frames,
    get_audio_pes_packets,
    measure_audio_seconds,
    read_audio_packets,
)
from tests.support.streams import (
    AUDIO_PID,
    collect_decoder_errors,
    decode_audio,
    drop_packets,
    find_packet_indices,
    split_ts_packets,
)

MP2_FRAME_SECONDS = 0.024


def inspect_data(directory, data, **options):
    (directory / "inspected").write_bytes(data)
    return streamconceal.inspect(directory / "inspected", **options)


def encode_mp2_with_eight_frames_per_pes():
    return encode_audio_stream("mp2", max_delay="700000", pes_payload_size="3100")


def test_error_flag_replaces_only_the_frames_that_lost_bytes(repair):
    clean = encode_mp2_with_eight_frames_per_pes()
    packets = split_ts_packets(clean)
    # The sixth packet is inside the third of the eight 384-byte frames.
    packets[get_audio_pes_packets(clean)[3][5], 1] |= 0x80
    report, output = repair(packets.tobytes(), ".ts")
    assert find_changed_frames(output, clean) == [3 * 8 + 2]
    assert [(silence.pid, silence.duration) for silence in report.silences] == [
        (AUDIO_PID, MP2_FRAME_SECONDS)
    ]


def test_two_losses_in_one_pes_packet_keep_the_frames_between_them(repair):
    clean = encode_mp2_with_eight_frames_per_pes()
    output = repair(drop_packets(clean, get_audio_pes_packets(clean)[3][[3, 11]]), ".ts")[1]
    assert find_changed_frames(output, clean) == [25, 29]


@pytest.mark.parametrize("first_packet", [0, 5])
def test_loss_of_16_audio_packets_is_detected_and_filled(repair, first_packet):
    clean = encode_audio_stream("mp2", max_delay="700000", pes_payload_size="2930", bit_rate=160_000)
    pes_packets = get_audio_pes_packets(clean)
    assert len(pes_packets[4]) == 16
    lost_indices = np.concatenate(pes_packets[4:])[first_packet : first_packet + 16]
    report, output = repair(drop_packets(clean, lost_indices), ".ts")
    assert report.is_damaged
    assert sum(loss.duration for loss in report.audio_losses) == pytest.approx(6 * MP2_FRAME_SECONDS)
    assert len(read_audio_packets(output)) == len(read_audio_packets(clean))


@pytest.mark.parametrize("packet_count", [3, 16])
def test_scrambled_audio_packets_are_concealed_and_reported(repair, packet_count):
    clean = encode_audio_stream("aac")
    packets, indices = split_ts_packets(clean), find_packet_indices(clean, AUDIO_PID)[60 : 60 + packet_count]
    packets[indices, 3] |= 0x80
    packets[indices, 20:] ^= 0x5A
    report, output = repair(packets.tobytes(), ".ts")
    lost_count = round(sum(loss.duration for loss in report.audio_losses) * 48000 / 1024)
    assert 0 < len(find_changed_frames(output, clean)) == lost_count <= packet_count // 2 + 2
    assert collect_decoder_errors(output) == []


def test_corrupt_aac_frame_without_transport_error_is_concealed(tmp_path, repair):
    clean = encode_audio_stream("aac")
    packets = split_ts_packets(clean)
    packets[get_audio_pes_packets(clean)[3][0], 30:] = 0xA7
    report, output = repair(packets.tobytes(), ".ts")
    assert len(find_changed_frames(output, clean)) == len(report.silences) == 1
    assert collect_decoder_errors(output) == []
    assert inspect_data(tmp_path, packets.tobytes()).is_damaged
    assert not inspect_data(tmp_path, output).is_damaged


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("aac", {"mpegts_flags": "latm"}),
        ("aac", {"layout": "5.1"}),
        ("libmp3lame", {}),
        ("eac3", {}),
        ("libopus", {}),
        ("pcm_bluray", {"mpegts_m2ts_mode": "1"}),
    ],
)
def test_loss_is_filled_in_every_codec(tmp_path, repair, codec, options):
    clean = encode_audio_stream(codec, seconds=1, **options)
    assert not inspect_data(tmp_path, clean).is_damaged
    stride, pid = (192, 0x1100) if codec == "pcm_bluray" else (188, AUDIO_PID)
    packets = np.frombuffer(clean, np.uint8).reshape(-1, stride)[:, -188:].tobytes()
    indices = find_packet_indices(packets, pid)
    report, output = repair(drop_packets(packets, [indices[len(indices) // 2]]), ".ts")
    assert [loss.concealment == "silence" for loss in report.audio_losses] == [codec == "libmp3lame"]
    assert len(report.silences) == 1
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(clean))
    assert collect_decoder_errors(output) == []


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not on the PATH")
@pytest.mark.parametrize("options", ["-c:a dca -ac 6", "-c:a s302m -ac 2"])
def test_loss_is_filled_in_codecs_that_pyav_cannot_encode(repair, options):
    inputs = "-f lavfi -i testsrc2=96x64:d=1 -f lavfi -i sine=d=1:r=48000"
    command = f"ffmpeg -v error {inputs} -c:v mpeg2video -strict -2 {options} -f mpegts -"
    clean = subprocess.run(command.split(), check=True, capture_output=True, timeout=60).stdout
    report, output = repair(drop_packets(clean, [find_packet_indices(clean, AUDIO_PID)[300]]), ".ts")
    assert len(find_changed_frames(output, clean)) == len(report.silences) == 1
    assert report.audio_losses[0].concealment == ("silence" if "dca" in options else "interpolation")
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(clean))
    assert collect_decoder_errors(output) == []


def test_undetected_packet_loss_in_last_frames_is_reported(tmp_path):
    clean = encode_audio_stream(
        "mp2", seconds=1, bit_rate=384_000, max_delay="700000", pes_payload_size="9300"
    )
    indices = get_audio_pes_packets(clean)[3]
    # The loss of 16 packets starts in the second frame, and the file ends before the next frame header.
    truncated = split_ts_packets(clean)[: indices[29] + 1].tobytes()
    losses = inspect_data(tmp_path, drop_packets(truncated, indices[9:25])).audio_losses
    assert [loss.duration for loss in losses] == [MP2_FRAME_SECONDS]


def test_bit_error_that_halves_frame_size_is_concealed(repair):
    clean = encode_mp2_with_eight_frames_per_pes()
    data = bytearray(clean)
    # The bit rate index changes from 128 kbit/s to 64 kbit/s.
    data[clean.index(read_audio_packets(clean)[26][:100]) + 2] ^= 0xC0
    report, output = repair(bytes(data), ".ts")
    assert find_changed_frames(output, clean) == [26]
    assert len(report.silences) == 1
    assert collect_decoder_errors(output) == []


@pytest.mark.parametrize(("codec", "corrupt_indices"), [("aac", range(10, 70)), ("ac3", range(4, 58))])
def test_mostly_corrupt_track_is_concealed_if_packets_were_lost(repair, codec, corrupt_indices):
    clean = encode_audio_stream(codec, pes_payload_size="0")
    packets, pes_packets = split_ts_packets(clean), get_audio_pes_packets(clean)
    for index in corrupt_indices:
        packets[pes_packets[index][0], 40:] = 0xFF
    report, output = repair(drop_packets(packets.tobytes(), [pes_packets[20][1]]), ".ts")
    assert find_changed_frames(output, clean) == list(corrupt_indices)
    assert len(report.silences) == 1
    assert collect_decoder_errors(output) == []


def test_quick_scan_decodes_audio_only_around_losses(tmp_path):
    clean = encode_audio_stream("aac")
    packets, pes_packets = split_ts_packets(clean), get_audio_pes_packets(clean)
    packets[pes_packets[3][0], 30:] = 0xA7
    damaged = drop_packets(packets.tobytes(), [pes_packets[30][1]])
    losses = inspect_data(tmp_path, damaged).audio_losses
    assert len(losses) == 2
    assert inspect_data(tmp_path, damaged, quick=True).audio_losses == losses[1:]


def test_latm_loss_is_filled_when_transcoded(repair):
    clean = encode_audio_stream("aac", mpegts_flags="latm")
    output = repair(drop_packets(clean, np.concatenate(get_audio_pes_packets(clean)[3:5])[2:-3]), ".mp4")[1]
    assert measure_audio_seconds(output) == pytest.approx(measure_audio_seconds(clean), abs=0.025)


@pytest.mark.parametrize("codec", ["aac", "mp2", "ac3"])
def test_partial_first_and_last_frames_are_not_damage(tmp_path, codec):
    clean = encode_audio_stream(codec)
    indices = find_packet_indices(clean, AUDIO_PID)
    for count in range(1, 4):
        report = inspect_data(tmp_path, drop_packets(clean, [*indices[:count], *indices[-count:]]))
        assert not report.is_damaged


def test_summaries_state_audio_loss_with_language(tmp_path, repair):
    clean = encode_mp2_with_eight_frames_per_pes()
    damaged = drop_packets(clean, [get_audio_pes_packets(clean)[3][5]])
    expected = "Audio PID 257 (fin): 0.02 s lost or corrupt in 1 gap"
    assert f"{expected}." in format_summary(inspect_data(tmp_path, damaged))
    report, _ = repair(damaged, ".ts", report=tmp_path / "report.html")
    assert f"{expected}, concealed." in format_summary(report)
    assert f"{expected}, concealed." in format_brief_summary(report)
    assert "<li>PID 257 (fin): 0.024 s at 0:00:00.614" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_audio_that_changes_codec_is_transcoded_completely(repair, suffix):
    first = encode_audio_stream("mp2", seconds=1)
    second = encode_audio_stream("ac3", seconds=1, start_seconds=1, tables_version="1")
    report, output = repair(first + second, suffix)
    assert "Audio PID 257 (fin) changes its codec (mp2, ac3); transcoding it to AAC." in report.notes
    with av.open(io.BytesIO(output)) as container:
        assert [stream.codec_context.name for stream in container.streams.audio] == ["aac"]
    samples = decode_audio(output)
    assert len(samples) / 48000 == pytest.approx(2, abs=0.1)
    assert min(samples[12000:36000].std(), samples[60000:84000].std()) > 0.05


def test_repaired_blu_ray_audio_has_pes_lengths_and_stream_id_extensions(repair):
    m2ts = encode_audio_stream("ac3", seconds=1, mpegts_m2ts_mode="1")
    clean = np.frombuffer(m2ts, np.uint8).reshape(-1, 192)[:, 4:].tobytes()
    output = repair(drop_packets(clean, [find_packet_indices(clean, 0x1100)[40]]), ".ts")[1]
    packets = split_ts_packets(output)
    offsets = read_payload_offsets(packets)
    for indices in get_audio_pes_packets(output, 0x1100):
        pes = b"".join(packets[index, offsets[index] :].tobytes() for index in indices)
        assert (pes[3], int.from_bytes(pes[4:6]), pes[14:17]) == (0xFD, len(pes) - 6, b"\x01\x81\x71")
    assert len(find_changed_frames(output, clean)) in (1, 2)


@pytest.mark.parametrize(("byte_index", "bit"), [(0, 2), (2, 2), (2, 16), (2, 64), (1, 128)])
@pytest.mark.parametrize("suffix", [".ts", ".mp4"])
def test_bit_error_in_one_pts_moves_no_audio(repair, suffix, byte_index, bit):
    clean = encode_mp2_with_eight_frames_per_pes()
    packets = split_ts_packets(clean)
    index = get_audio_pes_packets(clean)[3][0]
    packets[index, read_payload_offsets(packets)[index] + 9 + byte_index] ^= bit
    report, output = repair(packets.tobytes(), suffix)

    def read_frames(data):
        with av.open(io.BytesIO(data)) as container:
            return [(packet.pts, bytes(packet)) for packet in container.demux(audio=0) if packet.size]

    assert read_frames(output) == read_frames(repair(clean, suffix)[1])
    assert [loss.cause for loss in report.transport_losses] == ["corrupt audio timestamp"]
    assert not report.silences
