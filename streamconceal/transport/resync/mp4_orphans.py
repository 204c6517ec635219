"""Rebuild the index of H.264 or HEVC video whose moof box is lost, from the data in its mdat box.

The NAL unit headers delimit the samples, and the next fragment and the picture order counts (POCs) give
their times. Audio frames have no such framing, so the fragment's audio stays lost.
"""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import av

from streamconceal.bitstream.bits import wrap_difference
from streamconceal.bitstream.model import PictureHeader
from streamconceal.bitstream.nal_splitter import MAX_PICTURE_BYTES
from streamconceal.bitstream.picture_headers import PictureHeaderParser
from streamconceal.transport.containers import convert_to_annex_b, parse_decoder_configuration
from streamconceal.transport.mp4_tree import BoxNode
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.mp4_index import FragmentTiming, MovieFragment
from streamconceal.transport.resync.mp4_layout import Mp4Layout
from streamconceal.transport.resync.mp4_samples import is_prefix_unit, iter_nal_units, iter_start_candidates
from streamconceal.transport.resync.search import iter_matches

_MIN_NAL_UNIT_COUNT = 3
_HEADER_SEARCH_BYTES = 8192
# trun has a data offset and each sample's duration, size, flags and signed composition offset.
_TRUN_VERSION_AND_FLAGS, _DEFAULT_BASE_IS_MOOF, _VERSION_1 = 0x01000F01, 0x020000, 0x01000000
_SYNC_SAMPLE_FLAGS, _NON_SYNC_SAMPLE_FLAGS = 0x02000000, 0x01010000


class RebuiltFragment(NamedTuple):
    header: bytes
    """A moof box and the header of its mdat box."""
    data_range: range


class _OrphanSample(NamedTuple):
    start: int
    end: int
    header: PictureHeader


