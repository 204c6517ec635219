"""The channels of `LookaheadData.maps`. The wire format and the network weights depend on their order."""

from enum import IntEnum


class LookaheadChannel(IntEnum):
    # Each velocity has three channels: dx and dy in luma pixels per frame, and a confidence.
    VELOCITY_TO_NEXT_ANCHOR = 0
    """Measured from this picture to the next anchor."""
    VELOCITY_FROM_B_PICTURE = 3
    """From a preceding B picture to this picture, derived from the B picture's motion vectors."""
    VELOCITY_FROM_PREVIOUS_ANCHOR = 6
    """From the previous anchor to this picture, derived from both motion vectors of that B picture."""
    # Accumulated effects of the losses.
    LOST = 9
    CONCEALED_DURATION = 10
    """The number of frame intervals whose motion was estimated, on a log scale."""
    ERROR_MAGNITUDE = 11
    """The accumulated pixel change in concealed regions, on a log scale."""
    FRAMES_SINCE_LOSS = 12
    """The number of frames since the last loss, on a log scale."""
    SCENE_CUT_LOST = 13
    """Whether a scene cut may have been lost, in which case the picture may show the wrong scene."""
    MISPREDICTED_VECTORS = 14
    """Motion vectors were predicted from lost vectors: 1 in HEVC, where the error persists, otherwise 0.5."""
    # Reliability of the motion chain from the next key frame.
    CHAIN_COVERAGE = 15
    CHAIN_LENGTH = 16
    CHAIN_RESIDUAL = 17
    """The residual between this picture and the last anchor before the key frame, warped along the chain."""
    ACCUMULATED_RESIDUAL = 18
    """The sum of the residuals of the chain's individual steps."""
    KEY_FRAME_ERROR = 19
    """The error of the last anchor before the key frame, measured against the key frame."""
    KEY_FRAME_RESIDUAL = 20
    """The part of `KEY_FRAME_ERROR` that remains after motion compensation."""
    KEY_FRAME_UNCERTAINTY = 21
    """The difference between the motion before and after the key frame."""
    SCENE_CHANGE = 22
    DURATION_FRACTION = 23
    ERROR_FRACTION = 24
    """The fractions of the final concealed duration and error magnitude accumulated at this picture."""
    DISPLACEMENT = 25
    """The magnitude of the position error measured at the key frame, on a log scale."""


LOOKAHEAD_CHANNEL_COUNT = max(LookaheadChannel) + 1
VELOCITY_CHANNELS = (
    LookaheadChannel.VELOCITY_TO_NEXT_ANCHOR,
    LookaheadChannel.VELOCITY_FROM_B_PICTURE,
    LookaheadChannel.VELOCITY_FROM_PREVIOUS_ANCHOR,
)
MAX_LOOKAHEAD_PICTURES, CORRECTED_PICTURE_COUNT = 4, 2
"""The maximum length of `LookaheadData.pictures`, and how many at its start are corrections of the job's
picture.
"""
