"""Build the view of a damaged FLV file: its tags, each with a valid header and trailer."""

import re
from typing import NamedTuple

from streamconceal.errors import InputError
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.search import iter_matches

_AUDIO, _VIDEO = 8, 9
_FILE_HEADER_SIZE, _HEADER_SIZE, _TRAILER_SIZE, _CODEC_HEADER_SIZE = 9, 11, 4, 6
_MAX_BODY_SIZE = (1 << 24) - 1
_TAG_HEADER = re.compile(rb"(?=[\x08\x09\x12].{7}\x00\x00\x00)", re.DOTALL)
_ENCRYPTED_TAG_TYPES = (b"\x28", b"\x29")
_AAC, _NAL_CODEC_IDS, _COMMAND_FRAME, _FIRST_WRAPPER_TYPE = 10, (7, 12), 5, 6
_MAX_FOREIGN_TAG_COUNT = 8


class _Tag(NamedTuple):
    offset: int
    type: int
    size: int
    """The size of the body."""
    timestamp: int

    @property
    def body(self) -> int:
        return self.offset + _HEADER_SIZE

    @property
    def end(self) -> int:
        return self.body + self.size + _TRAILER_SIZE

    def build_header(self) -> bytes:
        timestamp = (self.timestamp % (1 << 32)).to_bytes(4)
        return bytes([self.type]) + self.size.to_bytes(3) + timestamp[1:] + timestamp[:1] + bytes(3)

    def build_trailer(self) -> bytes:
        return (_HEADER_SIZE + self.size).to_bytes(_TRAILER_SIZE)


def _detect_codec(tag_type: int, body: bytes) -> bytes | None:
    """Return the codec field of a tag. It is empty if the tag has none, and None if the header is invalid."""
    if not body or tag_type not in (_AUDIO, _VIDEO):
        return b""
    if tag_type == _AUDIO:
        is_valid = (
            body[0] >> 4 != _AAC or body[1:2] == b"\1" or (body[1:2] == b"\0" and body[2:4] != bytes(2))
        )
        return bytes([body[0] >> 4]) if is_valid else None
    frame_type, codec_id = body[0] >> 4 & 7, body[0] & 0x0F
    if body[0] & 0x80:
        # In Enhanced FLV, the low bits are the packet type, and a FourCC follows.
        return b"" if frame_type == _COMMAND_FRAME or codec_id >= _FIRST_WRAPPER_TYPE else body[1:5]
    # FFmpeg would use a frame with a zeroed packet type as the decoder configuration record.
    has_valid_type = body[1:2] in (b"\1", b"\2") or (body[1:2] == b"\0" and body[5:6] in (b"\1", b""))
    is_valid = frame_type > 0 and (
        codec_id not in _NAL_CODEC_IDS or has_valid_type or frame_type == _COMMAND_FRAME
    )
    return bytes([codec_id]) if is_valid else None


