"""Corrections and denoising overlap with decoding, without changing the output."""

import numpy as np
import pytest

from streamconceal.api import frames
from streamconceal.concealment.frame_copy import copy_nearest_reference
from streamconceal.concealment.job import ConcealmentResult
from streamconceal.concealment.pipelining import PIPELINE_DEPTH, delay_pending_items
from streamconceal.errors import InputError
from streamconceal.pipeline_factory import PipelineFactory
from tests.support.streams import drop_packets, encode_stream, get_packets_by_picture


def conceal_cheaply(job):
    """Return a result that depends on the picture and on its references."""
    if job.lost.any():
        return copy_nearest_reference(job)._replace(method="copy", is_temporal=True)
    pictures = [job.planes, *(reference.image for reference in job.references)]
    planes = [(np.mean(group, axis=0) * 0.9).astype(np.uint8) for group in zip(*pictures, strict=True)]
    return ConcealmentResult(planes, "mean")


class DeferredConcealer:
    """Runs each job when its result is read, which is the latest time at which a client can read a job."""

    def __init__(self):
        self.pending_count = self.max_pending_count = 0

    def __call__(self, job):
        return conceal_cheaply(job)

    def try_submit(self, job):
        self.pending_count += 1
        self.max_pending_count = max(self.max_pending_count, self.pending_count)

        def get_result():
            self.pending_count -= 1
            return conceal_cheaply(job)

        return get_result


@pytest.mark.parametrize(
    ("profile", "lost_index", "mode", "denoise", "min_pending_count"),
    [
        ("h264-p", 12, "standard", False, PIPELINE_DEPTH),
        ("h264", 12, "standard", False, 1),
        ("hevc", 13, "standard", False, 1),
        ("h264", 12, "live", True, PIPELINE_DEPTH + 1),
    ],
)
def test_pipelined_output_equals_sequential_output(
    monkeypatch, tmp_path, profile, lost_index, mode, denoise, min_pending_count
):
    clean = encode_stream(profile, size=(176, 144))
    (tmp_path / "in").write_bytes(drop_packets(clean, get_packets_by_picture(clean)[lost_index]))
    outputs = []
    for concealer in (conceal_cheaply, deferred := DeferredConcealer()):
        monkeypatch.setattr(PipelineFactory, "_create_concealer", lambda *_, item=concealer, **__: item)
        repaired_frames = frames(tmp_path / "in", mode=mode, denoise=denoise)
        outputs.append([(frame.pts, frame.method, frame.planes) for frame in repaired_frames])
    np.testing.assert_equal(*outputs)
    assert deferred.pending_count == 0
    assert deferred.max_pending_count >= min_pending_count


def test_items_before_an_error_are_yielded():
    def iter_items():
        yield from range(2)
        raise InputError("test")

    items = delay_pending_items(iter_items(), lambda item: True)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(InputError):
        next(items)
