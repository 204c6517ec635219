"""Assemble AAC frames (ISO/IEC 14496-3) with the framing and the channel elements of an intact frame."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from streamconceal.bitstream.bits import BitReader, pack_bits, u
from streamconceal.transport.adts import ADTS_HEADER_SIZE, build_adts_frame
from streamconceal.transport.audio_parser import AAC_LAYOUTS, AudioFrame


class AacElementType(IntEnum):
    SCE = 0
    CPE = 1
    LFE = 3


class AacElement(NamedTuple):
    element_type: AacElementType
    instance_tag: int


_SCE, _CPE, _LFE = AacElementType
_PCE, _END = 5, 7
_ELEMENTS_BY_CHANNEL_CONFIGURATION = {
    1: (_SCE,),
    2: (_CPE,),
    3: (_SCE, _CPE),
    4: (_SCE, _CPE, _SCE),
    5: (_SCE, _CPE, _CPE),
    6: (_SCE, _CPE, _CPE, _LFE),
    7: (_SCE, _CPE, _CPE, _CPE, _LFE),
    11: (_SCE, _CPE, _CPE, _SCE, _LFE),
    12: (_SCE, _CPE, _CPE, _CPE, _LFE),
}
EMPTY_CHANNEL_STREAM = u(8, 100) + u(11, 0) + u(3, 0)
"""global_gain, an ics_info with a long sine window and a max_sfb of 0, and no pulse, TNS or gain control."""
_SBR_OBJECT_TYPES = (5, 29)
_LOAS_SYNC = 0x2B7
_MAX_CONFIGURATION_SIZE = 96


def _list_standard_elements(channel_configuration: int) -> list[AacElement]:
    types = _ELEMENTS_BY_CHANNEL_CONFIGURATION[channel_configuration]
    return [AacElement(item, types[:index].count(item)) for index, item in enumerate(types)]


def _read_program_config(reader: BitReader) -> list[AacElement]:
    reader.skip_bits(10)
    element_count, lfe_count = reader.u(4) + reader.u(4) + reader.u(4), reader.u(2)
    reader.skip_bits(7)
    for mixdown_bit_count in 4, 4, 3:
        reader.skip_bits(mixdown_bit_count * reader.u(1))
    elements = [AacElement(AacElementType(reader.u(1)), reader.u(4)) for _ in range(element_count)]
    return elements + [AacElement(_LFE, reader.u(4)) for _ in range(lfe_count)]


def _read_audio_specific_config(reader: BitReader) -> list[AacElement]:
    object_type = reader.u(5)
    reader.skip_bits(6 * (object_type == 31))
    reader.skip_bits(24 * (reader.u(4) == 15))
    if channel_configuration := reader.u(4):
        return _list_standard_elements(channel_configuration)
    if object_type in _SBR_OBJECT_TYPES:
        reader.skip_bits(24 * (reader.u(4) == 15) + 5)
    reader.skip_bits(1)
    reader.skip_bits(14 * reader.u(1) + 1)
    return _read_program_config(reader)


def _read_stream_mux_config(loas_frame: bytes) -> list[AacElement]:
    reader = BitReader(loas_frame[3:_MAX_CONFIGURATION_SIZE])
    reader.skip_bits(1)
    if has_version := reader.read_flag():
        reader.skip_bits(1)
        reader.skip_bits(8 * (reader.u(2) + 1))
    reader.skip_bits(14)
    if has_version:
        reader.skip_bits(8 * (reader.u(2) + 1))
    return _read_audio_specific_config(reader)


def _read_adts_elements(data: bytes) -> list[AacElement]:
    if channel_configuration := int.from_bytes(data[2:4]) >> 6 & 7:
        return _list_standard_elements(channel_configuration)
    reader = BitReader(data[ADTS_HEADER_SIZE + (0 if data[1] & 1 else 2) : _MAX_CONFIGURATION_SIZE])
    return _read_program_config(reader) if reader.u(3) == _PCE else []


def encode_lacing_size(size: int) -> bytes:
    """Return `size` as a sum of bytes that ends with the first one below 255."""
    return b"\xff" * (size // 255) + bytes([size % 255])


class AacFraming:
    """The channels come from the configuration, because parametric stereo decodes one channel to two."""

    def __init__(self, template: AudioFrame) -> None:
        self._is_latm = template.codec == "aac_latm"
        self._adts_header = template.data if int.from_bytes(template.data[:2]) >> 4 == 0xFFF else None
        elements = []
        if self._is_latm:
            elements = _read_stream_mux_config(template.configuration)
        elif self._adts_header:
            elements = _read_adts_elements(template.data)
        elif template.configuration:
            elements = _read_audio_specific_config(BitReader(template.configuration))
        # A fragmented MP4 file may lack the AudioSpecificConfig, and ADTS the program config element.
        self._elements = elements or _list_standard_elements(
            {count: index for index, count in enumerate(AAC_LAYOUTS, 1)}[
                template.decoded[0].layout.nb_channels
            ]
        )
        self.channel_types = [item for item, _ in self._elements for _ in range(2 if item == _CPE else 1)]
        """The type of the element that contains each coded channel."""

    def build_frame(self, channel_streams: Sequence[str]) -> bytes:
        """Return a frame with one individual_channel_stream for each item of `channel_types`."""
        streams, bits = iter(channel_streams), ""
        for element_type, instance_tag in self._elements:
            bits += u(3, element_type) + u(4, instance_tag)
            bits += "0" + next(streams) + next(streams) if element_type == _CPE else next(streams)
        block = pack_bits(bits + u(3, _END))
        if self._is_latm:
            # The first bit is useSameStreamMux.
            element = pack_bits("1" + BitReader(encode_lacing_size(len(block)) + block).bits)
            return (_LOAS_SYNC << 13 | len(element)).to_bytes(3) + element
        return build_adts_frame(self._adts_header, block) if self._adts_header else block

    def build_silent_frame(self) -> bytes:
        """The frame has no spectral data, so it suits every sample rate."""
        return self.build_frame([EMPTY_CHANNEL_STREAM] * len(self.channel_types))
