"""Splice HEVC at an IRAP picture."""

from dataclasses import replace

from streamconceal.bitstream.hevc.slices import CRA, HevcHeader
from streamconceal.bitstream.model import CodedPicture
from streamconceal.splice.splicers.base import ResumeContext, Splicer

_BLA_N_LP = 18


def convert_cra_to_bla(nal_unit: bytes) -> bytes:
    """Clear no_output_of_prior_pics_flag too, so that the last frames of the span are still output."""
    return bytes([_BLA_N_LP << 1, nal_unit[1], nal_unit[2] & 0xBF]) + nal_unit[3:]


class HevcSplicer(Splicer):
    """Convert a CRA key frame to BLA, which starts a new coded video sequence after the span."""

    def rewrite_resume_picture(
        self, picture: CodedPicture[HevcHeader], context: ResumeContext
    ) -> CodedPicture[HevcHeader]:
        if not context.is_key_frame or picture.header.nal_unit_type != CRA:
            return picture
        slices = [
            replace(coded_slice, data=convert_cra_to_bla(coded_slice.data)) for coded_slice in picture.slices
        ]
        return replace(picture, slices=slices)
