"""The normative tables of ISO/IEC 14496-3 that the AAC encoder needs (4.5.4 and annex 4.A)."""

import numpy as np


def _parse_codewords(text: str) -> list[str]:
    """Each hexadecimal number is a codeword with a leading 1 bit, which marks its length."""
    return [f"{int(word, 16):b}"[1:] for word in text.split()]


def _parse_band_offsets(text: str) -> np.ndarray:
    """Each item is a band width, or WIDTHxCOUNT."""
    runs = [item.partition("x") for item in text.split()]
    return np.cumsum([0, *(int(width) for width, _, count in runs for _ in range(int(count or 1)))])


MAX_SCALEFACTOR_DELTA = 24
SCALEFACTOR_CODEWORDS = _parse_codewords(
    "7ff6 7ff2 3ff7 3ff5 1ff9 1ff7 1ff6 ff9 1ff4 ff8 7f9 7f7 7f5 3f8 3f7 1fa 1f8 1f6 f9 7a 78 3a 1b c 2 1a "
    "1c 3b 79 7b f8 fa 1f7 1f9 3f6 3f9 7f4 7f6 7f8 ff5 ff4 ff6 ff7 1ff5 1ff8 3ff4 3ff6 3ff8 7ff8 "
)
"""The codewords for the differences from -MAX_SCALEFACTOR_DELTA to MAX_SCALEFACTOR_DELTA."""
CODEBOOK_7 = _parse_codewords(
    "2 d 77 f4 1f2 3eb 7ed ff7 c 1c 75 f1 1ec 1ee 3ee 3f5 76 74 f2 1ea 1f1 3e9 3f3 7f5 f3 f0 1eb 1f0 3f1 "
    "3f0 7ec 7fa 1f3 1ed 3e8 3ef 7ef 7f1 7f9 ffb 3ed 1ef 3ea 3f2 7f3 7f8 ff9 ffc 7ee 3ec 3f4 7f4 7f7 ff8 "
    "1ffd 1ffe ff6 7f0 7f2 7f6 ffa ffd 1ffc 1fff "
)
"""The codewords for pairs of magnitudes from 0 to 7."""
CODEBOOK_11 = _parse_codewords(
    "10 26 59 bd 19c 1c6 3a7 790 7c2 7df fe6 ff3 1ffb fec 1ffa 1ffe 78e 25 11 28 54 b7 c2 192 1af 391 3a5 "
    "3b5 79e 7c0 7a2 7cd fd6 1ae 57 27 29 58 b9 c0 18e 1a3 1b8 399 3ac 3c1 7b1 796 7be 7ca 19d bc 55 56 5a "
    "bb c4 191 1a5 1be 396 3ae 3b9 7a1 791 7a5 7d5 194 19a b6 b8 ba c1 18c 19b 1b0 1c3 39e 3ab 3bc 79f 78f "
    "7a9 7cf 193 1bf be bf c3 c5 19e 1a7 1b9 394 3a2 3ba 3c3 7a6 7a7 7bb 7d4 19f 3a0 18f 18d 190 198 1a6 "
    "1b6 1c4 39f 3af 3bf 799 7bf 7b4 7c9 7e7 1a8 3b6 1ab 1a4 1aa 1b2 1c2 1c5 398 3a4 3b8 78c 7a4 7c4 7c6 "
    "7dd 7e8 1ad 7af 392 1bd 1bc 38e 397 39a 3a3 3b1 78d 798 7b7 7d3 7d1 7db fdd 1b4 7de 3a9 39b 39c 3a1 "
    "3aa 3ad 3b3 78b 7b2 7b8 7ce 7e1 7e0 fd2 fe5 1b7 fe3 3bb 3a8 3a6 3b0 3b2 3b7 79b 79a 7ba 7b5 7d6 fd7 "
    "7e4 fd8 fea 1ba fe8 7a0 3bd 3b4 78a 3c4 792 7aa 7b0 7bc 7d7 fd4 fdc fdb fd5 ff0 1c1 ffb 7c8 7a3 795 "
    "79d 7ac 7ae 7c5 7d8 7e2 7e6 fe4 fe7 fe0 fe9 ff7 390 ff2 793 3be 3c0 794 797 7ad 7c3 7c1 7d2 fda fd9 "
    "fdf feb ff4 ffa 395 ff8 7bd 79c 7ab 7a8 7b3 7b9 7d0 7e3 7e5 fe2 fde fed ff1 ff9 ffc 393 1ffd 7dc 7b6 "
    "7c7 7cc 7cb 7d9 7da fd3 fe1 fee fef ff5 ff6 1ffc 1fff 39d 3c2 1b5 1a1 196 197 195 199 1a0 1a2 1ac 1a9 "
    "1b1 1b3 1bb 1c0 38f 24 "
)
"""The codewords for pairs of magnitudes from 0 to 16, where 16 announces an escape sequence."""

# The widths of the scalefactor bands of a long and a short window, by the lowest sample rate that uses them.
_BAND_WIDTHS = {
    88200: ("4x14 8x5 12x5 16x2 24 28 36 44 64x11", "4x6 8x3 16 28 36"),
    64000: ("4x14 8x4 12x3 16x3 20 24x2 28 36 40x18", "4x6 8x3 16 28 36"),
    44100: ("4x10 8x7 12x4 16x2 20x2 24x2 28x2 32x19 96", "4x5 8x3 12x3 16x3"),
    32000: ("4x10 8x7 12x4 16x2 20x2 24x2 28x2 32x22", "4x5 8x3 12x3 16x3"),
    22050: ("4x11 8x10 12x4 16x3 20x2 24x2 28x2 32 36x2 40 44 48 52x2 64x5", "4x7 8x3 12x2 16x2 20"),
    11025: ("8x11 12x9 16x4 20x3 24x2 28x2 32 36 40x2 44 48 52 56 60 64x3", "4x8 8x2 12x2 16 20x2"),
    0: ("12x13 16x7 20x4 24x3 28x2 32 36x2 40 44 48 52 56 60 64 80", "4x7 8x4 12 16 20x2"),
}


def get_band_offsets(sample_rate: int, *, is_short: bool) -> np.ndarray:
    widths = next(widths for min_rate, widths in _BAND_WIDTHS.items() if sample_rate >= min_rate)
    return _parse_band_offsets(widths[is_short])
