"""Records the decoder calls of a lookahead pass, to repeat them with other pixels in a lost picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from streamconceal.bitstream.model import CodedFrame, CodedPicture, PictureHeader
from streamconceal.concealment.job import ConcealmentJob, Planes
from streamconceal.decode.decoder import Decoder
from streamconceal.decode.loss_map import LossMap

_MAX_CALLS = 1024
_MAX_PICTURE_BYTES = 50_000_000


class ReplayError(Exception):
    """A new decoder rejected a picture that the decoder of the lookahead pass accepted."""


@dataclass(frozen=True)
class _DecoderCall:
    decode_index: int
    header: PictureHeader
    parameter_sets: Sequence[bytes]
    nal_units: Sequence[bytes]


@dataclass(frozen=True)
class _Concealment:
    planes: Planes
    loss_map: LossMap
    bit_depth: int
    previous_anchor_planes: Planes | None

    def apply(self, planes: Planes, previous_anchor_planes: Planes | None, is_interlaced: bool) -> None:
        """Repeat the concealment in `planes`, and add the change in the previous anchor, without motion."""
        job = ConcealmentJob(planes, self.loss_map.to_pixel_mask(), interlaced=is_interlaced)
        for index, (plane, values) in enumerate(zip(planes, self.planes, strict=True)):
            if previous_anchor_planes and self.previous_anchor_planes:
                change = previous_anchor_planes[index].astype(np.int32) - self.previous_anchor_planes[index]
                values = (values + change).clip(0, (1 << self.bit_depth) - 1).astype(plane.dtype)
            np.copyto(plane, values, where=job.get_plane_mask(index))


class ReplayLog:
    """The pictures from one intact key frame to the next. A replay costs no parsing and no concealment."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._calls: list[_DecoderCall] = []
        self._concealments: dict[int, _Concealment] = {}
        self._anchor_indices: set[int] = set()
        self._anchor_planes: Planes | None = None
        self._picture_byte_count = 0

    def add_picture(
        self, coded_frame: CodedFrame[Any], picture: CodedPicture[Any], nal_units: Sequence[bytes]
    ) -> None:
        if not self._is_full:
            self._calls.append(
                _DecoderCall(
                    coded_frame.reference_state.decode_index,
                    picture.header,
                    picture.parameter_sets,
                    nal_units,
                )
            )

    def add_frame(self, planes: Planes, loss_map: LossMap | None, bit_depth: int, *, is_anchor: bool) -> None:
        """Record the frame of the latest picture, after its concealment."""
        if self._is_full:
            return
        call, anchor_planes = self._calls[-1], self._anchor_planes
        if loss_map and (is_anchor or call.header.is_reference):
            is_comparable = anchor_planes and [(plane.shape, plane.dtype) for plane in anchor_planes] == [
                (plane.shape, plane.dtype) for plane in planes
            ]
            self._concealments[call.decode_index] = _Concealment(
                planes, loss_map, bit_depth, anchor_planes if is_comparable else None
            )
            self._picture_byte_count += sum(plane.nbytes for plane in (*planes, *(anchor_planes or ())))
        if is_anchor:
            self._anchor_indices.add(call.decode_index)
            self._anchor_planes = planes

    @property
    def _is_full(self) -> bool:
        return len(self._calls) >= _MAX_CALLS or self._picture_byte_count >= _MAX_PICTURE_BYTES

    def has_anchor(self, decode_index: int) -> bool:
        return decode_index in self._anchor_indices

    def replay(self, decode_indices: Sequence[int], replacement: Planes) -> Iterator[Planes]:
        """Yield the anchors at `decode_indices`, decoded with `replacement` in the first of them."""
        decoder = Decoder(self._codec)
        parameter_sets: Sequence[bytes] = ()
        previous_anchor_planes = None
        calls = (
            call
            for call in self._calls
            if call.decode_index <= decode_indices[-1]
            and (call.header.is_reference or call.decode_index in self._anchor_indices)
        )
        for decode_index, frame_calls in groupby(calls, attrgetter("decode_index")):
            buffers = []
            for call in frame_calls:
                new_sets = call.parameter_sets if call.parameter_sets != parameter_sets else ()
                parameter_sets = call.parameter_sets
                result = decoder.decode([*new_sets, *call.nal_units], call.header.geometry)
                buffers += [result.buffer.planes] if result.buffer else []
                if not buffers:
                    continue
                if decode_index == decode_indices[0]:
                    for plane, values in zip(buffers[0], replacement, strict=True):
                        plane[:] = values
                elif concealment := self._concealments.get(decode_index):
                    concealment.apply(buffers[0], previous_anchor_planes, call.header.is_interlaced)
            if buffers and decode_index in self._anchor_indices:
                previous_anchor_planes = buffers[0]
            if decode_index in decode_indices:
                if not buffers:
                    raise ReplayError(f"the decoder rejected the picture at decode index {decode_index}")
                yield buffers[0]
