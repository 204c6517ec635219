"""Tests of what the live reader selects from a multiplex, and of what the muxer retains."""

import io
import random
from dataclasses import replace

import av
import numpy as np
import pytest

from streamconceal.mux.ts.pid_map import PidMap
from streamconceal.sidecar.metrics import SidecarMetrics
from streamconceal.sidecar.options import EncoderOptions
from streamconceal.sidecar.outputs.transport_stream import TsFileOutput
from streamconceal.transport.model import Loss, LossCause
from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_pes_packet,
    build_psi_packets,
    build_section,
    encode_pid,
    packetize_pes,
    packetize_section,
)
from streamconceal.transport.ts.packets import read_payload_offsets, read_pids
from streamconceal.transport.ts.payload_unit import PayloadUnit
from streamconceal.transport.ts.psi import Programme, PsiParser, SectionAssembler, compute_crc32
from streamconceal.transport.ts.reader import SenderChange, TsReader
from streamconceal.transport.ts.service_information import EIT_PID, SDT_PID, filter_section
from tests.support.live_simulation import (
    SIZE,
    build_live_chunks,
    encode_live_stream,
    schedule_chunks,
    simulate_sidecar,
)
from tests.support.sidecar_harness import assert_valid_multiplex
from tests.support.streams import (
    AUDIO_PID,
    TS_PACKET_SIZE,
    VIDEO_PID,
    drop_packets,
    encode_stream,
    find_packet_indices,
    split_ts_packets,
)

TRANSPORT_STREAM_ID, PMT_PID = 0x1234, 0x40
OTHER_VIDEO_PID, OTHER_PMT_PID = 0x200, 0x41
PROGRAMME = Programme(7, {VIDEO_PID: 0x1B, AUDIO_PID: 0x03})
FRAMES_PER_PES, PES_HEADER_SIZE = 8, 14


def append_crc(section):
    return section + compute_crc32(section).to_bytes(4)


def build_sdt(*service_ids):
    services = b"".join(number.to_bytes(2) + b"\xfd\x80\x06\x48\x04\x01\0\x01A" for number in service_ids)
    return build_section(0x42, TRANSPORT_STREAM_ID, 3, b"\0\1\xff" + services)


def build_eit(service_id):
    """Return a present/following section that spans two TS packets."""
    event = bytes(10) + (202).to_bytes(2) + b"\x4d\xc8" + bytes(200)
    return build_section(0x4E, service_id, 1, TRANSPORT_STREAM_ID.to_bytes(2) + b"\0\1\0\x4e" + event)


def build_two_programme_multiplex():
    """Return 2 s of the programmes 7 and 8, with all tables before every tenth picture."""
    pat_body = b"\0\7" + encode_pid(PMT_PID) + b"\0\x08" + encode_pid(OTHER_PMT_PID)
    tables = [
        packetize_section(0, build_section(0, TRANSPORT_STREAM_ID, 0, pat_body)),
        build_psi_packets(PROGRAMME, VIDEO_PID, PMT_PID)[1:],
        build_psi_packets(Programme(8, {OTHER_VIDEO_PID: 0x1B}), OTHER_VIDEO_PID, OTHER_PMT_PID)[1:],
        packetize_section(SDT_PID, build_sdt(8, 7, 9)),
        *(packetize_section(EIT_PID, build_eit(service_id)) for service_id in (7, 8)),
    ]
    parts = []
    with av.open(io.BytesIO(encode_stream("h264-p", 50, SIZE))) as container:
        for index, packet in enumerate(filter(lambda packet: packet.size, container.demux())):
            pes = build_pes_packet(0xE0, bytes(packet), packet.pts)
            parts += [] if index % 10 else tables
            parts += [packetize_pes(pid, pes) for pid in (VIDEO_PID, OTHER_VIDEO_PID)]
    return ContinuityCounterWriter().write_counters(np.concatenate(parts)).tobytes()


def read_events(data, event_type, programme_number=None, chunk_size=1316):
    reader, events = TsReader(programme_number), []
    for offset in range(0, len(data), chunk_size):
        events += reader.read_chunk(data[offset : offset + chunk_size], 0.0)
    return [event for event in (*events, *reader.finish(0.0)) if isinstance(event, event_type)]


