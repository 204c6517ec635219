"""Replace the lost and corrupt audio packets of an MP4 or Matroska input."""

from collections.abc import Iterable, Iterator, Sequence

import av

from streamconceal.audio.container_scan import PacketKey, PacketRange, get_packet_key, trim_packet
from streamconceal.audio.gaps import AudioGap, AudioScan
from streamconceal.libav.packets import create_padded_packet
from streamconceal.libav.rationals import to_fraction
from streamconceal.transport.model import TICKS_PER_SECOND


def _iter_replacement_packets(gap: AudioGap[PacketRange], adjacent_packet: av.Packet) -> Iterator[av.Packet]:
    """Yield the packets of `gap`, with timestamps relative to that of `adjacent_packet`."""
    duration = gap.frame_duration / TICKS_PER_SECOND / (to_fraction(adjacent_packet.time_base) or 1)
    first_index = -gap.frame_count if gap.location.is_at_start else 1
    for index, data in enumerate(gap.replacement_frames, first_index):
        packet = create_padded_packet(data)
        packet.stream, packet.time_base = adjacent_packet.stream, adjacent_packet.time_base
        packet.duration, packet.is_keyframe = round(duration), True
        if adjacent_packet.pts is not None:
            packet.pts = packet.dts = adjacent_packet.pts + round(index * duration)
        yield packet


class _TrackRepairer:
    def __init__(self, gaps: Sequence[AudioGap[PacketRange]]) -> None:
        self._gaps = {(gap.location.adjacent_key, gap.location.is_at_start): gap for gap in gaps}
        self._corrupt_keys = {key for gap in gaps for key in gap.location.corrupt_keys}
        self._key: PacketKey | None = None

    def repair_packet(self, packet: av.Packet) -> list[av.Packet]:
        self._key = key = get_packet_key(packet, self._key)
        if key in self._corrupt_keys:
            return []
        packet = trim_packet(packet)
        preceding, subsequent = (
            list(_iter_replacement_packets(gap, packet))
            if (gap := self._gaps.get((key, is_at_start)))
            else []
            for is_at_start in (True, False)
        )
        if subsequent:
            # In MP4, the packet before a timestamp gap lasts until the end of the gap.
            packet.duration = subsequent[0].duration
        return [*preceding, packet, *subsequent]


def repair_audio_packets(
    packets: Iterable[av.Packet], scans: Iterable[AudioScan[PacketRange]]
) -> Iterator[av.Packet]:
    """Yield the demuxed `packets` of all streams, with the gaps of `scans` filled."""
    repairers = {scan.pid: _TrackRepairer(scan.gaps) for scan in scans if scan.gaps}
    for packet in packets:
        repairer = repairers.get(packet.stream_index)
        yield from repairer.repair_packet(packet) if repairer else [packet]
