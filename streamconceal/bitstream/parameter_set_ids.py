"""Read and rewrite the parameter set IDs in H.264 and HEVC NAL units."""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from streamconceal.bitstream.bits import BitReader, escape, pack_bits, u, ue, unescape
from streamconceal.bitstream.hevc.parameter_sets import skip_profile_tier_level
from streamconceal.bitstream.hevc.slices import IRAP, RASL


class NalLevel(IntEnum):
    """A NAL unit of each level refers to a parameter set of the previous level, its parent."""

    VPS = 0
    SPS = 1
    PPS = 2
    SLICE = 3


_H264_LEVELS = {7: NalLevel.SPS, 8: NalLevel.PPS, 1: NalLevel.SLICE, 5: NalLevel.SLICE}
_HEVC_LEVELS = {32: NalLevel.VPS, 33: NalLevel.SPS, 34: NalLevel.PPS} | dict.fromkeys(
    (*range(max(RASL) + 1), *IRAP), NalLevel.SLICE
)
_HEADER_SIZES = {"h264": 1, "hevc": 2}
# An avcC record can list at most 31 SPS and 255 PPS.
_ID_COUNTS = {"h264": (0, 31, 255), "hevc": (16, 16, 64)}
_VPS_ID_BITS, _SLICE_PREFIX_SIZE, _MAX_PREFIX_SIZE = 4, 12, 128
# No emulation prevention sequence contains such a byte, so the data after it is escaped independently.
_ESCAPE_BOUNDARY = re.compile(rb"[\x04-\xff]|\Z")


class IdField(NamedTuple):
    value: int
    start: int
    stop: int
    """`start` and `stop` are bit offsets in the RBSP."""


class NalIds(NamedTuple):
    level: NalLevel
    set_id: IdField | None
    parent_id: IdField | None


def _read_id(reader: BitReader, bit_count: int = 0) -> IdField:
    start = reader.position
    return IdField(reader.u(bit_count) if bit_count else reader.ue(255), start, reader.position)


def get_nal_level(codec: str, nal_unit: bytes) -> NalLevel | None:
    """Return None unless `nal_unit` is a parameter set or a slice of the base layer."""
    if len(nal_unit) <= _HEADER_SIZES[codec]:
        return None
    if codec == "h264":
        return _H264_LEVELS.get(nal_unit[0] & 0x9F)
    return None if nal_unit[0] & 1 or nal_unit[1] >> 3 else _HEVC_LEVELS.get(nal_unit[0] >> 1)


def parse_ids(codec: str, nal_unit: bytes) -> NalIds | None:
    """Return None if `nal_unit` has no level. Raise BitstreamError if it is corrupt."""
    if (level := get_nal_level(codec, nal_unit)) is None:
        return None
    prefix_size = _SLICE_PREFIX_SIZE if level is NalLevel.SLICE else _MAX_PREFIX_SIZE
    reader = BitReader(unescape(nal_unit[_HEADER_SIZES[codec] : prefix_size]))
    if level is NalLevel.SLICE:
        if codec == "h264":
            reader.skip_exp_golomb(2)
        else:
            reader.skip_bits(1 + (nal_unit[0] >> 1 in IRAP))
        return NalIds(level, None, _read_id(reader))
    if level is NalLevel.PPS:
        return NalIds(level, _read_id(reader), _read_id(reader))
    if level is NalLevel.VPS:
        return NalIds(level, _read_id(reader, _VPS_ID_BITS), None)
    if codec == "h264":
        reader.skip_bits(24)
        return NalIds(level, _read_id(reader), None)
    vps_id = _read_id(reader, _VPS_ID_BITS)
    skip_profile_tier_level(reader, reader.u(4) >> 1)
    return NalIds(level, _read_id(reader), vps_id)


def iter_substitute_ids(codec: str, level: NalLevel, set_id: int) -> Iterator[int]:
    """Yield the IDs that can replace `set_id`, from the highest, which encoders are least likely to use.

    A new PPS ID must change the slice header's size by complete bytes, which keeps the slice data aligned.
    """
    for candidate in reversed(range(_ID_COUNTS[codec][level])):
        if level is not NalLevel.PPS or (len(ue(candidate)) - len(ue(set_id))) % 8 == 0:
            yield candidate


def replace_ids(codec: str, nal_unit: bytes, ids: NalIds, set_id: int, parent_id: int) -> bytes:
    """Return `nal_unit`, whose fields are `ids`, with `set_id` and `parent_id` in the fields that it has."""
    changes = [
        (field, u(_VPS_ID_BITS, value) if level == NalLevel.VPS else ue(value))
        for field, value, level in (
            (ids.set_id, set_id, ids.level),
            (ids.parent_id, parent_id, ids.level - 1),
        )
        if field and field.value != value
    ]
    if not changes:
        return nal_unit
    header_size, size = _HEADER_SIZES[codec], len(nal_unit)
    if ids.level is NalLevel.SLICE and (boundary := _ESCAPE_BOUNDARY.search(nal_unit, _SLICE_PREFIX_SIZE)):
        size = boundary.end()
    bits = BitReader(unescape(nal_unit[header_size:size])).bits
    for field, new_bits in sorted(changes, key=lambda change: -change[0].start):
        bits = bits[: field.start] + new_bits + bits[field.stop :]
    rbsp = pack_bits(bits if ids.level is NalLevel.SLICE else bits.rstrip("0") or "1")
    return nal_unit[:header_size] + escape(rbsp) + nal_unit[size:]
