"""Test that a TS track can be split at any offset, including inside a PES packet."""

import random
from itertools import pairwise

import pytest

from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.tracks import TsTrack, iter_fragments
from streamconceal.transport.ts.index import TsIndex
from tests.support.repacked_streams import encode_pictures, mux_pictures
from tests.support.streams import TS_PACKET_SIZE, VIDEO_PID, drop_packets


@pytest.mark.parametrize("seed", range(10))
def test_adjacent_ranges_yield_each_byte_once(tmp_path, seed):
    rng = random.Random(seed)
    clean = mux_pictures(encode_pictures("mpeg2"), "mpeg2video", pes_size=rng.randrange(300, 6000))
    (tmp_path / "in").write_bytes(
        drop_packets(clean, rng.sample(range(5, len(clean) // TS_PACKET_SIZE), seed))
    )
    with (tmp_path / "in").open("rb") as file:
        recording = RandomAccessInput(file, DeclaredLosses())
        index = TsIndex(recording, TS_PACKET_SIZE, lambda offset: None)
        track = TsTrack(recording, index, VIDEO_PID, "mpeg2video", None)
        offsets = [0, *sorted(rng.sample(range(1000, recording.size), 8)), None]
        parts = [
            fragment.data
            for start, end in pairwise(offsets)
            for fragment in iter_fragments(track, start, end)
        ]
        assert b"".join(parts) == b"".join(fragment.data for fragment in iter_fragments(track, 0, None))
