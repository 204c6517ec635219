"""The JSON and HTML reports."""

import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

import streamconceal
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.report.summary import format_brief_summary, format_summary
from streamconceal.runtime import child_process
from streamconceal.runtime.tasks import StreamRange
from streamconceal.transport.model import RecoverySource
from tests.support.streams import (
    compare_frames,
    decode_frames,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
)


@pytest.fixture
def damaged(tmp_path):
    clean = encode_stream("h264-p", 72)
    path = tmp_path / "<script>alert(1)&.ts"
    path.write_bytes(
        drop_packets(clean, [*get_packets_by_picture(clean)[24][20:23], *get_packets_by_picture(clean)[60]])
    )
    return path


@pytest.mark.parametrize("name", ["out.ts", "out.y4m"])
def test_json_report_has_hashes_damage_and_synthesized_ranges(tmp_path, damaged, name):
    streamconceal.repair(damaged, tmp_path / name, mode="live", report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["version"] == 1
    assert report["input_sha256"] == hashlib.sha256(damaged.read_bytes()).hexdigest()
    assert report["output_sha256"] == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    assert [(damage["frame"], damage["method"]) for damage in report["damage"]] == [
        (24, "extrapolated"),
        (60, "extrapolated"),
    ]
    pairs = zip(streamconceal.frames(damaged), decode_frames(encode_stream("h264-p", 72)), strict=True)
    changed = [frame.index for frame, original in pairs if not compare_frames([frame.planes], [original])]
    assert [
        index for first, last in report["synthesised_frames"] for index in range(first, last + 1)
    ] == changed


class TagCollector(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


@pytest.mark.parametrize("name", ["out.mp4", "out.y4m"])
def test_html_report_is_self_contained_and_has_thumbnails(tmp_path, damaged, name):
    report = streamconceal.repair(damaged, tmp_path / name, mode="live", report=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    tags = TagCollector(text).tags
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert report.input_sha256 in text
    assert report.output_sha256 in text
    assert "24-47, 60-71" in text
    sources = [
        re.fullmatch("data:image/jpeg;base64,(.*)", attrs["src"])[1] for tag, attrs in tags if tag == "img"
    ]
    images = [
        cv2.imdecode(np.frombuffer(base64.b64decode(source), np.uint8), cv2.IMREAD_COLOR)
        for source in sources
    ]
    assert len(images) == 6
    baseline, loss_map, repaired = images[:3]
    # The top of the picture is intact, and the bottom is lost.
    assert min(cv2.PSNR(baseline[:30], repaired[:30]), cv2.PSNR(loss_map[:30], repaired[:30])) > 35
    assert cv2.PSNR(baseline[-60:], repaired[-60:]) < cv2.PSNR(baseline[:30], repaired[:30]) - 5
    assert cv2.PSNR(loss_map[-60:], repaired[-60:]) < 20


def test_existing_report_file_fails_before_output_is_written(tmp_path, damaged):
    (tmp_path / "report.json").write_text("existing content")
    with pytest.raises(streamconceal.OutputError, match="already exists"):
        streamconceal.repair(damaged, tmp_path / "out.ts", report=tmp_path / "report.json")
    assert not (tmp_path / "out.ts").exists()


@pytest.mark.parametrize("is_baseline_decoder", [False, True])
def test_skipped_range_applies_only_to_decoder_that_crashed(is_baseline_decoder):
    guard = CrashGuard([StreamRange(256, 100, 200, is_baseline_decoder)])
    assert guard.should_skip(256, 150, is_baseline_decoder=is_baseline_decoder)
    assert not guard.should_skip(256, 150, is_baseline_decoder=not is_baseline_decoder)


def test_baseline_decoder_crash_omits_only_its_thumbnails(tmp_path, damaged, monkeypatch):
    crash_code = (
        "import os, resource; from streamconceal.report import thumbnails;"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "thumbnails._decode_with_ffmpeg = lambda *_: os.abort();"
    )
    monkeypatch.setattr(child_process, "_BOOTSTRAP_CODE", crash_code + child_process._BOOTSTRAP_CODE)
    report_path = tmp_path / "report.html"
    report = streamconceal.repair(damaged, tmp_path / "out.y4m", mode="live", report=report_path, workers=1)
    assert [event.given_up for event in report.events] == [False, False]
    text = report_path.read_text()
    assert (text.count("no frame decoded"), text.count("<img ")) == (2, 4)


def test_recovered_packets_are_summarized_but_are_not_damage():
    counts = {RecoverySource.FEC: 1200, RecoverySource.RETRANSMISSION: 1}
    report = streamconceal.Report("h264", recovered_packets=counts)
    expected = "Recovered exactly: 1,200 packets by FEC, 1 packet by retransmission."
    assert expected in format_summary(report) and expected in format_brief_summary(report)
    assert json.loads(json.dumps(report.to_dict()))["recovered_packets"] == {"fec": 1200, "retransmission": 1}
    assert not report.is_damaged
