"""Open an input in any supported format, and select its reader."""

import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from streamconceal.errors import InputError
from streamconceal.runtime.tasks import WarningCallback
from streamconceal.transport.container_tracks import ContainerTrack, correct_container, open_container_tracks
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.format_probe import (
    CAPTURE,
    DEMUXERS,
    MATROSKA,
    MP4,
    PROGRAM_STREAM,
    SEEKABLE_FORMATS,
    has_matroska_tracks,
    has_pack_headers,
    probe_container,
)
from streamconceal.transport.model import Fragment, Loss
from streamconceal.transport.random_access import RandomAccessInput
from streamconceal.transport.resync.mp4_layout import has_trailing_movie_box
from streamconceal.transport.sequential_reader import SequentialReader, open_file
from streamconceal.transport.ts.packets import detect_stride

_PACK_PROBE_SIZE = 1 << 19


class InputState(NamedTuple):
    """What opening an input found, so that other processes can reopen it without repeating the work."""

    declared_losses: DeclaredLosses
    demuxer: str | None
    view: ContainerView | None
    is_program_stream: bool


@dataclass
class ProbedInput:
    file: BinaryIO
    declared_losses: DeclaredLosses
    reader: SequentialReader | ContainerTrack
    other_tracks: Sequence[ContainerTrack] = ()
    """The video tracks of a container after the first, which is `reader`."""
    is_program_stream: bool = False
    """Whether `file` is the transport stream to which a program stream was converted."""

    def save_state(self) -> InputState:
        demuxer = self.reader.demuxer if isinstance(self.reader, ContainerTrack) else None
        return InputState(self.declared_losses, demuxer, self.recording.view, self.is_program_stream)

    @cached_property
    def recording(self) -> RandomAccessInput:
        if isinstance(self.reader, ContainerTrack):
            return self.reader.recording
        return RandomAccessInput(self.file, self.declared_losses)

    @property
    def codec(self) -> str:
        return self.reader.selection.codec if isinstance(self.reader, SequentialReader) else self.reader.codec

    @property
    def programme(self) -> int | None:
        programme = self.reader.selection.programme if isinstance(self.reader, SequentialReader) else None
        return programme.number if programme else None

    @property
    def size(self) -> int | None:
        return self.recording.size if _is_regular_file(self.file) else None

    def iter_events(self) -> Iterator[Fragment | Loss]:
        """Yield the fragments and losses of the whole input. Call this method only once."""
        return self.reader.iter_events()


def _is_regular_file(file: BinaryIO) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def probe_file_format(file: io.BufferedReader) -> str | None:
    """Return the name of the container, even if its start is damaged, or None for a TS or a raw stream."""
    signature = file.peek(16)[:16]
    if container := probe_container(signature):
        return container
    if has_matroska_tracks(file.peek(16)):
        return MATROSKA
    if not _is_regular_file(file):
        return None
    recording = RandomAccessInput(file, DeclaredLosses())
    if not any(signature[8:]) and has_trailing_movie_box(recording):
        return MP4
    probe_data = recording.read_corrected(0, _PACK_PROBE_SIZE)
    return PROGRAM_STREAM if has_pack_headers(probe_data) and not detect_stride(probe_data) else None


def _open_container_input(recording: RandomAccessInput, demuxer: str) -> ProbedInput:
    main_track, *other_tracks = open_container_tracks(recording, demuxer)
    return ProbedInput(recording.file, recording.declared_losses, main_track, other_tracks)


@contextmanager
def open_prepared_input(
    path: Path, size: int, programme: int | None, state: InputState
) -> Iterator[ProbedInput]:
    """Open the file of the ProbedInput that saved `state`."""
    with open_file(path, size) as file:
        if state.demuxer:
            recording = RandomAccessInput(file, state.declared_losses)
            recording.view = state.view
            yield _open_container_input(recording, state.demuxer)
        else:
            reader = SequentialReader(file, programme, state.declared_losses)
            yield ProbedInput(file, state.declared_losses, reader, is_program_stream=state.is_program_stream)


@contextmanager
def open_input(
    path: str,
    programme: int | None,
    declared_losses: DeclaredLosses,
    on_warning: WarningCallback,
    *,
    temp_directory: Path | None = None,
    extraction_path: Path | None = None,
    size: int | None = None,
) -> Iterator[ProbedInput]:
    """Open and probe `path`. A pipe whose format needs seeking is copied to a file in `temp_directory`.

    The transport stream made from a capture or a program stream is kept at `extraction_path`, if given.
    """
    with ExitStack() as stack:

        def create_temporary_file() -> BinaryIO:
            return stack.enter_context(tempfile.TemporaryFile(dir=temp_directory))

        file = stack.enter_context(open_file(path, size))
        container = probe_file_format(file)
        original: BinaryIO = file
        if not _is_regular_file(file) and container in SEEKABLE_FORMATS:
            shutil.copyfileobj(file, original := create_temporary_file())
            original.seek(0)
        if (
            declared_losses.ranges
            and _is_regular_file(original)
            and declared_losses.ranges[-1].offset > os.fstat(original.fileno()).st_size
        ):
            raise InputError(
                f"the loss map offset {declared_losses.ranges[-1].offset} is beyond the end of the input"
            )
        if programme is not None and container in (PROGRAM_STREAM, *DEMUXERS):
            raise InputError(f"cannot select programme {programme}: {container} has no programmes")
        if container in DEMUXERS:
            recording = RandomAccessInput(original, declared_losses)
            correct_container(recording, DEMUXERS[container])
            yield _open_container_input(recording, DEMUXERS[container])
            return
        stream = original
        if container in (CAPTURE, PROGRAM_STREAM):
            if declared_losses.ranges:
                raise InputError(f"byte_ranges is not allowed in the loss map of {container}")
            stream = (
                stack.enter_context(extraction_path.open("w+b"))
                if extraction_path
                else create_temporary_file()
            )
            extract = _extract_capture if container == CAPTURE else _convert_program_stream
            stream, declared_losses = extract(original, stream, declared_losses, on_warning)
        reader = SequentialReader(stream, programme, declared_losses)
        yield ProbedInput(stream, declared_losses, reader, is_program_stream=container == PROGRAM_STREAM)


def _convert_program_stream(
    original: BinaryIO, stream: BinaryIO, declared_losses: DeclaredLosses, on_warning: WarningCallback
) -> tuple[BinaryIO, DeclaredLosses]:
    from streamconceal.transport.program_stream.conversion import convert_program_stream

    losses = convert_program_stream(RandomAccessInput(original, declared_losses), stream, on_warning)
    on_warning("Byte offsets and PIDs refer to the transport stream that was made from the program stream.")
    stream.seek(0)
    return stream, replace(declared_losses, ranges=losses)


def _extract_capture(
    capture: BinaryIO, stream: BinaryIO, declared_losses: DeclaredLosses, on_warning: WarningCallback
) -> tuple[BinaryIO, DeclaredLosses]:
    from streamconceal.transport.capture.extraction import extract_transport_stream

    losses = extract_transport_stream(capture, stream, on_warning)
    stream.seek(0)
    return stream, replace(declared_losses, ranges=losses.ranges, recovered_packets=losses.recovered_packets)
