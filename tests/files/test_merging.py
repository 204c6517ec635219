"""`repair(also=...)`: merging recordings of one broadcast."""

import io
import random
import tracemalloc
from functools import cache

import numpy as np
import pytest

import streamconceal
from streamconceal.errors import InputError, OutputError
from streamconceal.transport.merge import merger
from streamconceal.transport.merge.correspondence import RecordingSummary, find_correspondence
from streamconceal.transport.ts.packetizer import ContinuityCounterWriter, build_pes_packet, packetize_pes
from streamconceal.transport.ts.packets import read_pids
from tests.support.recorder_files import open_recording
from tests.support.streams import (
    AUDIO_PID,
    VIDEO_PID,
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    find_packet_indices,
    get_packets_by_picture,
    remux_stream,
    split_ts_packets,
)

SUBTITLE_PID, PRIVATE_PID, NULL_PID = 0x102, 0x200, 0x1FFF


def encode_clip(profile="h264-intra", **options):
    return encode_stream(profile, 24, (176, 144), audio="ac3", noise_level=0.05, **options)


@cache
def build_broadcast():
    """Return the packets of a constant-rate multiplex with video, audio, subtitles and a private PID."""
    packets = split_ts_packets(remux_stream(encode_clip(), "mpegts", {"muxrate": "1500000"}))
    null_indices, rng = np.flatnonzero(read_pids(packets) == NULL_PID), random.Random(0)
    for pid, indices in ((SUBTITLE_PID, null_indices[::20]), (PRIVATE_PID, null_indices[1::10])):
        units = [
            packetize_pes(pid, build_pes_packet(0xBD, rng.randbytes(99), 99 * int(index)))
            for index in indices
        ]
        packets[indices] = ContinuityCounterWriter().write_counters(np.concatenate(units))
    return packets


def merge_packets(first, second):
    """Return the merged packets and the merger's result."""
    with open_recording(first.tobytes()) as first_input, open_recording(second.tobytes()) as second_input:
        summaries, output = (
            [RecordingSummary(item, 188) for item in (first_input, second_input)],
            io.BytesIO(),
        )
        correspondence = find_correspondence(*summaries)
        result = merger.RecordingMerger(*summaries, correspondence, output).merge(lambda completed: None)
    return split_ts_packets(output.getvalue()), result


def assert_same_pids(packets, expected_packets, pids=(VIDEO_PID, AUDIO_PID, SUBTITLE_PID)):
    for pid in pids:
        assert np.array_equal(
            *(
                rows[(read_pids(rows) == pid) & (rows[:, 3] & 0x10 != 0)]
                for rows in (packets, expected_packets)
            )
        )


def repair_with_others(tmp_path, first, *others, **options):
    paths = [tmp_path / f"{index}.ts" for index in range(len(others) + 1)]
    for path, data in zip(paths, (first, *others), strict=True):
        path.write_bytes(data)
    report = streamconceal.repair(paths[0], tmp_path / "out.ts", also=paths[1:], mode="live", **options)
    return (tmp_path / "out.ts").read_bytes(), report


