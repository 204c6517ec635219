"""Prepare copied and re-encoded packets for a container."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Final

import av

from streamconceal.bitstream.bits import START_CODE
from streamconceal.bitstream.model import to_annex_b
from streamconceal.encode.encoder import TIME_BASE
from streamconceal.errors import OutputError
from streamconceal.libav.packets import create_padded_packet
from streamconceal.mux.container.parameter_sets import ParameterSetRenumberer
from streamconceal.splice.spool import Splice, SpooledFrame
from streamconceal.transport.container_tracks import split_sample
from streamconceal.transport.containers import (
    DecoderConfiguration,
    convert_to_annex_b,
    parse_decoder_configuration,
    update_decoder_configuration,
)
from streamconceal.transport.format_probe import probe_elementary_codec

# End of sequence and end of stream are the only valid one-byte H.264 NAL units.
_END_NAL_UNITS = (b"\x0a", b"\x0b")
_NEW_EXTRADATA: Final = "new_extradata"


def to_length_prefixed(data: bytes, length_size: int) -> bytes:
    """Replace the start codes in `data` with `length_size`-byte lengths; 0 keeps the start codes."""
    if not length_size:
        return data
    nal_units = (nal_unit.rstrip(b"\0") for nal_unit in data.split(START_CODE)[1:])
    try:
        return b"".join(
            len(nal_unit).to_bytes(length_size) + nal_unit
            for nal_unit in nal_units
            if len(nal_unit) > 1 or nal_unit[:1] in _END_NAL_UNITS
        )
    except OverflowError:
        raise OutputError(
            f"a re-encoded NAL unit exceeds the input's {length_size}-byte length field; write .ts instead"
        ) from None


def create_packet_from_template(data: bytes, template: av.Packet) -> av.Packet:
    packet = create_padded_packet(data)
    packet.pts, packet.dts, packet.duration = template.pts, template.dts, template.duration
    packet.time_base, packet.is_keyframe = template.time_base, template.is_keyframe
    for side_data in template.iter_sidedata():
        if side_data.data_type != _NEW_EXTRADATA:
            packet.set_sidedata(side_data)
    return packet


def _repair_length_prefixes(packet: av.Packet, length_size: int) -> list[av.Packet]:
    """Return `packet` with consistent NAL unit lengths. Muxers reject other packets, even if the picture is
    intact.
    """
    runs, is_complete = split_sample(bytes(packet), length_size)
    if not length_size or (is_complete and len(runs) == 1):
        return [packet]
    data = to_length_prefixed(b"".join(runs), length_size)
    return [create_packet_from_template(data, packet)] if data else []


def _to_annex_b_packets(packet: av.Packet, configuration: DecoderConfiguration) -> list[av.Packet]:
    """Return `packet` in Annex B format. A key frame without parameter sets gets those of `configuration`."""
    data = b"".join(split_sample(bytes(packet), configuration.length_size)[0])
    has_parameter_sets = probe_elementary_codec(data) is not None
    # If the configuration record is corrupt, FFmpeg's H.264 parser flags no key frames.
    packet.is_keyframe |= has_parameter_sets
    parameter_sets = configuration.parameter_sets if packet.is_keyframe and not has_parameter_sets else b""
    return [create_packet_from_template(parameter_sets + data, packet)] if data else []


def _has_nal_unit(packet: av.Packet, configuration: DecoderConfiguration) -> bool:
    return any(START_CODE in run for run in split_sample(bytes(packet), configuration.length_size)[0])


def create_video_packet(data: bytes, pts: int, dts: int, is_key_frame: bool) -> av.Packet:
    packet = create_padded_packet(data)
    packet.pts, packet.dts, packet.time_base, packet.is_keyframe = pts, dts, TIME_BASE, is_key_frame
    return packet


def apply_splices(
    packets: Iterable[tuple[int, av.Packet]],
    video: av.VideoStream,
    splices: Sequence[Splice],
    *,
    keeps_framing: bool,
) -> Iterator[tuple[int, av.Packet]]:
    """Yield the (input stream index, packet) pairs `packets` with `splices` applied to `video`.

    One re-encoded frame is emitted per replaced packet, which preserves the interleaving.
    """
    configuration = initial_configuration = parse_decoder_configuration(video)
    length_size = configuration.length_size if keeps_framing else 0
    pending_splices = deque(splices)
    pending_frames = deque(iter(splice.coded_frames) for splice in splices)
    has_changed_configuration = False

    def to_indexed_packet(coded_frame: SpooledFrame) -> tuple[int, av.Packet]:
        return video.index, create_video_packet(
            to_length_prefixed(coded_frame.read(), length_size),
            coded_frame.pts,
            coded_frame.dts,
            coded_frame.is_key_frame,
        )

    def copy_packet(packet: av.Packet) -> list[av.Packet]:
        if keeps_framing and not has_changed_configuration:
            return _repair_length_prefixes(packet, length_size)
        # The output has one sample description, so the parameter sets of the others become in-band.
        return [
            create_packet_from_template(to_length_prefixed(bytes(converted), length_size), converted)
            for converted in _to_annex_b_packets(packet, configuration)
        ]

    for stream_index, packet in packets:
        if stream_index != video.index:
            yield stream_index, packet
            continue
        configuration = update_decoder_configuration(configuration, packet)
        has_changed_configuration |= configuration != initial_configuration
        offset = packet.pos or 0
        if (
            pending_splices
            and offset >= pending_splices[0].start
            and not _has_nal_unit(packet, configuration)
        ):
            # The scan does not see such a sample, whose offset may be corrupt and must not end a splice.
            continue
        while pending_splices and pending_splices[0].end is not None and offset >= pending_splices[0].end:
            yield from map(to_indexed_packet, pending_frames.popleft())
            pending_splices.popleft()
        if not pending_splices or offset < pending_splices[0].start:
            yield from ((video.index, copied) for copied in copy_packet(packet))
        else:
            yield from map(to_indexed_packet, islice(pending_frames[0], 1))
    yield from map(to_indexed_packet, chain.from_iterable(pending_frames))


def renumber_packet(packet: av.Packet, renumberer: ParameterSetRenumberer) -> av.Packet:
    length_size = renumberer.length_size
    nal_units = convert_to_annex_b(bytes(packet), length_size)[0].split(START_CODE)[1:]
    rewritten = renumberer.rewrite_access_unit(nal_units, is_key_frame=packet.is_keyframe)
    if [nal_unit.rstrip(b"\0") for nal_unit in rewritten] == [
        nal_unit.rstrip(b"\0") for nal_unit in nal_units
    ]:
        return packet
    return create_packet_from_template(to_length_prefixed(b"\0" + to_annex_b(rewritten), length_size), packet)
