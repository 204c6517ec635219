"""Reporting for a video that is repaired sequentially, without a preceding scan."""

from collections.abc import Generator, Iterable

from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.decode.declared_blocks import DeclaredBlocks
from streamconceal.decode.frame import Frame
from streamconceal.report.model import Report
from streamconceal.runtime.progress import ProgressCallback, Stage


def add_frames_to_report(
    frames: Iterable[Frame],
    report: Report,
    *,
    declared_blocks: DeclaredBlocks,
    guard: CrashGuard,
    pid: int,
    progress: ProgressCallback,
    input_size: int | None,
) -> Generator[Frame, None, None]:
    """Yield `frames` and add them to `report`, which is complete after the last one."""
    max_offset = 0
    for frame in frames:
        report.add_frame(frame)
        report.add_skipped_input(frame)
        # Frames are in display order, so their byte offsets are not monotonic.
        max_offset = max(max_offset, frame.offset or 0)
        progress(Stage.REPAIRING, max_offset, input_size)
        yield frame
    declared_blocks.check_all_matched()
    report.mark_crashed_frames(
        damage.frame for damage in report.damage if guard.should_skip(pid, damage.offset)
    )
