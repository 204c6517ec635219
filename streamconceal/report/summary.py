"""Text summaries of a report."""

from collections import Counter
from collections.abc import Iterator

from streamconceal.report.audio_summary import format_audio_losses
from streamconceal.report.model import DamageEvent, Report
from streamconceal.transport.model import RecoverySource

CODEC_NAMES = {"h264": "H.264", "hevc": "HEVC", "mpeg2video": "MPEG-2"}
_RECOVERY_DESCRIPTIONS = {
    RecoverySource.FEC: "by FEC",
    RecoverySource.SECOND_PATH: "from the second path",
    RecoverySource.RETRANSMISSION: "by retransmission",
    RecoverySource.OTHER_RECORDING: "from another recording",
}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def describe_video_format(report: Report) -> str:
    programme = "" if report.programme is None else f", programme {report.programme}"
    return f"{CODEC_NAMES[report.codec]} {report.width}x{report.height}{programme}"


def format_summary(report: Report) -> Iterator[str]:
    video = describe_video_format(report)
    yield f"{video}: {format_count(report.pictures, 'picture')}, {format_time(report.duration)}"
    if causes := Counter(loss.cause for loss in report.transport_losses):
        yield "Transport: " + ", ".join(f"{count:,} x {cause}" for cause, count in causes.items())
    yield from _describe_recovery(report)
    yield from _describe_missing_video(report)
    if report.damage:
        yield (
            f"Damage: {format_count(report.damaged_pictures - report.lost_pictures, 'picture')} partly lost,"
            f" {report.lost_pictures:,} completely lost,"
            f" {report.inherited_pictures:,} with inherited damage"
        )
    else:
        yield _describe_intact_pictures(report)
    if report.invalid_frames:
        yield f"Invalid headers: {format_count(len(report.invalid_frames), 'picture')} without lost pixels"
    if report.methods:
        yield "Concealed: " + ", ".join(f"{count:,} {method}" for method, count in report.methods.items())
    yield from _describe_substitutions(report)
    if report.skipped_bytes and not report.undecodable_frames:
        yield f"The first {report.skipped_bytes:,} bytes precede the first key frame and cannot be decoded."
    if report.cut_short:
        yield f"The input ends inside frame {report.cut_short[-1].frame}."
    if report.spans:
        frame_count = sum(span.last_frame - span.first_frame + 1 for span in report.spans)
        spans = format_count(len(report.spans), "span")
        yield f"Re-encoded {format_count(frame_count, 'picture')} in {spans}."
    for span in (span for span in report.spans if span.extended):
        yield (
            f"The span at {format_time(span.time)} was extended to {span.duration:.1f} s:"
            " no earlier splice point was safe."
        )
    yield from _describe_crashes(report)
    yield from format_audio_losses(report)
    for other in report.others:
        yield from (line for line in format_summary(other) if line not in other.notes)
    yield from report.notes


def _describe_recovery(report: Report) -> Iterator[str]:
    if report.recovered_packets:
        counts = ", ".join(
            f"{format_count(count, 'packet')} {_RECOVERY_DESCRIPTIONS[source]}"
            for source, count in report.recovered_packets.items()
        )
        yield f"Recovered exactly: {counts}."


def _describe_intact_pictures(report: Report) -> str:
    if report.outages:
        return "No received picture is damaged."
    return f"No picture is damaged{' from the first key frame on' if report.undecodable_frames else ''}."


def _describe_missing_video(report: Report) -> Iterator[str]:
    if report.undecodable_frames:
        yield (
            f"{format_count(report.undecodable_frames, 'frame')} at the start cannot be decoded:"
            " the preceding key frame is missing."
        )
    if report.outages:
        seconds, start = (
            sum(outage.duration for outage in report.outages),
            format_time(min(outage.time for outage in report.outages)),
        )
        location = (
            f"at {start}" if len(report.outages) == 1 else f"in {len(report.outages):,} gaps from {start}"
        )
        yield f"{seconds:.1f} s of video are missing {location}, and cannot be filled."


def _describe_substitutions(report: Report) -> Iterator[str]:
    if frame_count := sum(run.last_frame - run.first_frame + 1 for run in report.substitutions):
        yield f"Substituted a frozen frame for {format_count(frame_count, 'damaged picture')}."


def _describe_crashes(report: Report) -> Iterator[str]:
    for event in (event for event in report.events if event.given_up):
        yield (
            f"Frames {event.first_frame}-{event.last_frame}, at {format_time(event.time)},"
            " include pictures that were skipped after a decoder crash and count as lost."
        )


def format_brief_summary(report: Report) -> Iterator[str]:
    """Yield the sentences of a file's one-line summary in a batch."""
    videos = (report, *report.others)
    yield from _describe_recovery(report)
    for video in videos:
        yield from _describe_missing_video(video)
    if damaged_count := sum(video.damaged_pictures for video in videos):
        picture_count = sum(video.pictures for video in videos)
        yield f"Repaired {damaged_count:,} of {format_count(picture_count, 'picture')}."
    else:
        yield _describe_intact_pictures(report)
    for video in videos:
        yield from _describe_substitutions(video)
        yield from _describe_crashes(video)
    yield from format_audio_losses(report)
    yield from report.notes


def describe_event(event: DamageEvent) -> str:
    parts = (
        (event.partly_lost, "partly lost"),
        (event.wholly_lost, "completely lost"),
        (event.inherited, "with inherited damage"),
    )
    return ", ".join(f"{count} {label}" for count, label in parts if count)
