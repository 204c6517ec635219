"""Reference picture set (RPS) tracking (8.3.2). Each RPS lists all references, which identifies lost ones."""

from streamconceal.bitstream.frame_loss.reference_gaps import ReferenceGap
from streamconceal.bitstream.hevc import placeholders
from streamconceal.bitstream.hevc.slices import CRA, RASL, TRAIL_R, HevcHeader
from streamconceal.bitstream.model import CodedFrame, CodedPicture, MissingReference, ReferenceState


class HevcReferenceTracker:
    def __init__(self) -> None:
        self._dpb: dict[int, ReferenceState] = {}
        """The reference frames by extended POC."""

    def _derive_rps(self, header: HevcHeader, extended_poc: int) -> dict[int, bool]:
        """Return the extended POCs in the RPS of `header`, each with its used_by_curr_pic flag."""
        rps = (
            {}
            if header.resets_poc
            else {extended_poc + delta_poc: is_used for delta_poc, is_used in header.short_term_rps}
        )
        for poc_lsb, is_used in header.long_term_rps:
            lsb_distance = (header.poc_lsb - poc_lsb) % header.max_poc_lsb
            matches = (
                stored_poc
                for stored_poc in self._dpb
                if (extended_poc - stored_poc) % header.max_poc_lsb == lsb_distance
            )
            rps[next(matches, extended_poc - (lsb_distance or header.max_poc_lsb))] = is_used
        return rps

    def has_missing_reference(self, frame: CodedFrame[HevcHeader], extended_poc: int) -> bool:
        rps = self._derive_rps(frame.header, extended_poc).items()
        return frame.header.is_output and any(is_used and poc not in self._dpb for poc, is_used in rps)

    def is_continuous(self, frame: CodedFrame[HevcHeader], lost_frame_count: int | None) -> bool:
        return True

    def reset(self) -> None:
        self._dpb = {}

    def _find_missing_pocs(self, frame: CodedFrame[HevcHeader], extended_poc: int) -> list[int]:
        return [poc for poc in self._derive_rps(frame.header, extended_poc) if poc not in self._dpb]

    def can_need_placeholders(self, frame: CodedFrame[HevcHeader], extended_poc: int) -> bool:
        return bool(self._find_missing_pocs(frame, extended_poc))

    def find_missing_references(
        self, frame: CodedFrame[HevcHeader], gap: ReferenceGap
    ) -> list[MissingReference]:
        missing_pocs = self._find_missing_pocs(frame, gap.next_poc)
        return [
            MissingReference(extended_poc, gap.is_poc_available(extended_poc))
            for extended_poc in gap.sort_in_decoding_order(missing_pocs)
        ]

    def make_placeholder(
        self, extended_poc: int, frame: CodedFrame[HevcHeader], gap: ReferenceGap, remaining_count: int
    ) -> CodedPicture[HevcHeader]:
        retained_deltas = [
            poc - extended_poc for poc in self._derive_rps(frame.header, gap.next_poc) if poc in self._dpb
        ]
        # Decoders skip RASL pictures until the second IRAP picture, which may be the lost picture.
        is_cra = frame.header.nal_unit_type in RASL and extended_poc > gap.next_poc and self._dpb
        poc_lsb = frame.header.poc_lsb + extended_poc - gap.next_poc
        return placeholders.make_reference_frame(
            frame.pictures[0], CRA if is_cra else TRAIL_R, poc_lsb, retained_deltas, is_predicted=True
        )

    def make_complementary_field(
        self, unpaired_field: CodedPicture[HevcHeader], *, is_first_field: bool
    ) -> CodedPicture[HevcHeader]:
        raise AssertionError("HEVC codes each field as a separate picture")

    def add_frame(self, frame: CodedFrame[HevcHeader]) -> list[ReferenceState]:
        rps = self._derive_rps(frame.header, frame.reference_state.extended_poc)
        # A frame that is still absent precedes the start of the stream. Adding it to the DPB prevents it from
        # being counted as lost.
        self._dpb = {
            extended_poc: self._dpb.get(extended_poc) or ReferenceState(0, extended_poc)
            for extended_poc in rps
        }
        is_intra = all(coded_slice.header.slice_type == "I" for coded_slice in frame.pictures[0].slices)
        references = [
            self._dpb[extended_poc] for extended_poc, is_used in rps.items() if is_used and not is_intra
        ]
        self._dpb[frame.reference_state.extended_poc] = frame.reference_state
        return references
