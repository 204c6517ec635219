"""Open a file or a pipe, probe its format, and read it in a single pass."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO

from streamconceal.errors import InputError
from streamconceal.runtime.redaction import reject_urls
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.file_prefix import FilePrefix, wrap_read_errors
from streamconceal.transport.format_probe import (
    has_elementary_structure,
    probe_container,
    probe_elementary_codec,
)
from streamconceal.transport.model import MAX_PROBE_BYTES, Fragment, Loss
from streamconceal.transport.ts.demuxer import Demuxer
from streamconceal.transport.ts.packets import detect_stride
from streamconceal.transport.ts.programme_selector import ProgrammeSelector, VideoSelection
from streamconceal.transport.ts.reordering import reorder_chunks

STDIN = "-"
_CHUNK_SIZE = 1 << 19


class SequentialReader:
    def __init__(
        self, file: BinaryIO, programme: int | None = None, declared_losses: DeclaredLosses | None = None
    ) -> None:
        self._file, self._declared_losses = file, declared_losses or DeclaredLosses()
        self.bytes_read = 0
        self._probe_buffer = bytearray()
        self.stride: int | None = None
        self.selection = self._probe_format(programme)

    def _read_chunk(self) -> bytes:
        try:
            return self._file.read(_CHUNK_SIZE)
        except OSError as error:
            raise InputError(f"cannot read the input: {error.strerror}") from error

    def _extend_probe_buffer(self) -> bytes:
        chunk = self._read_chunk() if len(self._probe_buffer) < MAX_PROBE_BYTES else b""
        self._probe_buffer += chunk
        return chunk

    def _probe_format(self, programme: int | None) -> VideoSelection:
        chunk = self._extend_probe_buffer()
        if not chunk:
            raise InputError("the input is empty")
        if container := probe_container(chunk):
            raise InputError(f"the input is {container}; that format is not supported here")
        while chunk:
            if stride := detect_stride(chunk):
                self.stride = stride
                return self._select_programme(programme)
            if codec := probe_elementary_codec(chunk):
                if not has_elementary_structure(chunk):
                    raise InputError(
                        f"the input has {codec} video in a container that is unknown or has lost its header"
                    )
                if programme is not None:
                    raise InputError(f"cannot select programme {programme}: a raw stream has no programmes")
                return VideoSelection(None, 0, codec)
            chunk = self._extend_probe_buffer()
        raise InputError("the input is neither MPEG-TS nor a raw H.264, HEVC or MPEG-2 stream")

    def _select_programme(self, programme: int | None) -> VideoSelection:
        selector = ProgrammeSelector(programme, max_bytes=MAX_PROBE_BYTES, stride=self.stride)
        selection = selector.feed(bytes(self._probe_buffer))
        while selection is None:
            chunk = self._read_chunk()
            selection = selector.feed(chunk) if chunk else selector.finish()
        self._probe_buffer = selector.buffer
        return selection

    def iter_chunks(self) -> Iterator[bytes]:
        probe_chunks = (
            bytes(self._probe_buffer[offset : offset + _CHUNK_SIZE])
            for offset in range(0, len(self._probe_buffer), _CHUNK_SIZE)
        )
        for chunk in chain(probe_chunks, iter(self._read_chunk, b"")):
            self.bytes_read += len(chunk)
            yield chunk

    def iter_events(self) -> Iterator[Fragment | Loss]:
        """Yield the video fragments and the losses in input order."""
        programme, pid, codec = self.selection
        if self.stride is None:
            yield from self._declared_losses.split_fragments(
                Fragment(pid, codec, chunk, self.bytes_read - len(chunk), is_raw=True)
                for chunk in self.iter_chunks()
            )
            return
        demuxer = Demuxer(
            self.stride,
            programme.number if programme else None,
            (pid, codec),
            declared_losses=self._declared_losses,
        )
        for chunk in reorder_chunks(self.iter_chunks(), self.stride, self._declared_losses):
            yield from [chunk] if isinstance(chunk, Loss) else demuxer.feed(chunk)
        yield from demuxer.finish()


def open_file(path: str | os.PathLike[str], size: int | None = None) -> io.BufferedReader:
    """Open `path`. If `size` is given, it is a regular file that is read only up to that offset."""
    reject_urls(path)
    with wrap_read_errors(path):
        if size is not None:
            return io.BufferedReader(FilePrefix(path, size))
        # Open stdin by descriptor, because a child process has no sys.stdin.
        is_stdin = os.fspath(path) == STDIN
        return open(0 if is_stdin else path, "rb", closefd=not is_stdin)


@contextmanager
def open_sequential_reader(
    path: str | os.PathLike[str], programme: int | None = None
) -> Iterator[SequentialReader]:
    with open_file(path) as file:
        yield SequentialReader(file, programme)
