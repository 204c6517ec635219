"""The output files of a repair, and the selection of their formats by suffix."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from streamconceal.errors import InputError, OutputError
from streamconceal.runtime.atomic_write import create_atomic_output
from streamconceal.runtime.redaction import reject_urls
from streamconceal.settings import Settings

Y4M_MUXER = "yuv4mpegpipe"
_MUXER_BY_SUFFIX = {".y4m": Y4M_MUXER, ".ts": "mpegts", ".mkv": "matroska", ".mp4": "mp4", ".mov": "mov"}
_IS_HTML_BY_SUFFIX = {".json": False, ".html": True, ".htm": True}


class OutputPaths(NamedTuple):
    """Temporary files, which are renamed to their targets when all of them are complete."""

    video: Path
    muxer: str
    report: Path | None
    is_html_report: bool


def _check_suffix(path: Path, allowed: Sequence[str]) -> str:
    if path.suffix.lower() not in allowed:
        raise OutputError(f"unknown output format for {path}: the suffix must be one of {', '.join(allowed)}")
    return path.suffix.lower()


def has_video_suffix(target: Path) -> bool:
    return target.suffix.lower() in _MUXER_BY_SUFFIX


def select_muxer(target: Path, settings: Settings) -> str:
    muxer = _MUXER_BY_SUFFIX[_check_suffix(target, list(_MUXER_BY_SUFFIX))]
    if muxer == Y4M_MUXER and (settings.codec or settings.quality is not None):
        raise InputError("codec and quality do not apply to .y4m output, which is uncompressed")
    return muxer


@contextmanager
def create_output_paths(
    source: str,
    extra_paths: Sequence[Path],
    target: Path,
    report: Path | None,
    settings: Settings,
    *,
    overwrite: bool,
) -> Iterator[OutputPaths]:
    reject_urls(source, target, report or "")
    muxer = select_muxer(target, settings)
    is_html_report = (
        report is not None and _IS_HTML_BY_SUFFIX[_check_suffix(report, list(_IS_HTML_BY_SUFFIX))]
    )
    inputs = [Path(source), *extra_paths, *([settings.loss_map] if settings.loss_map else [])]
    with ExitStack() as stack:
        temp_report = report and stack.enter_context(
            create_atomic_output(report, inputs, overwrite=overwrite)
        )
        yield OutputPaths(
            stack.enter_context(create_atomic_output(target, inputs, overwrite=overwrite)),
            muxer,
            temp_report,
            is_html_report,
        )
