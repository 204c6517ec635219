"""Bit-level reading and writing of headers.

Bits are stored as strings of binary digits, which is the fastest representation in Python at header sizes.
"""

import re

START_CODE = b"\0\0\1"
_NEEDS_ESCAPE = re.compile(rb"\x00\x00(?=[\x00-\x03])")


class BitstreamError(ValueError):
    """A header is truncated or has a value that its standard forbids."""


class PictureTooLargeError(BitstreamError):
    """A header is valid, but its picture size exceeds the supported limit."""


class BitReader:
    def __init__(self, data: bytes) -> None:
        self.bits = u(8 * len(data), int.from_bytes(data))
        self.position = 0

    def u(self, bit_count: int) -> int:
        start = self.position
        self.skip_bits(bit_count)
        return int(self.bits[start : self.position], 2) if bit_count else 0

    def read_flag(self) -> bool:
        self.skip_bits(1)
        return self.bits[self.position - 1] == "1"

    def skip_bits(self, bit_count: int) -> None:
        self.position += bit_count
        if self.position > len(self.bits):
            raise BitstreamError(f"a header is truncated: {self.position} bits needed, got {len(self.bits)}")

    def ue(self, max_value: int = 2**32) -> int:
        marker_position = self.bits.find("1", self.position, self.position + 33)
        if marker_position < 0:
            raise BitstreamError(
                f"a header has a truncated or invalid Exp-Golomb code at bit {self.position}"
            )
        leading_zero_count, self.position = marker_position - self.position, marker_position
        value = self.u(leading_zero_count + 1) - 1
        if value > max_value:
            raise BitstreamError(f"a header field must be from 0 to {max_value}, got {value}")
        return value

    def se(self) -> int:
        code_num = self.ue()
        return (code_num + 1) // 2 if code_num & 1 else -(code_num // 2)

    def skip_exp_golomb(self, code_count: int) -> None:
        for _ in range(code_count):
            self.ue()


def u(bit_count: int, value: int) -> str:
    return f"{value:0{bit_count:d}b}" if bit_count else ""


def ue(value: int) -> str:
    return u(2 * (value + 1).bit_length() - 1, value + 1)


def pack_bits(bits: str) -> bytes:
    """Return `bits` as bytes, padded with zero bits to a byte boundary."""
    return int(bits + "0" * (-len(bits) % 8), 2).to_bytes(-(-len(bits) // 8))


def unescape(data: bytes) -> bytes:
    return data.replace(b"\0\0\3", b"\0\0")


def escape(data: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(b"\0\0\3", data)


def wrap_difference(difference: int, modulus: int) -> int:
    """Return the value nearest to 0 that equals `difference` modulo `modulus`; a tie is positive."""
    return (difference + modulus // 2 - 1) % modulus - modulus // 2 + 1
