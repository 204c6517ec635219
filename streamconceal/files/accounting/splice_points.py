"""Decoding of an output's video at each change between copied and re-encoded frames."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import av

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.geometry import MAX_PIXELS
from streamconceal.libav.packets import create_padded_packet
from streamconceal.runtime.watchdog import watch_decoder_call
from streamconceal.transport.containers import convert_to_annex_b, parse_decoder_configuration
from streamconceal.transport.format_probe import probe_elementary_codec

_CHECKED_PACKET_COUNT = 4
_MAX_BACKLOG_BYTES, _MAX_HEADER_BYTES = 64 << 20, 4096
# The mask and the values of the first NAL header byte of an IDR or BLA picture.
_INDEPENDENT_NAL_HEADERS = {"h264": (0x1F, range(5, 6)), "hevc": (0x7E, range(16 << 1, 21 << 1))}


class _NumberedPacket(NamedTuple):
    number: int
    packet: av.Packet
    is_copied: bool
    is_checked: bool
    is_start: bool
    """Decoding can start at this packet."""


@dataclass
class _DecodeResults:
    """Sets of packet numbers. Only the packets in `copied` and `reencoded` are checked."""

    copied: set[int] = field(default_factory=set)
    reencoded: set[int] = field(default_factory=set)
    output: set[int] = field(default_factory=set)
    corrupt: set[int] = field(default_factory=set)

    def add_frame(self, frame: av.VideoFrame) -> None:
        if frame.pts is not None:
            (self.corrupt if frame.is_corrupt else self.output).add(frame.pts)
            # The next packet may be the second field, which has no frame of its own.
            if frame.interlaced_frame:
                self.output.add(frame.pts + 1)

    def find_failures(self) -> set[int]:
        missing = (self.copied | self.reencoded) - self.output - self.corrupt
        # A copied frame can have a bit error of its own, but a bad splice corrupts all that follow it.
        is_systematic = len(self.copied) > 1 and self.copied <= self.corrupt
        return missing | (self.reencoded & self.corrupt) | (self.copied if is_systematic else set())


class SplicePointChecker:
    """Decodes the first packets after each splice point of one stream, and those that they can depend on."""

    def __init__(self, video: av.VideoStream) -> None:
        self._video, self._codec = video, video.codec_context.name
        self._length_size = parse_decoder_configuration(video).length_size
        self._extradata = video.codec_context.extradata
        self._decoder: av.VideoCodecContext | None = None
        self._backlog: list[_NumberedPacket] = []
        """The packets since the last key frame that have not been decoded."""
        self._backlog_bytes = self._packet_count = self._remaining_count = 0
        self._key_frame: av.Packet | None = None
        self._was_copied = True
        self._results = _DecodeResults()
        self.failed_numbers: list[int] = []
        """The indices, in decoding order, of the packets after a splice point that did not decode."""

    def _is_independent(self, packet: av.Packet) -> bool:
        mask, values = _INDEPENDENT_NAL_HEADERS.get(self._codec, (0, range(0)))
        nal_units = convert_to_annex_b(bytes(packet), self._length_size)[0].split(START_CODE)[1:]
        return any(nal_unit[0] & mask in values for nal_unit in nal_units if nal_unit)

    def _can_start_decoding(self, packet: av.Packet, *, is_copied: bool) -> bool:
        """FFmpeg also flags I frames that depend on earlier in-band parameter sets as key frames."""
        if not packet.is_keyframe:
            return False
        if self._length_size:
            return is_copied or self._is_independent(packet)
        return probe_elementary_codec(bytes(memoryview(packet)[:_MAX_HEADER_BYTES])) is not None

    def feed(self, packet: av.Packet, *, is_copied: bool) -> None:
        is_splice_point, self._was_copied = is_copied != self._was_copied, is_copied
        is_start = self._can_start_decoding(packet, is_copied=is_copied)
        if packet.has_sidedata("new_extradata"):
            self.finish()
            self._decoder, self._extradata = None, bytes(packet.get_sidedata("new_extradata"))
        if is_start and not self._remaining_count and not is_splice_point:
            self.finish()
        elif is_start and not self._remaining_count and self._is_independent(packet):
            # Only the preceding parameter sets can affect this picture, and the key frame carries those.
            self._backlog = [entry for entry in self._backlog if entry.is_start]
            self._decode_backlog()
            self.finish()
        if is_start and self._key_frame is None:
            self._key_frame = packet
        if self._key_frame is not None:
            if is_splice_point:
                # One more packet is decoded than checked, because it may be a second field.
                self._remaining_count = _CHECKED_PACKET_COUNT + 1
            is_leading = (packet.pts or 0) < (self._key_frame.pts or 0)
            is_checked = not is_leading and (self._remaining_count > 1 or not is_copied)
            self._add_packet(_NumberedPacket(self._packet_count, packet, is_copied, is_checked, is_start))
        self._packet_count += 1

    def _add_packet(self, entry: _NumberedPacket) -> None:
        self._backlog.append(entry)
        self._backlog_bytes += entry.packet.size
        if self._remaining_count:
            self._remaining_count -= 1
            self._decode_backlog()
        elif self._backlog_bytes > _MAX_BACKLOG_BYTES:
            self.finish()

    def _create_decoder(self) -> av.VideoCodecContext:
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(self._codec, "r"))
        decoder.thread_count, decoder.extradata = 1, self._extradata
        decoder.reorder_depth = self._video.codec_context.reorder_depth
        decoder.options = {"skip_loop_filter": "all", "max_pixels": str(2 * MAX_PIXELS)}
        # Otherwise the MPEG-2 decoder discards a delayed frame when the sequence header changes.
        if self._codec == "mpeg2video":
            decoder.options["flags"] = "+low_delay"
        return decoder

    def _decode_backlog(self) -> None:
        for entry in self._backlog:
            if entry.is_checked:
                (self._results.copied if entry.is_copied else self._results.reencoded).add(entry.number)
            packet = create_padded_packet(bytes(entry.packet))
            packet.pts = entry.number
            if not self._decode_packet(packet):
                self._results.corrupt.add(entry.number)
        self._backlog, self._backlog_bytes = [], 0

    def _decode_packet(self, packet: av.Packet | None) -> bool:
        self._decoder = self._decoder or self._create_decoder()
        with suppress(av.FFmpegError), watch_decoder_call():
            for frame in self._decoder.decode(packet):
                self._results.add_frame(frame)
            return True
        return False

    def finish(self) -> None:
        """Complete `failed_numbers`, and discard all decoding state except the parameter sets."""
        if self._decoder:
            self._decode_packet(None)
            self._decoder.flush_buffers()
        self.failed_numbers += self._results.find_failures()
        self._results, self._key_frame = _DecodeResults(), None
        self._backlog, self._backlog_bytes = [], 0
