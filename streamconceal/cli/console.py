"""Progress and tables for the terminal."""

import json
import sys
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from streamconceal.errors import StreamconcealError
from streamconceal.files.batch.outcomes import Outcome, OutcomeStatus
from streamconceal.report.model import Report
from streamconceal.report.summary import (
    describe_event,
    format_brief_summary,
    format_count,
    format_summary,
    format_time,
)
from streamconceal.runtime.progress import ProgressCallback, ignore_progress
from streamconceal.runtime.redaction import redact


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Opening", total=None)
        yield lambda stage, completed, total: bar.update(
            task, description=stage, completed=completed, total=total
        )


def print_status(text: str) -> None:
    """Print `text` to stderr on one line, with URLs redacted and control characters escaped."""
    print(
        "".join(
            character if character.isprintable() else ascii(character)[1:-1] for character in redact(text)
        ),
        file=sys.stderr,
    )


def print_batch_outcomes(outcomes: Generator[Outcome, None, None], *, as_json: bool) -> None:
    """Print one line per file as it completes, then the totals and the failures. Raise if any file failed."""
    counts, failures = Counter[OutcomeStatus](), []
    with closing(outcomes):
        for outcome in outcomes:
            counts[outcome.status] += 1
            if as_json:
                print(json.dumps(outcome.to_dict()), flush=True)
            if outcome.report:
                print_status(f"{outcome.source}: {' '.join(format_brief_summary(outcome.report))}")
            elif outcome.cause:
                print_status(f"{outcome.source}: {outcome.status}: {outcome.cause}")
            if outcome.status == OutcomeStatus.FAILED:
                failures.append(f"  {outcome.source}: {outcome.cause}")
    totals = ", ".join(f"{counts[status]:,} {status}" for status in OutcomeStatus if counts[status])
    print_status(f"{format_count(counts.total(), 'file')}: {totals}.")
    if failures:
        for line in ("Failed:", *sorted(failures)):
            print_status(line)
        raise StreamconcealError(f"{format_count(len(failures), 'file')} could not be repaired")


def print_inspection(report: Report) -> None:
    print(*format_summary(report), sep="\n")
    if report.tr101290:
        print(
            "TR 101 290 priority 1:", ", ".join(f"{name} {count}" for name, count in report.tr101290.items())
        )
    for programme_report in (
        programme_report for programme_report in (report, *report.others) if programme_report.events
    ):
        print(f"\nProgramme {programme_report.programme}" if report.others else "")
        _print_events(programme_report)


def _print_events(report: Report) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numeric_columns = (Column(name, justify="right") for name in ("Max lost", "Duration"))
    table = Table("Time", "Frames", "Damage", *numeric_columns, box=None, pad_edge=False)
    for event in report.events:
        frame_range = f"{event.first_frame}-{event.last_frame}"
        table.add_row(
            format_time(event.time),
            frame_range,
            describe_event(event),
            f"{event.worst_share:.0%}",
            f"{event.duration:.2f} s",
        )
    Console(highlight=False, width=None if sys.stdout.isatty() else 120).print(table)
