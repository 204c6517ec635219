"""Network weights in safetensors files. `read_weights` does not import torch."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from streamconceal.errors import InputError

if TYPE_CHECKING:
    from torch import nn

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
FORMAT_VERSION = "1"

NetworkT = TypeVar("NetworkT", bound="nn.Module")


def save_weights(network: "nn.Module", path: Path) -> None:
    arrays = {name: tensor.half().contiguous().cpu().numpy() for name, tensor in network.state_dict().items()}
    safetensors.numpy.save_file(
        arrays, path, {"format_version": FORMAT_VERSION, "crc32": _compute_checksum(arrays)}
    )


def read_weights(name: str) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(_get_path(name), "np") as file:
            metadata = file.metadata() or {}
            arrays = file.get_tensors()
    except (OSError, safetensors.SafetensorError) as error:
        raise _make_weights_error(name, f"are missing or corrupt ({error})") from error
    if (version := metadata.get("format_version")) != FORMAT_VERSION:
        raise _make_weights_error(name, f"have format version {version}, expected {FORMAT_VERSION}")
    if metadata.get("crc32") != _compute_checksum(arrays):
        raise _make_weights_error(name, "are corrupt (checksum mismatch)")
    return {key: tensor.astype(np.float32) for key, tensor in arrays.items()}


def load_weights(network: NetworkT, name: str) -> NetworkT:
    import torch

    try:
        network.load_state_dict({key: torch.from_numpy(tensor) for key, tensor in read_weights(name).items()})
    except RuntimeError as error:
        raise _make_weights_error(name, "do not match the network architecture") from error
    return network


def _get_path(name: str) -> Path:
    return WEIGHTS_DIRECTORY / f"{name}.safetensors"


def _compute_checksum(arrays: dict[str, np.ndarray]) -> str:
    values = b"".join(arrays[name].astype(np.float32).tobytes() for name in sorted(arrays))
    return f"{zlib.crc32(values):08x}"


def _make_weights_error(name: str, cause: str) -> InputError:
    return InputError(f"the weights in {_get_path(name)} {cause}; reinstall streamconceal")
