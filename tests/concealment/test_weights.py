import pytest
import safetensors.torch
import torch

from streamconceal import InputError
from streamconceal.concealment import weights


def test_pretrained_weights_are_under_15_megabytes():
    sizes = {path.stem: path.stat().st_size for path in weights.WEIGHTS_DIRECTORY.glob("*.safetensors")}
    assert sizes.keys() == {"aep", "drift", "error", "holes", "motion", "predictor", "rha"}
    assert sum(sizes.values()) < 15e6


def write_other_version(path):
    safetensors.torch.save_file(torch.nn.Linear(2, 2).state_dict(), path, {"format_version": "0"})


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "missing or corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "missing or corrupt"),
        (lambda path: weights.save_weights(torch.nn.Linear(3, 2), path), "do not match the network"),
        (write_other_version, "format version 0"),
        (flip_bit, "checksum"),
    ],
)
def test_invalid_weights_file_raises_input_error(tmp_path, monkeypatch, corrupt_file, message):
    monkeypatch.setattr(weights, "WEIGHTS_DIRECTORY", tmp_path)
    saved = torch.nn.Linear(2, 2)
    weights.save_weights(saved, tmp_path / "net.safetensors")
    assert torch.allclose(weights.load_weights(torch.nn.Linear(2, 2), "net").weight, saved.weight, atol=1e-3)
    corrupt_file(tmp_path / "net.safetensors")
    with pytest.raises(InputError, match=rf"net\.safetensors.*{message}"):
        weights.load_weights(torch.nn.Linear(2, 2), "net")
