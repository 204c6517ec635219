"""Compare a repair's input and output with the loss-free stream, as FFmpeg decodes all three.

A frame is intact if FFmpeg reproduces it exactly from the damaged input.
"""

import io
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import av

from streamconceal.bitstream.geometry import MAX_PIXELS
from streamconceal.report.model import Report
from streamconceal.transport.containers import iter_packets
from streamconceal.transport.model import TICKS_PER_SECOND
from tests.support.streams import copy_planes

_ADTS_HEADER_SIZE = 7
_AUDIO_TOLERANCE_SECONDS = 0.035
"""This is slightly more than the longest audio frame."""


@dataclass
class DecodedFile:
    frames: list[int] = field(default_factory=list)
    """The checksum of each video frame's pixels, in display order."""
    audio_times: dict[int, float] = field(default_factory=dict)
    """The time in seconds of each coded audio frame, by its checksum. Equal frames have equal samples."""
    video_errors: list[bool] = field(default_factory=list)
    """For each packet, whether the decoder reported an error."""
    audio_errors: list[bool] = field(default_factory=list)


class Comparison(NamedTuple):
    has_changes: bool
    """Frames of the input differ, or are missing between other frames."""
    is_detected_by_ffmpeg: bool
    has_unreported_changes: bool
    """The output has such frames outside the reported damage."""
    has_unreported_errors: bool
    """FFmpeg detects damage that the report does not mention, or that remains in the output."""


def _compute_pixel_checksum(frame: av.VideoFrame) -> int:
    with suppress(ValueError):
        return zlib.crc32(b"".join(plane.tobytes() for plane in copy_planes(frame)))
    return 0


def _decode_packet(stream: av.stream.Stream, packet: av.Packet | None, decoded: DecodedFile) -> bool:
    """Add the video frames that `packet` yields to `decoded`. Return whether there was an error."""
    with av.logging.Capture() as messages:
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError:
            return True
    if stream.type == "video":
        decoded.frames += map(_compute_pixel_checksum, frames)
    return bool(messages)


def _add_audio_frame(packet: av.Packet, decoded: DecodedFile) -> None:
    data = bytes(packet)
    has_adts_header = packet.stream.codec_context.name == "aac" and data.startswith(b"\xff\xf1")
    time = float((packet.pts or 0) * packet.time_base.num / packet.time_base.den)
    decoded.audio_times.setdefault(zlib.crc32(data[_ADTS_HEADER_SIZE * has_adts_header :]), time)


def decode_file(data: bytes, demuxer: str, **demuxer_options: str) -> DecodedFile:
    """Decode the first video stream and the first audio stream, as far as FFmpeg can read them."""
    decoded, decoder_options = DecodedFile(), {"max_pixels": str(MAX_PIXELS)}
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with (
            av.logging.Capture(),
            suppress(av.FFmpegError),
            av.open(io.BytesIO(data), "r", demuxer, decoder_options, demuxer_options) as container,
        ):
            candidates = (*container.streams.video[:1], *container.streams.audio[:1])
            streams = [stream for stream in candidates if stream.codec_context]
            for stream in streams:
                stream.codec_context.thread_count = 1
            for packet in iter_packets(container, *streams) if streams else ():
                is_video = packet.stream.type == "video"
                errors = decoded.video_errors if is_video else decoded.audio_errors
                errors.append(_decode_packet(packet.stream, packet, decoded))
                if not is_video and not packet.is_discard:
                    _add_audio_frame(packet, decoded)
            for stream in streams:
                _decode_packet(stream, None, decoded)
    finally:
        av.logging.set_level(None)
    return decoded


def _match_frames(clean_frames: list[int], frames: list[int]) -> list[tuple[int, int]]:
    """Return a longest increasing sequence of (clean index, index) pairs of equal frames."""
    clean_indices = {checksum: index for index, checksum in enumerate(clean_frames)}
    chains: list[list[tuple[int, int]]] = [[]]
    for index, checksum in enumerate(frames):
        if (clean_index := clean_indices.get(checksum)) is not None:
            prefixes = (chain for chain in chains if not chain or chain[-1][0] < clean_index)
            chains.append([*max(prefixes, key=len), (clean_index, index)])
    return max(chains, key=len)


def _find_reported_indices(report: Report, frame_count: int) -> set[int]:
    """Return the indices of the decoded frames that `report` names as damaged or re-encoded."""
    ranges = [*report.synthesised_frames, *((span.first_frame, span.last_frame) for span in report.spans)]
    indices = {index for first, last in ranges for index in range(first, last + 1)}
    indices |= {damage.frame for damage in report.cut_short}
    # FFmpeg can output more or fewer frames than the report counts, before the first key frame or at the end.
    extra_count = frame_count - report.pictures
    return indices | {index + extra_count for index in indices} | set(range(extra_count))


