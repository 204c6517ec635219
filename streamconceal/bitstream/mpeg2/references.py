"""MPEG-2 reference tracking. The references are the last two I or P frames, and no header identifies them."""

from streamconceal.bitstream.frame_loss.reference_gaps import ReferenceGap
from streamconceal.bitstream.model import CodedFrame, CodedPicture, MissingReference, ReferenceState
from streamconceal.bitstream.mpeg2.headers import Mpeg2Header, make_placeholder


class Mpeg2ReferenceTracker:
    def __init__(self) -> None:
        self._anchors: list[ReferenceState] = []

    def has_missing_reference(self, frame: CodedFrame[Mpeg2Header], extended_poc: int) -> bool:
        if not self._anchors or frame.header.resets_poc:
            return False
        return frame.header.slice_type == "B" and extended_poc > self._anchors[-1].extended_poc

    def is_continuous(self, frame: CodedFrame[Mpeg2Header], lost_frame_count: int | None) -> bool:
        return True

    def reset(self) -> None:
        self._anchors = []

    def can_need_placeholders(self, frame: CodedFrame[Mpeg2Header], extended_poc: int) -> bool:
        return True

    def find_missing_references(
        self, frame: CodedFrame[Mpeg2Header], gap: ReferenceGap
    ) -> list[MissingReference]:
        anchor_poc = gap.find_lost_anchor()
        anchor_pocs = [] if anchor_poc is None else [anchor_poc]
        if anchor_poc is not None and frame.header.slice_type == "B":
            previous_anchor_poc = anchor_poc - gap.anchor_distance
            if (
                previous_anchor_poc < gap.next_poc
                and previous_anchor_poc > gap.max_poc
                and gap.is_poc_available(previous_anchor_poc)
            ):
                anchor_pocs.insert(0, previous_anchor_poc)
        hidden_count = "IPB".index(frame.header.slice_type) - len(self._anchors) - len(anchor_pocs)
        return [MissingReference(gap.max_poc, is_output=False)] * hidden_count + [
            MissingReference(extended_poc) for extended_poc in anchor_pocs
        ]

    def make_placeholder(
        self, extended_poc: int, frame: CodedFrame[Mpeg2Header], gap: ReferenceGap, remaining_count: int
    ) -> CodedPicture[Mpeg2Header]:
        return make_placeholder(
            frame.pictures[0], "I", frame.header.poc_lsb + extended_poc - gap.next_poc, None
        )

    def make_complementary_field(
        self, unpaired_field: CodedPicture[Mpeg2Header], *, is_first_field: bool
    ) -> CodedPicture[Mpeg2Header]:
        header = unpaired_field.header
        assert header.parity is not None
        complementary_field = make_placeholder(
            unpaired_field, header.slice_type, header.poc_lsb, 1 - header.parity
        )
        complementary_field.header.top_field_first = header.top_field_first != is_first_field
        return complementary_field

    def add_frame(self, frame: CodedFrame[Mpeg2Header]) -> list[ReferenceState]:
        slice_type = frame.header.slice_type
        references = {"I": [], "P": self._anchors[-1:], "B": self._anchors}[slice_type]
        if slice_type != "B":
            self._anchors = [*self._anchors[-1:], frame.reference_state]
        return references
