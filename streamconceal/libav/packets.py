"""Passes bytes to FFmpeg with the zero padding (AV_INPUT_BUFFER_PADDING_SIZE) that its readers require."""

import av


def create_padded_packet(data: bytes) -> av.Packet:
    """Copy `data` into a padded packet. `av.Packet(data)` would use the memory of `data`, without padding."""
    packet = av.Packet(len(data))
    packet.update(data)
    return packet


def parse_packets(parser: av.CodecContext, data: bytes | None) -> list[av.Packet]:
    """Return the packets that `parser` completes with `data`. If `data` is None, flush the parser."""
    return parser.parse(memoryview(create_padded_packet(data)) if data else None)
