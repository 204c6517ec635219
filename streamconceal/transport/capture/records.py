"""Read the records of a pcap or pcapng file."""

from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

import dpkt
from dpkt import pcapng

from streamconceal.errors import InputError
from streamconceal.runtime.tasks import WarningCallback

_MAX_RECORD_BYTES = 16 << 20
_SECTION_HEADER_TYPE = b"\n\r\r\n"
_BLOCK_PREFIX_SIZE = 12
"""The block type, the block length and, in a section header, the byte-order magic."""
_PACKET_BLOCKS = {
    (pcapng.PCAPNG_BT_EPB, "big"): pcapng.EnhancedPacketBlock,
    (pcapng.PCAPNG_BT_EPB, "little"): pcapng.EnhancedPacketBlockLE,
    (pcapng.PCAPNG_BT_PB, "big"): pcapng.PacketBlock,
    (pcapng.PCAPNG_BT_PB, "little"): pcapng.PacketBlockLE,
}
ByteOrder = Literal["big", "little"]


class Record(NamedTuple):
    time: float
    interface_index: int
    link_type: int
    frame: bytes


class _Interface(NamedTuple):
    link_type: int
    ticks_per_second: int
    offset_seconds: int


class _BoundedReader:
    """A file wrapper that limits the read size, because the length field of a record may be corrupt."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_RECORD_BYTES:
            raise ValueError(f"record length must be from 0 to {_MAX_RECORD_BYTES} bytes, got {size}")
        return self._file.read(size)


def iter_records(file: BinaryIO, on_warning: WarningCallback) -> Iterator[Record]:
    """Yield the records up to the first corrupt one. dpkt raises arbitrary exception types for those."""
    file.seek(0)
    is_pcapng = file.read(4) == _SECTION_HEADER_TYPE
    file.seek(0)
    try:
        records = (_open_pcapng if is_pcapng else _open_pcap)(_BoundedReader(file))
    except OSError:
        raise
    except Exception as error:
        raise InputError("the packet capture's file header is corrupt") from error
    try:
        yield from records
    except OSError:
        raise
    except Exception:
        # Captures often end inside a packet, which needs no warning.
        if file.read(1):
            on_warning(f"The capture is corrupt near byte {file.tell():,}; later records were ignored.")


def _open_pcap(reader: _BoundedReader) -> Iterator[Record]:
    pcap_reader = dpkt.pcap.Reader(reader)
    # The upper bits of the field describe the frame check sequence.
    link_type = pcap_reader.datalink() & 0xFFFF
    return (Record(float(time), 0, link_type, frame) for time, frame in pcap_reader)


def _open_pcapng(reader: _BoundedReader) -> Iterator[Record]:
    """Parse the blocks individually, because dpkt's reader applies the first interface to all packets."""
    blocks = _iter_blocks(reader)
    next(blocks)
    return _iter_pcapng_records(blocks)


def _iter_blocks(reader: _BoundedReader) -> Iterator[tuple[int, ByteOrder, bytes]]:
    byte_order: ByteOrder = "little"
    while len(prefix := reader.read(_BLOCK_PREFIX_SIZE)) == _BLOCK_PREFIX_SIZE:
        if prefix.startswith(_SECTION_HEADER_TYPE):
            byte_order = "big" if int.from_bytes(prefix[8:]) == pcapng.BYTE_ORDER_MAGIC else "little"
        block = prefix + reader.read(int.from_bytes(prefix[4:8], byte_order) - _BLOCK_PREFIX_SIZE)
        if block[-4:] != block[4:8]:
            raise ValueError("the two length fields of a pcapng block differ")
        yield int.from_bytes(prefix[:4], byte_order), byte_order, block


def _iter_pcapng_records(blocks: Iterator[tuple[int, ByteOrder, bytes]]) -> Iterator[Record]:
    interfaces: list[_Interface] = []
    time = 0.0
    for block_type, byte_order, block in blocks:
        if block_type == pcapng.PCAPNG_BT_SHB:
            interfaces = []
        elif block_type == pcapng.PCAPNG_BT_IDB:
            interfaces.append(_parse_interface(block, byte_order))
        elif block_type == pcapng.PCAPNG_BT_SPB:
            size = int.from_bytes(block[8:12], byte_order)
            yield Record(time, 0, interfaces[0].link_type, block[12:-4][:size])
        elif parse_block := _PACKET_BLOCKS.get((block_type, byte_order)):
            packet = parse_block(block)
            interface = interfaces[packet.iface_id]
            ticks = packet.ts_high << 32 | packet.ts_low
            time = interface.offset_seconds + ticks / interface.ticks_per_second
            yield Record(time, packet.iface_id, interface.link_type, packet.pkt_data)


def _parse_interface(block: bytes, byte_order: ByteOrder) -> _Interface:
    parse_block = (
        pcapng.InterfaceDescriptionBlock if byte_order == "big" else pcapng.InterfaceDescriptionBlockLE
    )
    description = parse_block(block)
    options = {option.code: option.data for option in description.opts}
    resolution = options.get(pcapng.PCAPNG_OPT_IF_TSRESOL, b"\6")[0]
    return _Interface(
        description.linktype,
        (2 if resolution & 0x80 else 10) ** (resolution & 0x7F),
        int.from_bytes(options.get(pcapng.PCAPNG_OPT_IF_TSOFFSET, b""), byte_order, signed=True),
    )
