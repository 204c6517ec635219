"""Decide which input streams are copied, transcoded or omitted for an output container."""

import io
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

import av
from av.container import OutputContainer
from av.stream import Stream

from streamconceal.bitstream.codecs import SYNTAXES

# FFmpeg lists these codecs as supported by the muxer, but rejects their packets.
_UNSUPPORTED_CODECS = {
    "mp4": {"aac_latm", "truehd", "pcm_bluray", "dvb_subtitle", "hdmv_pgs_subtitle"},
    "mov": {"aac_latm", "truehd", "pcm_bluray", "dvb_subtitle", "hdmv_pgs_subtitle", "opus", "flac"},
    "matroska": {"aac_latm", "pcm_bluray"},
}
_TS_CODECS = {
    "h264",
    "hevc",
    "mpeg2video",
    "aac",
    "aac_latm",
    "ac3",
    "eac3",
    "mp2",
    "mp3",
    "dts",
    "truehd",
    "opus",
    "dvb_subtitle",
}
_FORBIDDEN_MP2_BIT_RATES = {1: (224_000, 256_000, 320_000, 384_000), 2: (32_000, 48_000, 56_000, 80_000)}
"""The bit rates that ISO/IEC 11172-3 forbids in Layer II, by channel count."""
_MIN_MPEG1_SAMPLE_RATE = 32_000
MP4_MUXERS = ("mp4", "mov")
"""The muxers that write the box structure of MP4."""
CONTAINER_NAMES = {"mp4": "MP4", "mov": "QuickTime", "matroska": "Matroska", "mpegts": "MPEG-TS"}


def get_codec_name(stream: Stream) -> str:
    return (
        stream.codec_context.codec.canonical_name
        if stream.codec_context
        else str(getattr(stream, "name", None) or "")
    )


def get_side_data(stream: Stream) -> Mapping[Any, bytes]:
    return stream.codec_context.coded_side_data if stream.codec_context else {}


def is_supported_video(stream: Stream) -> bool:
    return stream.type == "video" and get_codec_name(stream) in SYNTAXES


def _is_adts_compatible(stream: Stream) -> bool:
    """Return whether ADTS headers can describe `stream`; they cannot for some object types or a corrupt
    configuration.
    """
    try:
        with av.open(io.BytesIO(), "w", "adts") as trial_container:
            trial_container.add_stream_from_template(stream, opaque=True)
            trial_container.start_encoding()
    except av.FFmpegError:
        return False
    return True


def _can_store_stream(container: OutputContainer, stream: Stream) -> bool:
    codec, muxer = get_codec_name(stream), container.format.name
    if stream.type == "attachment":
        return muxer == "matroska"
    if stream.type == "data" or not stream.codec_context:
        return False
    if codec == "aac" and not stream.codec_context.extradata and stream.container.format.name != "mpegts":
        # The AudioSpecificConfig is missing, and there are no ADTS headers to derive it from.
        return False
    if (
        muxer == "mp4"
        and codec.startswith("pcm_")
        and cast(av.AudioStream, stream).codec_context.layout.name.endswith(" channels")
    ):
        # MP4 requires a channel layout, not only a channel count.
        return False
    if muxer == "mpegts":
        return codec in _TS_CODECS and (codec != "aac" or _is_adts_compatible(stream))
    return stream.codec_context.name in container.supported_codecs and codec not in _UNSUPPORTED_CODECS[muxer]


def _has_forbidden_bit_rate(stream: Stream) -> bool:
    if not isinstance(stream, av.AudioStream) or get_codec_name(stream) != "mp2":
        return False
    context = stream.codec_context
    forbidden_rates = _FORBIDDEN_MP2_BIT_RATES.get(context.layout.nb_channels, ())
    return context.sample_rate >= _MIN_MPEG1_SAMPLE_RATE and context.bit_rate in forbidden_rates


def _has_codec_parameters(stream: Stream) -> bool:
    attributes = {"audio": ("sample_rate", "channels"), "video": ("width",)}.get(stream.type, ())
    return all((getattr(stream.codec_context, name, None) or 0) > 0 for name in attributes)


def _can_decode(stream: Stream) -> bool:
    with suppress(av.FFmpegError):
        if stream.codec_context:
            stream.codec_context.open(strict=False)
            return True
    return False


def classify_streams(
    streams: Iterable[Stream], muxer: str, on_warning: Callable[[str], None]
) -> tuple[list[Stream], list[Stream]]:
    """Return the streams to copy and the audio streams to transcode. Call `on_warning` for each stream that
    is not copied.
    """
    copied, transcoded = [], []
    with av.open(io.BytesIO(), "w", muxer) as trial_container:
        for stream in streams:
            description = f"{get_codec_name(stream)} {stream.type} stream {stream.id or stream.index}".strip()
            if not _has_codec_parameters(stream):
                on_warning(
                    f"Omitting {description}: no codec parameters were found at the start of the input."
                )
            elif (
                muxer == "mp4"
                and "mp4" not in stream.container.format.name
                and _has_forbidden_bit_rate(stream)
            ):
                on_warning(
                    f"Browsers reject the nonstandard bit rate of {description}; transcoding it to AAC."
                )
                transcoded.append(stream)
            elif _can_store_stream(trial_container, stream):
                copied.append(stream)
            elif stream.type == "audio" and _can_decode(stream):
                on_warning(f"{CONTAINER_NAMES[muxer]} does not support {description}; transcoding it to AAC.")
                transcoded.append(stream)
            else:
                on_warning(f"{CONTAINER_NAMES[muxer]} does not support {description}; omitting it.")
    return copied, transcoded
