"""Build ADTS frames (ISO/IEC 14496-3, 1.A.2)."""

ADTS_HEADER_SIZE = 7
_PROTECTION_ABSENT = 1 << 40
_VARIABLE_RATE_FULLNESS = 0x7FF


def build_adts_template(object_type: int, frequency_index: int, channel_configuration: int) -> bytes:
    """Return an MPEG-4 ADTS header with only the fixed fields set, for `build_adts_frame`."""
    fields = 0xFFF << 44 | (object_type - 1) << 38 | frequency_index << 34 | channel_configuration << 30
    return fields.to_bytes(ADTS_HEADER_SIZE)


def build_adts_frame(template: bytes, payload: bytes) -> bytes:
    """Prefix the raw AAC frame `payload` with a header that has the format of `template` and no CRC."""
    format_fields = int.from_bytes(template[:ADTS_HEADER_SIZE]) >> 26 << 26
    frame_length = ADTS_HEADER_SIZE + len(payload)
    fields = format_fields | _PROTECTION_ABSENT | frame_length << 13 | _VARIABLE_RATE_FULLNESS << 2
    return fields.to_bytes(ADTS_HEADER_SIZE) + payload
