"""Join the reports of the consecutive parts of a video that changes its codec or its PID."""

from dataclasses import astuple, replace
from typing import TypeVar

from streamconceal.report.model import DamageEvent, ReencodedSpan, Report, Substitution
from streamconceal.report.summary import describe_video_format, format_count
from streamconceal.transport.model import TICKS_PER_SECOND

_FrameRange = TypeVar("_FrameRange", DamageEvent, ReencodedSpan)


def append_report(report: Report, later: Report) -> None:
    """Add the frames of `later` to `report`. Their timestamps must be on the same timeline."""
    frame_shift, time_shift = report.pictures, (later.origin - report.origin) / TICKS_PER_SECOND

    def shift_range(item: _FrameRange) -> _FrameRange:
        return replace(
            item,
            first_frame=item.first_frame + frame_shift,
            last_frame=item.last_frame + frame_shift,
            time=item.time + time_shift,
        )

    for damage, later_damage in (report.damage, later.damage), (report.cut_short, later.cut_short):
        damage += [
            replace(item, frame=item.frame + frame_shift, time=item.time + time_shift)
            for item in later_damage
        ]
    report.events += [shift_range(event) for event in later.events]
    report.spans += [shift_range(span) for span in later.spans]
    report.synthesised_frames += [
        [index + frame_shift for index in pair] for pair in later.synthesised_frames
    ]
    report.estimated_errors += [
        replace(run, first_frame=run.first_frame + frame_shift) for run in later.estimated_errors
    ]
    report.substitutions += [
        Substitution(*(index + frame_shift for index in astuple(run))) for run in later.substitutions
    ]
    report.invalid_frames += [index + frame_shift for index in later.invalid_frames]
    report.outages += [replace(outage, time=outage.time + time_shift) for outage in later.outages]
    if later.undecodable_frames:
        report.add_note(
            f"{format_count(later.undecodable_frames, 'frame')} before frame {frame_shift:,}"
            " cannot be decoded: the video changes there without a key frame."
        )
    report.pictures, report.duration = frame_shift + later.pictures, time_shift + later.duration
    report.add_note(f"From frame {frame_shift:,}, the input's video is {describe_video_format(later)}.")
    for text in later.notes:
        report.add_note(text)