def read_sections(data, pid):
    assembler, packets = SectionAssembler(), split_ts_packets(data)[find_packet_indices(data, pid)]
    return [
        section for packet in packets for section in assembler.feed(pid, bytes(packet[4:]), packet[1] & 0x40)
    ]


def test_output_keeps_transport_stream_id_pmt_pid_sdt_and_eit(monkeypatch):
    file = io.BytesIO()
    output = TsFileOutput(file, EncoderOptions(preset="ultrafast"), SidecarMetrics())
    simulate_sidecar(monkeypatch, schedule_chunks([build_two_programme_multiplex()]), output, is_live=False)
    data, parser = file.getvalue(), PsiParser()
    assert_valid_multiplex(data)
    for pid in (0, PMT_PID):
        parser.feed(pid, b"\0" + read_sections(data, pid)[0], True)
    (programme,) = parser.programmes.values()
    assert (programme.number, programme.transport_stream_id) == (7, TRANSPORT_STREAM_ID)
    assert parser.pids == {0, PMT_PID}
    assert read_sections(data, SDT_PID) == [append_crc(build_sdt(7))] * 5
    assert read_sections(data, EIT_PID) == [append_crc(build_eit(7))] * 5
    assert np.diff(find_packet_indices(data, SDT_PID))[1:].min() > 10


def test_filtered_sdt_with_random_content_is_a_valid_section():
    rng = random.Random(0)
    for _ in range(300):
        body = bytes(rng.choice((0, 0, 1, 7, 255)) for _ in range(rng.randrange(3, 60)))
        section = filter_section(SDT_PID, append_crc(build_section(0x42, 1, 0, body)), 7)
        assert list(SectionAssembler().feed(SDT_PID, b"\0" + section, True)) == [section]


@pytest.mark.parametrize("programme_number", [7, 8])
@pytest.mark.parametrize("has_error_flag", [False, True])
def test_only_losses_of_the_selected_programme_are_reported(programme_number, has_error_flag):
    data = build_two_programme_multiplex()
    packets, index = split_ts_packets(data), find_packet_indices(data, OTHER_VIDEO_PID)[30]
    packets[index, 1] |= 0x80
    losses = read_events(
        packets.tobytes() if has_error_flag else drop_packets(data, [index]), Loss, programme_number
    )
    expected_causes = [LossCause.ERROR_BIT] * has_error_flag + [LossCause.CONTINUITY]
    assert [loss.cause for loss in losses] == (expected_causes if programme_number == 8 else [])


def test_pmt_change_that_keeps_the_video_pid_is_not_a_failover():
    packets = split_ts_packets(build_two_programme_multiplex())
    new_programme = replace(PROGRAMME, stream_types={VIDEO_PID: 0x1B, 0x300: 0x0F})
    packets[np.flatnonzero(read_pids(packets) == PMT_PID)[3:], 4:] = build_psi_packets(
        new_programme, VIDEO_PID
    )[1, 4:]
    assert read_events(packets.tobytes(), Programme | SenderChange) == [PROGRAMME, new_programme]


def test_stream_takes_the_output_pid_of_a_removed_stream_of_its_type():
    pid_map = PidMap()
    assert pid_map.update(Programme(1, {32: 0x1B, 33: 0x03, 34: 0x0F})) == {32: 32, 33: 33, 34: 34}
    assert pid_map.update(Programme(1, {34: 0x02, 40: 0x0F, 32: 0x81})) == {34: 32, 40: 34, 32: 0x1000}


