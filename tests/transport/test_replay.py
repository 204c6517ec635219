"""Test the removal of the section that a sender transmits again after it reconnects."""

import random

import pytest

import streamconceal
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.model import LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.ts.demuxer import ValidPackets
from streamconceal.transport.ts.index import TsIndex, scan_packets
from streamconceal.transport.ts.packetizer import ContinuityCounterWriter
from tests.support.streams import (
    TS_PACKET_SIZE,
    compare_frames,
    decode_audio,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)


def encode_recording(**options):
    return encode_stream("h264", 72, (176, 144), audio="mp2", **options)


def find_picture_offset(data, index):
    return sorted(group[0] for group in get_packets_by_picture(data))[index] * TS_PACKET_SIZE


def read_without_replays(tmp_path, data):
    """Return the packets that readers receive, and the causes of the losses."""
    (tmp_path / "in").write_bytes(data)
    with (tmp_path / "in").open("rb") as file:
        recording = RandomAccessInput(file, DeclaredLosses())
        index = TsIndex(recording, TS_PACKET_SIZE, lambda offset: None)
        events = scan_packets(recording, TS_PACKET_SIZE)
        packets = b"".join(event.packets.tobytes() for event in events if isinstance(event, ValidPackets))
    return packets, [loss.cause for loss in index.losses]


@pytest.mark.parametrize("seed", range(12))
def test_replay_between_any_two_bytes_is_removed_exactly(tmp_path, seed):
    clean, rng = encode_recording(), random.Random(seed)
    start = rng.randrange(len(clean) // 2)
    end = start + rng.randrange(len(clean) // 6, len(clean) // 3)
    if seed % 2:
        start, end = start - start % TS_PACKET_SIZE, end - end % TS_PACKET_SIZE
    assert read_without_replays(tmp_path, clean[:end] + clean[start:]) == (clean, [LossCause.REPLAY])


def test_reconnect_during_replay_is_removed(tmp_path):
    clean = encode_recording()
    offsets = [find_picture_offset(clean, index) + TS_PACKET_SIZE for index in (20, 30, 40, 50)]
    data = clean[: offsets[3]] + clean[offsets[1] : offsets[2]] + clean[offsets[0] :]
    assert read_without_replays(tmp_path, data) == (clean, [LossCause.REPLAY])


def test_replay_replaces_damaged_original(tmp_path):
    clean = encode_recording()
    original = drop_packets(clean[: find_picture_offset(clean, 40)], get_packets_by_picture(clean)[24][2:3])
    data = original + clean[find_picture_offset(clean, 15) :]
    assert read_without_replays(tmp_path, data) == (clean, [LossCause.REPLAY])


@pytest.mark.parametrize("suffix", [".ts", ".mp4"])
@pytest.mark.parametrize("sender", ["verbatim", "new counters", "new multiplex"])
def test_output_has_each_frame_once(tmp_path, repair, sender, suffix):
    clean = resumed = encode_recording()
    if sender == "new multiplex":
        clean = remux_stream(clean, "mpegts")
        resumed = remux_stream(resumed, "mpegts", {"pcr_period": "200", "pat_period": "0.4"})
    data = (
        clean[: find_picture_offset(clean, 48) + 3 * TS_PACKET_SIZE]
        + resumed[find_picture_offset(resumed, 17) :]
    )
    if sender == "new counters":
        data = ContinuityCounterWriter().write_counters(split_ts_packets(data)).tobytes()
    report, output = repair(data, suffix)
    assert [loss.cause for loss in report.transport_losses] == [LossCause.REPLAY]
    assert (report.pictures, report.damage, report.spans, report.silences) == (72, [], [], [])
    assert compare_frames(decode_frames(output), decode_frames(clean))
    assert len(decode_audio(output)) == len(decode_audio(repair(clean, suffix)[1]))


def test_frames_skips_replay(tmp_path):
    clean = encode_recording()
    (tmp_path / "in").write_bytes(
        clean[: find_picture_offset(clean, 40)] + clean[find_picture_offset(clean, 9) :]
    )
    frames = [frame.planes for frame in streamconceal.frames(tmp_path / "in")]
    assert compare_frames(frames, decode_frames(clean))


@pytest.mark.parametrize("edit", ["loop", "partial loop", "splice", "splice after same start"])
def test_loop_and_splice_keep_all_packets(tmp_path, edit):
    clean = encode_recording()
    first_part = clean[: find_picture_offset(clean, 48)]
    data = {
        "loop": lambda: clean * 3,
        "partial loop": lambda: clean + first_part,
        "splice": lambda: first_part + encode_recording(scene_cut_index=0),
        "splice after same start": lambda: first_part + encode_recording(scene_cut_index=40),
    }[edit]()
    packets, causes = read_without_replays(tmp_path, data)
    assert packets == data
    assert LossCause.REPLAY not in causes
