"""Fuzz target for the resynchronization of Matroska files."""

import re
from collections.abc import Iterator
from functools import partial

from fuzz.targets import FRAME_SIZE
from fuzz.targets.container_checks import check_container, mutate_container
from tests.support.containers import build_container

MAX_LENGTH = 20_000
_HEADER_PATTERN = re.compile(
    rb"\x18\x53\x80\x67|\x16\x54\xae\x6b|\x1f\x43\xb6\x75|\x1c\x53\xbb\x6b|(?s:[\xa0\xa1\xa3]..?[\x81\x82])"
)

mutate = partial(mutate_container, header_pattern=_HEADER_PATTERN)
check = partial(check_container, demuxer="matroska")


def generate_seeds() -> Iterator[bytes]:
    for layout, profile, audio, frame_count in (
        ("mkv", "h264", "aac", 8),
        ("mkv", "mpeg2-intra", "mp2", 8),
        ("mkv-live", "h264", None, 28),
        ("mkv-live", "hevc", "ac3", 8),
    ):
        yield build_container(layout, profile, audio, frame_count=frame_count, size=FRAME_SIZE)
