"""The interface through which the decode planner uses each codec's reference management."""

from typing import Protocol

from streamconceal.bitstream.frame_loss.reference_gaps import ReferenceGap
from streamconceal.bitstream.model import (
    CodedFrame,
    CodedPicture,
    HeaderT,
    MissingReference,
    ReferenceState,
    Syntax,
)


class ReferenceTracker(Protocol[HeaderT]):
    """A model of the reference frames in the decoded picture buffer (DPB)."""

    def has_missing_reference(self, frame: CodedFrame[HeaderT], extended_poc: int) -> bool:
        """Return whether the headers of `frame` show that a reference frame was lost."""

    def is_continuous(self, frame: CodedFrame[HeaderT], lost_frame_count: int | None) -> bool:
        """Return whether `frame` can continue the sequence after at most `lost_frame_count` lost frames."""

    def reset(self) -> None: ...

    def can_need_placeholders(self, frame: CodedFrame[HeaderT], extended_poc: int) -> bool:
        """Return False if the header of `frame` shows that no placeholder is needed."""

    def find_missing_references(
        self, frame: CodedFrame[HeaderT], gap: ReferenceGap
    ) -> list[MissingReference]:
        """Return the references whose placeholders must precede `frame`, in decoding order."""

    def make_placeholder(
        self, extended_poc: int, frame: CodedFrame[HeaderT], gap: ReferenceGap, remaining_count: int
    ) -> CodedPicture[HeaderT]:
        """Return the placeholder for `extended_poc`; `remaining_count` more follow before `frame`."""

    def make_complementary_field(
        self, unpaired_field: CodedPicture[HeaderT], *, is_first_field: bool
    ) -> CodedPicture[HeaderT]: ...

    def add_frame(self, frame: CodedFrame[HeaderT]) -> list[ReferenceState]:
        """Add `frame` to the DPB, and return the frames that it may reference."""


class PlannerSyntax(Syntax[HeaderT], Protocol[HeaderT]):
    """A `Syntax` with the additional members that the decode planner needs."""

    has_closed_gop_at_reset: bool
    """Whether the leading frames of a picture that resets the POC never reference earlier frames."""

    def create_reference_tracker(self) -> ReferenceTracker[HeaderT]: ...
