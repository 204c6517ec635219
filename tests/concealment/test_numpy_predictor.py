"""Small spatial fills run without torch, and give the same result."""

import subprocess
import sys

import numpy as np
import pytest

from streamconceal.concealment import devices
from streamconceal.concealment.spatial import networks, numpy_predictor, predictor
from tests.support.synthetic_images import make_block_mask, make_scene


@pytest.mark.parametrize(("shape", "view_count"), [((48, 64), 8), ((45, 70), 1), ((5, 21), 8)])
def test_numpy_result_equals_torch_result(monkeypatch, shape, view_count):
    monkeypatch.setattr(devices, "has_bfloat16", lambda _: False)
    plane = make_scene()[: shape[0], : shape[1]] / np.float32(255)
    lost = make_block_mask()[: shape[0], : shape[1]].copy()
    lost[2:, 9:] = True
    network = networks.SpatialNetworks("cpu")._predictor
    expected = predictor.predict_planes(network, [plane], [lost], view_count)
    np.testing.assert_allclose(
        numpy_predictor.predict_planes([plane], [lost], view_count), expected, atol=2e-4
    )


def test_small_fill_does_not_import_torch_and_limits_openmp_spinning():
    code = (
        "import os, sys; [os.environ.pop(name, 0) for name in ('OMP_WAIT_POLICY', 'GOMP_SPINCOUNT')];"
        "import numpy as np, streamconceal;"
        "streamconceal.conceal(np.eye(48, dtype=np.uint8), np.eye(48, dtype=bool), mode='standard');"
        "print('torch' in sys.modules, os.environ['OMP_WAIT_POLICY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "PASSIVE"]
