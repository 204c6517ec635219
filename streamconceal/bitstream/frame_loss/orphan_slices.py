"""Separation of an MPEG-2 picture from the slices of later pictures whose headers were lost."""

from streamconceal.bitstream.model import CodedPicture, HeaderT, Slice


def find_orphan_runs(slices: list[Slice[HeaderT]], *, has_missing_frames: bool = False) -> list[int]:
    """Return the start index of each run of `slices` that may belong to another picture than the first."""
    return [
        index
        for index in range(1, len(slices))
        if slices[index].first_block < slices[index - 1].first_block
        or (has_missing_frames and slices[index].follows_gap)
    ]


def extract_orphan_slices(
    picture: CodedPicture[HeaderT], *, has_missing_frames: bool
) -> list[Slice[HeaderT]]:
    """Remove the slices that may belong to later pictures from `picture`, and return the last run."""
    slices = picture.slices
    if not (run_starts := find_orphan_runs(slices, has_missing_frames=has_missing_frames)):
        return []
    picture.slices, picture.has_removed_slices = slices[: run_starts[0]], True
    first_orphan, retained_data = slices[run_starts[0]], {coded_slice.data for coded_slice in picture.slices}
    if not first_orphan.follows_gap and first_orphan.data in retained_data:
        # The input repeats a part of this picture, which was inserted into the last slice.
        picture.slices[-1].is_incomplete = True
    return slices[run_starts[-1] :]