def _count_frames_to_end(headers: list[PictureHeader]) -> list[int]:
    """Return how many frame periods before the end of the fragment each picture is displayed."""
    sequences: list[list[int]] = []
    base_poc = headers[0].poc_lsb
    for header in headers:
        if header.resets_poc or not sequences:
            sequences.append([])
            base_poc = header.poc_lsb
        poc = base_poc + wrap_difference(header.poc_lsb - base_poc, header.max_poc_lsb)
        base_poc = poc if header.is_poc_base else base_poc
        sequences[-1].append(poc)
    differences = (later - earlier for pocs in sequences for earlier, later in pairwise(sorted(pocs)))
    step, counts, later_count = min(filter(None, differences), default=1), list[int](), 0
    for pocs in reversed(sequences):
        last_poc = max(pocs)
        counts[:0] = (later_count + 1 + (last_poc - poc) // step for poc in pocs)
        later_count += 1 + (last_poc - min(pocs)) // step
    return counts


class FragmentRebuilder:
    def __init__(self, recording: RandomAccessInput, video: av.VideoStream) -> None:
        self._recording, self._track_id, self._codec = recording, video.id, video.codec_context.name
        self._length_size, self._parameter_sets, _ = parse_decoder_configuration(video)

    def rebuild_fragments(
        self, layout: Mp4Layout, fragments: dict[int, MovieFragment]
    ) -> dict[int, RebuiltFragment]:
        """Return each rebuilt fragment, by the offset of the next moof box or else by the file size."""
        rebuilt: dict[int, RebuiltFragment | None] = {}
        start, previous, is_indexed = 0, None, False
        for box, file_end, _ in layout.boxes if self._length_size else ():
            tracks = fragments[box.start].track_fragments if box.type == b"moof" else []
            if track := next((track for track in tracks if track.track_id == self._track_id), None):
                if track.timing:
                    rebuilt[box.start] = self._rebuild_before(range(start, box.start), previous, track.timing)
                previous, is_indexed = track.timing, True
            elif box.type == b"moov" or (box.type == b"mdat" and is_indexed):
                start, is_indexed = min(box.end, file_end), False
        if previous and previous.frame_period and not is_indexed:
            rebuilt[self._recording.size] = self._rebuild_last(range(start, self._recording.size), previous)
        return {offset: fragment for offset, fragment in rebuilt.items() if fragment}

    def _find_last_run(self, file_range: range) -> list[int]:
        """Return the boundaries of the last long sequence of NAL units in `file_range`."""
        # The remains of the moof box can resemble NAL units.
        headers = iter_matches(self._recording, re.compile(b"mdat"), file_range.start, file_range.stop)
        boundaries = [max((offset + 4 for offset in headers), default=file_range.start)]
        for offset in iter_start_candidates(
            self._recording, file_range, self._length_size, MAX_PICTURE_BYTES
        ):
            if offset >= boundaries[-1]:
                nal_units = iter_nal_units(
                    self._recording, offset, self._length_size, file_range.stop - offset
                )
                ends = [offset + nal_unit.end for nal_unit in nal_units]
                boundaries = [offset, *ends] if len(ends) >= _MIN_NAL_UNIT_COUNT else boundaries
        return boundaries

    def _iter_samples(self, boundaries: list[int]) -> Iterator[_OrphanSample]:
        parser = PictureHeaderParser(self._codec, self._parameter_sets)
        sample, prefix_start = None, None
        for start, end in pairwise(boundaries):
            data = self._recording.read(start, min(end - start, _HEADER_SEARCH_BYTES))
            header = parser.parse(convert_to_annex_b(data, self._length_size)[0])
            if header is None:
                is_prefix = sample is None or is_prefix_unit(self._codec, data[self._length_size])
                prefix_start = start if prefix_start is None and is_prefix else prefix_start
            elif sample is None or parser.syntax.is_picture_start(data[self._length_size :]):
                start = start if prefix_start is None else prefix_start
                yield from [sample._replace(end=start)] if sample else ()
                sample, prefix_start = _OrphanSample(start, boundaries[-1], header), None
            else:
                prefix_start = None
        yield from [sample] if sample else ()

    def _rebuild_before(
        self, file_range: range, previous: FragmentTiming | None, timing: FragmentTiming
    ) -> RebuiltFragment | None:
        """Index the samples in `file_range`, if there is time for them before the fragment with `timing`."""
        period, start_time = timing.frame_period, previous.end if previous else 0
        if not period or (max_count := (timing.start - start_time + period // 2) // period) <= 0:
            return None
        return self._index_samples(
            list(self._iter_samples(self._find_last_run(file_range)))[-max_count:], timing
        )

    def _rebuild_last(self, file_range: range, previous: FragmentTiming) -> RebuiltFragment | None:
        """Index the samples of the last fragment, assuming that as few as possible are lost."""
        if not (samples := list(self._iter_samples(self._find_last_run(file_range)))):
            return None
        counts = _count_frames_to_end([sample.header for sample in samples])
        lacks_key_frame = samples[0].header.recovery_frame_count is None
        end = previous.end + (max(*counts, len(samples)) + lacks_key_frame) * previous.frame_period
        return self._index_samples(
            samples, previous._replace(start=end, min_pts=end + previous.min_pts - previous.start)
        )

    def _index_samples(self, samples: list[_OrphanSample], timing: FragmentTiming) -> RebuiltFragment | None:
        """Return a fragment of `samples` that ends where a fragment with `timing` starts."""
        period = timing.frame_period
        # A sample can hold one field or two, which the data does not show.
        if not samples or any(sample.header.parity is not None for sample in samples):
            return None
        start_time, entries = max(timing.start - len(samples) * period, 0), []
        counts = _count_frames_to_end([sample.header for sample in samples])
        for index, ((start, end, header), count) in enumerate(zip(samples, counts, strict=True)):
            offset = timing.min_pts - count * period - (start_time + index * period)
            if abs(offset) >> 31 or (samples[-1].end - samples[0].start) >> 31:
                return None
            flags = _SYNC_SAMPLE_FLAGS if header.recovery_frame_count == 0 else _NON_SYNC_SAMPLE_FLAGS
            entries.append(struct.pack(">IIIi", period, end - start, flags, offset))
        data_range = range(samples[0].start, samples[-1].end)
        media_header = struct.pack(">I4s", 8 + len(data_range), b"mdat")
        data_offset = len(self._build_movie_fragment(start_time, entries, 0) + media_header)
        return RebuiltFragment(
            self._build_movie_fragment(start_time, entries, data_offset) + media_header, data_range
        )

    def _build_movie_fragment(self, start_time: int, entries: list[bytes], data_offset: int) -> bytes:
        children = [
            BoxNode(b"tfhd", struct.pack(">II", _DEFAULT_BASE_IS_MOOF, self._track_id)),
            BoxNode(b"tfdt", struct.pack(">IQ", _VERSION_1, start_time)),
            BoxNode(
                b"trun",
                struct.pack(">III", _TRUN_VERSION_AND_FLAGS, len(entries), data_offset) + b"".join(entries),
            ),
        ]
        return BoxNode(
            b"moof", children=[BoxNode(b"mfhd", bytes(8)), BoxNode(b"traf", children=children)]
        ).serialize()
