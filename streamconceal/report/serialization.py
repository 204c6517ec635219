"""Serialization of a report as JSON or HTML."""

import json

from streamconceal.report.html_page import BaselineRenderer, render_page
from streamconceal.report.model import Report
from streamconceal.report.thumbnails import Thumbnail


def serialize_report(
    report: Report,
    names: tuple[str, str],
    thumbnails: list[Thumbnail],
    render_baseline: BaselineRenderer | None,
) -> str:
    """Return `report` as HTML if `render_baseline` is given, and otherwise as JSON.

    `names` are the file names of the input and the output.
    """
    return (
        "\n".join(render_page(report, names, thumbnails, render_baseline))
        if render_baseline
        else json.dumps(report.to_dict(), indent=2)
    )
