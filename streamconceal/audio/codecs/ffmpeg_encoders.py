"""Replacement encoders that align one of FFmpeg's encoders with the frames of the track."""

import numpy as np

from streamconceal.audio.codecs.base import ReplacementEncoder, build_kbd_slope
from streamconceal.audio.codecs.decoding import has_opus_control_header, remove_opus_control_header
from streamconceal.audio.codecs.ffmpeg_encoding import compute_bit_rate, encode_samples
from streamconceal.bitstream.bits import BitReader
from streamconceal.transport.audio_parser import AudioFrame
from streamconceal.waveform.gap import SampleGap

_AC3_SLOPE = build_kbd_slope(256, 5)
_AC3_SERVICE_TYPES = ("ma", "ef", "vi", "hi", "di", "co", "em")
_AC3_CENTER_LEVELS, _AC3_SURROUND_LEVELS = (0.707, 0.595, 0.5, 0.595), (0.707, 0.5, 0, 0.5)
_MP2_DELAY = 481
_MP2_MARGIN = 64
"""The samples that are this far outside a lost frame still lack a significant part."""
_MP2_DUAL_CHANNEL = 2
_CELT_OVERLAP, _SILK_DELAY, _SILK_RECOVERY_SIZE = 120, 312, 960
_OPUS_PRIMING_SECONDS = 0.1
_OPUS_CUTOFFS = (4000,) * 4 + (6000,) * 4 + (8000,) * 4 + (12000,) * 2 + (20000,) * 2
"""The bandwidths of the SILK and hybrid configurations (RFC 6716, 3.1). The other ones are CELT."""


class PcmEncoder(ReplacementEncoder):
    """Encodes a codec whose frames are independent, and is the base for those with a delay."""

    _delay = 0
    """The number of samples by which encoding and decoding delay the signal."""
    _priming_frame_count = 0
    _start_offset = _stop_offset = 0
    """The position of the missing samples, relative to the output of the lost frames."""
    _slope = np.zeros(0, np.float32)

    def locate_gap(self, samples: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, SampleGap]:
        gap = SampleGap(start + self._start_offset, stop + self._stop_offset, self._slope, self._slope)
        return np.pad(samples, ((0, 0), (0, max(gap.extent.stop - samples.shape[1], 0)))), gap

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        return encode_samples(self._template, samples, {})

    def encode_gap(self, signal: np.ndarray, gap: SampleGap, max_frame_size: int) -> list[bytes]:
        start, stop = gap.start - self._start_offset, gap.stop - self._stop_offset
        frame_size, priming_count = self._template.sample_count, self._priming_frame_count
        padded = np.pad(signal, ((0, 0), (priming_count * frame_size, self._delay)))
        samples = padded[:, start + self._delay : stop + self._delay + priming_count * frame_size]
        return self._encode_samples(samples, max_frame_size)[priming_count:][: (stop - start) // frame_size]


class Ac3Encoder(PcmEncoder):
    """Encodes AC-3 and E-AC-3 with the frame size and the level metadata of the track (ATSC A/52)."""

    _delay, _priming_frame_count, _slope = len(_AC3_SLOPE), 1, _AC3_SLOPE
    _start_offset = _stop_offset = len(_AC3_SLOPE) // 2

    def _read_metadata(self) -> dict[str, str]:
        reader, options = BitReader(self._template.data[5:12]), dict[str, object]()
        is_enhanced = reader.u(5) > 10
        if not is_enhanced:
            service_type, channel_mode = reader.u(3), reader.u(3)
            if service_type < len(_AC3_SERVICE_TYPES):
                options["audio_service_type"] = _AC3_SERVICE_TYPES[service_type]
            if channel_mode & 1 and channel_mode != 1:
                options["center_mixlev"] = _AC3_CENTER_LEVELS[reader.u(2)]
            if channel_mode & 4:
                options["surround_mixlev"] = _AC3_SURROUND_LEVELS[reader.u(2)]
            if channel_mode == 2:
                options["dsur_mode"] = reader.u(2) % 3
            reader.skip_bits(1)
        options["dialnorm"] = -(reader.u(5) or 31)
        return {name: str(value) for name, value in options.items()}

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        metadata = self._read_metadata()
        # The encoder rejects a commentary or emergency service that is not mono.
        if len(samples) > 1 and metadata.get("audio_service_type") in ("co", "em"):
            del metadata["audio_service_type"]
        return encode_samples(self._template, samples, metadata)


class Mp2Encoder(PcmEncoder):
    _delay, _priming_frame_count = _MP2_DELAY, 1
    _start_offset, _stop_offset = _MP2_DELAY // 2 - _MP2_MARGIN, _MP2_DELAY // 2 + _MP2_MARGIN

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        # Keep the copyright and emphasis fields, and the dual channel mode, which has the syntax of stereo.
        fields = self._template.data[3]
        mask = 0xCF if fields >> 6 == _MP2_DUAL_CHANNEL else 0x0F
        return [
            data[:3] + bytes([data[3] & ~mask | fields & mask]) + data[4:]
            for data in encode_samples(self._template, samples, {})
        ]


def _build_lost_opus_packet(packet: bytes, extradata: bytes) -> bytes:
    """Return a packet like `packet` with empty frames, which libopus conceals (RFC 6716, 3.2 and B)."""
    code = packet[0] & 3
    header = bytes([packet[0] | 3, packet[1] & 0x3F if code == 3 else 1 + bool(code)])
    stream_count = extradata[19] if len(extradata) > 19 and extradata[18] else 1
    return (header + b"\0") * (stream_count - 1) + header


class OpusEncoder(PcmEncoder):
    """Opus predicts each frame from the state that the previous one left.

    The encoder therefore first encodes the audio before the gap, in the same mode, to approximate that state.
    """

    _stop_offset, settling_size = _CELT_OVERLAP, 3840

    def __init__(self, template: AudioFrame, silent_frame: bytes) -> None:
        packet = (
            remove_opus_control_header(template.data) if has_opus_control_header(template) else template.data
        )
        # Silence would lower the band energies, from which those of the next frames are predicted.
        super().__init__(template, _build_lost_opus_packet(packet, template.configuration))
        configuration = packet[0] >> 3
        self._delay, self._options = _CELT_OVERLAP, {"application": "lowdelay"}
        if configuration < len(_OPUS_CUTOFFS):
            # The next SILK frame is predicted from the placeholder's waveform, so it is no usable context.
            self._delay, self._stop_offset = _SILK_DELAY, _SILK_RECOVERY_SIZE
            self._options = {"application": "voip", "cutoff": str(_OPUS_CUTOFFS[configuration])}
        self._priming_frame_count = max(
            round(_OPUS_PRIMING_SECONDS * self.sample_rate / template.sample_count), 1
        )

    def _encode_samples(self, samples: np.ndarray, max_frame_size: int) -> list[bytes]:
        bit_rate = np.clip(
            compute_bit_rate(max_frame_size, self._template.duration), 8000, 256_000 * len(samples)
        )
        return encode_samples(self._template, samples, {**self._options, "b": str(bit_rate), "vbr": "off"})