def _compare_video(clean: DecodedFile, damaged: DecodedFile, output: DecodedFile, report: Report) -> bool:
    """Assert that no intact frame is missing or differs without a report. Return whether others do."""
    reported_indices = _find_reported_indices(report, len(output.frames))
    matches = [(-1, -1), *_match_frames(clean.frames, output.frames), (len(clean.frames), len(output.frames))]
    intact_frames, has_unreported_changes = set(damaged.frames) - set(output.frames), False
    for (clean_start, start), (clean_stop, stop) in pairwise(matches):
        absent_indices = range(clean_start + 1, clean_stop)
        intact_indices = [index for index in absent_indices if clean.frames[index] in intact_frames]
        replacement_count = len(reported_indices.intersection(range(start + 1, stop)))
        # FFmpeg can decode the first frames with later parameter sets. The report names them as undecodable.
        dropped_count = report.undecodable_frames if clean_start < 0 else 0
        assert len(intact_indices) <= replacement_count + dropped_count, (
            f"the intact frames {intact_indices} have only {replacement_count} reported replacements"
        )
        # Nothing shows that a recording should have started earlier or ended later.
        is_interior = clean_start >= 0 and clean_stop < len(clean.frames)
        has_unreported_changes |= replacement_count < stop - start - 1
        has_unreported_changes |= is_interior and replacement_count < len(absent_indices)
    return has_unreported_changes


def _count_absent_frames(clean_frames: list[int], frames: list[int] | dict[int, float]) -> int:
    """Count the clean frames that `frames` lacks between the first and the last one that it has."""
    indices = [index for index, checksum in enumerate(clean_frames) if checksum in frames]
    return indices[-1] - indices[0] + 1 - len(indices) if indices else 0


def _compare_audio(clean: DecodedFile, damaged: DecodedFile, output: DecodedFile, report: Report) -> bool:
    """Assert that no intact audio frame is missing without a report. Return whether others are."""
    if not clean.audio_times or any(
        re.search("audio stream .*(omit|transcod)|Omitting .*audio", note) for note in report.notes
    ):
        return False
    # After inserted or removed bytes, FFmpeg finds a frame in another sample, whose time is wrong. The first
    # intact frame relates the loss-free times to those of the input.
    clock_offsets = [
        damaged.audio_times[checksum] - time
        for checksum, time in clean.audio_times.items()
        if checksum in damaged.audio_times
    ]
    origin = report.origin / TICKS_PER_SECOND
    for index, (checksum, clean_time) in enumerate(clean.audio_times.items()):
        if checksum in damaged.audio_times and checksum not in output.audio_times:
            time = damaged.audio_times[checksum] - origin
            assert any(
                -_AUDIO_TOLERANCE_SECONDS < candidate - loss.time < loss.duration + _AUDIO_TOLERANCE_SECONDS
                for loss in report.audio_losses
                for candidate in (time, clean_time + clock_offsets[0] - origin)
            ), f"the intact audio frame {index}, at {time:.3f} s, is missing and not reported"
    times = list(clean.audio_times.values())
    frame_seconds = (times[-1] - times[0]) / (len(times) - 1)
    reported_count = round(sum(loss.duration for loss in report.audio_losses) / frame_seconds)
    return _count_absent_frames(list(clean.audio_times), output.audio_times) > reported_count


def _has_remaining_errors(output: DecodedFile, report: Report) -> bool:
    """Ignore the frames that the start or the end of a recording truncates, which may be copied."""
    first_index = report.undecodable_frames + bool(report.skipped_bytes)
    stop_index = -1 if report.cut_short else None
    return any(output.video_errors[first_index:stop_index]) or any(output.audio_errors[1:-1])


def compare_files(
    clean: DecodedFile, damaged: DecodedFile, output: DecodedFile, report: Report
) -> Comparison:
    """Raise AssertionError if the output lacks intact data, and otherwise classify the damage."""
    has_unreported_changes = _compare_video(clean, damaged, output, report)
    has_unreported_changes |= _compare_audio(clean, damaged, output, report)
    is_detected = any(damaged.video_errors) or any(damaged.audio_errors[1:-1])
    is_reported = report.is_damaged or bool(
        report.cut_short or report.skipped_bytes or report.undecodable_frames
    )
    has_changes = bool(
        set(damaged.frames) - set(clean.frames)
        or _count_absent_frames(clean.frames, damaged.frames)
        or _count_absent_frames(list(clean.audio_times), damaged.audio_times)
    )
    # Duplicate packets confuse FFmpeg, but are not a loss, so an exact output needs no report.
    is_reported |= output.frames == clean.frames and clean.audio_times.keys() <= output.audio_times.keys()
    has_unreported_errors = is_detected and (not is_reported or _has_remaining_errors(output, report))
    return Comparison(has_changes, is_detected, has_unreported_changes, has_unreported_errors)
