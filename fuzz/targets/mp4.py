"""Fuzz target for the resynchronization of MP4 and fragmented MP4 files."""

import re
from collections.abc import Iterator
from functools import partial

from fuzz.targets import FRAME_SIZE
from fuzz.targets.container_checks import check_container, mutate_container
from tests.support.containers import build_container

MAX_LENGTH = 20_000
_HEADER_PATTERN = re.compile(
    b"moov|trak|st[a-z]{2}|ctts|elst|mdhd|mdat|moof|mfhd|tr[a-z]{2}|tf[a-z]{2}|sidx|avcC|hvcC"
)

mutate = partial(mutate_container, header_pattern=_HEADER_PATTERN)
check = partial(check_container, demuxer="mp4")


def generate_seeds() -> Iterator[bytes]:
    for layout, profile, audio, frame_count in (
        ("mp4", "h264", "aac", 8),
        ("mp4-faststart", "mpeg2", "mp2", 8),
        ("mp4-faststart", "hevc", "pcm_s16le", 2),
        ("mp4-fragments", "h264-intra", "aac", 4),
        ("mp4-cmaf", "h264", None, 28),
    ):
        yield build_container(layout, profile, audio, frame_count=frame_count, size=FRAME_SIZE)
