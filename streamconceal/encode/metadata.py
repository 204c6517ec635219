"""Write captions and HDR metadata into encoded frames, as SEI messages or MPEG-2 user data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from streamconceal.bitstream import sei
from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import Syntax

# Registered user data contains captions, the active format description and HDR10+ metadata.
_PER_FRAME_SEI_TYPES = {sei.REGISTERED_USER_DATA}
# Frame packing, display orientation, mastering display color volume, content light level, alternative
# transfer characteristics and ambient viewing environment.
_PERSISTENT_SEI_TYPES = {45, 47, 137, 144, 147, 148}
ATSC_CAPTION_PREFIX = sei.ATSC_PREFIX + b"GA94\x03"
_CC_ENTRY_SIZE, _MAX_CC_COUNT = 3, 31


def _insert_before_slices(syntax: Syntax[Any], nal_units: list[bytes], inserted: list[bytes]) -> list[bytes]:
    slice_index = next(index for index, nal_unit in enumerate(nal_units) if syntax.is_slice(nal_unit))
    return [*nal_units[:slice_index], *inserted, *nal_units[slice_index:]]


def _build_caption_message(cc_data: bytes) -> tuple[int, bytes]:
    cc_count = len(cc_data) // _CC_ENTRY_SIZE
    return sei.REGISTERED_USER_DATA, ATSC_CAPTION_PREFIX + bytes([0xC0 | cc_count, 0xFF]) + cc_data + b"\xff"


def insert_captions(access_unit: bytes, cc_data: bytes, codec: str) -> bytes:
    """Return the H.264 or HEVC `access_unit` with `cc_data` in an SEI NAL unit (ATSC A/72, SCTE 128)."""
    size = _CC_ENTRY_SIZE * _MAX_CC_COUNT
    messages = [
        _build_caption_message(cc_data[offset : offset + size]) for offset in range(0, len(cc_data), size)
    ]
    return insert_sei_messages(access_unit, messages, codec)


def insert_sei_messages(access_unit: bytes, messages: Sequence[tuple[int, bytes]], codec: str) -> bytes:
    if not messages:
        return access_unit
    syntax = SYNTAXES[codec]()
    leading_zeros, *nal_units = access_unit.split(START_CODE)
    nal_units = _insert_before_slices(syntax, nal_units, syntax.make_sei_units(messages))
    return START_CODE.join([leading_zeros, *nal_units])


class FrameMetadata(NamedTuple):
    sei_messages: list[tuple[int, bytes]]
    suffix_nal_units: list[bytes]


class MetadataCopier:
    """Copy captions and HDR metadata from the original frames, which must be passed in display order."""

    def __init__(self, source_codec: str, target_codec: str) -> None:
        self._source_syntax, self._target_syntax = SYNTAXES[source_codec](), SYNTAXES[target_codec]()
        self._persistent_messages: dict[int, bytes] = {}

    def extract(self, nal_units: Sequence[bytes]) -> FrameMetadata:
        messages = [
            message for nal_unit in nal_units for message in self._source_syntax.parse_sei_messages(nal_unit)
        ]
        self._persistent_messages.update(
            (payload_type, payload)
            for payload_type, payload in messages
            if payload_type in _PERSISTENT_SEI_TYPES
        )
        is_same_codec = self._source_syntax.name == self._target_syntax.name
        suffix_nal_units = [
            nal_unit
            for nal_unit in nal_units
            if is_same_codec and self._source_syntax.is_dolby_vision_rpu(nal_unit)
        ]
        return FrameMetadata(
            [message for message in messages if message[0] in _PER_FRAME_SEI_TYPES | _PERSISTENT_SEI_TYPES],
            suffix_nal_units,
        )

    def add_persistent_messages(self, metadata: FrameMetadata) -> list[tuple[int, bytes]]:
        """Return the messages of `metadata`, after the persistent messages that it does not repeat."""
        payload_types = dict(metadata.sei_messages)
        inherited = (
            message for message in self._persistent_messages.items() if message[0] not in payload_types
        )
        return [*inherited, *metadata.sei_messages]

    def insert(self, nal_units: list[bytes], metadata: FrameMetadata, *, is_key_frame: bool) -> list[bytes]:
        messages = self.add_persistent_messages(metadata) if is_key_frame else metadata.sei_messages
        metadata_nal_units = [
            nal_unit for message in messages for nal_unit in self._target_syntax.make_sei_units([message])
        ]
        return (
            _insert_before_slices(self._target_syntax, nal_units, metadata_nal_units)
            + metadata.suffix_nal_units
        )
