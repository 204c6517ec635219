"""Group the NAL units of RTP video into access units, and detect the encoding of a payload."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from streamconceal.bitstream.bits import START_CODE, BitstreamError, wrap_difference
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import NalPosition, PictureHeader, Slice, to_annex_b
from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.transport.format_probe import probe_elementary_codec
from streamconceal.transport.model import TS_PACKET_SIZE, Fragment, Loss, LossCause
from streamconceal.transport.rtp.nal_units import PAYLOAD_FORMATS, NalUnitAssembler, RtpNalUnit, parse_payload
from streamconceal.transport.rtp.packets import TIMESTAMP_PERIOD, OrderedPacket
from streamconceal.transport.rtp.picture_clock import PictureClock
from streamconceal.transport.timestamps import TimestampUnwrapper
from streamconceal.transport.ts.packets import is_ts_payload

MPEG_TS = "mpegts"
VIDEO_PID = 0x100
"""The PID assigned to the fragments, because RTP has no PIDs."""
_MAX_BUFFERED_UNITS = 1 << 16


def probe_encoding(payload: bytes) -> str | None:
    """Return MPEG_TS, the codec whose sequence-level header is in `payload`, or None."""
    if is_ts_payload(payload, [TS_PACKET_SIZE]):
        return MPEG_TS
    for codec, payload_format in PAYLOAD_FORMATS.items():
        nal_prefixes = (
            nal_fragment.data[:8]
            for nal_fragment in parse_payload(payload, payload_format) or ()
            if nal_fragment.is_start
        )
        if any(probe_elementary_codec(START_CODE + prefix) == codec for prefix in nal_prefixes):
            return codec
    return None


@dataclass
class _AccessUnit:
    nal_units: list[RtpNalUnit] = field(default_factory=list)
    """The units that have not been output yet."""
    slice_timestamps: list[int] = field(default_factory=list)
    header: PictureHeader | None = None
    first_blocks: set[int] = field(default_factory=set)
    """The first block of each slice of the picture that `header` describes."""
    pts: int | None = None
    """None until the first fragment is output."""


class VideoDepacketizer:
    """A depacketizer that finds picture boundaries in the slice headers, because timestamps are unreliable.

    It inserts the SDP's `parameter_sets` before each access unit until an SPS arrives.
    """

    def __init__(
        self, codec: str, parameter_sets: Sequence[bytes] = (), unwrapper: TimestampUnwrapper | None = None
    ) -> None:
        self._codec, self._unwrapper = codec, unwrapper or TimestampUnwrapper()
        self._format, self._syntax = PAYLOAD_FORMATS[codec], SYNTAXES[codec]()
        self._clock = PictureClock(self._syntax.default_poc_step)
        self._assembler = NalUnitAssembler(self._format)
        self._parameter_sets = to_annex_b(parameter_sets)
        for parameter_set in parameter_sets:
            self._parse_nal_unit(parameter_set)
        self._delimiter = START_CODE + self._format.delimiter
        self._packet_timestamp: int | None = None
        self._offset = self._fragment_offset = self._flushed_offset = 0
        self._access_unit = _AccessUnit()
        self._prefix_units: list[RtpNalUnit] = []
        """The units after the last slice. They belong to the picture of the next slice."""
        self._has_gap = self._last_marker = False
        self._markers_end_pictures: bool | None = None

    @property
    def timestamp(self) -> int | None:
        """The latest RTP timestamp, unwrapped and on the clock of the pictures."""
        return None if self._packet_timestamp is None else self._packet_timestamp + self._clock.correction

    def feed(self, ordered_packet: OrderedPacket) -> Iterator[Fragment | Loss]:
        """Yield the fragments and losses for `ordered_packet`. Their offsets count payload bytes."""
        packet, offset = ordered_packet.packet, self._offset
        self._offset += len(packet.payload)
        if ordered_packet.missing_count:
            yield Loss(LossCause.RTP_SEQUENCE, offset, packets=ordered_packet.missing_count)
        last = packet.timestamp if self._packet_timestamp is None else self._packet_timestamp
        timestamp = last + wrap_difference(packet.timestamp - last, TIMESTAMP_PERIOD)
        if packet.payload:
            self._packet_timestamp = timestamp
        for nal_unit in self._assembler.feed(ordered_packet, offset, timestamp):
            yield from self._add_nal_unit(nal_unit)
        if (
            self._offset - self._flushed_offset > MAX_PICTURE_BYTES
            or len(self._access_unit.nal_units) + len(self._prefix_units) > _MAX_BUFFERED_UNITS
        ):
            yield from self.flush()

    def flush(self) -> Iterator[Fragment]:
        """Yield all buffered data. Call this at the end of the input."""
        for nal_unit in self._assembler.flush():
            yield from self._add_nal_unit(nal_unit)
        self._append_prefix_units()
        yield from self._output_nal_units()

    def _parse_nal_unit(self, data: bytes) -> Slice[PictureHeader] | NalPosition | None:
        try:
            return self._syntax.parse_nal_unit(data) if data else None
        except BitstreamError:
            return None

    def _add_nal_unit(self, nal_unit: RtpNalUnit) -> Iterator[Fragment]:
        data = bytes(nal_unit.data)
        if data and self._format.get_nal_unit_type(data) == self._format.sps_type:
            self._parameter_sets = b""
        parsed = self._parse_nal_unit(data)
        if not data or self._syntax.is_slice(data):
            yield from self._add_slice(nal_unit, parsed if isinstance(parsed, Slice) else None)
        elif self._prefix_units or not self._is_suffix(nal_unit, parsed):
            self._prefix_units.append(nal_unit)
            return
        else:
            self._access_unit.nal_units.append(nal_unit)
        self._last_marker = nal_unit.has_marker
        if nal_unit.has_marker and self._markers_end_pictures:
            yield from self._output_nal_units()
            # The delimiter repeats the picture's timestamp to show that no picture was lost before it.
            yield self._build_fragment(self._delimiter + START_CODE, nal_unit.offset, has_timestamp=True)

    def _is_suffix(self, nal_unit: RtpNalUnit, parsed: Slice[PictureHeader] | NalPosition | None) -> bool:
        return bool(self._access_unit.slice_timestamps) and (
            parsed is NalPosition.AFTER_PICTURE
            or (parsed is NalPosition.DISCARD and not self._has_new_timestamp(nal_unit))
        )

    def _has_new_timestamp(self, nal_unit: RtpNalUnit) -> bool:
        return self._access_unit.slice_timestamps[-1:] != nal_unit.timestamps[:1]

    def _add_slice(
        self, nal_unit: RtpNalUnit, coded_slice: Slice[PictureHeader] | None
    ) -> Iterator[Fragment]:
        """Add a slice. `coded_slice` is None if the slice header is lost or cannot be parsed."""
        starts_access_unit = self._is_new_access_unit(nal_unit, coded_slice)
        if self._last_marker and self._markers_end_pictures is not False and coded_slice:
            self._markers_end_pictures = starts_access_unit
        if starts_access_unit:
            yield from self._output_nal_units()
            self._access_unit = _AccessUnit()
        self._append_prefix_units()
        access_unit = self._access_unit
        access_unit.nal_units.append(nal_unit)
        access_unit.slice_timestamps += nal_unit.timestamps
        if coded_slice:
            if access_unit.header and access_unit.header.parity != coded_slice.header.parity:
                access_unit.first_blocks.clear()
            access_unit.header = coded_slice.header
            access_unit.first_blocks.add(coded_slice.first_block)

    def _is_new_access_unit(self, nal_unit: RtpNalUnit, coded_slice: Slice[PictureHeader] | None) -> bool:
        previous_header, has_new_timestamp = self._access_unit.header, self._has_new_timestamp(nal_unit)
        if coded_slice is None or previous_header is None:
            if self._clock.is_irregular:
                return self._last_marker and self._markers_end_pictures is not False
            return has_new_timestamp
        header = coded_slice.header
        if header.picture_key != previous_header.picture_key:
            is_second_field = {header.parity, previous_header.parity} == {0, 1} and (
                header.frame_key == previous_header.frame_key
            )
            return has_new_timestamp or not is_second_field
        # After a gap, another picture can have the same `picture_key`.
        follows_gap = any(unit.follows_gap for unit in (*self._prefix_units, nal_unit))
        return coded_slice.first_block in self._access_unit.first_blocks or (
            follows_gap and has_new_timestamp and not self._clock.is_irregular
        )

    def _append_prefix_units(self) -> None:
        self._access_unit.nal_units += self._prefix_units
        self._prefix_units = []

    def _output_nal_units(self) -> Iterator[Fragment]:
        access_unit = self._access_unit
        nal_units, access_unit.nal_units, self._flushed_offset = access_unit.nal_units, [], self._offset
        if nal_units and access_unit.pts is None:
            access_unit.pts = self._compute_pts(nal_units, access_unit.slice_timestamps)
            self._has_gap |= nal_units[0].follows_gap
            nal_units[0].follows_gap = False
            yield self._build_fragment(
                self._delimiter + self._parameter_sets,
                nal_units[0].offset,
                has_timestamp=True,
                starts_access_unit=True,
            )
        del access_unit.slice_timestamps[:-1]
        for nal_unit in nal_units:
            self._has_gap |= nal_unit.follows_gap or not nal_unit.data
            if nal_unit.data:
                # A trailing start code lets the parser complete the NAL unit without delay.
                data = START_CODE + nal_unit.data + START_CODE * nal_unit.is_complete
                # A gap invalidates the timestamp, so the first NAL unit after a gap repeats it.
                yield self._build_fragment(data, nal_unit.offset, has_timestamp=self._has_gap)

    def _compute_pts(self, nal_units: list[RtpNalUnit], slice_timestamps: list[int]) -> int:
        timestamps: list[int] = []
        gap_indices = set()
        for nal_unit in nal_units:
            if nal_unit.follows_gap:
                gap_indices.add(len(timestamps))
            timestamps += nal_unit.timestamps
        timestamp = self._clock.add_picture(
            timestamps, slice_timestamps or timestamps, gap_indices, self._access_unit.header
        )
        return self._unwrapper.unwrap(VIDEO_PID, timestamp)

    def _build_fragment(
        self, data: bytes, offset: int, *, has_timestamp: bool, starts_access_unit: bool = False
    ) -> Fragment:
        has_gap, self._has_gap = self._has_gap, False
        if starts_access_unit or has_gap:
            self._fragment_offset = offset
        pts = self._access_unit.pts if has_timestamp else None
        return Fragment(
            VIDEO_PID, self._codec, data, self._fragment_offset, pts, pts, starts_access_unit, has_gap
        )
