"""Converts FFmpeg's rational numbers, which are limited to 32 bits and use 0 for an unknown value."""

from fractions import Fraction

import av


def to_fraction(value: av.AVRational) -> Fraction | None:
    """Return `value` as a fraction, or None if it is unknown."""
    return Fraction(value.num, value.den) if value.num and value.den else None
