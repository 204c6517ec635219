"""Test that the audio parser keeps exactly the frames that lost no bytes."""

import random
from itertools import accumulate

import pytest

from streamconceal.transport.audio_parser import AudioParser
from streamconceal.transport.model import Fragment
from tests.support.audio_streams import encode_audio_stream, read_audio_packets

FRAMES_PER_PES = 5
FRAME_TICKS = {"aac": 1920, "mp2": 2160, "libmp3lame": 2160, "ac3": 2880, "eac3": 2880}


def parse_fragments(fragments):
    parser = AudioParser("")
    return [frame for fragment in fragments for frame in parser.feed(fragment)] + list(parser.finish())


@pytest.mark.parametrize("codec", FRAME_TICKS)
def test_frames_outside_random_gaps_keep_their_bytes_and_timestamps(codec):
    frames, ticks = read_audio_packets(encode_audio_stream(codec))[1:41], FRAME_TICKS[codec]
    for seed in range(10):
        rng, fragments, expected = random.Random(seed), [], []
        for first in range(0, len(frames), FRAMES_PER_PES):
            pes_frames = frames[first : first + FRAMES_PER_PES]
            data, bounds = b"".join(pes_frames), list(accumulate(map(len, pes_frames), initial=0))
            start = end = len(data)
            if first in (10, 15, 25):
                start = rng.randrange(1, len(data) - 400)
                end = start + rng.randrange(1, 400)
            fragments.append(Fragment(0, "", data[:start], first, first * ticks, payload_unit_start=True))
            fragments.append(Fragment(0, "", data[end:], first, follows_gap=start < end))
            expected += [
                (frame, (first + index) * ticks)
                for index, frame in enumerate(pes_frames)
                if bounds[index + 1] <= start or bounds[index] >= end
            ]
        assert [(frame.data, frame.pts) for frame in parse_fragments(fragments)] == expected


@pytest.mark.parametrize("codec", FRAME_TICKS)
def test_corrupt_header_affects_only_its_frame(codec):
    frames = read_audio_packets(encode_audio_stream(codec))[1:21]
    data = b"".join([*frames[:9], b"\x12\x34" + frames[9][2:], *frames[10:]])
    parsed = parse_fragments([Fragment(0, "", data, 0, 0, payload_unit_start=True)])
    assert [(frame.data, frame.pts) for frame in parsed] == [
        (frame, index * FRAME_TICKS[codec]) for index, frame in enumerate(frames) if index != 9
    ]


def test_random_data_yields_no_frames():
    rng = random.Random(0)
    fragments = [
        Fragment(0, "", rng.randbytes(rng.randrange(4000)), index, index * 9000, payload_unit_start=True)
        for index in range(100)
    ]
    assert parse_fragments(fragments) == []
