"""The mean prediction over rotated, flipped and inverted views, for NumPy arrays and torch tensors."""

from collections.abc import Callable
from typing import Any

from streamconceal.concealment.spatial.tiles import iter_batches

Array = Any
"""The last two axes are rows and columns."""


def apply_view_transform(library: Any, pictures: Array, view: int) -> Array:
    """Return `view` (0 to 7) of `pictures`. `library` is the numpy or torch module."""
    return _flip_axes(library, pictures, view).mT if view & 4 else _flip_axes(library, pictures, view)


def _invert_view_transform(library: Any, pictures: Array, view: int) -> Array:
    return _flip_axes(library, pictures.mT if view & 4 else pictures, view)


def _flip_axes(library: Any, pictures: Array, view: int) -> Array:
    return library.flip(pictures, [axis for axis, bit in ((-1, 1), (-2, 2)) if view & bit])


def _invert_intensity(pictures: Array, view: int) -> Array:
    """Invert half of the views. A negative image is equally valid input, and diversifies the ensemble."""
    return 1 - pictures if view.bit_count() % 2 else pictures


def predict_views(
    library: Any,
    network: Callable[[Array, Array], Array],
    pictures: Array,
    known: Array,
    view_count: int,
    batch_pixels: int,
) -> Array:
    """Return the mean of `network(pictures, known)` over `view_count` views, clipped to the range 0 to 1."""
    total = library.zeros_like(pictures)
    shapes = [pictures.mT.shape if view & 4 else pictures.shape for view in range(view_count)]
    for views in iter_batches(shapes, batch_pixels):
        predictions = network(
            library.concatenate(
                [_invert_intensity(apply_view_transform(library, pictures, view), view) for view in views]
            ),
            library.concatenate([apply_view_transform(library, known, view) for view in views]),
        )
        for view, prediction in zip(views, predictions.reshape(len(views), *shapes[views[0]]), strict=True):
            total += _invert_intensity(_invert_view_transform(library, prediction, view), view)
    return (total / view_count).clip(0, 1)
