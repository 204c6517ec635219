"""The codec-independent model of slices, coded pictures and coded frames.

A block index is the position of a 16x16 block in coding order. A gap is a range of lost stream bytes.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.geometry import Geometry, compute_coding_order


@dataclass(kw_only=True, slots=True)
class PictureHeader:
    """The picture-level values of a slice header (in MPEG-2, of the picture header)."""

    geometry: Geometry
    slice_type: str
    """The slice type: "I", "P" or "B"."""
    picture_key: object
    """A value that is equal for the slices of one picture and differs for the next picture."""
    frame_key: object = None
    """A value that is equal for the two fields of one frame."""
    is_reference: bool
    poc_lsb: int
    """The picture order count (POC) modulo `max_poc_lsb`; in MPEG-2, temporal_reference."""
    max_poc_lsb: int
    is_poc_base: bool = True
    """Whether the `poc_lsb` of later pictures is unwrapped against this picture."""
    can_reorder: bool = True
    resets_poc: bool = False
    """Whether the POC restarts at this picture: IDR, BLA, MMCO 5, or an MPEG-2 GOP header."""
    recovery_frame_count: int | None = None
    """The number of frames until the output is exact; None unless the picture is a recovery point."""
    is_output: bool = True
    is_decodable_leading: bool = False
    """Whether the picture, as a leading picture of the first key frame, needs no earlier reference."""
    parity: int | None = None
    """0 for a top field, 1 for a bottom field, None for a frame."""
    is_mbaff_frame: bool = False
    """Whether macroblocks are coded in vertical pairs (MBAFF)."""
    is_interlaced: bool = False
    top_field_first: bool = True
    field_count: int = 2
    """The number of fields for which the frame is displayed: 3 with a repeated field, 4 or 6 if repeated."""

    @property
    def coding_order(self) -> np.ndarray:
        return compute_coding_order(
            self.geometry, is_field=self.parity is not None, is_mbaff_frame=self.is_mbaff_frame
        )

    @property
    def block_count(self) -> int:
        """The highest block index plus 1."""
        return int(self.coding_order.max()) + 1

    @property
    def uses_temporal_mvp(self) -> bool:
        """Whether the picture uses HEVC's temporal motion vector prediction."""
        return False

    @property
    def header_units(self) -> Sequence[bytes]:
        """The non-slice units that this header was parsed from; empty if it is part of the slices."""
        return ()


_ZERO_TAIL = bytes(8)
HeaderT = TypeVar("HeaderT", bound=PictureHeader)
StaticMaskCallback = Callable[[tuple[int, ...]], np.ndarray]
"""A function that returns, for a grid shape, the mask of the picture's cells that are expected to be static.
"""


@dataclass(slots=True)
class Slice(Generic[HeaderT]):
    header: HeaderT
    data: bytes
    first_block: int
    """The block index of the slice's first block."""
    is_dependent: bool = False
    """Whether this is an HEVC dependent slice segment, which needs the preceding segment."""
    is_incomplete: bool = False
    """Whether `data` is shorter than the container or the slice header's entry point offsets require."""
    is_truncated: bool = False
    follows_gap: bool = False
    is_corrupt: bool = False
    """Whether trial decoding showed that `data` is invalid from an unknown position."""

    @property
    def has_zero_tail(self) -> bool:
        """Whether `data` ends with a run of zero bytes, which is either stuffing or a zero-filled gap."""
        return self.data.endswith(_ZERO_TAIL)


class NalPosition(Enum):
    """The position of a non-slice NAL unit relative to the coded pictures."""

    NEW_PICTURE = auto()
    """The unit precedes a picture and never occurs between slices, so the previous picture is complete."""
    BEFORE_PICTURE = auto()
    AFTER_PICTURE = auto()
    DISCARD = auto()


