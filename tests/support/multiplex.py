"""A synthetic constant-rate multiplex with exact timing and no decodable content."""

import numpy as np

from streamconceal.transport.ts.packetizer import (
    ContinuityCounterWriter,
    build_null_packets,
    build_pcr_packet,
    build_pes_packet,
    build_psi_packets,
    packetize_pes,
)
from streamconceal.transport.ts.psi import Programme

VIDEO_PID, AUDIO_PID, PCR_PID = 0x100, 0x101, 0x102
PACKET_RATE = 500
_SLOTS_PER_SECOND, _PACKETS_PER_SLOT = 50, 10


def build_multiplex(seconds, first_pcr=0):
    """Return TS packets with a PCR every 20 ms, the PSI every 100 ms, and null packets."""
    psi_packets = build_psi_packets(Programme(1, {VIDEO_PID: 0x1B, AUDIO_PID: 0x03}), PCR_PID)
    slots = []
    for index in range(seconds * _SLOTS_PER_SECOND):
        pcr = first_pcr + index * 27_000_000 // _SLOTS_PER_SECOND
        parts = [
            build_pcr_packet(PCR_PID, pcr),
            *([] if index % 5 else [psi_packets]),
            packetize_pes(VIDEO_PID, build_pes_packet(0xE0, index.to_bytes(2) * 200, pcr // 300)),
            packetize_pes(AUDIO_PID, build_pes_packet(0xC0, index.to_bytes(2) * 85, pcr // 300)),
        ]
        slots += [*parts, build_null_packets(_PACKETS_PER_SLOT - sum(map(len, parts)))]
    return ContinuityCounterWriter().write_counters(np.concatenate(slots))
