"""The report as a self-contained HTML page without scripts."""

import base64
from collections.abc import Callable, Iterator, Sequence
from html import escape

from streamconceal.report.audio_summary import describe_audio_track
from streamconceal.report.model import DamageEvent, Report
from streamconceal.report.summary import describe_event, format_summary, format_time
from streamconceal.report.thumbnails import Thumbnail

BaselineRenderer = Callable[[Thumbnail], bytes | None]
"""A callback that returns a JPEG of FFmpeg's unrepaired output for a thumbnail, or None."""

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1, td, code { overflow-wrap: anywhere } h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
th { text-align: left; padding-right: 1rem; vertical-align: top; white-space: nowrap }
svg { width: 100%; height: 3.5rem; background: #eee } .axis { display: flex; justify-content: space-between }
.span { fill: #5b8fd0; color: #2f62a3 } .event { fill: #e9a23b; color: #a96a08 }
.lost { fill: #c62828; color: #c62828 }
.shots { display: grid; grid-template-columns: repeat(auto-fit, minmax(16rem, 1fr)); gap: .75rem }
figure { margin: 0 } img { width: 100% } figcaption { color: #555 }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _render_bar(
    report: Report, css_class: str, time: float, duration: float, top: float, height: float
) -> str:
    left, width = (100 * seconds / report.duration for seconds in (time, duration))
    geometry = f'x="{left:.3f}%" y="{top:.0f}%" width="{max(width, 0.15):.3f}%" height="{height:.0f}%"'
    return f'<rect class="{css_class}" {geometry}><title>{format_time(time)}</title></rect>'


def _render_timeline(report: Report, id_prefix: str) -> Iterator[str]:
    yield '<svg role="img" aria-label="Timeline of the damage">'
    yield from (_render_bar(report, "span", span.time, span.duration, 80, 20) for span in report.spans)
    for number, event in enumerate(report.events, 1):
        bar = _render_bar(report, "event", event.time, event.duration, 0, 80)
        yield f'<a href="#{id_prefix}{number}">{bar}</a>'
    for damage in report.damage:
        height = max(80 * damage.share, 4)
        yield _render_bar(report, "lost", damage.time, report.duration / report.pictures, 80 - height, height)
    yield (
        f'</svg><div class="axis"><span>{format_time(0)}</span>'
        f"<span>{format_time(report.duration)}</span></div>"
    )
    yield '<p><b class="lost">Lost fraction of the picture</b> · <b class="event">Inherited damage</b>'
    yield ' · <b class="span">Re-encoded</b></p>'


def _format_ranges(ranges: Sequence[Sequence[int]]) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges) or "none"


def _render_table(rows: dict[str, str]) -> str:
    return (
        "<table>" + "".join(f"<tr><th>{name}<td>{escape(text)}" for name, text in rows.items()) + "</table>"
    )


def _render_figure(jpeg: bytes | None, caption: str) -> str:
    if jpeg is None:
        return f"<figure><figcaption>{caption}: no frame decoded</figcaption></figure>"
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'


def _render_event(
    report: Report, event: DamageEvent, thumbnails: list[Thumbnail], render_baseline: BaselineRenderer
) -> Iterator[str]:
    event_damage = [
        damage for damage in report.damage if event.first_frame <= damage.frame <= event.last_frame
    ]
    rows = {
        f"Frame {damage.frame}": f"{damage.share:.0%} lost, {damage.method or 'not concealed'}"
        for damage in event_damage
    }
    estimates = [
        max(run.values)
        for run in report.estimated_errors
        if event.first_frame <= run.first_frame <= event.last_frame
    ]
    if estimates:
        rows["Estimated error"] = f"up to {max(estimates):.0%} of the repaired picture is visibly wrong"
    yield _render_table(rows)
    for thumbnail in thumbnails:
        if match := next(
            (
                damage
                for damage in event_damage
                if (damage.offset, damage.share == 1) == (thumbnail.offset, thumbnail.lost_fraction == 1)
            ),
            None,
        ):
            yield '<div class="shots">' + _render_figure(
                render_baseline(thumbnail), f"Frame {match.frame} in FFmpeg"
            )
            yield (
                _render_figure(thumbnail.loss_map_jpeg, "Lost region, in red")
                + _render_figure(thumbnail.repaired_jpeg, "Repaired")
                + "</div>"
            )
            return


def _render_video(
    report: Report, id_prefix: str, thumbnails: list[Thumbnail], render_baseline: BaselineRenderer
) -> Iterator[str]:
    yield from _render_timeline(report, id_prefix)
    yield _render_table(
        {
            "Concealed frames": _format_ranges(
                [[damage.frame] * 2 for damage in (*report.damage, *report.cut_short) if damage.method]
            ),
            "Frames with synthesized pixels": _format_ranges(report.synthesised_frames),
            "Substituted frames": ", ".join(
                f"{_format_ranges([[run.first_frame, run.last_frame]])} (by frame {run.source_frame})"
                for run in report.substitutions
            )
            or "none",
            "Re-encoded frames": _format_ranges(
                [[span.first_frame, span.last_frame] for span in report.spans]
            ),
        }
    )
    for number, event in enumerate(report.events, 1):
        frame_range = f"frames {event.first_frame}-{event.last_frame}"
        heading = f"{format_time(event.time)}, {frame_range}: {describe_event(event)}"
        yield f'<h2 id="{id_prefix}{number}">{heading}</h2>'
        yield from _render_event(report, event, thumbnails, render_baseline)


def render_page(
    report: Report, names: tuple[str, str], thumbnails: list[Thumbnail], render_baseline: BaselineRenderer
) -> Iterator[str]:
    title = escape(f"Repair of {names[0]}")
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
    yield f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
    yield "<p>" + "<br>".join(map(escape, format_summary(report))) + "</p>"
    yield _render_table(
        {
            "Input": names[0],
            "Input SHA-256": report.input_sha256 or "",
            "Output": names[1],
            "Output SHA-256": report.output_sha256 or "",
        }
    )
    yield "<h2>Timeline</h2><p>Frame 0 is the first decodable frame.</p>"
    yield from _render_video(report, "event", thumbnails, render_baseline)
    for number, other in enumerate(report.others):
        yield f"<h2>Programme {other.programme}</h2>"
        yield from _render_video(other, f"other{number}-", [], render_baseline)
    if report.audio_losses:
        yield "<h2>Lost audio</h2><ul>"
        for loss in report.audio_losses:
            track = escape(describe_audio_track(report, loss.pid, loss.language))
            method = f" ({loss.concealment.replace('_', ' ')})" if loss.concealment else ""
            yield f"<li>{track}: {loss.duration:.3f} s at {format_time(max(loss.time, 0))}{method}"
        yield "</ul>"
