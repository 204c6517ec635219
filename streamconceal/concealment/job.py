"""The interface between the decoder and a local or remote concealer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from streamconceal.concealment.smooth_fill import downscale_loss_mask

Planes = Sequence[np.ndarray]


class Reference(NamedTuple):
    """A neighboring picture. `time` is its offset in frames from the damaged one, negative if earlier."""

    image: np.ndarray | Planes
    time: float


class LookaheadData(NamedTuple):
    """The results of the lookahead pass for one picture."""

    maps: np.ndarray
    """Low-resolution float32 maps, with the channels of `LookaheadChannel`."""
    pictures: Sequence[Planes] = ()
    """Empty unless the lookahead reached a key frame. Otherwise, in order: this picture minus the
    back-projected error, this picture with its displacement corrected, the key frame warped to this picture,
    and the key frame.
    """


@dataclass(frozen=True)
class ConcealmentJob:
    """A picture with lost regions. A concealer must not modify these arrays."""

    planes: Planes
    """Luma, then chroma, which may be subsampled. The dtype is uint8, or uint16 above 8 bits."""
    lost: np.ndarray
    """True where a luma pixel is lost. Lost pixels may have any value."""
    references: Sequence[Reference] = ()
    bit_depth: int = 8
    interlaced: bool = False
    """Whether the even and odd rows are fields with different capture times."""
    lookahead_data: LookaheadData | None = None
    """If set, a picture without lost pixels is corrected for the drift that it inherited from its references.
    """

    @property
    def is_drifted(self) -> bool:
        return self.lookahead_data is not None and not self.lost.any()

    def get_plane_mask(self, plane_index: int) -> np.ndarray:
        """Return `lost` at the size of one plane. Interlaced chroma rows alternate between fields."""
        rows, columns = self.planes[plane_index].shape
        if not self.interlaced or rows == len(self.lost) or rows % 2:
            return downscale_loss_mask(self.lost, (rows, columns))
        fields = [downscale_loss_mask(self.lost[parity::2], (rows // 2, columns)) for parity in (0, 1)]
        return np.stack(fields, axis=1).reshape(rows, columns)


class ConcealmentResult(NamedTuple):
    planes: Planes
    method: str
    """The name of the method that produced `planes`, for the report."""
    is_temporal: bool = False
    """Whether motion compensation filled the lost region. Lookahead treats other losses as possible cuts."""


class Concealer(Protocol):
    def __call__(self, job: ConcealmentJob) -> ConcealmentResult: ...
