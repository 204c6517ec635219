"""Checks that the fusion networks behave identically in training and in inference."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from streamconceal.concealment import weights
from streamconceal.concealment.temporal import concealer, drift, fusion
from tests.support.streams import decode_frames, drop_packets, encode_stream, get_packets_by_picture


@pytest.fixture
def import_training_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "training")
    return importlib.import_module


@pytest.mark.parametrize("module", [concealer, drift])
@pytest.mark.parametrize("grid", [(4, 4), (17, 31)])
def test_numpy_scores_match_torch(import_training_module, module, grid):
    network = weights.load_weights(
        import_training_module("train_fusion").create_network(module.NETWORK_NAME), module.NETWORK_NAME
    )
    features = np.random.default_rng(0).random((*grid, module.FEATURE_COUNT), np.float32)
    expected = fusion.forward(network.convolve, torch.from_numpy(features)[None])[0].detach()
    np.testing.assert_allclose(fusion.compute_scores(module.NETWORK_NAME, features), expected, atol=2e-3)


def test_scores_do_not_depend_on_thread_count():
    code = (
        "import sys, numpy as np; from streamconceal.concealment.temporal import fusion, concealer;"
        "cells = np.random.default_rng(0).random((34, 120, concealer.FEATURE_COUNT), np.float32);"
        "sys.stdout.buffer.write(fusion.compute_scores(concealer.NETWORK_NAME, cells).tobytes())"
    )
    single_threaded, multithreaded = (
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"OPENBLAS_NUM_THREADS": count}
        )
        for count in "12"
    )
    assert single_threaded and single_threaded == multithreaded


def test_pretrained_weights_reduce_error_on_recorded_examples(import_training_module):
    clean, training = encode_stream("h264-p", motion_jump_index=12), import_training_module("train_fusion")
    damaged, truth = (
        drop_packets(clean, get_packets_by_picture(clean)[12]),
        [planes[0] for planes in decode_frames(clean)],
    )
    examples = import_training_module("make_fusion_examples").record_examples(
        damaged, truth, 1, np.random.default_rng(0)
    )
    for name, predict in (
        ("holes", training.predict_concealment),
        ("drift", training.predict_correction),
    ):
        network_examples = [example for network, example in examples if network == name]
        batch = {
            key: torch.from_numpy(np.stack([example[key] for example in network_examples])).float()
            for key in network_examples[0]
        }
        after = predict(weights.load_weights(training.create_network(name), name), batch)
        before = training.split_bands(batch["bands"][..., 0])
        for compute_error in (training.compute_mse, training.compute_visible_fraction):
            assert compute_error(after, batch).sum() < 0.9 * compute_error(before, batch).sum()
