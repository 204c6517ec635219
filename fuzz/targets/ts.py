"""Fuzz target for MPEG-TS, as a file and as the sidecar's live input."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from fuzz.targets import FRAME_SIZE, write_temporary_file
from streamconceal.errors import InputError
from streamconceal.transport.declared_loss import DeclaredLosses
from streamconceal.transport.inputs import open_input
from streamconceal.transport.model import Fragment, Loss
from streamconceal.transport.sequential_reader import SequentialReader
from streamconceal.transport.tracks import TsTrack
from streamconceal.transport.ts.analysis.analyzer import TsAnalyzer
from streamconceal.transport.ts.analysis.indicators import Indicator
from streamconceal.transport.ts.demuxer import Demuxer
from streamconceal.transport.ts.index import TsIndex
from streamconceal.transport.ts.psi import compute_crc32
from streamconceal.transport.ts.reader import TsReader
from streamconceal.transport.ts.tr101290 import count_first_priority_errors
from tests.support.streams import (
    TS_PACKET_SIZE,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    get_packets_by_picture,
    split_ts_packets,
)

MAX_LENGTH = 40 * TS_PACKET_SIZE


def generate_seeds() -> Iterator[bytes]:
    for profile, audio in (("h264", "aac"), ("hevc", None), ("mpeg2", "mp2")):
        stream = encode_stream(profile, 6, FRAME_SIZE, audio=audio)
        shortened_stream = drop_packets(
            stream,
            [packet_index for picture in get_packets_by_picture(stream) for packet_index in picture[2:]],
        )
        yield stream[: 20 * TS_PACKET_SIZE]
        yield shortened_stream[:MAX_LENGTH]
        yield b"".join(b"\0\0\0\0" + row.tobytes() for row in split_ts_packets(shortened_stream)[:16])
        yield b"".join(row.tobytes() + bytes(16) for row in split_ts_packets(shortened_stream)[:16])


def _update_section_crc(packet: bytes) -> bytes:
    end = 8 + (int.from_bytes(packet[6:8]) & 0xFFF)
    if packet[4:5] != b"\0" or not 12 <= end <= len(packet):
        return packet
    return packet[: end - 4] + compute_crc32(packet[5 : end - 4]).to_bytes(4) + packet[end:]


def mutate(data: bytes, rng: random.Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    packets = [data[index : index + TS_PACKET_SIZE] for index in range(0, len(data), TS_PACKET_SIZE)] or [b""]
    index, count, choice = rng.randrange(len(packets)), rng.randint(1, 7), rng.random()
    if choice < 0.25:
        return mutate_bytes(data)
    if choice < 0.75:
        size = rng.choice([6, 24, 48])
        header = mutate_bytes(packets[index][:size])[:size]
        packets[index] = _update_section_crc(header + packets[index][len(header) :])
    else:
        run = packets[index : index + count]
        del packets[index : index + count * rng.randint(0, 1)]
        destination = rng.randint(0, len(packets))
        packets[destination:destination] = run * rng.randint(0, 1)
    return b"".join(packets)


def demux_in_chunks(data: bytes, chunk_size: int) -> tuple[list[bytes], list[Loss]]:
    demuxer = Demuxer(TS_PACKET_SIZE, None, (VIDEO_PID, "h264"))
    events = [
        event
        for offset in range(0, len(data), chunk_size)
        for event in demuxer.feed(data[offset : offset + chunk_size])
    ]
    runs, losses = [b""], []
    for event in (*events, *demuxer.finish()):
        if isinstance(event, Fragment):
            runs += [b""] * event.follows_gap
            runs[-1] += event.data
        else:
            losses.append(event)
    return [run for run in runs if run], losses


def _check_chunking(data: bytes) -> None:
    assert demux_in_chunks(data, len(data) // 2 + 1) == demux_in_chunks(data, len(data) + 1)


def _check_live(data: bytes) -> None:
    _check_analysis(data)
    reader, half = TsReader(None), len(data) // 2
    for events in (
        reader.read_chunk(data[:half], 0.0),
        reader.report_gap(1, 1316),
        reader.read_chunk(data[half:], 0.0),
        reader.finish(0.0),
    ):
        list(events)


def _check_analysis(data: bytes) -> None:
    packets = split_ts_packets(data[: len(data) - len(data) % TS_PACKET_SIZE])
    analyzer, packet_count = TsAnalyzer(), 0
    for index, batch in enumerate([*np.array_split(packets, 3), packets[:0]]):
        counts = analyzer.analyze(batch, np.full(len(batch), float(index)))
        packet_count += counts.packets.total() + counts.errors[Indicator.TRANSPORT]
    assert packet_count == np.count_nonzero(packets[:, 0] == 0x47)


def check_file(data: bytes) -> None:
    with (
        write_temporary_file(data) as path,
        open_input(path, None, DeclaredLosses(), lambda _: None) as source,
    ):
        reader, random_access_input = source.reader, source.recording
        if not isinstance(reader, SequentialReader) or reader.stride is None:
            return
        index = TsIndex(random_access_input, reader.stride, lambda _: None)
        assert all(0 <= loss.offset <= random_access_input.size and loss.size >= 0 for loss in index.losses)
        assert min(count_first_priority_errors(index, random_access_input.size).values()) >= 0
        track = TsTrack(random_access_input, index, reader.selection.pid, source.codec, source.programme)
        fragments = [event for event in track.iter_events() if isinstance(event, Fragment)]
        assert sum(len(fragment.data) for fragment in fragments) <= random_access_input.size
        assert all(fragment.pts >= fragment.dts for fragment in fragments if fragment.pts is not None)


def check(data: bytes) -> None:
    """Run one of the three checks, selected by the last byte of `data`, to keep each execution short."""
    with suppress(InputError):
        (check_file, _check_live, _check_chunking)[sum(data[-1:]) % 3](data)