def build_audio_multiplex(codec, stream_type, pes_size=None):
    """Return TS packets and their audio frames by PTS. A PES packet has 8 frames or `pes_size` bytes."""
    with av.open(io.BytesIO(encode_stream("h264-p", 25, SIZE, audio=codec))) as container:
        packets = [packet for packet in container.demux() if packet.size]
        frames = {packet.pts: bytes(packet) for packet in packets if packet.stream.type == "audio"}
        picture = next(packet for packet in packets if packet.stream.type == "video")
    payload, frame_starts = b"".join(frames.values()), np.cumsum([0, *map(len, frames.values())])[:-1]
    pes_starts = range(0, frame_starts[-1], pes_size) if pes_size else frame_starts[::FRAMES_PER_PES]
    parts = [
        build_psi_packets(Programme(1, {VIDEO_PID: 0x1B, AUDIO_PID: stream_type}), VIDEO_PID),
        packetize_pes(VIDEO_PID, build_pes_packet(0xE0, bytes(picture), picture.pts)),
    ]
    for start, end in zip(pes_starts, [*pes_starts[1:], None], strict=True):
        pts = list(frames)[np.searchsorted(frame_starts, start)]
        parts.append(packetize_pes(AUDIO_PID, build_pes_packet(0xC0, payload[start:end], pts)))
    return ContinuityCounterWriter().write_counters(np.concatenate(parts)), frames


@pytest.mark.parametrize(
    ("codec", "stream_type", "pes_size"), [("mp2", 0x03, None), ("ac3", 0x81, None), ("mp2", 0x03, 7000)]
)
@pytest.mark.parametrize("packet_index", [-1, 0, 1, 10, 20])
def test_packet_with_error_flag_drops_only_the_audio_frames_that_lost_bytes(
    codec, stream_type, pes_size, packet_index
):
    packets, frames = build_audio_multiplex(codec, stream_type, pes_size)
    audio_indices = np.flatnonzero(read_pids(packets) == AUDIO_PID)
    is_start = packets[audio_indices, 1] & 0x40 != 0
    position = np.flatnonzero(is_start)[2] + packet_index
    # For each payload byte: the index of its TS packet, of its PES packet and of its frame.
    sizes = TS_PACKET_SIZE - read_payload_offsets(packets[audio_indices]) - PES_HEADER_SIZE * is_start
    ts_indices, pes_indices = np.repeat(np.arange(len(sizes)), sizes), np.repeat(np.cumsum(is_start), sizes)
    frame_indices = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames.values()])
    is_lost = ts_indices == position
    is_dropped = np.isin(frame_indices, frame_indices[is_lost]) & (pes_indices == pes_indices[is_lost][0])
    packets[audio_indices[position], 1] |= 0x80
    units = read_events(packets.tobytes(), PayloadUnit)
    expected_payload = np.frombuffer(b"".join(frames.values()), np.uint8)[~is_dropped].tobytes()
    assert b"".join(unit.payload for unit in units) == expected_payload
    # Each unit has the PTS of the first frame that starts in it.
    frame_starts = np.flatnonzero(np.diff(frame_indices, prepend=-1)[~is_dropped])
    start_timestamps = np.array(list(frames))[frame_indices[~is_dropped][frame_starts]]
    offsets = np.cumsum([0, *(len(unit.payload) for unit in units)])
    for unit, offset in zip(units, offsets, strict=False):
        assert unit.pts in (None, start_timestamps[np.searchsorted(frame_starts, offset)])


@pytest.mark.parametrize("seed", range(20))
def test_random_damage_around_a_failover_yields_a_programme_before_its_data(seed):
    rng = np.random.default_rng(seed)
    backup = b"".join(
        build_live_chunks(encode_live_stream("h264-p", 25), video_pid=0x300, number=1 + seed % 2)
    )
    packets = np.concatenate([build_audio_multiplex("mp2", 0x03, 7000)[0], split_ts_packets(backup)])
    # The first 20 bytes of a packet contain the TS and PES headers.
    packets[rng.integers(3, len(packets), 40), rng.integers(1, 20, 40)] = rng.integers(0, 256, 40)
    data = drop_packets(packets.tobytes(), rng.integers(3, len(packets), 30))
    programme, video_pids = None, []
    for event in read_events(data, object, chunk_size=int(rng.integers(2000, 90_000))):
        if isinstance(event, Programme | SenderChange):
            programme = event if isinstance(event, Programme) else None
            video_pids += [programme.video[0]] if programme else []
        elif not isinstance(event, Loss):
            assert event.pid in programme.stream_types
    assert video_pids == [VIDEO_PID, 0x300]