@dataclass(slots=True)
class CodedPicture(Generic[HeaderT]):
    """A coded frame or field."""

    header: HeaderT
    slices: list[Slice[HeaderT]]
    prefix: list[bytes] = field(default_factory=list)
    suffix: list[bytes] = field(default_factory=list)
    parameter_sets: tuple[bytes, ...] = ()
    """The parameter sets that a new decoder needs before this picture."""
    offset: int = 0
    is_aligned: bool = False
    """Whether the picture starts exactly at `offset`."""
    timestamps: tuple[int, int] | None = None
    follows_gap: bool = False
    suspected_gap_offset: int | None = None
    next_dts: int | None = None
    """The DTS of the next picture, if no gap precedes that picture."""
    is_last: bool = False
    """Whether the input ends with this picture, and may have ended inside it."""
    is_placeholder: bool = False
    """Whether the picture was synthesized to make the decoder allocate a buffer for a lost picture."""
    orphan_slices: list[Slice[HeaderT]] = field(default_factory=list)
    """The slices whose picture header was lost and that may belong to this placeholder."""
    has_removed_slices: bool = False
    """Whether orphan slices followed `slices` in the input."""
    has_invalid_units: bool = False
    """Whether the picture's PES header, parameter sets or slices are invalid, even if every block decodes."""

    @property
    def slice_ends(self) -> list[int]:
        """For each slice, the `first_block` of the next received slice, or `block_count` for the last."""
        slice_starts = sorted(
            {*(coded_slice.first_block for coded_slice in self.slices), self.header.block_count}
        )
        return [
            slice_starts[bisect_right(slice_starts, coded_slice.first_block)] for coded_slice in self.slices
        ]

    @property
    def has_gap(self) -> bool:
        """Whether data is known to be missing or corrupt inside the picture."""
        return bool(self.slices[0].first_block) or any(
            coded_slice.is_truncated
            or coded_slice.is_incomplete
            or coded_slice.is_corrupt
            or (coded_slice.follows_gap and index > 0)
            for index, coded_slice in enumerate(self.slices)
        )

    @property
    def non_slice_units(self) -> list[bytes]:
        """All NAL units of the picture except its slices."""
        return [*self.prefix, *self.header.header_units, *self.suffix]


def to_annex_b(nal_units: Sequence[bytes]) -> bytes:
    return START_CODE.join([b"", *nal_units])


@dataclass(slots=True, eq=False)
class ReferenceState:
    """The state of a frame that is retained while other frames may reference it."""

    decode_index: int
    extended_poc: int
    """The POC, unwrapped and never reset. The unit is that of the POC, so this is not a frame index."""
    damage_decode_index: int | None = None
    """The `decode_index` of the latest frame whose loss propagates to this frame."""
    has_no_reference: bool = False
    """Whether the frame derives from a lost frame that had no concealment reference, and is flat gray."""


@dataclass(slots=True, eq=False)
class CodedFrame(Generic[HeaderT]):
    """A frame picture, or the fields of one frame."""

    pictures: list[CodedPicture[HeaderT]]
    reference_state: ReferenceState = field(default_factory=lambda: ReferenceState(0, 0))
    pts: int | None = None
    dts: int | None = None
    poc_step: int = 1
    """The POC increment per frame."""
    references: list[ReferenceState] = field(default_factory=list)
    refresh_decode_index: int = 0
    """Damage with a `decode_index` below this value has been removed by a recovery point."""
    oldest_reference_index: int = 0
    """The `decode_index` of the oldest frame that is a reference after this frame; H.264 only."""
    is_output: bool = True
    precedes_start: bool = False
    """Whether the frame precedes the first exact frame in display order, and so may lack references."""
    resets_decoder: bool = False
    """Whether the decoder must be flushed before this frame."""
    preceding_loss_count: int | None = 0
    """The number of frames lost directly before this frame that have no placeholder.

    None means that the timestamps give no count, so it must be derived from the POC.
    """
    follows_loss: bool = False
    has_suspected_gap: bool = False
    """Whether the frame may contain a gap that the transport layer could not locate."""
    has_missing_blocks: bool = False
    """Whether the decoding pass that owns this object found missing blocks in the received data."""

    @property
    def header(self) -> HeaderT:
        return self.pictures[0].header

    @property
    def has_invalid_data(self) -> bool:
        """Whether data is missing or invalid among the headers or slices, so that a copy may not decode."""
        return any(
            picture.has_invalid_units
            or any(
                coded_slice.follows_gap and (index or not picture.is_aligned)
                for index, coded_slice in enumerate(picture.slices)
            )
            for picture in self.pictures
        )

    @property
    def can_start_decoding(self) -> bool:
        return self.header.recovery_frame_count is not None or all(
            coded_slice.header.slice_type == "I" for coded_slice in self.pictures[0].slices
        )


