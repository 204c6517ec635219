"""Find valid sequences of length-prefixed NAL units (ISO/IEC 14496-15) in damaged data."""

import numpy as np


def find_length_fields(data: bytes, length_size: int, max_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and value of each possible length field that a NAL unit header follows."""
    values = np.frombuffer(data, np.uint8)
    count = max(len(values) - length_size, 0)
    lengths = np.zeros(count, np.uint32)
    for index in range(length_size):
        lengths <<= 8
        lengths |= values[index : index + count]
    # The first bit of a NAL unit is forbidden_zero_bit.
    offsets = np.flatnonzero((lengths > 0) & (lengths <= max_length) & (values[length_size:] < 0x80))
    return offsets, lengths[offsets]


def find_valid_suffix(sample: bytes, length_size: int) -> int:
    """Return the first offset from which the NAL units end exactly with `sample`, or the size of `sample`."""
    offsets, lengths = find_length_fields(sample, length_size, len(sample))
    valid_offsets = {len(sample)}
    for offset, length in zip(offsets[::-1].tolist(), lengths[::-1].tolist(), strict=True):
        if offset + length_size + length in valid_offsets:
            valid_offsets.add(offset)
    return min(valid_offsets)
