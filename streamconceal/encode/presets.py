"""Encoder names and parameters for spans, full re-encodes and live output."""

from collections.abc import Mapping
from typing import NamedTuple

from streamconceal.bitstream.h264.slices import H264Header
from streamconceal.bitstream.model import PictureHeader
from streamconceal.errors import InputError
from streamconceal.runtime.tasks import LONG_SPAN_FRAMES

_ENCODER_NAMES = {"h264": "libx264", "hevc": "libx265", "mpeg2video": "mpeg2video"}
# Visually transparent settings: the CRF for x264 and x265, and the quantizer scale for MPEG-2.
_DEFAULT_QUALITY = {"h264": 17, "hevc": 17, "mpeg2video": 2}
_QUALITY_RANGES = {"h264": range(52), "hevc": range(52), "mpeg2video": range(1, 32)}
_X264_PROFILES = {66: "baseline", 77: "main", 88: "baseline"}
_GOP_SIZE = 50
_VBV_BUFFER_SECONDS = 0.3
# This count keeps up with the single-threaded decoder. Further cores encode other spans in parallel.
_THREAD_COUNT = 6
# In HD spans, this search takes 30% less time. At the lower CRF, it gives the same PSNR with 13% more bytes.
_FAST_SEARCH_OPTIONS = {"subq": "1", "motion-est": "dia", "partitions": "i8x8,i4x4"}
_FAST_SEARCH_CRF, _FAST_SEARCH_MIN_HEIGHT = 16.5, 1080


class EncoderConfig(NamedTuple):
    """The name and the options of an FFmpeg video encoder."""

    encoder: str
    options: Mapping[str, str]
    interlaced: bool | None = None
    """Whether to use interlaced coding; None takes the value from the first frame."""

    @property
    def codec(self) -> str:
        return next(codec for codec, encoder in _ENCODER_NAMES.items() if encoder == self.encoder)

    @property
    def has_frame_time_base(self) -> bool:
        """Whether the encoder derives the frame rate from its time base, which is then one frame period."""
        return self.encoder == _ENCODER_NAMES["mpeg2video"]

    @property
    def has_interlaced_coding(self) -> bool:
        return self.encoder != _ENCODER_NAMES["hevc"]

    def merge_options(self, options: Mapping[str, str]) -> "EncoderConfig":
        """Return a copy with `options` applied; x264-params and x265-params are appended, not replaced."""
        list_option_names = (name for name in options if name.endswith("-params") and name in self.options)
        merged_lists = {name: f"{self.options[name]}:{options[name]}" for name in list_option_names}
        return self._replace(options={**self.options, **options, **merged_lists})


RAW_VIDEO_CONFIG = EncoderConfig("rawvideo", {})


def _set_thread_count(config: EncoderConfig, thread_count: int) -> EncoderConfig:
    """Set a fixed `thread_count`, because the output depends on it and must be reproducible."""
    if config.codec != "hevc":
        return config.merge_options({"threads": str(thread_count)})
    params = f"pools={thread_count}:frame-threads=2" if thread_count > 1 else "pools=none:frame-threads=1"
    return config.merge_options({"x265-params": params})


def build_full_reencode_config(
    codec: str, quality: int | None = None, *, lossless: bool = False
) -> EncoderConfig:
    return _set_thread_count(_build_base_config(codec, quality, lossless=lossless), _THREAD_COUNT)


def _build_base_config(codec: str, quality: int | None = None, *, lossless: bool = False) -> EncoderConfig:
    valid_range, level = _QUALITY_RANGES[codec], _DEFAULT_QUALITY[codec] if quality is None else quality
    if level not in valid_range:
        raise InputError(
            f"--quality for {codec} must be from {valid_range.start} to {valid_range.stop - 1}, got {level}"
        )
    if codec == "mpeg2video":
        if lossless:
            raise InputError("MPEG-2 has no lossless mode; use --lossless with --codec h264 or hevc")
        return EncoderConfig(
            _ENCODER_NAMES[codec],
            {"qmin": str(level), "qmax": str(level), "g": "12", "bf": "2", "a53cc": "0"},
        )
    # a53cc is disabled because MetadataCopier copies the captions for all codecs.
    options = {"preset": "veryfast", "crf": str(level), "g": str(_GOP_SIZE), "a53cc": "0"}
    if codec == "h264":
        # Without cpu-independent, x264's output on AVX-512 depends on uninitialized memory.
        params = "aud=1:cpu-independent=1" + (":qp=0" if lossless else "")
        return EncoderConfig(_ENCODER_NAMES[codec], options | {"x264-params": params})
    params = "log-level=none:aud=1:repeat-headers=1:info=0:open-gop=0" + (":lossless=1" if lossless else "")
    return EncoderConfig(_ENCODER_NAMES[codec], options | {"x265-params": params})


def build_span_config(codec: str, source_header: PictureHeader, frame_count: int) -> EncoderConfig:
    """Return a configuration without B frames, so that the span fits the decoding delay of any stream."""
    profile = (
        _X264_PROFILES.get(source_header.sps.profile_idc) if isinstance(source_header, H264Header) else None
    )
    options = {"bf": "0"} | ({"profile": profile} if profile else {})
    if codec == "h264" and source_header.geometry.height >= _FAST_SEARCH_MIN_HEIGHT:
        options |= _FAST_SEARCH_OPTIONS | {"crf": str(_FAST_SEARCH_CRF)}
    return _set_thread_count(
        _build_base_config(codec), _THREAD_COUNT if frame_count > LONG_SPAN_FRAMES else 1
    ).merge_options(options)


def select_faster_preset(config: EncoderConfig) -> EncoderConfig:
    return config.merge_options({"preset": "superfast"}) if "preset" in config.options else config


def build_live_config(
    codec: str, preset: str, *, bit_rate: int, buffer_seconds: float, gop_size: int, zero_latency: bool
) -> EncoderConfig:
    """Return an H.264 or HEVC configuration with closed GOPs of `gop_size` frames and in-band headers.

    The VBV limits the output to `bit_rate` bits per second, with a buffer of `buffer_seconds`.
    """
    options = {
        "preset": preset,
        "b": str(bit_rate),
        "maxrate": str(bit_rate),
        "bufsize": str(round(bit_rate * buffer_seconds)),
        "g": str(gop_size),
        "forced-idr": "1",
    }
    if zero_latency:
        options["tune"] = "zerolatency"
    params = "scenecut=0:open-gop=0:aud=1:repeat-headers=1"
    if codec == "hevc":
        params += ":log-level=none:info=0"
        options["x265-params"] = f"{params}:frame-threads=1" if zero_latency else params
    else:
        options["x264-params"] = f"{params}:sliced-threads=1" if zero_latency else params
    return EncoderConfig(_ENCODER_NAMES[codec], options)


def limit_bit_rate(config: EncoderConfig, bit_rate: float | None) -> EncoderConfig:
    """Limit `config` to `bit_rate` bits per second; None applies no limit."""
    if bit_rate is None:
        return config
    limits = {"maxrate": str(round(bit_rate)), "bufsize": str(round(bit_rate * _VBV_BUFFER_SECONDS))}
    # Under a limit, the additional bytes of the fast search would reduce the quality.
    config = config._replace(
        options={name: value for name, value in config.options.items() if name not in _FAST_SEARCH_OPTIONS}
    )
    # Multithreaded rate control is not deterministic.
    return _set_thread_count(config, 1).merge_options(
        limits | ({"b": str(round(bit_rate * 0.95)), "qmax": "31"} if config.codec == "mpeg2video" else {})
    )