class MissingReference(NamedTuple):
    """A reference frame that was not received."""

    extended_poc: int
    is_output: bool = True


class ConfigurationLayout(NamedTuple):
    """The layout of a codec's decoder configuration record (ISO/IEC 14496-15)."""

    versions: tuple[int, ...]
    """The accepted values of configurationVersion."""
    length_size_offset: int
    """The byte offset of lengthSizeMinusOne, which the parameter set arrays follow."""
    array_nal_types: tuple[int, ...] | None
    """The valid NAL unit types of the typed arrays, or None for one SPS array and one PPS array."""


class Syntax(Protocol[HeaderT]):
    """The header parser and the placeholder writer of one codec."""

    name: str
    default_poc_step: int
    """The typical POC increment per frame."""
    has_anonymous_slices: bool
    """Whether slice headers lack a picture identifier, as in MPEG-2."""
    can_overrun_truncation: bool
    """Whether the decoder may write blocks far beyond the end of a truncated slice."""
    has_replacement_slices: bool
    """Whether `fill_lost_slices` overwrites lost blocks, which prevents their detection afterwards."""
    key_frame_pattern: re.Pattern[bytes]
    """A pattern that matches a parameter set, a recovery point SEI or a random access picture."""
    configuration_layout: ConfigurationLayout | None
    """The layout of the MP4 and Matroska extradata, or None if the extradata uses start codes."""
    decoder_options: Mapping[str, str]
    """The codec-specific options for FFmpeg's decoder."""
    allocates_substitutes_first: bool
    """Whether FFmpeg's decoder allocates buffers for missing references before the picture's buffer."""
    has_error_resilience: bool
    """Whether FFmpeg's decoder tracks the blocks of a frame picture, and reports those that it misses."""
    has_direct_prediction: bool
    """Whether B pictures can derive motion from the co-located macroblocks of a reference (direct mode)."""
    extra_lookahead_pass_count: int
    """The number of lookahead passes to run in addition to those of the mode."""
    has_field_packets: bool
    """Whether FFmpeg's parser outputs each field picture as a separate packet."""
    parameter_sets: tuple[bytes, ...]

    def is_delimiter(self, data: bytes) -> bool: ...

    def is_slice(self, data: bytes) -> bool: ...

    def is_picture_start(self, data: bytes) -> bool:
        """Return whether `data` is the unit that starts a picture. This needs no parameter sets."""

    def parse_nal_unit(self, data: bytes) -> Slice[HeaderT] | NalPosition: ...

    def is_dolby_vision_rpu(self, data: bytes) -> bool: ...

    def parse_sei_messages(self, data: bytes) -> list[tuple[int, bytes]]:
        """Return the (payload type, payload) pairs in `data`. MPEG-2 ATSC user data is converted to SEI."""

    def make_sei_units(self, messages: Sequence[tuple[int, bytes]]) -> list[bytes]:
        """Return the units that carry `messages`, except for messages that the codec cannot carry."""

    def handle_gap(self) -> None:
        """Discard the state parsed for the next picture, whose slices may have been lost in the gap."""

    def get_nal_units(self, picture: CodedPicture[HeaderT]) -> list[bytes]:
        """Return the NAL units to send to the decoder for `picture`."""

    def fill_lost_slices(
        self,
        picture: CodedPicture[HeaderT],
        first_lost_blocks: Sequence[int | None],
        get_static_mask: StaticMaskCallback,
    ) -> list[bytes]:
        """Return the NAL units of `picture`, with replacement slices for its lost blocks.

        `first_lost_blocks` has a block index for each truncated slice, and None for the other slices. Later
        HEVC pictures use this picture for temporal motion vector prediction, and must not read stale vectors
        from its buffer.
        """

    def make_placeholder(self, picture: CodedPicture[HeaderT]) -> CodedPicture[HeaderT]:
        """Return a placeholder for `picture`, which was received but cannot be decoded."""

    def make_standalone(
        self, picture: CodedPicture[HeaderT]
    ) -> tuple[list[CodedPicture[HeaderT]], CodedPicture[HeaderT]]:
        """Return placeholders for the references of `picture`, and `picture` adapted for a new decoder."""

    def make_orphan_candidates(self, picture: CodedPicture[HeaderT]) -> list[CodedPicture[HeaderT]]:
        """Return one picture with `picture.orphan_slices` for each candidate picture header."""
