"""Runs the integrity check of one video on several threads. FFmpeg releases the GIL while it decodes."""

import threading
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import cv2

from streamconceal.bitstream.assembler import PictureAssembler, pair_fields
from streamconceal.bitstream.codecs import SYNTAXES
from streamconceal.bitstream.model import CodedFrame
from streamconceal.bitstream.nal_splitter import split_nal_units
from streamconceal.decode.check.chunk_checker import ChunkResult, check_chunk
from streamconceal.decode.check.chunks import Chunk, iter_chunks
from streamconceal.decode.check.corrupt_slices import CorruptSlices
from streamconceal.decode.check.gap_evidence import mark_suspected_gaps
from streamconceal.decode.check.parameter_set_monitor import ParameterSetMonitor
from streamconceal.decode.crash_guard import CrashGuard
from streamconceal.runtime.interruptible_wait import wait_for_result
from streamconceal.runtime.tasks import StreamRange
from streamconceal.transport.model import Fragment
from streamconceal.transport.ts.pes import NO_TIMESTAMP

# Each thread holds a DPB and two chunks, and one thread parses the headers for all of them.
_MAX_THREADS = 16


class FrameTable:
    """The offset, DTS and key frame flag of each output frame, in decoding order and in compact arrays."""

    def __init__(self) -> None:
        self.offsets, self.dts_values, self.is_key_frame = array("q"), array("q"), bytearray()

    def add_frame(self, frame: CodedFrame[Any]) -> CodedFrame[Any]:
        picture = frame.pictures[0]
        if frame.header.is_output:
            self.offsets.append(picture.offset)
            self.dts_values.append(picture.timestamps[1] if picture.timestamps else NO_TIMESTAMP)
            self.is_key_frame.append(frame.header.recovery_frame_count == 0)
        return frame


@dataclass
class CheckResult:
    frame_table: FrameTable = field(default_factory=FrameTable)
    suspect_offsets: list[int] = field(default_factory=list)
    """The offsets of the pictures that may be damaged, or may follow a lost picture."""
    undecided_offsets: list[int] = field(default_factory=list)
    """The suspects that only a sequential decode can classify."""
    corrupt_slices: CorruptSlices = field(default_factory=CorruptSlices)

    def add_chunk_result(self, chunk_result: ChunkResult) -> None:
        self.suspect_offsets += chunk_result.suspect_offsets
        self.undecided_offsets += chunk_result.undecided_offsets
        self.corrupt_slices.invalid_offsets.update(chunk_result.invalid_offsets)
        for offset, coded_slice in chunk_result.corrupt_slices:
            self.corrupt_slices.add(offset, coded_slice)


class _PendingChunk(NamedTuple):
    first_offset: int
    last_offset: int
    future: Future[ChunkResult]


def _split_fragments(fragments: Iterable[Fragment], result: CheckResult) -> Iterator[Chunk]:
    for codec, codec_fragments in groupby(fragments, lambda fragment: fragment.codec):
        syntax = SYNTAXES[codec]()
        frames = pair_fields(PictureAssembler(syntax).iter_pictures(split_nal_units(codec_fragments)))
        monitor = ParameterSetMonitor(codec)
        frames = map(monitor.add_frame, map(result.frame_table.add_frame, frames))
        yield from iter_chunks(syntax, mark_suspected_gaps(frames))
        invalid_offsets = monitor.finish()
        result.suspect_offsets += invalid_offsets
        result.corrupt_slices.invalid_offsets.update(invalid_offsets)


def check_video(
    fragments: Iterable[Fragment], pid: int, guard: CrashGuard, progress: Callable[[int], None]
) -> CheckResult:
    """Decode every picture, and return the suspects. `progress` receives the byte offset reached."""
    result = CheckResult()
    with closing(iter_checked_offsets(fragments, pid, guard, result)) as checked_offsets:
        for offset in checked_offsets:
            progress(offset)
    return result


def iter_checked_offsets(
    fragments: Iterable[Fragment], pid: int, guard: CrashGuard, result: CheckResult
) -> Generator[int, None, None]:
    """Add the result of each chunk to `result`, and then yield the offset of the chunk's last frame.

    A crash cannot be attributed to one thread, so it applies to all pending chunks. When the task restarts,
    their pictures are undecided, and the sequential decode finds the one that crashes.
    """
    # The worker sets OpenCV's thread count to that of the task.
    thread_count, is_canceled = min(cv2.getNumThreads(), _MAX_THREADS), threading.Event()
    pending: deque[_PendingChunk] = deque()

    def collect_oldest() -> int:
        result.add_chunk_result(wait_for_result(pending[0].future))
        return pending.popleft().last_offset

    with guard.report_position(None), ThreadPoolExecutor(thread_count, "check") as executor:
        try:
            for chunk in _split_fragments(fragments, result):
                offsets = [frame.pictures[0].offset for frame in chunk.frames]
                if any(guard.should_skip(pid, offset, is_baseline_decoder=True) for offset in offsets):
                    result.add_chunk_result(ChunkResult(offsets, offsets))
                    continue
                first_offset = min([*offsets, *(entry.first_offset for entry in pending)])
                last_offset = max([*offsets, *(entry.last_offset for entry in pending)])
                guard.set_position(StreamRange(pid, first_offset, last_offset, is_baseline_decoder=True))
                future = executor.submit(check_chunk, chunk, lambda: not is_canceled.is_set())
                pending.append(_PendingChunk(min(offsets), max(offsets), future))
                # The queued chunks keep the threads busy while a long chunk is the oldest.
                if len(pending) > 2 * thread_count:
                    yield collect_oldest()
            while pending:
                yield collect_oldest()
        finally:
            is_canceled.set()
