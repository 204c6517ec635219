"""The supported codecs, by FFmpeg codec name."""

from collections.abc import Callable
from typing import Any

from streamconceal.bitstream.frame_loss.reference_tracker import PlannerSyntax
from streamconceal.bitstream.h264.syntax import H264Syntax
from streamconceal.bitstream.hevc.syntax import HevcSyntax
from streamconceal.bitstream.mpeg2.syntax import Mpeg2Syntax

SYNTAXES: dict[str, Callable[[], PlannerSyntax[Any]]] = {
    "h264": H264Syntax,
    "hevc": HevcSyntax,
    "mpeg2video": Mpeg2Syntax,
}
