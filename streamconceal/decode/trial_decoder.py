"""Decodes a damaged picture in separate decoders, because the main decoder can decode it only once.

Parsing does not depend on reference pixels, so the picture is decoded standalone, with noise as references.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any, Generic

import numpy as np

from streamconceal.bitstream.bits import escape
from streamconceal.bitstream.geometry import BLOCK_SIZE
from streamconceal.bitstream.model import CodedPicture, HeaderT, Slice, Syntax
from streamconceal.decode import sentinels
from streamconceal.decode.decoder import Decoder, DecodeResult
from streamconceal.decode.loss_map import find_unwritten_blocks
from streamconceal.libav.frame_buffers import FrameBuffer

# The suffixes differ in every bit, and neither parses as the end of a slice or as padding.
TRIAL_SUFFIXES = (escape(bytes(3)) + b"\x80\x55\x80", b"\xff\xff\xff\x7f\xaa\x7f")
_NOISE_TILE_SIZE = 251


@lru_cache(maxsize=8)
def _generate_noise(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    tile = np.random.default_rng(0).integers(64, 192, (_NOISE_TILE_SIZE, _NOISE_TILE_SIZE)).astype(dtype)
    return np.tile(tile, [-(-side // _NOISE_TILE_SIZE) + 1 for side in shape])


def to_block_mask(pixels: np.ndarray, height: int = BLOCK_SIZE, width: int = BLOCK_SIZE) -> np.ndarray:
    padded = np.pad(pixels, ((0, -len(pixels) % height), (0, 0)))
    by_rows = padded.reshape(-1, height, pixels.shape[1]).any(axis=1)
    return np.logical_or.reduceat(by_rows, np.arange(0, pixels.shape[1], width), axis=1)


def get_field(plane: np.ndarray, parity: int | None) -> np.ndarray:
    return plane if parity is None else plane[parity::2]


def find_different_blocks(
    picture: CodedPicture[Any], first_buffer: FrameBuffer, second_buffer: FrameBuffer
) -> np.ndarray:
    """Return a mask of the blocks of `picture` that differ between two decodes."""
    (height, width), parity = first_buffer.planes[0].shape, picture.header.parity
    differs = np.zeros(picture.header.coding_order.shape, bool)
    for first_plane, second_plane in zip(first_buffer.planes, second_buffer.planes, strict=True):
        block_shape = (
            BLOCK_SIZE * first_plane.shape[0] // height,
            BLOCK_SIZE * first_plane.shape[1] // width,
        )
        differs |= to_block_mask(
            get_field(first_plane, parity) != get_field(second_plane, parity), *block_shape
        )
    return differs


class TrialDecoder(Generic[HeaderT]):
    def __init__(self, syntax: Syntax[HeaderT]) -> None:
        self._syntax = syntax

    def decode(self, picture: CodedPicture[HeaderT]) -> FrameBuffer | None:
        return self._decode_standalone(picture, {}).buffer

    def has_slice_error(self, picture: CodedPicture[HeaderT]) -> bool:
        """Return whether the decoder accepts the headers of `picture`, and fails in one of its slices."""
        result = self._decode_standalone(picture, {"err_detect": "explode"})
        return result.has_failed and result.buffer is not None

    def _decode_standalone(self, picture: CodedPicture[HeaderT], options: dict[str, str]) -> DecodeResult:
        # A reused decoder would retain motion vectors from earlier pictures.
        decoder = Decoder(self._syntax.name, {"skip_loop_filter": "all", **options})
        references, isolated_picture = self._syntax.make_standalone(replace(picture, prefix=[], suffix=[]))
        shift = 0
        for trial_picture in (*references, isolated_picture):
            result = decoder.decode(
                [*picture.parameter_sets, *self._syntax.get_nal_units(trial_picture)], picture.header.geometry
            )
            for buffer in filter(
                None,
                (result.buffer, *result.substitute_buffers) if trial_picture is not isolated_picture else (),
            ):
                shift += 5
                for plane in buffer.planes:
                    plane[:] = _generate_noise(plane.shape, plane.dtype)[shift:, shift:][
                        : plane.shape[0], : plane.shape[1]
                    ]
        return result

    def scan_picture(self, picture: CodedPicture[HeaderT]) -> tuple[FrameBuffer | None, np.ndarray | None]:
        """Return the decoded buffer of `picture` and its uncertain blocks."""
        if [coded_slice.first_block for coded_slice in picture.slices] == [0]:
            # All blocks from the first uncertain one are lost, and the suffix does not affect earlier ones.
            suffixed_buffer, overread_blocks = self.find_overread_blocks(picture)
            if overread_blocks is not None and overread_blocks.any():
                return suffixed_buffer, overread_blocks
        buffer = self.decode(picture)
        return buffer, None if buffer is None else self.find_uncertain_blocks(picture)

    def find_uncertain_blocks(self, picture: CodedPicture[HeaderT]) -> np.ndarray | None:
        """Return the lost blocks whose sentinels the main decoder will overwrite."""
        _, overread_blocks = self.find_overread_blocks(picture)
        is_damaged = overread_blocks is not None or picture.slices[0].first_block
        if not (self._syntax.has_replacement_slices and is_damaged and picture.slices[-1].first_block):
            return overread_blocks
        if (buffer := self.decode(picture)) is None:
            return overread_blocks
        unwritten_blocks = find_unwritten_blocks(picture, buffer.planes[0])
        return unwritten_blocks if overread_blocks is None else unwritten_blocks | overread_blocks

    def find_overread_blocks(
        self, picture: CodedPicture[HeaderT]
    ) -> tuple[FrameBuffer | None, np.ndarray | None]:
        """Return the truncated slices decoded with one suffix, and the blocks that differ with the other."""
        slices = picture.slices
        if picture.is_last and not slices[-1].is_truncated:
            # The input may end inside this slice. If it does not, a suffix changes no pixel.
            slices = [*slices[:-1], replace(slices[-1], is_corrupt=True)]
        selected_slices = _select_truncated_slices(slices) if self._syntax.can_overrun_truncation else []
        if not selected_slices:
            return None, None

        def append_suffix(suffix: bytes) -> CodedPicture[HeaderT]:
            slices = [_append_suffix(coded_slice, suffix) for coded_slice in selected_slices]
            return replace(picture, slices=slices)

        with ThreadPoolExecutor(1, "trial-decoder") as executor:
            future = executor.submit(self.decode, append_suffix(TRIAL_SUFFIXES[1]))
            first_buffer, second_buffer = self.decode(append_suffix(TRIAL_SUFFIXES[0])), future.result()
        if first_buffer is None or second_buffer is None:
            return None, None
        return first_buffer, find_different_blocks(picture, first_buffer, second_buffer)

    def restore_orphan_slices(self, picture: CodedPicture[HeaderT]) -> CodedPicture[HeaderT]:
        """Return a placeholder's orphan slices under the first header that decodes them, or `picture`."""
        candidates = self._syntax.make_orphan_candidates(picture) if picture.orphan_slices else []
        return next((candidate for candidate in candidates if self._is_fully_decodable(candidate)), picture)

    def _is_fully_decodable(self, picture: CodedPicture[HeaderT]) -> bool:
        """Return whether every block row that has an untruncated slice is decoded completely."""
        buffer = self.decode(picture)
        if buffer is None:
            return False
        missing = sentinels.find_sentinels(buffer.planes[0])[0]
        column_count = picture.header.geometry.column_count
        rows = [
            coded_slice.first_block // column_count
            for coded_slice in picture.slices
            if not coded_slice.is_truncated
        ]
        return bool(rows) and not missing[rows].any()


def _append_suffix(coded_slice: Slice[HeaderT], suffix: bytes) -> Slice[HeaderT]:
    if coded_slice.is_truncated:
        return replace(coded_slice, data=coded_slice.data + suffix)
    # The trailing zero bytes of a complete NAL unit belong to the next start code.
    return (
        replace(coded_slice, data=coded_slice.data.rstrip(b"\0") + suffix)
        if coded_slice.is_corrupt
        else coded_slice
    )


def _select_truncated_slices(slices: list[Slice[HeaderT]]) -> list[Slice[HeaderT]]:
    selected_slices, is_dependency = [], False
    for coded_slice in reversed(slices):
        if is_dependency or coded_slice.is_truncated or coded_slice.is_corrupt:
            selected_slices.append(coded_slice)
            is_dependency = coded_slice.is_dependent
    return selected_slices[::-1]
