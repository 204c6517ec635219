"""Thread-safe random access to an input file."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

from streamconceal.errors import InputError
from streamconceal.transport.container_view import ContainerView
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.file_prefix import get_file_size
from streamconceal.transport.model import NULL_PACKET, TS_PACKET_SIZE

_CHUNK_SIZE = 1 << 20
PacketRemapping = dict[int, int]
"""A map from the destination offset of a TS packet to its source offset in the file."""
NULL_PACKET_SOURCE = -1
"""The source offset that stands for a null packet."""


def apply_remapping(
    data: bytes, offset: int, remapping: PacketRemapping, read_packet: Callable[[int], bytes]
) -> bytes:
    """Apply `remapping` to `data`, which starts at `offset` and may start or end inside a packet."""
    patched = bytearray(data)
    for destination, source in remapping.items():
        start, stop = max(destination, offset), min(destination + TS_PACKET_SIZE, offset + len(data))
        if start < stop:
            packet = NULL_PACKET if source == NULL_PACKET_SOURCE else read_packet(source)
            patched[start - offset : stop - offset] = packet[start - destination : stop - destination]
    return bytes(patched)


class RandomAccessInput:
    def __init__(self, file: BinaryIO, declared_losses: DeclaredLosses) -> None:
        self.file, self.declared_losses = file, declared_losses
        self.size = get_file_size(file)
        self.remappings: dict[int, PacketRemapping] = {}
        """The remappings by chunk index, so that a read applies only those that overlap it."""
        self._patches: dict[int, dict[int, bytes]] = {}
        """Corrected TS packets, by chunk index and offset. They apply after the remappings."""
        self.view: ContainerView | None = None
        """The corrected form of a damaged MP4 or Matroska file. Its packets have offsets in this view."""

    @property
    def remapped_offsets(self) -> list[int]:
        return [destination for remapping in self.remappings.values() for destination in remapping]

    def add_remapping(self, remapping: PacketRemapping) -> None:
        """Apply `remapping` to all later reads. The file is not modified."""
        sources = [
            self.remappings.get(source // _CHUNK_SIZE, {}).get(source, source)
            for source in remapping.values()
        ]
        for destination, source in zip(remapping, sources, strict=True):
            self.remappings.setdefault(destination // _CHUNK_SIZE, {})[destination] = source

    def add_patches(self, packets: Mapping[int, bytes]) -> None:
        """Return `packets` in all later reads of their offsets. The file is not modified."""
        for offset, packet in packets.items():
            self._patches.setdefault(offset // _CHUNK_SIZE, {})[offset] = packet

    def read(self, offset: int, size: int) -> bytes:
        data = self._read_file(offset, size)
        for chunk in range((offset - TS_PACKET_SIZE) // _CHUNK_SIZE, (offset + len(data)) // _CHUNK_SIZE + 1):
            if remapping := self.remappings.get(chunk):
                data = apply_remapping(
                    data, offset, remapping, lambda source: self._read_file(source, TS_PACKET_SIZE)
                )
            if patches := self._patches.get(chunk):
                data = apply_remapping(data, offset, {start: start for start in patches}, patches.__getitem__)
        return data

    @property
    def corrected_size(self) -> int:
        return self.view.size if self.view else self.size

    def read_corrected(self, offset: int, size: int) -> bytes:
        """Read the bytes that a demuxer gets: those of `view` if there is one, or else those of the file."""
        if self.view:
            return self.view.read(offset, size, self.read)
        return self.read(offset, min(size, self.size - offset)) if offset < self.size else b""

    def has_gap(self, start: int, end: int) -> bool:
        """Return whether container data was lost between the packets at the offsets `start` and `end`."""
        return self.view is not None and self.view.has_gap(start, end)

    def _read_file(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self.file.fileno(), size, offset)
        except OSError as error:
            raise InputError(f"cannot read the input: {error.strerror}") from error

    def iter_chunks(self, start: int = 0, end: int | None = None, size: int = _CHUNK_SIZE) -> Iterator[bytes]:
        end = self.size if end is None else min(end, self.size)
        return (self.read(offset, min(size, end - offset)) for offset in range(start, end, size))
