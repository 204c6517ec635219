"""Single-threaded matrix multiplication, and its use for convolutions."""

from collections.abc import Mapping

import numpy as np

# OpenBLAS uses several threads above this number of multiplications. They round differently, which would make
# the output machine-dependent, and then busy-wait on cores that OpenCV and torch need.
_MAX_MULTIPLICATIONS = 1 << 18


def compute_matmul(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `values @ matrix`, computed in batches that OpenBLAS runs on the calling thread."""
    input_size, output_size = matrix.shape
    rows_per_batch = max(_MAX_MULTIPLICATIONS // matrix.size, 1)
    rows = values.reshape(-1, input_size)
    batched_row_count = len(rows) // rows_per_batch * rows_per_batch
    result = np.empty((len(rows), output_size), values.dtype)
    np.matmul(
        rows[:batched_row_count].reshape(-1, rows_per_batch, input_size),
        matrix,
        out=result[:batched_row_count].reshape(-1, rows_per_batch, output_size),
    )
    np.matmul(rows[batched_row_count:], matrix, out=result[batched_row_count:])
    return result.reshape(*values.shape[:-1], output_size)


def gather_windows(values: np.ndarray, size: int) -> np.ndarray:
    """Return the zero-padded `size` x `size` window around each position of `values`, as its channels.

    `values` is (batch, rows, columns, channels), and `size` is odd.
    """
    batch_size, rows, columns, channels = values.shape
    margin = size // 2
    padded = np.zeros((batch_size, rows + 2 * margin, columns + 2 * margin, channels), values.dtype)
    padded[:, margin : margin + rows, margin : margin + columns] = values
    windows = np.ndarray(
        (batch_size, rows, columns, size, size * channels),
        values.dtype,
        padded,
        strides=(*padded.strides[:3], padded.strides[1], padded.itemsize),
    )
    return windows.reshape(batch_size, rows, columns, -1)


def to_kernel_matrices(parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reshape each convolution kernel of torch in `parameters` to a matrix for `gather_windows`."""
    return {
        name: tensor
        if tensor.ndim == 1
        else np.ascontiguousarray(tensor.transpose(2, 3, 1, 0).reshape(-1, len(tensor)))
        for name, tensor in parameters.items()
    }
