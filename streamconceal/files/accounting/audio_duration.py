"""Measurement of the decodable audio in a file."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

import av
from av.container import InputContainer

from streamconceal.runtime.watchdog import watch_decoder_call
from streamconceal.transport.audio_decoding import STRICT_DECODER_OPTIONS, decode_intact_packet
from streamconceal.transport.containers import iter_packets

_HISTORY_PACKET_COUNT = 1 << 14
_MAX_PADDING_BYTES = 2


def _decode_seconds(packet: av.Packet) -> float:
    with suppress(av.FFmpegError), watch_decoder_call():
        frames = packet.decode()
        return sum(frame.samples / frame.sample_rate for frame in frames if isinstance(frame, av.AudioFrame))
    return 0.0


def _decode_intact_seconds(decoder: av.AudioCodecContext, packet: av.Packet) -> float:
    with watch_decoder_call():
        return sum(frame.samples / frame.sample_rate for frame in decode_intact_packet(decoder, packet) or ())


def measure_output_audio(container: InputContainer) -> float:
    """Return the total duration in seconds of the frames that decode, in all audio streams."""
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    for stream in streams:
        stream.codec_context.options = {"flags2": "+skip_manual"}
    return sum(map(_decode_seconds, iter_packets(container, *streams))) if streams else 0.0


def measure_input_audio(container: InputContainer, streams: Sequence[av.AudioStream]) -> float:
    """Return the total duration in seconds of the frames of `streams` that an output must contain.

    That excludes frames that are corrupt, truncated, retransmitted, or hidden by an edit list.
    """
    decoders = {stream.index: stream.codec_context for stream in streams}
    for decoder in decoders.values():
        decoder.options = dict(STRICT_DECODER_OPTIONS)
    history = OrderedDict[tuple[int, int | None, int], None]()
    total_seconds, previous_sizes, truncated_seconds = 0.0, dict[int, int](), dict[int, float]()
    aac_indices = {stream.index for stream in streams if stream.codec_context.name == "aac"}
    is_transport_stream = container.format.name == "mpegts"
    for packet in iter_packets(container, *streams):
        index = packet.stream_index
        seconds = _decode_intact_seconds(decoders[index], packet)
        key = index, packet.pts, zlib.crc32(memoryview(packet))
        if packet.is_discard or (is_transport_stream and (packet.is_corrupt or key in history)):
            seconds = 0.0
        history[key] = None
        if len(history) > _HISTORY_PACKET_COUNT:
            history.popitem(last=False)
        total_seconds += seconds
        # Unlike AAC, MPEG audio decodes even if the end of the file truncates its frame.
        is_short = packet.size + _MAX_PADDING_BYTES < previous_sizes.get(index, 0)
        truncated_seconds[index] = seconds if is_short and index not in aac_indices else 0.0
        previous_sizes[index] = packet.size
    return total_seconds - sum(truncated_seconds.values())
