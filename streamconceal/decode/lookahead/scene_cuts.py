"""Finds lost scene cuts among the anchors of a lookahead pass, and reconstructs their pictures."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamconceal.concealment.job import Planes
from streamconceal.concealment.temporal.error_backprojection import Anchor
from streamconceal.concealment.temporal.reconstruction import PictureReconstructor
from streamconceal.decode.replay_log import ReplayError, ReplayLog

_MAX_KEY_FRAME_LOSS = 0.5
_MIN_SUSPECT_LOSS = 0.9
"""A predicted picture with more received blocks shows by itself whether the scene continues."""


def _select_scene_cut(anchors: Sequence[Anchor]) -> int | None:
    """Return the index of the anchor that most probably starts a scene, among consecutive damaged anchors."""
    lost_anchors = {
        index: anchor
        for index, anchor in enumerate(anchors)
        if anchor.lost is not None and not anchor.is_reconstructed
    }
    mismatched_indices = [
        index for index, anchor in lost_anchors.items() if not anchor.is_temporally_concealed
    ]
    intra_indices = [
        index for index, anchor in lost_anchors.items() if anchor.is_intra or anchor.is_possible_scene_cut
    ]
    suspect_indices = [
        index for index, anchor in lost_anchors.items() if anchor.lost_fraction.mean() >= _MIN_SUSPECT_LOSS
    ]
    # The key frame shows only the last scene. A burst that removes the header of an intra picture often
    # removes the preceding picture too.
    return next(iter(mismatched_indices[-1:] + intra_indices[:1] + suspect_indices[-1:]), None)


def reconstruct_scene_cuts(
    anchors: list[tuple[int, Anchor]], logs: Mapping[int, ReplayLog], index_range: range
) -> None:
    """Replace the anchors from each lost scene cut in `index_range` to the next key frame.

    `anchors` and `logs` are identified by decode index.
    """
    start = index_range.start
    for stop in range(start + 1, len(anchors)):
        anchor = anchors[stop][1]
        is_key_frame = anchor.is_intra and anchor.lost_fraction.mean() <= _MAX_KEY_FRAME_LOSS
        if is_key_frame:
            offset = _select_scene_cut([anchor for _, anchor in anchors[start : min(stop, index_range.stop)]])
            if offset is not None and (log := logs.get(anchors[start + offset][0])):
                _reconstruct_anchors(anchors, start + offset, stop, log)
        if is_key_frame or not anchor.is_damaged:
            start = stop


def _reconstruct_anchors(anchors: list[tuple[int, Anchor]], start: int, stop: int, log: ReplayLog) -> None:
    decode_indices = [decode_index for decode_index, _ in anchors[start:stop]]
    if not log.has_anchor(decode_indices[-1]) or len(anchors[start][1].planes) != 3:
        return

    def decode_last_anchors(planes: Planes) -> Sequence[Planes]:
        return deque(log.replay(decode_indices, planes), maxlen=2)

    reconstructor = PictureReconstructor(
        [anchor for _, anchor in anchors[start:stop]],
        anchors[stop][1],
        anchors[stop + 1][1] if stop + 1 < len(anchors) else None,
        decode_last_anchors,
    )
    try:
        reconstruction = reconstructor.reconstruct()
    except ReplayError:
        return
    if reconstruction is None:
        return
    for index, planes in enumerate(log.replay(decode_indices, reconstruction.planes), start):
        decode_index, anchor = anchors[index]
        anchor = replace(
            anchor, planes=planes, flow_to_next=None, corrected_planes=None, is_reconstructed=True
        )
        if index == start:
            anchor.start_scene(reconstruction.coverage)
        else:
            anchor.update_loss_history(anchors[index - 1][1])
        anchors[index] = decode_index, anchor