class _FlvViewBuilder:
    def __init__(self, recording: RandomAccessInput) -> None:
        self._recording, self.view = recording, ContainerView()
        self._codecs: dict[int, bytes] = {}
        self._foreign_counts = {_AUDIO: 0, _VIDEO: 0}
        self._timing: dict[int, tuple[int, int]] = {}
        """The last timestamp and the last step, by tag type."""
        self._has_valid_trailers = self.has_changes = False

    def _read_tag(self, offset: int) -> _Tag | None:
        header = self._recording.read_corrected(offset, _HEADER_SIZE)
        if not _TAG_HEADER.match(header):
            return None
        return _Tag(offset, header[0], int.from_bytes(header[1:4]), int.from_bytes(header[7:8] + header[4:7]))

    def _has_trailer(self, tag: _Tag) -> bool:
        return self._recording.read_corrected(tag.end - _TRAILER_SIZE, _TRAILER_SIZE) == tag.build_trailer()

    def _is_complete(self, tag: _Tag) -> bool:
        """Some muxers write wrong trailers, so the next header or the end of the file also confirms a tag."""
        is_last = tag.end - _TRAILER_SIZE <= self._recording.size <= tag.end
        return self._has_trailer(tag) or is_last or self._read_tag(tag.end) is not None

    def _find_tag(self, start: int) -> int:
        for offset in iter_matches(self._recording, _TAG_HEADER, start, self._recording.size):
            tag = self._read_tag(offset)
            if (
                tag
                and tag.size
                and (self._has_trailer if self._has_valid_trailers else self._is_complete)(tag)
            ):
                return offset
        return self._recording.size

    def _add_loss(self, cause: LossCause, offset: int, size: int = 0) -> None:
        self.view.losses.append(Loss(cause, offset, size))
        self.has_changes = True

    def _read_codec(self, tag: _Tag) -> bytes | None:
        return _detect_codec(tag.type, self._recording.read(tag.body, min(tag.size, _CODEC_HEADER_SIZE)))

    def _has_expected_codec(self, tag: _Tag) -> bool:
        """FFmpeg would put a tag with another codec into a new stream."""
        if not (codec := self._read_codec(tag)):
            return codec is not None
        is_expected = self._codecs.setdefault(tag.type, codec) == codec
        self._foreign_counts[tag.type] = (
            0 if is_expected or not any(codec) else self._foreign_counts[tag.type] + 1
        )
        if self._foreign_counts[tag.type] > _MAX_FOREIGN_TAG_COUNT:
            raise InputError(
                f"a change of codec in an FLV file is not supported; it precedes offset {tag.offset}"
            )
        return is_expected

    def _append_tag(self, tag: _Tag, *, is_intact: bool = False, is_shortened: bool = False) -> None:
        if not self._has_expected_codec(tag):
            self._add_loss(LossCause.CONTAINER_STRUCTURE, tag.offset, tag.end - tag.offset)
            self.view.mark_gap()
            return
        last_timestamp, _ = self._timing.get(tag.type, (tag.timestamp, 0))
        self._timing[tag.type] = tag.timestamp, tag.timestamp - last_timestamp
        if is_intact:
            self.view.append_range(tag.offset, tag.end)
            return
        self.has_changes = True
        self.view.append_bytes(tag.build_header())
        if is_shortened:
            self.view.mark_shortened()
        self.view.append_range(tag.body, tag.body + tag.size)
        self.view.append_bytes(tag.build_trailer())

    def _append_unconfirmed_tag(self, tag: _Tag) -> None:
        """Append a tag whose trailer is invalid. Zeroed or removed bytes start in or after it."""
        edge = self._recording.read(tag.end - 2 * _TRAILER_SIZE, 2 * _TRAILER_SIZE)
        is_zero_filled = not any(edge[_TRAILER_SIZE:])
        if tag.type == _VIDEO or (is_zero_filled and any(edge)):
            self._append_tag(tag, is_shortened=not is_zero_filled)

    def _restore_tag(self, offset: int, end: int, damaged_tag: _Tag | None) -> _Tag | None:
        """Return the tag that ends at `end`, if its body and trailer show that only its header is lost."""
        size = end - offset - _HEADER_SIZE - _TRAILER_SIZE
        if not 0 < size <= _MAX_BODY_SIZE:
            return None
        for tag_type, (timestamp, step) in self._timing.items():
            tag = _Tag(offset, tag_type, size, timestamp + step)
            if self._has_trailer(tag) and self._read_codec(tag) == self._codecs.get(tag_type):
                is_plausible = damaged_tag and 0 < damaged_tag.timestamp - timestamp <= 2 * step
                return tag._replace(timestamp=damaged_tag.timestamp) if damaged_tag and is_plausible else tag
        return None

    def _skip_damage(self, offset: int, tag: _Tag | None) -> int:
        """Append what remains of `tag`, and return the offset of the next intact tag."""
        next_offset, file_size = self._find_tag(offset + 1), self._recording.size
        if rebuilt_tag := self._restore_tag(offset, next_offset, tag):
            self._add_loss(LossCause.CONTAINER_STRUCTURE, offset, _HEADER_SIZE)
            self._append_tag(rebuilt_tag)
            return next_offset
        if tag is None or tag.end <= next_offset:
            start = tag.end - _TRAILER_SIZE if tag else offset
            self._add_loss(LossCause.CONTAINER_STRUCTURE, start, next_offset - start)
            if tag:
                self._append_unconfirmed_tag(tag)
        else:
            is_truncated = next_offset == file_size
            self._add_loss(LossCause.TRUNCATED if is_truncated else LossCause.MISPLACED_DATA, next_offset)
            size = next_offset - tag.body - (0 if is_truncated else _TRAILER_SIZE)
            if tag.type == _VIDEO and size > _CODEC_HEADER_SIZE:
                self.view.truncation_offset = self.view.size + 1 if is_truncated else None
                self._append_tag(tag._replace(size=size), is_shortened=not is_truncated)
        self.view.mark_gap()
        return next_offset

    def build(self) -> None:
        header = self._recording.read(0, _FILE_HEADER_SIZE)
        offset = _FILE_HEADER_SIZE + _TRAILER_SIZE
        self.view.append_bytes(header[:5] + _FILE_HEADER_SIZE.to_bytes(4) + bytes(_TRAILER_SIZE))
        if (declared_offset := int.from_bytes(header[5:]) + _TRAILER_SIZE) != offset:
            self.has_changes, offset = True, declared_offset if self._read_tag(declared_offset) else offset
        while offset < self._recording.size:
            tag = self._read_tag(offset)
            if tag and self._has_trailer(tag):
                self._has_valid_trailers |= not self._codecs
                self._append_tag(tag, is_intact=True)
            elif tag and self._is_complete(tag):
                if self._has_valid_trailers and tag.end <= self._recording.size:
                    self._add_loss(LossCause.CONTAINER_STRUCTURE, tag.end - _TRAILER_SIZE, _TRAILER_SIZE)
                self._append_tag(tag)
            elif not self._codecs and self._recording.read(offset, 1) in _ENCRYPTED_TAG_TYPES:
                raise InputError("the FLV file is encrypted")
            else:
                offset = self._skip_damage(offset, tag)
                continue
            offset = tag.end


def build_flv_view(recording: RandomAccessInput) -> ContainerView | None:
    """Return None if the structure of the file is intact."""
    builder = _FlvViewBuilder(recording)
    builder.build()
    return builder.view if builder.has_changes else None
