"""Select the splicer for a span's codec."""

from streamconceal.splice.span import Span
from streamconceal.splice.splicers.base import Splicer
from streamconceal.splice.splicers.h264 import H264Splicer
from streamconceal.splice.splicers.hevc import HevcSplicer
from streamconceal.splice.splicers.mpeg2 import Mpeg2Splicer

_SPLICERS: dict[str, Splicer] = {"h264": H264Splicer(), "hevc": HevcSplicer(), "mpeg2video": Mpeg2Splicer()}


def create_splicer(span: Span) -> Splicer | None:
    """Return the splicer for `span`, or None if the original stream cannot resume at its key frame."""
    splicer = _SPLICERS[span.segment.codec]
    return splicer.plan_splice(span) if span.has_key_frame else splicer
