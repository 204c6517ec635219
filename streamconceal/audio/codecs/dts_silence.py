"""Build silent DTS core frames (ETSI TS 102 114, 5.3 to 5.5). PyAV has no DTS encoder."""

from streamconceal.bitstream.bits import BitReader, pack_bits, u

_SUBBAND_COUNT, _BLOCKS_PER_SUBFRAME = 2, 8
_LINEAR_BIT_ALLOCATION = 5
_CODEBOOK_SELECT_BITS = 24
_DSYNC = 0xFFFF


def build_silent_dts_frame(template: bytes) -> bytes:
    """Return a core frame with the format and the core size of `template`, and no allocated bits."""
    reader = BitReader(template[:18])
    bits = reader.bits
    has_crc, block_count, size = bits[38] == "1", int(bits[39:46], 2) + 1, int(bits[46:60], 2) + 1
    lfe_mode, crc_size = int(bits[85:87], 2), 16 * has_crc
    reader.skip_bits(108 + crc_size)
    channel_count, subframe_count = reader.u(3) + 1, block_count // _BLOCKS_PER_SUBFRAME
    # Clear the flags of the optional fields: CRC, dynamic range, time code, auxiliary data and extensions.
    header = (
        bits[:38] + "0" + bits[39:76] + "000" + bits[79:83] + "00" + bits[85:88] + bits[88 + crc_size :][:16]
    )
    header += u(4, subframe_count - 1) + u(3, channel_count - 1)
    for field in u(5, _SUBBAND_COUNT - 2), u(5, _SUBBAND_COUNT - 1), u(8, 0), u(3, _LINEAR_BIT_ALLOCATION):
        header += field * channel_count
    # The highest codebook indices need no scale factor adjustments.
    header += "1" * _CODEBOOK_SELECT_BITS * channel_count
    side_information = u(5 + 5 * _SUBBAND_COUNT * channel_count, 0)
    lfe_samples = u(16 * lfe_mode + 8, 0) if lfe_mode else ""
    return pack_bits(header + subframe_count * (side_information + lfe_samples + u(16, _DSYNC))).ljust(
        size, b"\0"
    )
