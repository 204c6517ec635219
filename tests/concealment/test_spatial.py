import subprocess
import sys
import time

import numpy as np
import pytest

from streamconceal import InputError
from streamconceal.concealment.job import ConcealmentJob
from streamconceal.concealment.spatial import method_selector, networks, predictor, tiles
from streamconceal.concealment.spatial.concealer import SpatialConcealer
from streamconceal.concealment.spatial.rha import denoiser
from streamconceal.options import Method, Mode
from tests.support.synthetic_images import add_impulses, compute_psnr, make_block_mask, make_scene

IMAGE, LOST = make_scene(), make_block_mask()
JOB = ConcealmentJob([IMAGE * ~LOST], LOST)


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(networks, "ADAPTATION_STEPS", 6)
    monkeypatch.setattr(denoiser, "INITIAL_CROP_COUNT", 16)


def test_short_deadline_does_not_import_torch():
    code = (
        "import sys, numpy, streamconceal;"
        "streamconceal.conceal(numpy.zeros((9, 9), 'uint8'), numpy.eye(9), deadline=0.01);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("method", Method)
def test_subsampled_10_bit_planes_of_odd_size_are_concealed(method):
    planes = [make_scene(*shape).astype(np.uint16) * 4 for shape in ((95, 93), (48, 47), (48, 47))]
    lost = LOST[:95, :93]
    masks = [lost, lost[::2, ::2], lost[::2, ::2]]
    job = ConcealmentJob(
        [plane * ~mask for plane, mask in zip(planes, masks, strict=True)], lost, bit_depth=10
    )
    for result, plane, mask in zip(
        SpatialConcealer(method, Mode.LIVE)(job).planes, planes, masks, strict=True
    ):
        assert result.dtype == np.uint16
        assert (result == plane)[~mask].all()
        assert compute_psnr(result, plane, 1023) > 28


def test_combed_fields_are_concealed_separately():
    interleaved = np.where(np.arange(96)[:, None] % 2, IMAGE, 255 - IMAGE)
    concealer = SpatialConcealer(Method.AUTO, Mode.LIVE)
    assert (
        compute_psnr(
            concealer(ConcealmentJob([interleaved * ~LOST], LOST, interlaced=True)).planes[0], interleaved
        )
        > 28
    )


def test_tiles_cover_only_boundary_of_large_lost_region():
    lost = np.zeros((1080, 1920), bool)
    lost[544:] = True
    boundary_mask, planned_tiles = tiles.plan_predictor_tiles(lost)
    covered = np.zeros(lost.shape, int)
    for tile in planned_tiles:
        covered[tile.core] += 1
    assert (covered == boundary_mask).all()
    assert sum(lost[tile.window].size for tile in planned_tiles) < lost.size / 8
    result = SpatialConcealer(Method.AEP, Mode.LIVE)(ConcealmentJob([np.uint8(200) * ~lost], lost))
    assert np.abs(result.planes[0] - 200.0).max() <= 6


@pytest.mark.parametrize(
    ("method", "denoise", "name"),
    [
        (Method.AUTO, False, "predictor-ensemble-adapted"),
        (Method.AEP, False, "aep-wide-adapted"),
        (Method.RHA, True, "rha-adapted"),
    ],
)
def test_offline_mode_trains_deterministically(short_training, method, denoise, name):
    job = ConcealmentJob([add_impulses(IMAGE, 0.1 * denoise)], LOST)
    first, second = (SpatialConcealer(method, Mode.OFFLINE, denoise=denoise)(job) for _ in range(2))
    assert first.method == name
    np.testing.assert_array_equal(first.planes, second.planes)
    assert (first.planes[0] != SpatialConcealer(method, Mode.STANDARD, denoise=denoise)(job).planes[0]).any()
    assert compute_psnr(first.planes[0], IMAGE) > 30


def test_adaptation_improves_prediction_of_texture():
    texture = np.tile(np.random.default_rng(0).random((4, 4), np.float32), (24, 24))
    pretrained = networks.SpatialNetworks("cpu")._predictor
    adapted_network = predictor.adapt_network(pretrained, texture * ~LOST, LOST, 40, None)
    before, after = (
        compute_psnr(predictor.predict_planes(net, [texture], [LOST])[0], texture, 1)
        for net in (pretrained, adapted_network)
    )
    assert after > before + 0.5


def test_deadline_stops_training(monkeypatch):
    monkeypatch.setattr(networks, "ADAPTATION_STEPS", 10**9)
    ticks = iter(np.arange(0, 1000, 0.12))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))
    result = SpatialConcealer(Method.AUTO, Mode.OFFLINE, deadline=4)(JOB)
    assert result.method == "predictor-ensemble-adapted"
    assert compute_psnr(result.planes[0], IMAGE) > 30


@pytest.mark.parametrize(("denoise", "name"), [(False, "smooth"), (True, "median+smooth")])
def test_expired_deadline_falls_back_to_methods_without_networks(denoise, name):
    job = ConcealmentJob([add_impulses(IMAGE, 0.1 * denoise)], LOST)
    expired_concealer = SpatialConcealer(Method.AEP, Mode.OFFLINE, denoise=denoise, deadline=time.monotonic())
    budgeted_concealer = SpatialConcealer(Method.AEP, Mode.OFFLINE, denoise=denoise)
    for result in (expired_concealer(job), budgeted_concealer(job, budget=0)):
        assert result.method == name
        assert compute_psnr(result.planes[0], IMAGE) > 23


def test_selector_falls_back_by_measured_duration():
    configs, workload = (
        method_selector.list_method_configs(Method.AEP, Mode.STANDARD),
        method_selector.WorkloadSize(65536, 3000, 12000, 0),
    )
    selector = method_selector.MethodSelector()
    for config, seconds in zip(configs, (8, 2, 0.5), strict=True):
        selector.record_duration(config, workload, seconds)
    assert [selector.select_config(configs, workload, seconds) for seconds in (20, 5, 1, 0.1)] == [
        *configs,
        None,
    ]


def test_unknown_device_raises_input_error():
    with pytest.raises(InputError, match="unknown device 'tpu'"):
        SpatialConcealer(Method.AUTO, Mode.LIVE, device="tpu")(JOB)
