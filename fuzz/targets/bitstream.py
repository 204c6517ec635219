"""Fuzz target for H.264, HEVC and MPEG-2 header parsing, decode planning and placeholder writing."""

import io
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import av
import numpy as np

from fuzz.targets import FRAME_SIZE, SEPARATOR
from streamconceal.bitstream.assembler import PictureAssembler, pair_fields
from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.frame_loss.planner import DecodePlanner
from streamconceal.bitstream.model import CodedPicture, Syntax, to_annex_b
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.errors import InputError
from streamconceal.transport.model import Fragment
from tests.support.field_pictures import encode_mpeg2_fields
from tests.support.streams import PROFILES, encode_stream

MAX_LENGTH = 2500
_CODECS = list(SYNTAXES)
_PART_HEADER = struct.Struct("!BHH")
"""The header of each part: flags, then the PTS and DTS in units of 10 ms."""
_FLAG_GAP, _FLAG_NO_TIMESTAMPS, _FLAG_SUSPECTED_GAP = 1, 2, 4
_MAX_PLACEHOLDERS = 34


def _make_part(nal_units: list[bytes], pts: int = 0, dts: int = 0) -> bytes:
    """Serialize `nal_units`, each truncated to 56 bytes because only the headers are parsed."""
    return _PART_HEADER.pack(0, pts // 900 + 16, dts // 900 + 16) + to_annex_b(
        [nal_unit[:56] for nal_unit in nal_units]
    )


def _split_into_parts(stream: bytes) -> list[bytes]:
    with av.open(io.BytesIO(stream)) as container:
        packets = [packet for packet in container.demux() if packet.size]
        return [
            _make_part(bytes(packet).split(START_CODE)[1:7], packet.pts, packet.dts) for packet in packets
        ]


def generate_seeds() -> Iterator[bytes]:
    for profile in PROFILES:
        codec = next(index for index, name in enumerate(_CODECS) if name.startswith(profile.split("-")[0]))
        parts = _split_into_parts(encode_stream(profile, 10, FRAME_SIZE))
        yield bytes([codec]) + SEPARATOR.join(parts[:3])
        yield bytes([codec]) + SEPARATOR.join([*parts[:4], bytes([_FLAG_GAP]) + parts[6][1:], *parts[7:]])
    sequence, fields = encode_mpeg2_fields(3)
    parts = [
        _make_part(sequence * (not field_index) + field_units[:3], 1800 * field_index, 1800 * field_index)
        for field_index, field_units in enumerate(fields)
    ]
    yield bytes([_CODECS.index("mpeg2video")]) + SEPARATOR.join(parts)


def mutate(data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    units = data.split(START_CODE)
    index = rng.randrange(len(units))
    if rng.random() < 0.4:
        return mutate_bytes(data)
    size = rng.choice([4, 12, 56])
    units[index] = mutate_bytes(units[index][:size]) + units[index][size:]
    return START_CODE.join(units)


def _iter_fragments(codec: str, data: bytes) -> Iterator[Fragment]:
    for offset, part in enumerate(data.split(SEPARATOR)):
        flags, pts, dts = _PART_HEADER.unpack_from(part.ljust(_PART_HEADER.size))
        timestamps = (None, None) if flags & _FLAG_NO_TIMESTAMPS else (900 * pts, 900 * dts)
        suspected_gap_offset = offset if flags & _FLAG_SUSPECTED_GAP else None
        yield Fragment(
            0,
            codec,
            part[_PART_HEADER.size :],
            offset,
            *timestamps,
            payload_unit_start=True,
            follows_gap=bool(flags & _FLAG_GAP),
            suspected_gap_offset=suspected_gap_offset,
        )


def _check_picture_writers(syntax: Syntax[Any], picture: CodedPicture[Any]) -> None:
    """Call every `Syntax` method that the repair loop may call for `picture`."""
    references, standalone_picture = syntax.make_standalone(picture)
    for entry in (
        *references,
        standalone_picture,
        syntax.make_placeholder(picture),
        *syntax.make_orphan_candidates(picture) * bool(picture.orphan_slices),
    ):
        assert all(syntax.get_nal_units(entry))
        assert all(
            coded_slice.first_block < end
            for coded_slice, end in zip(entry.slices, entry.slice_ends, strict=True)
        )
    syntax.fill_lost_slices(
        picture,
        [entry.first_block if entry.is_truncated else None for entry in picture.slices],
        lambda shape: np.eye(*shape, dtype=bool),
    )


def check(data: bytes) -> None:
    syntax = SYNTAXES[_CODECS[sum(data[:1]) % len(_CODECS)]]()
    pictures = PictureAssembler(syntax).iter_pictures(split_nal_units(_iter_fragments(syntax.name, data[1:])))
    frame_count = 0
    with suppress(InputError):
        for frame_count, frame in enumerate(DecodePlanner(syntax, pair_fields(pictures)).iter_frames(), 1):
            assert frame.reference_state.decode_index == frame_count
            for picture in frame.pictures:
                if picture.follows_gap or picture.is_placeholder or picture.is_last:
                    _check_picture_writers(syntax, picture)
    assert frame_count <= (1 + _MAX_PLACEHOLDERS) * (data.count(START_CODE) + data.count(SEPARATOR))
