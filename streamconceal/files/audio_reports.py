"""Add the results of the audio scan to a report."""

from collections.abc import Iterable
from typing import Any

from streamconceal.audio.gaps import AudioScan
from streamconceal.report.audio_summary import describe_audio_track
from streamconceal.report.model import AudioLoss, Report, Silence
from streamconceal.transport.model import MAX_OUTAGE_SECONDS, TICKS_PER_SECOND
from streamconceal.transport.timestamps import compute_pts_delta


def _compute_origin(report: Report, scan: AudioScan[Any]) -> int:
    """Return the PTS, on the timeline of `scan`, of the first video frame of its programme."""
    if scan.first_pts is None:
        return report.origin
    videos = (video for video in (report, *report.others) if video.programme == scan.programme)
    origin = next((video.origin for video in videos), scan.first_pts)
    # The 33-bit timestamp may wrap between the first audio PTS and the first video PTS.
    return scan.first_pts - compute_pts_delta(scan.first_pts, origin)


def add_audio_losses(report: Report, scans: Iterable[AudioScan[Any]], *, is_repaired: bool) -> None:
    for scan in scans:
        origin, name = _compute_origin(report, scan), describe_audio_track(report, scan.pid, scan.language)
        if not scan.codecs:
            report.add_note(f"Audio {name} was not checked: most of its frames cannot be decoded.")
        for gap in (gap for gap in scan.gaps if gap.frame_count):
            time, duration = (round(ticks) / TICKS_PER_SECOND for ticks in (gap.pts - origin, gap.duration))
            method = gap.replacement.method.value if is_repaired and gap.replacement.method else None
            report.audio_losses.append(AudioLoss(scan.pid, scan.language, time, duration, method))
            if method:
                report.silences.append(Silence(scan.pid, time, duration))
            elif is_repaired and duration <= MAX_OUTAGE_SECONDS:
                report.add_note(f"Audio {name} keeps its gaps: its format has no encoder.")
