"""Compares the loss map with the true loss, from the first block with missing bits to the slice end."""

import random
import re

import numpy as np
import pytest

import streamconceal
from streamconceal.bitstream.bits import BitReader
from tests.support.streams import (
    TS_PACKET_SIZE,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    split_ts_packets,
)

UNFILTERED = {"ec": "0", "skip_loop_filter": "all", "flags": "+output_corrupt"}
ROWS, COLUMNS = 18, 22
TRIAL_COUNT = 24


def get_coding_order(profile):
    row, column = np.indices((ROWS, COLUMNS))
    if profile.startswith("hevc"):
        z_order = np.array([[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]])
        return (row // 4 * 6 + column // 4) * 16 + z_order[row % 4, column % 4]
    return (row // 2 if profile == "h264-mbaff" else row) * COLUMNS + column


def to_block_mask(pixels):
    return pixels.reshape(ROWS, -1, COLUMNS, pixels.shape[1] // COLUMNS).any(axis=(1, 3))


def get_payload_offset(packet):
    return 5 + packet[4] if packet[3] & 0x20 else 4


def find_first_affected_block(data, profile, index, packet_indices, clean):
    """Return the first block, in coding order, that changes when the packets' payloads are randomized."""
    affected_blocks = np.zeros((ROWS, COLUMNS), bool)
    for seed in range(3):
        ts_packets, rng = split_ts_packets(data), np.random.default_rng(seed)
        for packet_index in packet_indices:
            start = get_payload_offset(ts_packets[packet_index])
            ts_packets[packet_index, start:] = rng.integers(4, 256, TS_PACKET_SIZE - start)
        for plane, expected_plane in zip(
            decode_frames(ts_packets.tobytes(), **UNFILTERED)[index], clean[index], strict=True
        ):
            affected_blocks |= to_block_mask(plane != expected_plane)
    return get_coding_order(profile)[affected_blocks].min()


def find_next_slice_start(data, profile, packet_indices):
    remainder = b"".join(
        packet[get_payload_offset(packet) :].tobytes() for packet in split_ts_packets(data)[packet_indices]
    )
    if profile == "mpeg2" and (match := re.search(rb"\0\0\x01([\x01-\xaf])", remainder)):
        return (match[1][0] - 1) * COLUMNS
    if profile == "h264-sliced" and (
        match := re.search(rb"\0\0\x01[\x01\x21\x41\x65](.{4})", remainder, re.DOTALL)
    ):
        return BitReader(match[1]).ue()
    return 1 << 30


@pytest.mark.parametrize("profile", ["h264", "h264-cavlc", "h264-sliced", "h264-mbaff", "hevc", "mpeg2"])
def test_loss_map_has_high_recall_and_few_false_positives(tmp_path, profile):
    data, rng = encode_stream(profile, 14), random.Random(1)
    clean, groups = decode_frames(data, **UNFILTERED), get_packets_by_picture(data)
    # The first picture's slices begin after its parameter sets and the encoder's version SEI.
    loss_positions = [
        (i, n) for i, group in enumerate(groups[:-4]) for n in range(1 if i else 20, len(group) - 1)
    ]
    lost_count = detected_count = false_positive_count = 0
    for index, start in rng.sample(loss_positions, TRIAL_COUNT):
        group = groups[index]
        end = min(start + rng.randint(1, 7), len(group))
        first = find_first_affected_block(data, profile, index, group[start:end], clean)
        lost = (get_coding_order(profile) >= first) & (
            get_coding_order(profile) < find_next_slice_start(data, profile, group[end:])
        )
        (tmp_path / "in.ts").write_bytes(drop_packets(data, group[start:end]))
        frames = streamconceal.frames(tmp_path / "in.ts", mode="live", policy="estimate")
        maps = [to_block_mask(frame.lost) for frame in frames]
        # `inspect` decodes the picture standalone, and must report the same fraction.
        assert streamconceal.inspect(tmp_path / "in.ts").damage[0].share == maps[index].mean()
        lost_count, detected_count = lost_count + lost.sum(), detected_count + (maps[index] & lost).sum()
        false_positive_count += sum(block_mask.sum() for block_mask in maps) - (maps[index] & lost).sum()
    recall, false_positive_ratio = detected_count / lost_count, false_positive_count / lost_count
    print(f"{profile}: {lost_count} lost, {recall:.2%} detected, {false_positive_ratio:.2%} false positives")
    assert recall >= 0.995
    assert false_positive_ratio <= 0.02
