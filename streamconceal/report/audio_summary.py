"""Text summaries of a report's audio losses."""

from collections import defaultdict
from collections.abc import Iterator

from streamconceal.report.model import AudioLoss, Report

_SILENCE = "silence"


def describe_audio_track(report: Report, pid: int, language: str) -> str:
    name = f"track {pid}" if report.tr101290 is None else f"PID {pid}"
    return f"{name} ({language})" if language else name


def format_audio_losses(report: Report) -> Iterator[str]:
    """Yield one sentence for each audio track that lost frames."""
    losses_by_track: defaultdict[tuple[int, str], list[AudioLoss]] = defaultdict(list)
    for loss in report.audio_losses:
        losses_by_track[loss.pid, loss.language].append(loss)
    for (pid, language), losses in losses_by_track.items():
        seconds = sum(loss.duration for loss in losses)
        gaps = "1 gap" if len(losses) == 1 else f"{len(losses):,} gaps"
        text = (
            f"Audio {describe_audio_track(report, pid, language)}: {seconds:.2f} s lost or corrupt in {gaps}"
        )
        concealed_losses = [loss for loss in losses if loss.concealment not in (None, _SILENCE)]
        silent_losses = [loss for loss in losses if loss.concealment == _SILENCE]
        for subset, outcome in (concealed_losses, "concealed"), (silent_losses, "replaced by silence"):
            if len(subset) == len(losses):
                text += f", {outcome}"
            elif subset:
                text += f", {sum(loss.duration for loss in subset):.2f} s {outcome}"
        yield text + "."