@pytest.mark.parametrize("seed", range(12))
def test_disjoint_losses_are_recovered_at_any_offset_and_window_size(monkeypatch, seed):
    rng, packets = random.Random(seed), build_broadcast()
    monkeypatch.setattr(merger, "WINDOW_PACKET_COUNT", rng.choice([128, 1 << 15]))
    is_received, offset = np.ones((2, len(packets)), bool), rng.randrange(300)
    is_received[seed % 2, :offset] = False
    position = offset + 100
    while (position := position + rng.randint(1, 40)) < len(packets) - 350:
        length = rng.choice([1, 7, 14, 16, 32, 48, 200])
        is_received[rng.randrange(2), position : position + length] = False
        position += length
    # One receiver keeps neither null packets nor the private PID.
    is_received[seed // 2 % 2] &= ~np.isin(read_pids(packets), [NULL_PID, PRIVATE_PID])
    merged, result = merge_packets(*(packets[mask] for mask in is_received))
    assert_same_pids(merged, packets[0 if seed % 2 else offset :])
    assert_same_pids(merged, packets[is_received[0]], [NULL_PID, PRIVATE_PID])
    assert (result.recovered_count, result.losses, result.conflicts) == (
        len(merged) - is_received[0].sum(),
        [],
        [],
    )


@pytest.mark.parametrize("seed", range(12))
def test_corrupt_second_recording_never_changes_an_intact_one(seed):
    rng, packets = random.Random(seed), build_broadcast()
    other = packets.copy()
    for _ in range(8):
        start, count = rng.randrange(len(other) - 99), rng.choice([1, 7, 16, 32])
        rows = other[start : start + count]
        match rng.randrange(5):
            case 0:
                rows[:, 20:] = np.frombuffer(rng.randbytes(168 * count), np.uint8).reshape(count, -1)
            case 1:
                rows[0, rng.choice([1, 2, 3, 100])] ^= 1 << rng.randrange(8)
            case 2:
                other = np.insert(other, start + count + rng.randrange(40), rows, axis=0)
            case 3:
                other[start : start + 2 * count] = np.roll(other[start : start + 2 * count], count, axis=0)
            case 4:
                other = np.delete(other, slice(start, start + count), axis=0)
    merged, result = merge_packets(packets, other)
    assert np.array_equal(merged, packets)
    assert result.recovered_count == 0


def test_constant_rate_multiplex_is_restored_with_its_null_packets():
    packets = build_broadcast()
    first = np.delete(packets, np.r_[100:170, 400:407], axis=0)
    first[500:520, 1] |= 0x80
    first[600:610] = 0
    merged, result = merge_packets(first, np.delete(packets, np.r_[200:230], axis=0))
    assert np.array_equal(merged, packets)
    assert result.losses == []


def test_renumbered_pids_and_counters_are_matched_by_content():
    packets = build_broadcast()
    other = packets[np.isin(read_pids(packets), [VIDEO_PID, AUDIO_PID, SUBTITLE_PID])]
    other[:, 2] += 0x20
    other[:, 3] = other[:, 3] & 0xF0 | (other[:, 3] + 5) & 0x0F
    assert_same_pids(merge_packets(np.delete(packets, np.r_[300:500], axis=0), other)[0], packets)


@pytest.mark.parametrize("lengths", [(7, 7), (16, 5), (5, 16), (16, 16)])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_adjacent_losses_in_one_picture_give_the_original_file(tmp_path, lengths, is_swapped):
    clean = encode_stream("h264-intra", 4)
    picture = get_packets_by_picture(clean)[2]
    losses = picture[2 : 2 + lengths[0]], picture[2 + lengths[0] : 2 + sum(lengths)]
    assert len(picture) > 2 + sum(lengths)
    losses = losses[::-1] if is_swapped else losses
    output, report = repair_with_others(tmp_path, *(drop_packets(clean, indices) for indices in losses))
    assert output == clean
    assert (report.is_damaged, report.spans, report.recovered_packets) == (
        False,
        [],
        {"other_recording": len(losses[0])},
    )


def test_decoding_selects_the_intact_copy_of_a_corrupt_packet(tmp_path):
    clean = encode_clip()
    pictures, audio_indices = get_packets_by_picture(clean), find_packet_indices(clean, AUDIO_PID)
    first, second = split_ts_packets(clean), split_ts_packets(clean)
    first[[pictures[5][3], audio_indices[20]], 60:70] ^= 0x55
    second[[pictures[9][3], audio_indices[90]], 60:70] ^= 0x55
    output, report = repair_with_others(tmp_path, first.tobytes(), second.tobytes())
    assert output == clean
    assert report.recovered_packets == {"other_recording": 2}


def test_only_packets_that_all_recordings_lack_are_concealed(tmp_path):
    clean = encode_clip()
    pictures = get_packets_by_picture(clean)
    common_loss = [pictures[20][4]]
    losses = [*pictures[5][2:9], *pictures[10]], [*pictures[5][5:12]], [*pictures[5][2:4], *pictures[10][3:]]
    output, report = repair_with_others(
        tmp_path, *(drop_packets(clean, loss + common_loss) for loss in losses)
    )
    assert [damage.frame for damage in report.damage] == [20]
    assert report.recovered_packets == {"other_recording": len(losses[0])}
    assert compare_frames(decode_frames(output)[:19], decode_frames(clean)[:19])


@pytest.mark.parametrize(
    ("build_other", "cause"),
    [
        (lambda: encode_clip("h264-p"), "not the same broadcast"),
        (lambda: remux_stream(encode_clip(), "matroska"), "requires a transport stream"),
        (lambda: b"", "empty"),
    ],
)
def test_unusable_recording_is_named_and_nothing_is_written(tmp_path, build_other, cause):
    with pytest.raises(InputError, match=rf"cannot use .*2\.ts: .*{cause}"):
        repair_with_others(tmp_path, encode_clip(), encode_clip(), build_other())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.ts", "1.ts", "2.ts"]


@pytest.mark.parametrize("option", ["also", "join"])
def test_output_never_replaces_another_input(tmp_path, option):
    first, second = tmp_path / "first.ts", tmp_path / "second.ts"
    for path in (first, second):
        path.write_bytes(encode_clip())
    sources, options = ([first, second], {"join": True}) if option == "join" else (first, {"also": second})
    with pytest.raises(OutputError, match="is the input"):
        streamconceal.repair(sources, second, overwrite=True, **options)
    assert second.read_bytes() == encode_clip()


def test_receipt_covers_the_other_recording(tmp_path):
    source, other, clean = tmp_path / "in.ts", tmp_path / "other.ts", encode_clip()
    source.write_bytes(drop_packets(clean, range(200, 207)))
    other.write_bytes(clean)

    def repair_into_directory(also):
        return streamconceal.repair_many(source, tmp_path / "out", also=also, workers=1, overwrite=True)[0]

    assert repair_into_directory(other).target.read_bytes() == clean
    assert repair_into_directory(other).status == "done before"
    other.write_bytes(b"")
    assert "other.ts" in repair_into_directory(other).cause
    assert "is the input" in repair_into_directory(tmp_path / "out" / "in.ts").cause


def test_nearby_losses_in_filler_data_leave_no_continuity_gap():
    rng = random.Random(0)
    units = [
        build_pes_packet(0xE0, rng.randbytes(900) + b"\xff" * 184 * 60, 3600 * index) for index in range(4)
    ]
    packets = ContinuityCounterWriter().write_counters(
        np.concatenate([packetize_pes(VIDEO_PID, unit) for unit in units])
    )
    merged, _ = merge_packets(np.delete(packets, [90], axis=0), np.delete(packets, np.r_[94:108], axis=0))
    assert np.array_equal(merged, packets)


def test_memory_does_not_depend_on_the_duration_or_the_offset(monkeypatch):
    monkeypatch.setattr(merger, "WINDOW_PACKET_COUNT", 1024)
    rng, peaks = random.Random(0), []
    units = [
        packetize_pes(VIDEO_PID, build_pes_packet(0xE0, rng.randbytes(60_000), 3600 * index))
        for index in range(400)
    ]
    packets = ContinuityCounterWriter().write_counters(np.concatenate(units))
    for count in (len(packets) // 2, len(packets)):
        with (
            open_recording(packets[count - 3000 : count].tobytes()) as first,
            open_recording(packets[:count].tobytes()) as second,
        ):
            tracemalloc.start()
            summaries = [RecordingSummary(item, 188) for item in (first, second)]
            merger.RecordingMerger(*summaries, find_correspondence(*summaries), io.BytesIO()).merge(print)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
