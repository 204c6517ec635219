"""Assembly of NAL units into coded pictures, and of fields into frames."""

from collections.abc import Iterable, Iterator
from typing import Generic

from streamconceal.bitstream.bits import BitstreamError, PictureTooLargeError
from streamconceal.bitstream.fragment import FragmentEnd
from streamconceal.bitstream.model import CodedFrame, CodedPicture, HeaderT, NalPosition, Slice, Syntax
from streamconceal.bitstream.nal_splitter import (
    MAX_PICTURE_BYTES,
    PICTURE_TOO_LARGE_MESSAGE,
    ZERO_RUN,
    NalUnit,
)
from streamconceal.errors import InputError

# _MAX_SLICES is about twice the macroblock count of the largest supported picture. The header limits are far
# above the values in valid streams.
_MAX_SLICES = 1 << 18
_MAX_HEADERS = 1024
_MAX_HEADER_BYTES = 1 << 18
# A bit error can produce an oversized picture size, but not the same header repeatedly.
_OVERSIZE_REPEAT_THRESHOLD = 3
_OVERSIZE_BYTE_THRESHOLD = 4 * MAX_PICTURE_BYTES


class _OversizeDetector:
    """A detector that distinguishes a video with oversized pictures from one with a corrupt header."""

    def __init__(self) -> None:
        self.error_message: str | None = None
        self._header, self._repeat_count, self._dropped_byte_count = b"", 0, 0

    def record_oversize(self, header: bytes, error: PictureTooLargeError) -> None:
        header = header.rstrip(b"\0")
        self._repeat_count = self._repeat_count + 1 if header == self._header else 1
        self._header, self.error_message = header, str(error)
        if self._repeat_count == _OVERSIZE_REPEAT_THRESHOLD:
            raise InputError(self.error_message)

    def record_accepted(self, nal_data: bytes) -> None:
        if nal_data[:2] == self._header[:2]:
            self._repeat_count = self._dropped_byte_count = 0

    def record_dropped(self, nal_data: bytes) -> None:
        """Count the bytes of a NAL unit that was dropped before the first picture."""
        self._dropped_byte_count += len(nal_data) if self._repeat_count else 0
        if self._dropped_byte_count > _OVERSIZE_BYTE_THRESHOLD:
            raise InputError(self.error_message)


class PictureAssembler(Generic[HeaderT]):
    def __init__(self, syntax: Syntax[HeaderT]) -> None:
        self._syntax = syntax
        self._oversize_detector = _OversizeDetector()
        self._last_error: str | None = None
        self.has_dropped_leading_units = False
        self.dropped_picture_count = 0
        """The number of frames and fields that precede the first picture whose headers can be parsed."""
        self._picture: CodedPicture[HeaderT] | None = None
        self._picture_byte_count = 0
        self._prefix: list[bytes] = []
        self._timestamps: tuple[int, int] | None = None
        self._next_timestamps: tuple[int, int] | None = None
        """The timestamps of a PES packet that starts among the headers of the picture before theirs."""
        self._has_picture_started = False
        self._first_nal_unit: NalUnit | None = None
        """The first NAL unit of the next picture."""
        self._suspected_gap_offset: int | None = None
        self._has_pending_gap = self._has_gap_between_slices = self._has_emitted_picture = False
        self._has_corrupt_pes_header = False

    @property
    def last_error(self) -> str | None:
        """The reason for which NAL units were last dropped."""
        return self._oversize_detector.error_message or self._last_error

    def iter_pictures(self, nal_units: Iterable[NalUnit]) -> Iterator[CodedPicture[HeaderT]]:
        is_open = True
        for nal_unit in nal_units:
            is_open = nal_unit.end is FragmentEnd.OPEN
            yield from self._add_nal_unit(nal_unit)
        if self._picture:
            self._picture.is_last = is_open
        yield from self._finish_picture()

    def _handle_gap(self) -> None:
        self._has_pending_gap = True
        self._timestamps = self._next_timestamps = self._first_nal_unit = None
        self._has_picture_started = False
        self._syntax.handle_gap()

    def _record_timestamps(self, nal_unit: NalUnit) -> None:
        """Assign the timestamps of a PES packet to the first picture that starts in that packet."""
        syntax, is_delimiter = self._syntax, self._syntax.is_delimiter(nal_unit.data)
        if syntax.has_anonymous_slices:
            self._has_picture_started |= syntax.is_picture_start(nal_unit.data)
        # Some multiplexers send the headers of an H.264 picture in a separate PES packet without timestamps.
        is_continuation = syntax.has_anonymous_slices or not (nal_unit.is_aligned or is_delimiter)
        if nal_unit.timestamps and self._has_picture_started and is_continuation:
            self._next_timestamps = nal_unit.timestamps
        else:
            self._timestamps = nal_unit.timestamps or self._timestamps
        self._has_picture_started |= is_delimiter

    def _add_nal_unit(self, nal_unit: NalUnit) -> Iterator[CodedPicture[HeaderT]]:
        if nal_unit.follows_gap:
            self._handle_gap()
        self._has_corrupt_pes_header |= nal_unit.follows_corrupt_header
        self._record_timestamps(nal_unit)
        if self._suspected_gap_offset is None:
            self._suspected_gap_offset = nal_unit.suspected_gap_offset
        if not self._syntax.is_slice(nal_unit.data):
            if nal_unit.is_truncated or len(nal_unit.data.rstrip(b"\0")) > _MAX_HEADER_BYTES:
                return
            nal_unit.data = nal_unit.data[:_MAX_HEADER_BYTES]
        try:
            parsed = self._syntax.parse_nal_unit(nal_unit.data)
        except BitstreamError as error:
            self._drop_nal_unit(nal_unit.data, error)
            return
        self._oversize_detector.record_accepted(nal_unit.data)
        if isinstance(parsed, Slice):
            yield from self._add_slice(parsed, nal_unit)
        elif parsed in (NalPosition.NEW_PICTURE, NalPosition.BEFORE_PICTURE):
            if parsed is NalPosition.NEW_PICTURE:
                yield from self._finish_picture()
            if self._first_nal_unit is None or (nal_unit.timestamps and nal_unit.is_aligned):
                self._first_nal_unit = nal_unit
            self._prefix = [*self._prefix[-_MAX_HEADERS:], nal_unit.data]
        elif (
            parsed is NalPosition.AFTER_PICTURE and self._picture and len(self._picture.suffix) < _MAX_HEADERS
        ):
            self._picture.suffix.append(nal_unit.data)

    def _drop_nal_unit(self, nal_data: bytes, error: BitstreamError) -> None:
        self._last_error = str(error)
        if isinstance(error, PictureTooLargeError):
            self._oversize_detector.record_oversize(nal_data, error)
        if self._picture is None and not self._has_emitted_picture:
            self.has_dropped_leading_units = True
            self.dropped_picture_count += self._syntax.is_picture_start(nal_data)
            self._oversize_detector.record_dropped(nal_data)
        self._handle_gap()

    def _add_slice(self, coded_slice: Slice[HeaderT], nal_unit: NalUnit) -> Iterator[CodedPicture[HeaderT]]:
        if coded_slice.is_dependent and (self._has_pending_gap or self._picture is None):
            return
        zero_run_offset = coded_slice.data.find(ZERO_RUN, 0, len(coded_slice.data.rstrip(b"\0")))
        coded_slice.data = coded_slice.data if zero_run_offset < 0 else coded_slice.data[:zero_run_offset]
        coded_slice.is_truncated = nal_unit.is_truncated or zero_run_offset >= 0
        coded_slice.is_incomplete |= nal_unit.end is FragmentEnd.SHORTENED
        coded_slice.follows_gap = self._has_pending_gap
        if not self._is_in_current_picture(coded_slice):
            yield from self._finish_picture()
            first_nal_unit = self._first_nal_unit or nal_unit
            if not first_nal_unit.is_aligned and nal_unit.timestamps and nal_unit.is_aligned:
                # The prefix was in the previous access unit, where it preceded the slices of another layer.
                first_nal_unit = nal_unit
            self._picture = CodedPicture(
                coded_slice.header,
                [],
                prefix=self._prefix,
                parameter_sets=self._syntax.parameter_sets,
                offset=first_nal_unit.offset,
                is_aligned=self._can_split_before(first_nal_unit),
                timestamps=self._timestamps,
                follows_gap=self._has_pending_gap or self._has_gap_between_slices,
                suspected_gap_offset=self._suspected_gap_offset,
            )
            self._prefix, self._picture_byte_count = [], 0
            self._timestamps, self._next_timestamps = self._next_timestamps, None
            self._suspected_gap_offset, self._has_picture_started = None, False
        assert self._picture is not None
        self._picture_byte_count += len(coded_slice.data) + sum(map(len, self._prefix))
        if self._picture_byte_count > MAX_PICTURE_BYTES:
            raise InputError(PICTURE_TOO_LARGE_MESSAGE)
        if len(self._picture.slices) == _MAX_SLICES:
            raise InputError(f"a picture has more than the limit of {_MAX_SLICES:,} slices")
        # A parameter set may occur between two slices of a picture.
        self._picture.prefix += self._prefix
        self._picture.slices.append(coded_slice)
        self._picture.has_invalid_units |= self._has_corrupt_pes_header
        self._has_corrupt_pes_header = False
        self._prefix, self._has_pending_gap, self._first_nal_unit = [], False, None
        if zero_run_offset >= 0:
            self._handle_gap()

    def _can_split_before(self, first_unit: NalUnit) -> bool:
        """Return whether a picture starts at `first_unit`. After a gap, its earlier units may be lost."""
        data, syntax = first_unit.data, self._syntax
        is_first_header = syntax.is_delimiter(data) or (
            syntax.has_anonymous_slices and not syntax.is_slice(data)
        )
        return first_unit.is_aligned or (
            first_unit.is_addressable and (is_first_header or not self._has_pending_gap)
        )

    def _is_in_current_picture(self, coded_slice: Slice[HeaderT]) -> bool:
        picture = self._picture
        if (
            picture is None
            or not picture.slices
            or picture.header.picture_key != coded_slice.header.picture_key
        ):
            return False
        if self._syntax.has_anonymous_slices:
            return True
        header = coded_slice.header
        if (
            header.geometry != picture.header.geometry
            or header.is_mbaff_frame != picture.header.is_mbaff_frame
        ):
            return False
        # After a gap, another picture can have the same `picture_key`, but no picture repeats a block.
        return coded_slice.first_block > picture.slices[-1].first_block or not (
            self._has_pending_gap or coded_slice.first_block == 0
        )

    def _finish_picture(self) -> Iterator[CodedPicture[HeaderT]]:
        picture, self._picture = self._picture, None
        if picture is None or not picture.slices:
            return
        # If slices have no picture identifier, a gap between two slices may contain complete pictures.
        has_gap = any(coded_slice.follows_gap for coded_slice in picture.slices[1:])
        self._has_gap_between_slices = has_gap and self._syntax.has_anonymous_slices
        if self._timestamps and not self._has_pending_gap and not self._has_gap_between_slices:
            picture.next_dts = self._timestamps[1]
        self._has_emitted_picture = True
        yield picture


def _is_field_pair(first_field: CodedPicture[HeaderT], second_field: CodedPicture[HeaderT]) -> bool:
    first_header, second_header = first_field.header, second_field.header
    if (
        second_header.parity is None
        or first_header.parity == second_header.parity
        or first_header.geometry != second_header.geometry
        or second_header.resets_poc
    ):
        return False
    if (
        second_field.follows_gap
        and (second_header.poc_lsb - first_header.poc_lsb) % first_header.max_poc_lsb > 1
    ):
        return False
    return first_header.frame_key == second_header.frame_key


def pair_fields(pictures: Iterable[CodedPicture[HeaderT]]) -> Iterator[CodedFrame[HeaderT]]:
    pending_field: CodedPicture[HeaderT] | None = None
    for picture in pictures:
        if pending_field is not None and _is_field_pair(pending_field, picture):
            yield CodedFrame([pending_field, picture])
            pending_field = None
            continue
        if pending_field is not None:
            yield CodedFrame([pending_field])
        pending_field = picture if picture.header.parity is not None else None
        if pending_field is None:
            yield CodedFrame([picture])
    if pending_field is not None:
        yield CodedFrame([pending_field])
